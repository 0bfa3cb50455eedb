"""Where a job runs and how its agents are started there: one module for each backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.backends.base import Backend


def named(name: str) -> type[Backend]:
    """Only that backend is imported."""
    match name:
        case "ssh":
            from muster.backends.ssh import Ssh

            return Ssh
        case "pdsh":
            from muster.backends.pdsh import Pdsh

            return Pdsh
        case "slurm":
            from muster.backends.slurm.backend import Slurm

            return Slurm
        case "mpi":
            from muster.backends.mpi import Mpi

            return Mpi
        case "ray":
            from muster.backends.ray.backend import Ray

            return Ray
        case "local":
            from muster.backends.wrapped import Wrapped

            return Wrapped
    raise ValueError(f"{name} is no backend that starts agents")
