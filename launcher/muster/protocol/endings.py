"""Why an attempt or a job ended, as data. Decisions go by the enums; frontend/verdict.py makes the words."""

from dataclasses import field
from enum import Enum

from muster.errors import MusterError
from muster.system.dataclass import dataclass

# These and the messages are not frozen: that would take longer to define, which every launch pays.


class FailureKind(Enum):
    """Records hold these values, and docs/reference.md lists them."""

    # Of a rank. Its agent decides.
    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    NOT_STARTED = "not_started"
    FORK_SERVER_DIED = "fork_server_died"
    RAY_DRIVER = "ray_driver"
    PEER_GONE = "peer_gone"
    PEER_TIMEOUT = "peer_timeout"
    PEER_SENT_MORE = "peer_sent_more"  # than the rank's own tensor holds
    HARDWARE = "hardware"
    # Of ranks that are still alive. The coordinator decides, from their stacks.
    NEVER_ARRIVED = "never_arrived"
    MISMATCH = "mismatch"
    HANG = "hang"
    MPI_FINALIZE = "mpi_finalize"
    # Of a node. Whoever misses it decides.
    NODE_LOST = "node_lost"
    NODE_SILENT = "node_silent"
    NODE_UNREACHED = "node_unreached"
    NODE_NOT_READY = "node_not_ready"
    NODE_UNHEALTHY = "node_unhealthy"  # by NVML, or by its InfiniBand ports
    HEALTH_CHECK = "health_check"  # the site's own has failed
    UNKILLABLE = "unkillable"
    # Of the launch as a whole.
    RENDEZVOUS = "rendezvous"
    ERROR = "error"


@dataclass
class Failure:
    kind: FailureKind
    host: str
    rank: int | None = None
    code: int = 1  # negative for a signal
    summary: str = ""  # the exception; of a node, what was seen of it, or the error's message
    traceback: str = ""  # or the stack at a crash
    stderr_tail: str = ""
    evidence: str = ""  # what the node knows: the memory limit, how full /dev/shm is
    local_world_size: int = 0  # with `nnodes`, the layout in which the rank ran
    nnodes: int = 0
    transport: str | None = None  # of a node that the driver missed: ssh, srun, mpirun or Ray

    @property
    def is_consequence(self) -> bool:
        """Whether the rank failed only for want of another, or through another's doing."""
        return self.kind in (FailureKind.PEER_GONE, FailureKind.PEER_TIMEOUT, FailureKind.PEER_SENT_MORE)

    @property
    def is_failed_check(self) -> bool:
        return self.kind in (FailureKind.NODE_UNHEALTHY, FailureKind.HEALTH_CHECK)

    @property
    def is_node_loss(self) -> bool:
        return self.kind in (FailureKind.NODE_LOST, FailureKind.NODE_SILENT)


class RankState(Enum):
    RUNNING = "running"  # only then are there frames
    NOT_STARTED = "not_started"
    EXITING = "exiting"
    EXITED = "exited"
    STOPPED = "stopped"
    NO_HANDLER = "no_handler"
    UNRESPONSIVE = "unresponsive"
    IN_MPI_FINALIZE = "in_mpi_finalize"
    NODE_SILENT = "node_silent"


@dataclass
class Call:
    """A collective that a rank has called, as torch's flight recorder has it."""

    number: int  # in its group, from 1; a send or a receive has 0
    name: str
    size: int  # in elements, where all ranks must give the same; else 0
    dtype: str
    line: str
    at: float  # the time of day of the call
    is_done: bool


@dataclass
class Stack:
    """Where a rank is."""

    host: str
    rank: int | None  # None stands for all of a node that did not answer
    state: RankState
    frames: list[str] = field(default_factory=list)  # of the main thread, innermost last
    native: str = ""  # the frames beneath those, from py-spy
    code: int = 0  # if it has exited
    program: str = ""  # what runs there, if it has no handler
    waits_in: str = ""  # a collective that is long unfinished. Under NCCL the frames do not show that
    workers: list[list[str]] = field(
        default_factory=list
    )  # the frames of the busy DataLoader workers that it waits for
    exception: str = ""  # the traceback of one that has not ended the rank
    calls: dict[str, list[Call]] = field(default_factory=dict)  # the latest, by group; only for a diagnosis


@dataclass
class Members:
    """Ranks and their hosts, folded as in `0-1,3` and `gpu[01-04]`, so that thousands take no more room than two."""

    ranks: str | None
    hosts: str


@dataclass
class FailureGroup:
    """Failures that are alike, with the first as their example."""

    example: Failure
    members: Members


@dataclass
class StackGroup:
    example: Stack
    members: Members


class Reason(Enum):
    SUCCEEDED = "succeeded"
    RANK_FAILED = "rank_failed"
    HUNG = "hung"
    NODE_LOST = "node_lost"
    NODE_JOINED = "node_joined"  # ends an attempt, and never a job
    SOURCE_SAVED = "source_saved"  # ends a run of --watch, and never the job
    SWEPT = "swept"  # every run of --each has ended; the code is that of the first failure
    COORDINATOR_LOST = "coordinator_lost"
    ERROR = "error"  # the job could not start, or go on; the failure's kind says why
    SIGNALLED = "signalled"
    STOP_COMMAND = "stop_command"
    OUTPUT_CLOSED = "output_closed"


@dataclass
class Outcome:
    """How an attempt, a job, or one node's part in it, has ended."""

    reason: Reason
    code: int
    failures: list[FailureGroup] = field(default_factory=list)  # the root cause comes first
    stacks: list[StackGroup] = field(default_factory=list)
    restarts: int = 0
    signal: int | None = None  # if SIGNALLED
    host: str | None = None  # the remote one that was SIGNALLED, or the one that JOINED
    seconds: float = 0  # for how long it HUNG
    node: str | None = None  # set by the driver, where this is one node's own ending
    other_nodes: list["Outcome"] = field(default_factory=list)  # the same, of any others
    notes: list[str] = field(default_factory=list)  # what Ray knows about it
    faults: list[Failure] = field(default_factory=list)  # what the nodes' checks found afterwards
    is_repeated: bool = False  # the job ends because further restarts would only meet the same exception
    blamed: list[str] = field(default_factory=list)  # the hosts that evidence has spoken against, in the whole job

    @classmethod
    def of(cls, reason: Reason, failure: Failure) -> "Outcome":
        """The ending that one failure of a node, or of the launch, makes."""
        return cls(reason, failure.code, [FailureGroup(failure, Members(None, failure.host))])

    @classmethod
    def of_error(cls, error: MusterError, host: str, kind: FailureKind = FailureKind.ERROR) -> "Outcome":
        return cls.of(Reason.ERROR, Failure(kind, host, code=error.code, summary=str(error)))

    @property
    def failure(self) -> Failure | None:
        """The root cause."""
        return self.failures[0].example if self.failures else None

    @property
    def was_stopped(self) -> bool:
        """On someone's request, and not by a failure."""
        return self.reason in (Reason.SIGNALLED, Reason.STOP_COMMAND, Reason.OUTPUT_CLOSED)

    @property
    def lost_a_node(self) -> bool:
        return any(group.example.is_node_loss for each in (self, *self.other_nodes) for group in each.failures)
