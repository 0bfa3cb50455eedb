"""`muster ps`."""

import json
import re
import shlex
import time
from typing import Any

from muster.cli.parser import Parser
from muster.records import store as records
from muster.words import printable

_RECENT = 20


def main(argv: list[str]) -> int:
    parser = Parser("ps", "List the running jobs and the latest others.", "muster ps --all")
    parser.add_argument("-a", "--all", action="store_true", help=f"not only the latest {_RECENT}")
    parser.add_argument("--json", action="store_true", help="print as JSON")
    given = parser.parse_args(argv)
    found = records.all_records()
    first_recent = 0 if given.all else len(found) - _RECENT
    jobs = [record.summary() for at, record in enumerate(found) if at >= first_recent or record.state() == "running"]
    print(json.dumps(jobs, indent=2) if given.json else _table(jobs))
    return 0


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f}s" if seconds < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def _table(jobs: list[dict[str, Any]]) -> str:
    rows = [["ID", "NAME", "STATE", "CODE", "RANKS", "STARTED", "TIME", "COMMAND"]]
    for job in jobs:
        command = printable(re.sub(r"[ \t\n]+", " ", shlex.join(job["command"])))
        facts = [job["id"], printable(job["name"]), job["state"], job.get("code", ""), job.get("ranks", "")]
        rows.append([*map(str, facts), moment(job["started"]), duration(job["seconds"]), command[:60]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
