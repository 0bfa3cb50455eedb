"""Asks an mpirun, or mpi4py's library, which flavour of MPI it is."""

import subprocess
from collections.abc import Mapping

from muster.job.spec import JobSpec
from muster.schedulers.mpi import flavour_of

_ASK = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"


def ask_version(command: list[str], environ: Mapping[str, str]) -> str:
    try:
        said = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
    # An error may name a library that is not there.
    return (said.stdout if said.returncode else said.stdout + said.stderr).decode(errors="replace")


def library_flavour(spec: JobSpec, environ: Mapping[str, str]) -> str | None:
    return flavour_of(ask_version([spec.program.python, "-c", _ASK], {**environ, **spec.environment.env}))
