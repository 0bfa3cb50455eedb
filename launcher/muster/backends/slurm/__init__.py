"""Slurm: `backend` runs a job inside an allocation, `queue` submits one, and `requeue` puts one back."""
