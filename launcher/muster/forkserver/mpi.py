"""Watches a rank that uses mpi4py: that its MPI world is the job, and when it is in MPI_Finalize."""

from __future__ import annotations

import atexit
import os
import sys

from . import wire
from .hooks import after_import
from .reports import Reporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class MpiWatch:
    """Waits for the import of mpi4py.MPI, which is never preloaded."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter

    def install(self) -> None:
        after_import("mpi4py.MPI", self._on_import)
        atexit.register(self._at_exit)  # the first to be registered runs last

    def _on_import(self, mpi: Any) -> None:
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
