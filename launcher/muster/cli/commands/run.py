"""`muster run`."""

import argparse

from muster.cli import options
from muster.cli.parser import Parser
from muster.errors import MusterError
from muster.job.spec import JobSpec


def make_parser(command: str = "run", description: str = "", example: str = "") -> Parser:
    parser = Parser(
        command,
        description or "Start one process for each rank, and look after them until they end.",
        example or "muster run --hosts gpu[01-04] train.py --lr 3e-4",
        usage=f"muster {command} [options] SCRIPT [ARGUMENTS...]",
    )
    kind = parser.add_mutually_exclusive_group()
    parser.set_defaults(kind="script")
    for flags, const, text in (
        (["-m", "--module"], "module", "SCRIPT is a module, as for python -m"),
        (["--no-python"], "program", "SCRIPT is a program"),
    ):
        kind.add_argument(*flags, dest="kind", action="store_const", const=const, help=text)
    options.add_all(parser)
    return parser


def make_spec(given: argparse.Namespace, command: list[str], python: str | None = None) -> JobSpec:
    """`python` is the interpreter where neither an option nor the profile names one, whichever is activated."""
    from muster.cli import settings

    if not command:
        raise MusterError("there is nothing to run. Name a script, as in `muster run train.py`.")
    said = settings.read(given)
    said.values.setdefault("python", python)
    said.values["rdzv_id"] = said.values.get("name")  # the nodes of a joined job know each other by it
    return settings.make_spec(said, command, given.kind)


def main(argv: list[str]) -> int:
    given, command = make_parser().split(argv)
    from muster.cli.start import leave_exec, start  # --help has not come this far, and is spared the imports

    leave_exec()
    return start(make_spec(given, command), given)
