"""Slurm: `backend` runs a job inside an allocation, and `queue` submits one."""
