"""`muster logs`."""

import json
import sys
import time

from muster.cli import values
from muster.cli.parser import Parser
from muster.errors import MusterError, say
from muster.job.logs import Interleaver
from muster.records import store as records


def main(argv: list[str]) -> int:
    parser = Parser(
        "logs",
        "Print what a job's ranks wrote, stdout to stdout and stderr to stderr.",
        "muster logs train --rank 3 -f",
    )
    parser.add_job_argument()
    parser.add_argument("--rank", type=values.whole(0), help="that rank's output only")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument("--label", action="store_true", help="put the rank before each line")
    parser.add_argument("--debug", action="store_true", help="print the trace that MUSTER_DEBUG=1 kept instead")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each piece")
    given = parser.parse_args(argv)
    record = records.find(given.job)
    if (given.rank or 0) >= record.job.get("ranks", 1 << 30):
        raise MusterError(f"job {record.id} has ranks 0 to {record.job['ranks'] - 1}. Ask for one of those.")
    if record.job.get("one_of_several"):
        say(f"this is the output of {record.job['host']} alone; each node that was started by hand has its own record")
    offsets: dict[str, int] = {}
    streams = {1: (sys.stdout, Interleaver()), 2: (sys.stderr, Interleaver())}
    while True:
        follows = given.follow and records.Record(record.folder).state() == "running"
        for rank, stream, data in record.output(offsets, "debug" if given.debug else "output"):
            if rank == records.GAP:
                say("some output is left out here; --log-dir keeps it all")
            elif given.rank in (None, rank) and given.json:
                print(json.dumps({"rank": rank, "stream": stream, "text": data.decode(errors="replace")}))
            elif given.rank in (None, rank):
                file, lines = streams[stream]
                file.buffer.write(lines.add(rank, data, b"[%d] " % rank if given.label else b""))
                file.buffer.flush()
        if given.debug and not (follows or offsets):
            raise MusterError(f"job {record.id} kept no trace. Run it with MUSTER_DEBUG=1.", code=1)
        if not follows:
            return 0
        sys.stdout.flush()
        time.sleep(0.2)
