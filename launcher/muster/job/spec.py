"""The JobSpec: all that the user asked for, whichever command they typed. What muster makes of it is a Launch.

A field is named after its option.
"""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Literal, NamedTuple

from muster.errors import MusterError
from muster.job.dialect import RUN, Dialect
from muster.job.extensions import Extensions
from muster.job.hosts import Host
from muster.job.logs import LogOptions
from muster.system.dataclass import dataclass

MAX_RANKS_PER_NODE = 4096
ENDPOINT_PORT = 29400
BACKENDS = ("auto", "local", "ssh", "pdsh", "slurm", "mpi", "ray")
Kind = Literal["script", "module", "program"]


class NodeRange(NamedTuple):
    min: int
    max: int

    @property
    def is_elastic(self) -> bool:
        return self.min < self.max

    def __str__(self) -> str:
        return f"{self.min}:{self.max}" if self.is_elastic else str(self.max)


ONE_NODE = NodeRange(1, 1)


def _working_folder() -> str:
    """As the user typed it: where a link leads on this host, another may have nothing."""
    try:
        real, typed = os.getcwd(), os.environ.get("PWD", "")
    except FileNotFoundError:
        raise MusterError("the working folder no longer exists. Change to one that does.") from None
    return typed if os.path.isabs(typed) and os.path.realpath(typed) == real else real


@dataclass(frozen=True)
class Program:
    """What each rank runs."""

    command: Sequence[str]  # the script, module or program, then its arguments
    kind: Kind = "script"
    python: str = sys.executable
    cwd: str = field(default_factory=_working_folder)
    call: bytes = b""  # for muster.launch: the pickled function and its arguments
    call_name: str = ""  # and which function that is
    flags: Sequence[str] = ()  # Python's own, such as -O

    @property
    def target(self) -> str:
        return self.command[0]

    @property
    def python_command(self) -> list[str]:
        """What each rank behaves as."""
        python = [self.python, *self.flags, "-u"]
        return [*{"script": python, "module": [*python, "-m"], "program": []}[self.kind], *self.command]


@dataclass(frozen=True)
class Environment:
    """What surrounds the program on each node."""

    env: Mapping[str, str] = field(default_factory=dict)  # set as written
    env_templates: Mapping[str, str] = field(default_factory=dict)  # $VAR is expanded on each node first
    setup: Sequence[str] = ()  # shell lines that run on each node before its ranks
    wrapper: Sequence[str] = ()  # a command, such as a container, around each agent
    live_code: bool = False  # the source is not frozen at the command


@dataclass(frozen=True)
class Resources:
    """Where to run, and on how much."""

    backend: str = "auto"
    hosts: Sequence[Host] = ()
    nnodes: NodeRange | None = None  # None is every node that is granted
    nproc_per_node: int | str | None = None  # a count, or gpu, xpu, cpu or auto
    cpus_per_node: int | None = None
    spares: int = 0  # nodes that stand by, on top of `nnodes`

    @property
    def all_nodes(self) -> NodeRange | None:
        """With the spares."""
        return self.nnodes and NodeRange(self.nnodes.min + self.spares, self.nnodes.max + self.spares)

    @property
    def size_options(self) -> str:
        """What a message calls `all_nodes`."""
        return "--nnodes with --spares" if self.spares else "--nnodes"

    @property
    def names_a_backend(self) -> bool:
        """One that starts the nodes, that is."""
        return self.backend not in ("auto", "local")


@dataclass(frozen=True)
class LauncherOptions:
    """For the programs that start the nodes."""

    ssh_args: Sequence[str] = ()
    launcher_args: Sequence[str] = ()  # for pdsh, srun or mpirun
    sbatch: Sequence[str] = ()  # for `muster submit`
    mpi_flavour: str | None = None  # None asks mpirun


@dataclass(frozen=True)
class RayOptions:
    address: str | None = None
    namespace: str | None = None  # of the groups in `clean_groups`
    driver: bool = False  # the program drives Ray itself, and runs once
    clean_groups: Sequence[str] = ()


