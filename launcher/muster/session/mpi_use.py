"""Whether each rank is to be an MPI task."""

import os
from collections.abc import Mapping

from muster.errors import MusterError
from muster.job.spec import JobSpec
from muster.system import files


def wants_task_per_rank(spec: JobSpec, environ: Mapping[str, str], thorough: bool = True) -> bool:
    """As the user has said, or else if the script uses mpi4py.

    Unless `thorough`, the script itself must name mpi4py: a launch on one host has no time to read more.
    """
    if spec.ranks.task_per_rank is not None:
        return spec.ranks.task_per_rank
    program = spec.program
    if not spec.dialect.detects_mpi or program.kind == "program":
        return False
    if not (thorough or (os.path.isfile(program.target) and "mpi4py" in files.read(program.target, 1 << 20))):
        return False
    from muster.agent.scan_ahead import scan_ahead

    try:
        return scan_ahead(spec, environ).uses_mpi
    except (OSError, MusterError):  # the nodes will say what is wrong with the script or the interpreter
        return False
