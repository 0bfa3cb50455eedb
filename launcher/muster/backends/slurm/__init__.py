"""Slurm: `backend` runs a job inside an allocation, and `queue` submits one."""

from muster.backends.slurm.backend import Slurm

__all__ = ["Slurm"]
