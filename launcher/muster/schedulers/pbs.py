"""PBS Pro, OpenPBS and Torque."""

from muster.job.hosts import Host, read_hostfile
from muster.schedulers.base import Environ, Scheduler


def _hosts(environ: Environ) -> list[Host]:
    return read_hostfile(path) if (path := environ.get("PBS_NODEFILE")) else []


SCHEDULER = Scheduler(name="PBS", job_id=lambda environ: environ.get("PBS_JOBID"), hosts=_hosts, signals_everyone=False)
