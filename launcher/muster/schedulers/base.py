"""What muster needs to know of a scheduler, and of a task that a launcher has started."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from muster.job.hosts import Host
from muster.system import files

Environ = Mapping[str, str]


def environ_of(pid: int) -> dict[str, str]:
    """The variables with which a process began; none if it is hidden or gone."""
    entries = files.read(f"/proc/{pid}/environ", 1 << 22).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries if entry)


class Scheduler(NamedTuple):
    """One row of the table. It goes by the job's variables, since containers lack a scheduler's commands."""

    name: str
    job_id: Callable[[Environ], str | None]  # None outside a job of this scheduler
    hosts: Callable[[Environ], list[Host]]  # with the tasks that were asked for on each as its slots
    signals_everyone: bool  # every process of the job, and not only the first
    remark: Callable[[Environ], str | None] = lambda _: None  # on the hosts, if one was left out


class Ticket(NamedTuple):
    """What finds a job in its scheduler's queue. Records hold it."""

    scheduler: str
    job: str  # as the scheduler prints it: 10_0 for a task of an array
    cluster: str | None = None  # Slurm's name for it, or the address of Ray's dashboard
    name: str | None = None  # the job's name in Slurm
    requeues: int = -1  # before this start of the job; -1 at its submission

    @property
    def array(self) -> str | None:
        """The id of the array of which it is a task."""
        return self.job.partition("_")[0] if self.job.replace("_", "", 1).isdigit() and "_" in self.job else None

    def is_of(self, other: "Ticket") -> bool:
        """Whether both are of one job."""
        is_same_cluster = self.cluster == other.cluster or None in (self.cluster, other.cluster)
        return (self.scheduler, self.job) == (other.scheduler, other.job) and is_same_cluster


class Task(NamedTuple):
    """Who this process is, if srun or mpirun started it."""

    launcher: str  # srun, or a flavour of MPI
    rank: int
    world_size: int | None  # PALS may not say
    local_rank: int
    local_world_size: int
    key: str  # tells this launch from any other
    shares_node: bool  # some node is known to have several tasks
    nodes: Sequence[str] = ()  # only srun says
