"""`muster run`."""

import argparse
from functools import partial

from muster.cli import options, settings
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
        (["--no-python", "--no_python"], "program", "SCRIPT is a program"),
    ):
        kind.add_argument(*flags, dest="kind", action="store_const", const=const, help=text)
    options.add_placement(parser)
    options.add_job(parser)
    return parser


def make_spec(given: argparse.Namespace, command: list[str]) -> JobSpec:
    if not command:
        raise MusterError("there is nothing to run. Name a script, as in `muster run train.py`.")
    spec = settings.make_spec(given, command, kind=given.kind)
    if "name" in spec.sources:  # the nodes of a joined job know each other by it
        spec.run_id = spec.name
    return spec


def start(spec: JobSpec, given: argparse.Namespace) -> int:
    """Where every dialect ends up."""
    show = None
    if given.dry_run:
        from muster.cli import dry_run

        show = partial(dry_run.show, as_json=given.json)
    if spec.ray.driver:
        from muster.ray_program.program import run_driver

        return run_driver(spec, show)
    if show:
        return show(spec)
    from muster.session.run import run

    return run(spec)


def main(argv: list[str]) -> int:
    given, command = make_parser().split(argv)
    return start(make_spec(given, command), given)
