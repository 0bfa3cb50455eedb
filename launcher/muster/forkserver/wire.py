"""The messages between an agent, its fork server and its ranks, and how they travel.

A `slot` is a rank's index among those of one agent.
"""

from __future__ import annotations

import marshal
import socket
from collections.abc import Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import dataclass as message
    from typing import Any
else:

    def message(kind):
        """As `dataclass`, whose import would slow the start of every job that preloads nothing."""
        kind.__match_args__ = names = tuple(kind.__annotations__)

        def __init__(self, *values, **named):
            vars(self).update(zip(names, values, strict=False), **named)

        kind.__init__ = __init__
        _KINDS[kind.__name__] = kind
        return kind


_KINDS: dict[str, Any] = {}
_MARSHAL_VERSION = 4  # the two ends may be different Pythons; all of them read this version
MAX_REPORT = 1 << 17
# How closely to inspect a rank. Each gives the count of its collectives. TIMING also has the GPU time them from now
# on; CALLS adds the latest; PACE does both; DIAGNOSIS adds their lines, and any exception that the rank holds.
COUNT, TIMING, CALLS, PACE, DIAGNOSIS = range(5)
# What a debugger wants of the terminal.
TURN, LINE, NOTHING = "turn", "line", "nothing"


# From the agent to the server.


@message
class Configure:
    """Comes with the socket on which ranks send their reports."""

    kind: str  # script, module or program
    target: str
    cold: bool
    preload: list[str]
    denied: dict[str, str]  # imports to leave to the ranks, each with the reason
    late_variables: list[str]  # those that a rank gets only when it starts
    checks_mpi: bool
    task_per_rank: bool
    signals: list[int]  # those that stop the job, or are passed on
    ignored: list[int]  # signals that a scheduler sends to every process, and that the ranks are to survive
    cpus: list[int]  # of the first rank, if ranks are bound: libraries count their CPUs as they load


@message
class Spawn:
    """Comes with the rank's stdin, stdout and stderr, and the file for its stacks."""

    slot: int
    argv: list[str]
    variables: dict[str, str]
    cpus: list[int]
    open_files: tuple[int, int]
    litter: list[str]  # to remove when the attempt is over
    wrapper: list[str]  # a profiler or a debugger to run the rank under


@message
class Signal:
    number: int
    from_outside: bool  # the ranks may have had it already


@message
class Stop:
    """Signal the ranks, end what they leave behind, and answer with Empty."""

    number: int
    from_outside: bool
    spared: list[int]  # slots


@message
class Kill:
    """As Stop, but at once."""


@message
class Lease:
    """Kill the ranks at this time of the monotonic clock, unless a later Lease has come. None is never."""

    until: float | None


@message
class Rescan:
    """The user's files have changed. The answer is Scanned, and then Rescanned."""

    denied: dict[str, str]


Order = Configure | Rescan | Spawn | Signal | Stop | Kill | Lease


# From the server to the agent, while it prepares.


@message
class Scanned:
    imports: list[str]
    sources: dict[str, int]  # the user's files, with the stamps of their texts
    torch: str  # its version, if that is known


@message
class Ready:
    preloaded: list[str]
    note: str  # for the user: what is not preloaded, and why
    files: dict[str, int]  # all that was loaded and the folders that it came from, with their times of change


@message
class Rescanned:
    holds: bool  # what is preloaded is still what the script needs


@message
class Rejected:
    """This import cannot be preloaded. The server then ends."""

    module: str
    reason: str
    until_changed: list[str]  # with these files as they are it will happen again; none if it may not


# From the server to the agent, while ranks run.


@message
class Started:
    slot: int
    pid: int


@message
class NotStarted:
    slot: int
    code: int
    reason: str


@message
class Exited:
    slot: int
    code: int  # negative for a signal
    cpu_seconds: float
    peak_bytes: int


@message
class LeaseExpired:
    """The server has killed the ranks. News of their exits follows."""


@message
class Empty:
    """No process of the attempt is left."""


@message
class ServerDied:
    """The agent's client says this on the server's behalf. The ranks are dead too."""

    code: int
    output: str


# From a rank to the agent.


@message
class Raised:
    """The rank is about to exit with this code."""

    slot: int
    code: int
    summary: str
    traceback: str


@message
class Verdict:
    """A rank that runs muster's own code has failed, and `text` is the whole account."""

    slot: int
    code: int
    text: str


@message
class InMpiFinalize:
    slot: int
    inside: bool


@message
class NotPreloaded:
    """The rank imports a package for itself after all."""

    package: str
    reason: str


@message
class Denied:
    """A preloaded package is wrong for the rank, which can neither drop it nor exec. The rank then fails."""

    package: str
    reason: str


@message
class Meeting:
    """The rank has called init_process_group."""

    slot: int
    world_size: str


@message
class Listening:
    """Comes with the socket on which the rank takes Inspect and Typed. The agent's client puts it in `fd`."""

    slot: int
    fd: int


@message
class Inspected:
    slot: int
    depth: int
    done: int  # collectives
    has_groups: bool
    calls: dict[str, list[tuple[Any, ...]]]
    waited: float | None  # the share of its time that the GPU spends in collectives
    is_doomed: bool  # a collective is overdue, and NCCL's watchdog is going to abort the process
    exception: str
    cost: float  # of this answer, in CPU seconds


@message
class Prompt:
    slot: int
    wanted: str


# From the agent to a rank.


@message
class Inspect:
    depth: int


@message
class Typed:
    """The answer to a Prompt. None gives the turn to a rank that is to read its own stdin."""

    line: str | None


Report = Raised | Verdict | InMpiFinalize | Meeting | Listening | Inspected | Prompt
Event = Started | NotStarted | Exited | LeaseExpired | Empty | ServerDied | Report
Message = Order | Inspect | Typed | Scanned | Rescanned | Ready | Rejected | NotPreloaded | Denied | Event


def pack(message: Message) -> bytes:
    return marshal.dumps((type(message).__name__, vars(message)), _MARSHAL_VERSION)


def unpack(data: bytes) -> Message:
    name, fields = marshal.loads(data)
    message: Message = _KINDS[name](**fields)
    return message


def send(link: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    body = pack(message)
    socket.send_fds(link, [len(body).to_bytes(4, "big")], fds)
    link.sendall(body)


def receive(link: socket.socket) -> tuple[Message, list[int]]:
    """The next message and its descriptors. Raises EOFError when the other end is gone."""
    try:
        head, fds, _, _ = socket.recv_fds(link, 4, 8)
        if not head:
            raise EOFError
        body = bytearray()
        while missing := int.from_bytes(head, "big") - len(body):
            if not (piece := link.recv(missing)):
                raise EOFError
            body += piece
    except ConnectionError:
        raise EOFError from None
    return unpack(bytes(body)), fds
