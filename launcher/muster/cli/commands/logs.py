"""`muster logs`."""

import argparse
import json
import sys
import time
from datetime import datetime

from muster.cli import values
from muster.cli.parser import Parser
from muster.errors import MusterError, say
from muster.job.logs import Interleaver
from muster.records import runs
from muster.records import store as records
from muster.schedulers import queues
from muster.system.limits import allow_many_files

_PAUSE = 0.2
_QUEUED_PAUSE = 2.0  # a new start is found only by reading every record


def main(argv: list[str]) -> int:
    parser = Parser(
        "logs",
        "Print what a job's ranks wrote, stdout to stdout and stderr to stderr.",
        "muster logs train --rank 3 -f",
    )
    parser.add_job_argument()
    parser.add_argument("--rank", type=values.whole(0), help="that rank's output only")
    parser.add_argument(
        "-f", "--follow", action="store_true", help="go on until the job ends, through any wait in the queue"
    )
    parser.add_argument("--label", action="store_true", help="put the rank before each line")
    parser.add_argument("--timestamps", action="store_true", help="put the time of its writing before each line")
    parser.add_argument("--debug", action="store_true", help="print the trace that MUSTER_DEBUG=1 kept instead")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each piece")
    given = parser.parse_args(argv)
    run = runs.find(given.job)
    ranks = max((record.job["ranks"] for record in run.starts if "ranks" in record.job), default=1 << 30)
    if (given.rank or 0) >= ranks:
        raise MusterError(f"job {run.id} has ranks 0 to {ranks - 1}. Ask for one of those.")
    if run.last.job.get("one_of_several"):
        host = run.last.job["host"]
        say(f"this is the output of {host} alone; each node that was started by hand has its own record")
    if given.timestamps and run.last.job["format"] == 1:
        say("this record is of an earlier muster, which kept no times")
    allow_many_files()  # each node may have a file of its own
    printer = _Printer(given)
    while True:
        state = run.state() if given.follow else "ended"
        printer.print_new(run)
        if state not in records.ACTIVE:
            break
        sys.stdout.flush()
        run = _later(run, state, given.job)
    if not run.starts:
        say(f"job {run.id} has no output here: it is {run.state()}, and there is no record of a start")
    elif given.debug and not printer.offsets:
        raise MusterError(f"job {run.id} kept no trace. Run it with MUSTER_DEBUG=1.", code=1)
    return 0


def _later(run: runs.Run, state: str, wanted: str | None) -> runs.Run:
    """The same run, after a pause."""
    if state == "running" and run.starts:
        time.sleep(_PAUSE)
        if (last := records.open_record(run.last.id)) and last.own_state() == last.state() == "running":
            return runs.Run(*run.records[:-1], last)
        queues.forget_answers()
    else:
        time.sleep(_QUEUED_PAUSE)
    later = [each for each in runs.all_runs() if run.last.id in {record.id for record in each.records}]
    if not later:
        raise MusterError(f"the record of job {run.id} has been removed.", code=1)
    # A queued array is followed into the task that was asked for, or else into the first that starts.
    task = run.task_named(wanted)
    started = [each for each in later if each.starts and task in (None, each.label)]
    if (found := (started or later)[0]).last.id != run.last.id:
        queues.forget_answers()  # they are older than this start
    return found


class _Printer:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given = given
        self.offsets: dict[str, int] = {}
        self.streams = {1: (sys.stdout, Interleaver()), 2: (sys.stderr, Interleaver())}

    def print_new(self, run: runs.Run) -> None:
        for record in run.starts:
            for piece in record.output(self.offsets, "debug" if self.given.debug else "output"):
                if piece.rank == records.GAP:
                    say("some output is left out here; --log-dir keeps it all")
                elif self.given.rank in (None, piece.rank):
                    self._print(piece)

    def _print(self, piece: records.Piece) -> None:
        if self.given.json:
            text = piece.data.decode(errors="replace")
            return print(json.dumps({"rank": piece.rank, "stream": piece.stream, "text": text, "time": piece.time}))
        prefix = f"[{piece.rank}] " if self.given.label else ""
        if self.given.timestamps and piece.time:
            prefix = f"{datetime.fromtimestamp(piece.time).isoformat(' ', 'milliseconds')} {prefix}"
        file, lines = self.streams[piece.stream]
        file.buffer.write(lines.add(piece.rank, piece.data, prefix.encode()))
        file.buffer.flush()
