"""`muster stacks`."""

import json
from typing import Any

from muster.cli.parser import Parser
from muster.control.diagnosis import group_stacks
from muster.frontend.control_socket import ask_job
from muster.frontend.verdict import describe_stacks, describe_state
from muster.protocol import messages as m
from muster.protocol.endings import Stack
from muster.records import store as records
from muster.words import printable


def main(argv: list[str]) -> int:
    parser = Parser(
        "stacks", "Print where every rank of a running job is, without disturbing it.", "muster stacks train"
    )
    parser.add_job_argument()
    parser.add_argument("--native", action="store_true", help="add native frames, where py-spy can; takes seconds")
    parser.add_argument("--json", action="store_true", help="print as JSON, with every rank")
    given = parser.parse_args(argv)
    record = records.running(given.job)[-1]
    heard = ask_job(record, m.AskStacks(given.native), lambda each: isinstance(each, m.Stacks) and each.is_last, 30)
    stacks = [stack for page in heard if isinstance(page, m.Stacks) for stack in page.stacks]
    if given.json:
        print(json.dumps(sorted(map(_as_json, stacks), key=lambda stack: stack["rank"]), indent=2))
    elif stacks:
        print(*map(printable, describe_stacks(group_stacks(stacks)).split("\n")), sep="\n")
    else:
        print(f"job {record.id} has no ranks yet: its nodes are still preparing")
    return 0


def _as_json(stack: Stack) -> dict[str, Any]:
    rank = -1 if stack.rank is None else stack.rank
    return {
        "host": stack.host,
        "rank": rank,
        "frames": stack.frames,
        "state": describe_state(stack),
        "native": stack.native,
        "waits_in": stack.waits_in,
        "workers": stack.workers,
    }
