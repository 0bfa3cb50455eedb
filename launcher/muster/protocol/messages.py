"""All that frontends, agents and the coordinator say to each other, as JSON lines.

None of those on the channel holds a command line, an environment or a key.
"""

import json
import types
from collections.abc import Iterator
from dataclasses import field, is_dataclass
from enum import Enum, EnumMeta
from typing import Any, get_args, get_origin

from muster.job.plan import Assignment
from muster.protocol.endings import Failure, Outcome, Stack, StackGroup
from muster.system.dataclass import dataclass

_RANKS_PER_PAGE = 32  # the deepest stacks, with their workers and native frames, then still fit a message


# From an agent to the coordinator.


@dataclass
class Join:
    nonce: str  # tells a node that has dialled itself
    host: str
    node_rank: int | None  # None takes the next place
    nproc_per_node: int
    min_nodes: int
    max_nodes: int
    role: str = "default"
    reached: str = ""  # the coordinator's address, as this node reached it
    shares_node: bool = False  # one agent of several on its node
    node_order: int | None = None
    gpus: int = 0  # that the node was given, whether or not it is to use them
    address: str = ""  # the node's own, as the coordinator sees it


@dataclass
class Prepared:
    spans: dict[str, list[float]]  # when each stage began and ended, in seconds from the agent's start
    has_checks: bool = False  # whether Check has anything to do there
    torch: str = ""  # its version there, if that is known


@dataclass
class NotPrepared:
    failure: Failure


@dataclass
class Failed:
    attempt: int
    failure: Failure


@dataclass
class Done:
    """All the node's ranks have exited with 0."""

    attempt: int


@dataclass
class Finalizing:
    """All the node's ranks that are left are in MPI_Finalize."""

    attempt: int


@dataclass
class Meeting:
    """The first of the node's ranks has begun to form a process group of the whole job."""

    attempt: int


@dataclass
class LeftEarly:
    """The first of the node's ranks has exited with 0, without having come to such a group."""

    attempt: int
    rank: int


@dataclass
class Usage:
    rank: int
    code: int
    cpu_seconds: float
    peak_bytes: int


@dataclass
class Stopped:
    """No process of the attempt is left on the node."""

    attempt: int
    usage: list[Usage]
    step: int | None = None
    collectives: int = 0  # the most that a rank is known to have done


@dataclass
class Checked:
    fault: Failure | None = None


@dataclass
class Leaving:
    """The node is out of the job, but its ranks may run for `grace` more. Its connection ends when they have."""

    failure: Failure
    grace: float
    was_stopped: bool = False  # which is no evidence against it


@dataclass
class Heartbeat:
    """The coordinator sends each one back, which tells the agent that it was heard at that time."""

    sent_at: float = 0
    progress: bool = False
    step: int | None = None  # of --progress
    clock: float = 0  # in the answer: the coordinator's time of day


@dataclass
class Code:
    """Which code a node has frozen for itself. The coordinator answers with node 0's."""

    digest: str
    run: str = ""
    time: float = 0
    cwd: str = ""
    checksums: dict[str, int] = field(default_factory=dict)  # by file, where the digests differ


@dataclass
class Stacks:
    """One page of an answer to AskStacks."""

    stacks: list[Stack]
    building: bool = False
    is_last: bool = True

    @classmethod
    def pages(cls, stacks: list[Stack], building: bool = False) -> Iterator["Stacks"]:
        for at in range(0, len(stacks) or 1, _RANKS_PER_PAGE):
            yield cls(stacks[at : at + _RANKS_PER_PAGE], building, is_last=at + _RANKS_PER_PAGE >= len(stacks))


@dataclass
class Sample:
    """How one rank is doing. Times of day are by the coordinator's clock."""

    rank: int
    host: str
    at: float
    pid: int | None = None  # None if it does not run
    cpu_seconds: float = 0
    memory: int = 0
    gpu_percent: int | None = None
    gpu_memory: int | None = None
    collectives: int | None = None
    step: int | None = None
    idle: float = 0  # seconds since its last progress
    waiting: float = 0  # seconds for which a collective of its has been unfinished
    waited: float | None = None  # the share of its time that its GPU spends in collectives
    latest: dict[str, int] = field(default_factory=dict)  # the number of its last call, by group
    arrivals: dict[str, list[float]] = field(default_factory=dict)  # when it made that one, and those just before
    cost: float = 0  # what this sample took of the rank's CPU


@dataclass
class AskSamples:
    """A request, as those below."""

    token: str  # tells whose question an answer is to
    with_calls: bool
    asker: int = 0  # the agent that it came by


@dataclass
class Samples:
    """One page of a node's answer to AskSamples."""

    question: AskSamples
    world_size: int
    samples: list[Sample]

    @classmethod
    def pages(cls, question: AskSamples, world_size: int, samples: list[Sample]) -> Iterator["Samples"]:
        for at in range(0, len(samples) or 1, _RANKS_PER_PAGE):
            yield cls(question, world_size, samples[at : at + _RANKS_PER_PAGE])


# Requests, from a frontend by way of its agent. The coordinator passes all but the first on to the agents.


@dataclass
class StopJob:
    """End the job with this outcome, unless a failure came first."""

    outcome: Outcome
    signal: int  # for the ranks
    from_outside: bool = False  # they may have had it already


@dataclass
class Signal:
    """Pass a signal on to the ranks, and carry on."""

    number: int
    from_outside: bool = True  # else it is `muster signal`'s, which no rank can have had already


@dataclass
class Suspend:
    """Ctrl-Z: the ranks stop, and so does every timeout."""


@dataclass
class Resume:
    pass


@dataclass
class Input:
    data: str  # base64; empty at the end


