"""Reaches every node of any backend, by running an ordinary job with one rank on each."""

import json
import sys
import tempfile
from dataclasses import replace
from typing import Any

from muster.cli import start
from muster.job.extensions import Extensions
from muster.job.spec import ConsoleOptions, JobSpec, Program, RankOptions, RayOptions
from muster.system.bootstrap import python_calling

_NO_BUILDS = Extensions(enabled=False)


def ask_every_node(
    where: JobSpec, module: str, *arguments: str, extensions: Extensions = _NO_BUILDS, quiet: bool = False
) -> tuple[int, list[dict[str, Any]]]:
    """Call the module's `main` once on each node. Returns the exit code, and the JSON line that each prints.

    Of `where`, only what says which nodes, and how to reach and set up each, is used.
    """
    python = where.program.python
    command = [*python_calling(python if where.environment.wrapper else sys.executable, module), *arguments]
    spec = JobSpec(
        Program(command, "program", python, where.program.cwd),
        name=where.name,
        environment=where.environment,
        resources=replace(where.resources, nnodes=where.resources.all_nodes, spares=0, nproc_per_node=1),
        launcher=where.launcher,
        ray=RayOptions(address=where.ray.address),
        rendezvous=where.rendezvous,
        ranks=RankOptions(task_per_rank=False),
        extensions=extensions,
        console=ConsoleOptions(quiet=quiet or where.console.quiet),
        sources=where.sources,
        record=False,
    )
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        code = start.run(spec, stdout=output.fileno())
        output.seek(0)
        # Shell profiles and set-up lines may print too.
        answers = [line for line in output if line.startswith('{"host": ') and line.endswith("}\n")]
    return code, list(map(json.loads, answers))
