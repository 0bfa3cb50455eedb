"""What differs, for a job and its ranks, between `muster run`, `muster torchrun` and `muster deepspeed`."""

from enum import Enum, auto
from typing import NamedTuple


class LogLayout(Enum):
    MUSTER = auto()  # DIR/<job id>/attempt_<n>/<rank>/
    TORCHRUN = auto()  # DIR/<run id>_<random>/attempt_<n>/<local rank>/, with an error file for each rank


class Dialect(NamedTuple):
    """No field has a default, so a new dialect has to answer every question."""

    name: str
    variables: frozenset[str]  # those of job/variables.py that its ranks get
    local_rank_flag: str | None  # goes before the script's arguments, with `=N`
    fills_in_macros: bool  # ${local_rank} in the script's arguments
    master_addr: str | None  # of nodes with fixed places; None must be given
    master_port: int | None  # of the same; None is a free one
    waits_as_node_0: bool  # --nnodes alone, with no node rank, starts node 0 of a joined job
    takes_every_node: bool  # of the allocation, unless --nnodes says otherwise
    log_layout: LogLayout
    shares_stdin: bool  # among the local ranks; torch.distributed.breakpoint counts on that
    detects_mpi: bool  # an import of mpi4py makes each rank an MPI task
    checks_mpi: bool  # a rank whose MPI world is not the job is stopped
    ranks_are_tasks: bool  # in a Slurm job, each gets the variables that a task of its own would have
    overrides_omp_threads: bool  # binding to cores sets OMP_NUM_THREADS even where the user has


_COMMON = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"})
_OF_TORCHRUN = frozenset(
    {
        *("LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
        *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
        *("TORCHELASTIC_USE_AGENT_STORE", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "OMP_NUM_THREADS"),
    }
)
_OF_DEEPSPEED = frozenset({"LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"})

RUN = Dialect(
    name="run",
    variables=_COMMON | _OF_TORCHRUN | _OF_DEEPSPEED,
    local_rank_flag=None,
    fills_in_macros=False,
    master_addr=None,
    master_port=None,
    waits_as_node_0=False,
    takes_every_node=True,
    log_layout=LogLayout.MUSTER,
    shares_stdin=False,
    detects_mpi=True,
    checks_mpi=True,
    ranks_are_tasks=True,
    overrides_omp_threads=False,
)
TORCHRUN = Dialect(
    name="torchrun",
    variables=_COMMON | _OF_TORCHRUN | {"TORCHELASTIC_SIGNALS_TO_HANDLE"},
    local_rank_flag=None,
    fills_in_macros=True,
    master_addr="127.0.0.1",
    master_port=29500,  # it may be the one port that is open
    waits_as_node_0=True,
    takes_every_node=False,
    log_layout=LogLayout.TORCHRUN,
    shares_stdin=True,
    detects_mpi=False,
    checks_mpi=False,  # under the real one, a script that makes worlds of one process runs
    ranks_are_tasks=False,  # under `srun torchrun`, scripts take the task's number for the node's
    overrides_omp_threads=False,
)
DEEPSPEED = Dialect(
    name="deepspeed",
    variables=_COMMON | _OF_DEEPSPEED,
    local_rank_flag="--local_rank",
    fills_in_macros=False,
    master_addr=None,
    master_port=29500,
    waits_as_node_0=False,
    takes_every_node=False,
    log_layout=LogLayout.MUSTER,
    shares_stdin=True,
    detects_mpi=True,
    checks_mpi=False,
    ranks_are_tasks=False,
    overrides_omp_threads=True,
)
# One process that is no rank, as `python` and `accelerate launch --cpu` start it.
PLAIN = RUN._replace(
    name="plain",
    variables=frozenset(),
    takes_every_node=False,
    detects_mpi=False,
    checks_mpi=False,
    ranks_are_tasks=False,
)
