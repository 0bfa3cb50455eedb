"""`muster logs`."""

import json
import sys
import time

from muster.cli import values
from muster.cli.parser import Parser
from muster.errors import MusterError, say
from muster.job.logs import prefix_lines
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
    parser.add_argument("--json", action="store_true", help="print a JSON line for each piece")
    given = parser.parse_args(argv)
    record = records.find(given.job)
    if (given.rank or 0) >= record.job.get("ranks", 1 << 30):
        raise MusterError(f"job {record.id} has ranks 0 to {record.job['ranks'] - 1}. Ask for one of those.")
    if record.job.get("one_of_several"):
        say(f"this is the output of {record.job['host']} alone; each node that was started by hand has its own record")
    offsets: dict[str, int] = {}
    open_lines: dict[int, int | None] = {1: None, 2: None}  # the rank whose line is unfinished
    while True:
        follows = given.follow and records.Record(record.folder).state() == "running"
        for rank, stream, data in record.output(offsets):
            if rank < 0:
                say("some output is left out here; --log-dir keeps it all")
            elif given.rank in (None, rank) and given.json:
                print(json.dumps({"rank": rank, "stream": stream, "text": data.decode(errors="replace")}))
            elif given.rank in (None, rank):
                file = (sys.stdout if stream == 1 else sys.stderr).buffer
                continues = open_lines[stream] == rank
                file.write(b"\n" * (open_lines[stream] is not None and not continues))
                file.write(prefix_lines(b"[%d] " % rank, data, not continues) if given.label else data)
                file.flush()
                open_lines[stream] = None if data.endswith(b"\n") else rank
        if not follows:
            return 0
        sys.stdout.flush()
        time.sleep(0.2)