@dataclass(frozen=True)
class RendezvousOptions:
    """How the nodes find each other. With a node rank or an endpoint, the user starts muster on each node."""

    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    rdzv_endpoint: tuple[str, int] | None = None  # nodes take ranks as they come; the store gets another port
    rdzv_id: str | None = None  # TORCHELASTIC_RUN_ID, and the key of a joined job
    node_order: int | None = None  # torchrun's --node-rank beside an endpoint, where it only orders the nodes
    is_host: bool | None = None  # None: the node that owns the endpoint's address coordinates
    local_addr: str | None = None  # with an endpoint, the MASTER_ADDR to announce if this node is first
    interface: str | None = None
    join_timeout: float | None = None
    last_call_timeout: float = 5.0  # how long an elastic job with enough nodes waits for more


@dataclass(frozen=True)
class RankOptions:
    role: str = "default"
    virtual_local_rank: bool = False
    bind: str | None = None
    task_per_rank: bool | None = None  # None: when the script imports mpi4py
    rank_wrapper: Sequence[str] = ()
    wrapped_ranks: Sequence[range] = ()  # with none, all

    def wrapper_of(self, rank: int) -> list[str]:
        is_wrapped = not self.wrapped_ranks or any(rank in ranks for ranks in self.wrapped_ranks)
        return [word.replace("{rank}", str(rank)) for word in self.rank_wrapper] if is_wrapped else []


@dataclass(frozen=True)
class Supervision:
    max_restarts: int = 0
    no_restart_on: Sequence[int] = ()
    max_backoff: float = 60.0
    grace: float = 30.0
    hang_timeout: float | None = None
    progress: str | None = None  # a regular expression
    health_check: str | None = None  # a shell command
    health_timeout: float = 60.0
    stop_signals: Sequence[int] = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    requeue_on: int | None = None  # the signal that muster receives
    save_on: int | None = None  # the one that the ranks then get, if it is another
    max_requeues: int = 5  # for lost or blamed nodes


@dataclass(frozen=True)
class Runs:
    """What has the same agents run the program more than once."""

    each: Sequence[tuple[str, Sequence[str]]] = ()  # a name, and its values
    watch: bool = False

    @property
    def are_several(self) -> bool:
        return bool(self.each or self.watch)


@dataclass(frozen=True)
class WarmStart:
    cold: bool = False
    preload: Sequence[str] = ()


@dataclass(frozen=True)
class ConsoleOptions:
    label: bool = False
    stdin_rank: int = 0
    quiet: bool = False  # muster speaks only of failures


@dataclass(frozen=True)
class JobSpec:
    program: Program
    name: str = ""
    dialect: Dialect = RUN
    environment: Environment = field(default_factory=Environment)
    resources: Resources = field(default_factory=Resources)
    launcher: LauncherOptions = field(default_factory=LauncherOptions)
    ray: RayOptions = field(default_factory=RayOptions)
    rendezvous: RendezvousOptions = field(default_factory=RendezvousOptions)
    ranks: RankOptions = field(default_factory=RankOptions)
    supervision: Supervision = field(default_factory=Supervision)
    runs: Runs = field(default_factory=Runs)
    warm_start: WarmStart = field(default_factory=WarmStart)
    extensions: Extensions = field(default_factory=Extensions)
    console: ConsoleOptions = field(default_factory=ConsoleOptions)
    logs: LogOptions = field(default_factory=LogOptions)
    sources: Mapping[str, str] = field(default_factory=dict)  # where each setting came from; only ever shown

    # For the jobs that muster runs for purposes of its own.
    job_id: str | None = None  # where something must be marked with it before the job starts
    record: bool = True
    recorded_as: Program | None = None  # the user's program, where this job only wraps it

    def check_ranks(self, world_size: int) -> None:
        """That the options name only ranks that there are."""
        wrapped = max((ranks[-1] for ranks in self.ranks.wrapped_ranks), default=0)
        for option, rank in (("--stdin-rank is", self.console.stdin_rank), ("--wrapped-ranks has", wrapped)):
            if rank >= world_size:
                raise MusterError(f"{option} {rank}, but the ranks end at {world_size - 1}.")

    @property
    def names_other_nodes(self) -> bool:
        """Whether the user has said where else to run, so that muster is to start the nodes."""
        return bool(self.resources.hosts or self.resources.names_a_backend or self.ray.address)
