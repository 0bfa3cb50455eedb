"""Whether a job's script uses MPI, and which library it would get."""

import os
import subprocess
from contextlib import suppress

from muster.errors import MusterError
from muster.job.mpi import flavour_of
from muster.job.spec import JobSpec
from muster.system import files

_ASK = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"


def detect(spec: JobSpec, thorough: bool = True) -> None:
    """Sets `task_per_rank`, if the user has not.

    Unless `thorough`, the script itself must name mpi4py: a launch on one host has no time to read more.
    """
    if spec.task_per_rank is None and spec.dialect != "torchrun" and spec.kind != "program":
        with suppress(OSError, MusterError):
            if thorough or (os.path.isfile(spec.command[0]) and "mpi4py" in files.read(spec.command[0], 1 << 20)):
                from muster.agent.scan_ahead import scan_ahead

                spec.task_per_rank = scan_ahead(spec).uses_mpi
    if spec.task_per_rank:
        if spec.max_restarts:
            raise MusterError("an MPI task can start MPI only once, so it cannot restart. Leave out --max-restarts.")
        spec.cold = True  # one rank to a server gains nothing


def ask_flavour(command: list[str], environ: dict[str, str] | None = None) -> str | None:
    try:
        said = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return flavour_of((said.stdout + said.stderr * (not said.returncode)).decode(errors="replace"))


def library_flavour(spec: JobSpec) -> str | None:
    return ask_flavour([spec.python, "-c", _ASK], os.environ | spec.env)