@dataclass
class WantInput:
    pass


@dataclass
class WantStore:
    """A rank on another node than rank 0's is about to connect to the store."""


@dataclass
class Typed:
    """The answer to a Prompt."""

    rank: int
    line: str


@dataclass
class AskStacks:
    native: bool = False
    for_diagnosis: bool = False


@dataclass
class NextRun:
    """Begin this run of --each or --watch, after stopping the one before. Past the last, end the job with `code`."""

    number: int
    code: int = 0
    saved: list[str] = field(default_factory=list)  # some of the files that --watch has seen change


@dataclass
class Missed:
    """The driver has given up on a node, which the coordinator may never have heard of."""

    node_rank: int
    host: str


# From the coordinator to the agents.


@dataclass
class StartRanks:
    assignment: Assignment


@dataclass
class StopRanks:
    signal: int
    from_outside: bool = False
    spared: list[int] = field(default_factory=list)  # ranks that are already on their way out


@dataclass
class Check:
    """An attempt has failed, and its ranks are gone. Is the node sound?"""

    may_go_on: bool  # then it is also to run the site's check, and to wait for its GPUs' memory


@dataclass
class RunEnded:
    """The agents stay for the next. Each passes this on to its frontend, behind the last of the run's output."""

    outcome: Outcome


@dataclass
class JobEnded:
    outcome: Outcome


@dataclass
class NodeEnded:
    """One node's part is over, whatever becomes of the job."""

    outcome: Outcome


# For a frontend, to show or to record.


@dataclass
class Notice:
    text: str
    host: str | None = None  # where it is true of one node; equal ones are shown once
    is_warning: bool = False  # --quiet shows only these


@dataclass
class PlannedNode:
    host: str
    ranks: list[int]
    spans: dict[str, list[float]]
    node_rank: int | None = None  # that it joined with


@dataclass
class AttemptStarted:
    attempt: int
    master: str
    nodes: list[PlannedNode]


@dataclass
class AttemptEnded:
    attempt: int
    outcome: Outcome
    usage: list[Usage]
    step: int | None = None  # the last that --progress has seen


@dataclass
class Step:
    """The running attempt has come to this step of --progress."""

    number: int


@dataclass
class Restarting:
    """The job goes on after this ending. Its `restarts` count the one that begins now."""

    outcome: Outcome
    max_restarts: int
    is_free: bool
    delay: float = 0
    shed: list[str] = field(default_factory=list)  # blamed hosts that get no more ranks
    has_spare: bool = False  # for each node that the job has lost or shed


@dataclass
class Prompt:
    """A rank is in a debugger. `wanted` is one of TURN, LINE and NOTHING of forkserver/wire.py."""

    rank: int
    wanted: str


@dataclass
class Signalled:
    """The answer to `muster signal`."""

    ranks: int


@dataclass
class Silent:
    """The job has shown no progress for long, and is left running."""

    seconds: float
    stacks: list[StackGroup]


@dataclass
class Secrets:
    """Values that only the node knows, for the record to leave out. They never go on the channel."""

    secrets: list[str]


@dataclass
class DebugLine:
    text: str


# Between a driver and its agents.


@dataclass
class CoordinatorAddress:
    addresses: list[str]
    port: int


@dataclass
class WantCode:
    """The frozen code is neither in the Launch nor in this node's store. A node with no stdin asks the coordinator."""

    piece: int


@dataclass
class CodePiece:
    data: str  # compressed, in base64


Message = (
    Join | Prepared | NotPrepared | Failed | Done | Finalizing | Stopped | Checked | Leaving | Heartbeat | Stacks
    | Meeting | LeftEarly | AskSamples | Samples
    | StopJob | Signal | Suspend | Resume | Input | WantInput | WantStore | Typed | AskStacks | NextRun | Missed
    | StartRanks | StopRanks | Check | RunEnded | JobEnded | NodeEnded
    | Notice | AttemptStarted | AttemptEnded | Step | Restarting | Prompt | Signalled | Silent | Secrets | DebugLine
    | CoordinatorAddress | Code | WantCode | CodePiece
)  # fmt: skip
Ending = JobEnded | NodeEnded
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


def is_routine(message: Message) -> bool:
    """The trace leaves these out."""
    return isinstance(message, (Heartbeat, DebugLine, Step, AskSamples, Samples, Typed, Code, CodePiece))


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, message], default=_plain, separators=(",", ":")).encode() + b"\n"


def _plain(thing: Any) -> Any:
    return thing.value if isinstance(thing, Enum) else vars(thing)


def decode(line: bytes) -> Message:
    """Raises ValueError for anything but a well-formed message."""
    try:
        name, fields = json.loads(line)
        message: Message = _build(_KINDS[name], fields)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a message: {error!r:.100}") from None
    return message


def _build(kind: Any, value: Any) -> Any:
    """`value`, fresh from JSON, as a `kind`. Raises TypeError, KeyError or ValueError if it is none."""
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    if kind == Outcome.__name__:  # in its own annotations, a class goes by its name
        kind = Outcome
    if isinstance(kind, EnumMeta):
        return kind(value)
    if isinstance(kind, types.UnionType):
        return None if value is None else _build(get_args(kind)[0], value)
    if get_origin(kind) is list and type(value) is list:
        (item_kind,) = get_args(kind)
        return [_build(item_kind, item) for item in value]
    if get_origin(kind) is dict and type(value) is dict:
        return {key: _build(get_args(kind)[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and type(value) is dict:
        return kind(**{key: _build(kind.__annotations__[key], item) for key, item in value.items()})
    raise TypeError(f"{value!r:.50} is no {kind}")
