"""`muster ps`."""

import json
import re
import shlex
import time
from typing import Any

from muster.cli.parser import Parser
from muster.records import runs
from muster.words import printable, table

_RECENT = 20


def main(argv: list[str]) -> int:
    parser = Parser("ps", "List the running and queued jobs, and the latest others.", "muster ps --all")
    parser.add_argument("-a", "--all", action="store_true", help=f"not only the latest {_RECENT}")
    parser.add_argument("--json", action="store_true", help="print as JSON")
    given = parser.parse_args(argv)
    found = [run for run in runs.all_runs() if run.is_listed]
    first_recent = 0 if given.all else len(found) - _RECENT
    jobs = [run.summary() for at, run in enumerate(found) if at >= first_recent or run.is_active]
    print(json.dumps(jobs, indent=2) if given.json else _table(jobs))
    return 0


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f}s" if seconds < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def _table(jobs: list[dict[str, Any]]) -> str:
    columns = {
        "ID": [job["id"] for job in jobs],
        "QUEUE ID": [job["scheduler_job"] for job in jobs],
        "NAME": [printable(job["name"]) for job in jobs],
        "STATE": [job["state"] for job in jobs],
        "CODE": [job.get("code") for job in jobs],
        "RANKS": [job.get("ranks") for job in jobs],
        "STEP": [job["step"] for job in jobs],
        "STARTED": [moment(job["started"]) for job in jobs],
        "TIME": [duration(job["seconds"]) for job in jobs],
        "COMMAND": [printable(re.sub(r"[ \t\n]+", " ", shlex.join(job["command"])))[:60] for job in jobs],
    }
    for optional in ("QUEUE ID", "STEP"):
        if all(cell is None for cell in columns[optional]):
            del columns[optional]
    rows = [list(columns)]
    rows += [["" if cell is None else str(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
    return table(rows)
