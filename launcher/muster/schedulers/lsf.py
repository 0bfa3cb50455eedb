"""IBM Spectrum LSF."""

from muster.job.hosts import Host, merge, read_hostfile
from muster.schedulers.base import Environ, Scheduler
from muster.system.files import which


def _listed(environ: Environ) -> list[Host]:
    if pairs := environ.get("LSB_MCPU_HOSTS", "").split():
        return merge(map(Host, pairs[::2], map(int, pairs[1::2])))
    if names := environ.get("LSB_HOSTS", "").split():
        return merge(map(Host, names))
    return read_hostfile(path) if (path := environ.get("LSB_DJOB_HOSTFILE")) else []


def _launch_node(environ: Environ) -> str | None:
    """Under IBM's JSM the script runs on a shared host without GPUs, which stands first, with one slot."""
    hosts = _listed(environ)
    if len(hosts) < 2 or (hosts[0].slots or 1) > 1:
        return None
    has_jsm = any(name.startswith(("JSM_", "CSM_")) for name in environ) or which("jsrun", environ)
    return hosts[0].name if has_jsm else None


def _hosts(environ: Environ) -> list[Host]:
    return _listed(environ)[1:] if _launch_node(environ) else _listed(environ)


def _remark(environ: Environ) -> str | None:
    return f"{host} is LSF's launch node, and gets no rank" if (host := _launch_node(environ)) else None


SCHEDULER = Scheduler(
    name="LSF", job_id=lambda environ: environ.get("LSB_JOBID"), hosts=_hosts, signals_everyone=False, remark=_remark
)
