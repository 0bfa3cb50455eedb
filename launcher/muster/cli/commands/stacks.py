"""`muster stacks`."""

import json

from muster.cli.parser import Parser
from muster.control import diagnosis
from muster.frontend.control_socket import ask_job
from muster.protocol import messages as m
from muster.records import store as records


def main(argv: list[str]) -> int:
    parser = Parser(
        "stacks", "Print where every rank of a running job is, without disturbing it.", "muster stacks train"
    )
    parser.add_job_argument()
    parser.add_argument("--native", action="store_true", help="add native frames, where py-spy can; takes seconds")
    parser.add_argument("--json", action="store_true", help="print as JSON, with every rank")
    given = parser.parse_args(argv)
    record = records.running(given.job)[-1]
    stacks = ask_job(record, m.AskStacks(given.native), m.Stacks, timeout=30).stacks
    if given.json:
        print(json.dumps([vars(stack) for stack in sorted(stacks, key=lambda stack: stack.rank)], indent=2))
    else:
        print(diagnosis.describe_stacks(stacks) or f"job {record.id} has no ranks yet: its nodes are still preparing")
    return 0
