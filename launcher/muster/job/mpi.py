"""The flavours of MPI, and what differs between them."""

import re
from typing import NamedTuple


class Flavour(NamedTuple):
    sign: str  # in what `mpirun --version` or MPI_Get_library_version says
    rank_variable: str = "PMI_RANK"
    srun_plugin: str = "pmi2"
    family: str = "mpich"  # the libraries of one family can stand in for each other


# MPICH's offspring name it too, so it is last.
FLAVOURS = {
    "openmpi": Flavour("Open MPI|OpenRTE|Spectrum MPI", "OMPI_COMM_WORLD_RANK", "pmix", "openmpi"),
    "impi": Flavour(r"Intel\(R\) MPI"),
    "mvapich": Flavour("MVAPICH"),
    "pals": Flavour("CRAY MPICH|mpiexec version", "PALS_RANKID", ""),
    "mpich": Flavour("MPICH|HYDRA"),
}


def flavour_of(version_text: str) -> str | None:
    return next((name for name, flavour in FLAVOURS.items() if re.search(flavour.sign, version_text)), None)
