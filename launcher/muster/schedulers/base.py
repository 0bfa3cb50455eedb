"""What muster needs to know of a scheduler, and of a task that a launcher has started."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from muster.job.hosts import Host

Environ = Mapping[str, str]


class Scheduler(NamedTuple):
    """One row of the table. It goes by the job's variables, since containers lack a scheduler's commands."""

    name: str
    job_id: Callable[[Environ], str | None]  # None outside a job of this scheduler
    hosts: Callable[[Environ], list[Host]]  # with the tasks that were asked for on each as its slots
    signals_everyone: bool  # every process of the job, and not only the first
    requeue: Callable[[Environ], None] | None
    remark: Callable[[Environ], str | None] = lambda _: None  # on the hosts, if one was left out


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
