"""What the scheduler, or the launcher, that started us has put into our variables. Each has one file."""

from muster.errors import MusterError
from muster.job.hosts import Host
from muster.schedulers import lsf, mpi, pbs, ray, slurm
from muster.schedulers.base import Environ, Scheduler, Task, Ticket

SCHEDULERS = (slurm.SCHEDULER, lsf.SCHEDULER, pbs.SCHEDULER, ray.SCHEDULER)


def current(environ: Environ) -> Scheduler | None:
    """The one in whose job we run."""
    return next((each for each in SCHEDULERS if each.job_id(environ)), None)


def job_ids(environ: Environ) -> list[str]:
    """What each of them calls the job that we run in. Ray may well run inside another."""
    return [job_id for each in SCHEDULERS if (job_id := each.job_id(environ))]


def ticket(environ: Environ) -> Ticket | None:
    """Of the queued job that we run in. What a rank starts is no part of that job's history."""
    return None if enclosing_job(environ) else ray.ticket(environ) or slurm.ticket(environ)


def granted_hosts(environ: Environ) -> tuple[list[Host], str]:
    """The hosts, and who granted them."""
    for scheduler in SCHEDULERS:
        if hosts := scheduler.hosts(environ):
            return hosts, f"the {scheduler.name} job"
    return [], ""


def remarks(environ: Environ) -> list[str]:
    return [remark for each in SCHEDULERS if (remark := each.remark(environ))]


def this_task(environ: Environ) -> Task | None:
    """A rank of ours has its task's variables, or ones like them, but what it starts is no task."""
    try:
        of_srun = None if enclosing_job(environ) else slurm.task(environ)
        # mpirun starts its daemons with srun, so its tasks carry Slurm's variables too, with the wrong values.
        if not (found := mpi.launcher(environ)):
            return of_srun
        flavour, names = found
        if flavour == "pals" and of_srun:  # srun --mpi=cray_shasta sets some of them
            return of_srun
        inherited = slurm.script_environ(environ) or {}
        if all(inherited.get(name) == environ.get(name) for name in (names.rank, *names.launch, "PMI_FD")):
            return None  # they are those of the task that submitted this job
        return mpi.task(environ, job_ids(environ))
    except (KeyError, ValueError, IndexError) as error:
        raise MusterError(
            f"the variables of srun or mpirun are incomplete here ({error}). Pass all of them on, "
            "or give --backend local to run on this host alone."
        ) from None


def job_marks(job_id: str, environ: Environ) -> dict[str, str]:
    """The variables by which the processes of a muster job are known."""
    return {"MUSTER_JOB_ID": job_id, "MUSTER_SCHEDULER_JOB": _scheduler_job(environ)}


def enclosing_job(environ: Environ) -> str | None:
    """The muster job that a process belongs to. A job or step that a rank starts inherits the id, but is none of it."""
    is_same = environ.get("MUSTER_SCHEDULER_JOB", "") == _scheduler_job(environ)
    return environ.get("MUSTER_JOB_ID") if is_same else None


def _scheduler_job(environ: Environ) -> str:
    return " ".join(filter(None, [*job_ids(environ), slurm.step_id(environ)]))
