"""What the scheduler, or the launcher, that started us has put into our variables. Each has one file."""

from muster.errors import MusterError
from muster.job.hosts import Host
from muster.schedulers import lsf, mpi, pbs, ray, slurm
from muster.schedulers.base import Environ, Scheduler, Task

SCHEDULERS = (slurm.SCHEDULER, lsf.SCHEDULER, pbs.SCHEDULER, ray.SCHEDULER)


def current(environ: Environ) -> Scheduler | None:
    """The one in whose job we run."""
    return next((each for each in SCHEDULERS if each.job_id(environ)), None)


def job_ids(environ: Environ) -> list[str]:
    """What each of them calls the job that we run in. Ray may well run inside another."""
    return [job_id for each in SCHEDULERS if (job_id := each.job_id(environ))]


def granted_hosts(environ: Environ) -> tuple[list[Host], str]:
    """The hosts, and who granted them."""
    for scheduler in SCHEDULERS:
        if hosts := scheduler.hosts(environ):
            return hosts, f"the {scheduler.name} job"
    return [], ""


def this_task(environ: Environ) -> Task | None:
    try:
        # mpirun starts its daemons with srun, so its tasks carry Slurm's variables too, with the wrong values.
        return mpi.task(environ, job_ids(environ)) or slurm.task(environ)
    except (KeyError, ValueError, IndexError) as error:
        raise MusterError(
            f"the variables of srun or mpirun are incomplete here ({error}). Pass all of them on, "
            "or give --backend local to run on this host alone."
        ) from None


def job_marks(job_id: str, environ: Environ) -> dict[str, str]:
    """The variables by which the processes of a muster job are known."""
    return {"MUSTER_JOB_ID": job_id, "MUSTER_SCHEDULER_JOB": " ".join(job_ids(environ))}


def enclosing_job(environ: Environ) -> str | None:
    """The muster job that a process belongs to. A batch job that a rank submits inherits the id, but is none of it."""
    is_same_allocation = environ.get("MUSTER_SCHEDULER_JOB", "") == " ".join(job_ids(environ))
    return environ.get("MUSTER_JOB_ID") if is_same_allocation else None
