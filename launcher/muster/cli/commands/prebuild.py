"""`muster prebuild`: a job whose only purpose is the builds that come before its ranks."""

import json
from typing import Any

from muster.cli import options, settings, values
from muster.cli.on_every_node import ask_every_node
from muster.cli.parser import Parser
from muster.errors import MusterError
from muster.extensions import ops
from muster.job.extensions import Extensions
from muster.words import fold_texts


def main(argv: list[str]) -> int:
    parser = Parser(
        "prebuild",
        "Build DeepSpeed's ops, and the profile's extensions, on every node.",
        "muster prebuild cpu_adam fused_adam --hosts gpu[1-4]",
    )
    parser.add_argument("ops", nargs="*", metavar="OP", help="a DeepSpeed op, such as cpu_adam")
    parser.add_argument(
        "--config", action="append", default=[], metavar="FILE", help="build what this DeepSpeed config needs"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options.add_placement(parser, taken=["nproc-per-node"])
    given = parser.parse_intermixed_args(argv)
    spec = settings.make_spec(settings.read(given), ["prebuild"])

    named = [*spec.extensions.ops, *values.names(" ".join(given.ops))]
    configured = [op for path in given.config for op in ops.configured_ops(ops.read_config(path))]
    wanted = Extensions(ops=named + configured, declared=spec.extensions.declared)
    if not (wanted.ops or wanted.declared or given.config):
        raise MusterError("there is nothing to build. Name an op, as in `muster prebuild cpu_adam`, or give --config.")
    for name in wanted.ops:
        ops.op_name(name)  # refuses a bad name before any node is started
    # A job with any config gets the ops that each node's accelerator always needs.
    arguments = ["--deepspeed_config={}"] if given.config else []
    code, nodes = ask_every_node(spec, "muster.extensions.inventory", *arguments, extensions=wanted)

    if given.json:
        print(json.dumps({"ok": code == 0, "nodes": sorted(nodes, key=lambda node: node["host"])}, indent=2))
        return code
    if nodes:
        print(fold_texts((node["host"], _describe(node)) for node in nodes))
    return code


def _describe(node: dict[str, Any]) -> str:
    return f"{', '.join(node['extensions'])} in {node['folder']}" if node["extensions"] else "nothing needs building"
