"""Watches a rank that uses mpi4py: that its MPI world is the job, and when it is in MPI_Finalize."""

from __future__ import annotations

import atexit
import os
import sys
from importlib.util import find_spec

from . import wire
from .reports import Reporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class MpiWatch:
    """An import finder that waits for mpi4py.MPI."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        atexit.register(self._at_exit)  # the first to be registered runs last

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
        finalize = mpi.Finalize

        def Finalize() -> None:
            self._report_finalize(inside=True)
            finalize()
            self._report_finalize(inside=False)

        mpi.Finalize = Finalize
        # In worlds of one, each process would be rank 0, train alone, and exit with 0.
        if mpi.Is_initialized() and mpi.COMM_WORLD.size != int(os.environ["WORLD_SIZE"]):
            library = mpi.Get_library_version().replace("\n", ",").split(",")[0]
            raise SystemExit(
                f"MPI_COMM_WORLD has {mpi.COMM_WORLD.size} of the job's {os.environ['WORLD_SIZE']} ranks: "
                f"mpi4py uses {' '.join(library.split())}, and no launcher of that MPI started this rank.\n"
                "Use that library's mpirun, or srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH; "
                "`muster run --task-per-rank` picks the right one."
            )

    def _at_exit(self) -> None:
        """mpi4py calls MPI_Finalize once the interpreter is gone, when no stack can be taken any more."""
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
            self._report_finalize(inside=True)

    def _report_finalize(self, inside: bool) -> None:
        self.reporter.send(wire.InMpiFinalize(self.reporter.slot, inside))
