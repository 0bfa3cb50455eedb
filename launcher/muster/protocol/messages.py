"""All that frontends, agents and the coordinator say to each other, as JSON lines.

None of these holds a command line, an environment or a secret.
"""

import json
import types
from dataclasses import dataclass, field, is_dataclass
from typing import Any, get_args, get_origin

from muster.job.plan import Placement

# Not frozen: that would double the time to define them, which every launch pays.


@dataclass
class Failure:
    """A rank that failed. A node that was lost has no rank."""

    host: str
    rank: int | None
    code: int  # negative for a signal
    summary: str = ""  # the exception
    detail: str = ""  # the traceback, or the stack at a crash
    last_words: str = ""  # the end of its stderr
    evidence: str = ""  # what the node knows: the memory limit, how full /dev/shm is


@dataclass
class Stack:
    host: str
    rank: int
    frames: list[str]  # of the main thread, innermost last
    state: str = ""  # why there are none: "exited with code 0"
    native: str = ""  # the frames beneath those, from py-spy


@dataclass
class Usage:
    rank: int
    code: int
    cpu_seconds: float
    peak_bytes: int


# From an agent to the coordinator.


@dataclass
class Join:
    token: str  # tells a node that has dialled itself
    host: str
    index: int | None  # None takes the next place
    slots: int
    least: int
    most: int
    role: str = "default"
    reached: str = ""  # the coordinator's address, as this node reached it
    shares_node: bool = False  # one agent of several on its node


@dataclass
class Prepared:
    spans: dict[str, list[float]]  # when each stage began and ended, in seconds from the agent's start
    problem: str = ""
    code: int = 0


@dataclass
class Failed:
    attempt: int
    failure: Failure


@dataclass
class Done:
    """All the node's ranks have exited with 0."""

    attempt: int


@dataclass
class Rewind:
    """The warm start was wrong for a rank. Start again, at no cost in restarts."""

    attempt: int
    modules: list[str] = field(default_factory=list)  # to leave out, on every node
    reason: str = ""


@dataclass
class Stopped:
    """No process of the attempt is left on the node."""

    attempt: int
    usage: list[Usage]


@dataclass
class Heartbeat:
    progress: bool = False


@dataclass
class Stacks:
    stacks: list[Stack]
    building: bool = False


# Requests, from a frontend by way of its agent.


@dataclass
class Halt:
    signal: int
    code: int
    text: str = ""
    from_outside: bool = False  # the ranks may have had the signal already


@dataclass
class Pass:
    """Pass a signal on to the ranks, and carry on."""

    signal: int


@dataclass
class Input:
    data: str  # base64; empty at the end


@dataclass
class WantInput:
    pass


@dataclass
class AskStacks:
    native: bool = False


# From the coordinator to the agents, and on to their frontends.


@dataclass
class Start:
    placement: Placement


@dataclass
class Stop:
    signal: int
    from_outside: bool = False
    spare: list[int] = field(default_factory=list)  # ranks that are already on their way out


@dataclass
class Notice:
    text: str
    host: str = ""  # set where it is true of one node; equal ones are shown once


@dataclass
class Node:
    host: str
    ranks: list[int]
    spans: dict[str, list[float]]


@dataclass
class Planned:
    attempt: int
    master: str
    nodes: list[Node]


@dataclass
class Ended:
    """An attempt is over."""

    attempt: int
    cause: str
    usage: list[Usage]


@dataclass
class Finished:
    code: int
    text: str = ""
    restarts: int = 0
    node_lost: bool = False
    halted_by: int = 0  # a signal
    rank: int | None = None  # whose failure was the cause
    host: str = ""  # set where one node ends by itself, and not by the coordinator's word


# Between a driver and its agents.


@dataclass
class CoordinatorAddress:
    """Where node 0 listens."""

    addresses: list[str]
    port: int


Message = (
    Join | Prepared | Failed | Done | Rewind | Stopped | Heartbeat | Stacks
    | Halt | Pass | Input | WantInput | AskStacks
    | Start | Stop | Notice | Planned | Ended | Finished | CoordinatorAddress
)  # fmt: skip
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, message], default=vars, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything but a well-formed message."""
    try:
        name, fields = json.loads(line)
        message: Message = build(_KINDS[name], fields)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a message: {error!r:.100}") from None
    return message


def build(kind: Any, value: Any) -> Any:
    """`value`, fresh from JSON, as a `kind`. Raises TypeError or KeyError if it is none."""
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    if isinstance(kind, types.UnionType):
        return None if value is None else build(get_args(kind)[0], value)
    if get_origin(kind) is list and type(value) is list:
        (item_kind,) = get_args(kind)
        return [build(item_kind, item) for item in value]
    if get_origin(kind) is dict and type(value) is dict:
        return {key: build(get_args(kind)[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and type(value) is dict:
        return kind(**{key: build(kind.__annotations__[key], item) for key, item in value.items()})
    raise TypeError(f"{value!r:.50} is no {kind}")
