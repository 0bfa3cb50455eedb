"""IBM Spectrum LSF."""

from muster.job.hosts import Host, merge, read_hostfile
from muster.schedulers.base import Environ, Scheduler


def _hosts(environ: Environ) -> list[Host]:
    if pairs := environ.get("LSB_MCPU_HOSTS", "").split():
        return merge(map(Host, pairs[::2], map(int, pairs[1::2])))
    if names := environ.get("LSB_HOSTS", "").split():
        return merge(map(Host, names))
    return read_hostfile(path) if (path := environ.get("LSB_DJOB_HOSTFILE")) else []


SCHEDULER = Scheduler(
    name="LSF", job_id=lambda environ: environ.get("LSB_JOBID"), hosts=_hosts, signals_everyone=False, requeue=None
)
