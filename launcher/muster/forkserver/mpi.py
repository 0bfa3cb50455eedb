"""Stops a rank whose MPI world is not the job: each process would be rank 0 of 1, train alone, and exit 0."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class WorldCheck:
    """An import finder that waits for mpi4py.MPI."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "mpi4py.MPI":
            return None
        sys.meta_path.remove(self)
        if spec := find_spec(name):
            self.loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: Any) -> Any:
        return self.loader.create_module(spec)  # type: ignore[union-attr]

    def exec_module(self, mpi: Any) -> None:
        self.loader.exec_module(mpi)  # type: ignore[union-attr]
        mpi = sys.modules["mpi4py.MPI"]
        if mpi.Is_initialized() and mpi.COMM_WORLD.size != int(os.environ["WORLD_SIZE"]):
            library = mpi.Get_library_version().replace("\n", ",").split(",")[0]
            raise SystemExit(
                f"MPI_COMM_WORLD has {mpi.COMM_WORLD.size} of the job's {os.environ['WORLD_SIZE']} ranks: "
                f"mpi4py uses {' '.join(library.split())}, and no launcher of that MPI started this rank.\n"
                "Use that library's mpirun, or srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH; "
                "`muster run --task-per-rank` picks the right one."
            )
