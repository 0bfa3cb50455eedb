"""Reaches every node of any backend, by running an ordinary job with one rank on each."""

import dataclasses
import json
import sys
import tempfile
from typing import Any

from muster.job.logs import LogOptions
from muster.job.spec import JobSpec
from muster.system.bootstrap import python_calling


def ask_every_node(spec: JobSpec, module: str, *arguments: str) -> tuple[int, list[dict[str, Any]]]:
    """Call the module's `main` once on each node. Returns the exit code, and the JSON line that each prints."""
    from muster.session.run import run

    errand = dataclasses.replace(
        spec,
        command=[*python_calling(spec.python if spec.wrapper else sys.executable, module), *arguments],
        kind="program",
        nproc=1,
        task_per_rank=False,
        bind=None,
        max_restarts=0,
        hang_timeout=None,
        label=False,
        logs=LogOptions(),
        record=False,
    )
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        code = run(errand, stdout=output.fileno())
        output.seek(0)
        # Shell profiles and set-up lines may print too.
        answers = [line for line in output if line.startswith('{"host": ') and line.endswith("}\n")]
    return code, list(map(json.loads, answers))
