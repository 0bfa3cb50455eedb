"""`muster doctor`: checks every node, by running a job with one rank on each."""

import json

from muster.cli import options, settings, values
from muster.cli.on_every_node import ask_every_node
from muster.cli.parser import Parser
from muster.doctor import CHECKS, report
from muster.extensions.checks import Finding


def main(argv: list[str]) -> int:
    parser = Parser("doctor", "Check every node, and say how to cure each fault.", "muster doctor --hosts gpu[1-4]")
    parser.add_argument(
        "--only",
        action="extend",
        type=lambda text: [values.one_of(*CHECKS)(name.replace("-", "_")) for name in values.names(text)],
        metavar="CHECKS",
        help=f"some of: {', '.join(CHECKS)}",
    )
    parser.add_argument("--timeout", type=values.seconds, default=120, metavar="TIME", help="for each check (120 s)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options.add_placement(parser, taken=["nproc-per-node"])
    given = parser.parse_args(argv)
    spec = settings.make_spec(settings.read(given), ["doctor"])

    request = {
        "python": spec.program.python,
        "names": [name for name in CHECKS if name in (given.only or CHECKS)],
        "timeout": given.timeout,
        "mpi_flavour": spec.launcher.mpi_flavour,
    }
    code, nodes = ask_every_node(spec, "muster.doctor.main", json.dumps(request))
    if not (nodes or given.json):
        return code  # the job has said why
    summary = report.summarize({node["host"]: [Finding(*found) for found in node["findings"]] for node in nodes})
    summary["ok"] &= code == 0
    print(json.dumps(summary, indent=2) if given.json else report.render(summary))
    return code or int(not summary["ok"])
