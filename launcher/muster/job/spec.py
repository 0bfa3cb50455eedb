"""The JobSpec: all that the user asked for, whichever command they typed."""

import os
import signal
import sys
import zlib
from dataclasses import dataclass, field
from typing import Literal

from muster.errors import MusterError, say
from muster.job.extensions import Extensions
from muster.job.hosts import Host
from muster.job.logs import LogOptions
from muster.job.ray import RayOptions

MAX_RANKS_PER_NODE = 4096
BACKENDS = ("auto", "local", "ssh", "pdsh", "slurm", "mpi", "ray")
Kind = Literal["script", "module", "program"]


def make_id(seed: bytes) -> str:
    """It begins with a letter, so that a scheduler's job number is never taken for the start of one."""
    return f"{zlib.crc32(seed) | 0xC0000000:08x}"


def _working_folder() -> str:
    """As the user typed it: where a link leads on this host, another may have nothing."""
    try:
        real, typed = os.getcwd(), os.environ.get("PWD", "")
    except FileNotFoundError:
        raise MusterError("the working folder no longer exists. Change to one that does.") from None
    return typed if os.path.isabs(typed) and os.path.realpath(typed) == real else real


@dataclass
class JobSpec:
    # What to run.
    command: list[str]  # the script, module or program, then its arguments
    kind: Kind = "script"
    python: str = sys.executable
    cwd: str = field(default_factory=_working_folder)
    env: dict[str, str] = field(default_factory=dict)  # set on every node, as written
    env_templates: dict[str, str] = field(default_factory=dict)  # $VAR is expanded on each node first
    setup: list[str] = field(default_factory=list)  # shell lines that run on each node before its agent
    wrapper: list[str] = field(default_factory=list)  # a command, such as a container, around each agent
    call: bytes = b""  # for muster.launch: the pickled function and its arguments
    name: str = ""
    id: str = field(default_factory=lambda: make_id(os.urandom(8)))

    # Whose variables and arguments the ranks get; "run" gives both peers' variables.
    dialect: Literal["run", "torchrun", "deepspeed"] = "run"
    run_id: str | None = None  # TORCHELASTIC_RUN_ID, and the key of a joined job
    role: str = "default"
    local_rank_flag: bool = False  # put --local_rank=N before the arguments
    virtual_local_rank: bool = False

    # Where to run it.
    backend: str = "auto"
    hosts: list[Host] = field(default_factory=list)
    nnodes: tuple[int, int] | None = None  # least and most; None is every node granted
    nproc: int | str | None = None  # a count, or gpu, xpu, cpu or auto
    cpus_per_node: int | None = None
    bind: str | None = None
    task_per_rank: bool | None = None  # None: when the script imports mpi4py
    ssh_args: list[str] = field(default_factory=list)
    launcher_args: list[str] = field(default_factory=list)  # for pdsh, srun or mpirun
    sbatch: list[str] = field(default_factory=list)  # for `muster submit`
    mpi_flavour: str | None = None  # one of mpi.FLAVOURS; None asks mpirun
    ray: RayOptions = field(default_factory=RayOptions)

    # How the nodes meet. With node_rank or endpoint, the user starts muster on each node.
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    endpoint: tuple[str, int] | None = None  # nodes take ranks as they come; the store gets another port
    is_host: bool | None = None  # None: the node that owns the endpoint's address coordinates
    local_addr: str | None = None  # with an endpoint, the MASTER_ADDR to announce if this node is first
    interface: str | None = None
    join_timeout: float | None = None  # None: 60 s where a launcher starts the nodes, else 600 s
    last_call: float = 5.0  # how long an elastic job with enough nodes waits for more

    # Supervision.
    max_restarts: int = 0
    no_restart_on: list[int] = field(default_factory=list)
    grace: float = 30.0
    hang_timeout: float | None = None
    stop_signals: list[int] = field(
        default_factory=lambda: [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]
    )
    requeue_on: int | None = None

    # Preparation.
    cold: bool = False
    preload: list[str] = field(default_factory=list)
    extensions: Extensions = field(default_factory=Extensions)

    # Input and output.
    label: bool = False
    stdin_rank: int = 0
    logs: LogOptions = field(default_factory=LogOptions)
    quiet: bool = False  # muster speaks only of failures
    record: bool = True  # muster's own errands, such as doctor, keep no record
    stands_for: "JobSpec | None" = None  # the user's job, which the record names, where this one wraps it
    sources: dict[str, str] = field(default_factory=dict)  # where each setting came from, for --dry-run

    @property
    def elastic(self) -> bool:
        return self.nnodes is not None and self.nnodes[0] < self.nnodes[1]

    @property
    def python_command(self) -> list[str]:
        """What each rank behaves as."""
        python = {"script": [self.python, "-u"], "module": [self.python, "-u", "-m"], "program": []}
        return python[self.kind] + self.command

    def slots_on(self, host: Host | None) -> int | None:
        """How many ranks the host gets, where that takes no counting of its devices."""
        if isinstance(self.nproc, int):
            return self.nproc
        return len(host.devices or ()) or host.slots if host and not self.nproc else None

    def mention(self, text: str) -> None:
        if not self.quiet:
            say(text)
