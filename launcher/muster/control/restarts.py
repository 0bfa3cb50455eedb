"""The one place that decides whether a job goes on after an ending, and when. The coordinator and the driver ask it."""

from enum import Enum, auto
from typing import NamedTuple

from muster.control.frames import frames_in
from muster.forkserver.flight_recorder import own_line
from muster.job.spec import NodeRange, Supervision
from muster.protocol.endings import FailureKind, Outcome, Reason

FAILURES = (Reason.RANK_FAILED, Reason.HUNG, Reason.NODE_LOST, Reason.COORDINATOR_LOST)
NOBODYS_FAULT = (Reason.NODE_JOINED,)
REPEATS = 3
_EARLY = 60.0  # an attempt that fails sooner has the next one wait
_LONG = 600.0  # one that runs this long is taken to have got further, unless its step is the very same


class Decision(Enum):
    END = auto()
    RESTART = auto()
    RESTART_FREE = auto()  # it does not count against --max-restarts


def decide(
    outcome: Outcome, supervision: Supervision, nnodes: NodeRange, nodes_left: float, sheds_node: bool = False
) -> Decision:
    """`nodes_left` is how many nodes the next attempt could have: infinity, where new ones may come.

    `sheds_node` says that a node was at fault, and that the job can go on without it.
    """
    if nodes_left < nnodes.min:
        return Decision.END
    if outcome.reason in NOBODYS_FAULT or (outcome.reason is Reason.NODE_LOST and (nnodes.is_elastic or sheds_node)):
        return Decision.RESTART_FREE
    if outcome.reason not in FAILURES or outcome.code in supervision.no_restart_on:
        return Decision.END
    if sheds_node:
        return Decision.RESTART_FREE
    has_restarts = outcome.restarts < supervision.max_restarts
    return Decision.RESTART if has_restarts and not outcome.is_repeated else Decision.END


class Reach(NamedTuple):
    """How far an attempt has come."""

    seconds: float
    step: int | None
    collectives: int


class Setbacks:
    """Remembers the failures that have cost a restart."""

    def __init__(self) -> None:
        self._exception: tuple[str, str] | None = None
        self._reaches: list[Reach] = []  # of the attempts in a row that this exception has ended
        self._quick_failures = 0

    def note(self, outcome: Outcome, reach: Reach) -> None:
        exception = _exception_of(outcome)
        earlier = self._reaches[1 - REPEATS :] if exception and exception == self._exception else []
        self._exception, self._reaches = exception, [*earlier, reach]
        self._quick_failures = self._quick_failures + 1 if reach.seconds < _EARLY else 1

    @property
    def is_repeated(self) -> bool:
        """Whether the same exception has come at the same line for the third time, with no progress in between."""
        if len(self._reaches) < REPEATS:
            return False
        first, second, third = self._reaches
        # Collectives count from a checkpoint, so fewer may well be further. A bad batch gives just as many again.
        is_stuck = third.step is not None or third.collectives == second.collectives
        return is_stuck and not _is_further(second, first) and not _is_further(third, second)

    def backoff(self, limit: float) -> float:
        """None before the first restart; then 1 s, 2 s, 4 s..."""
        return 0 if self._quick_failures < 2 else min(2.0 ** min(self._quick_failures - 2, 30), limit)


def _exception_of(outcome: Outcome) -> tuple[str, str] | None:
    """Its type and its line. The message may well differ each time, and so may the rank."""
    root = outcome.failure
    if not root or root.kind is not FailureKind.EXCEPTION:
        return None
    places = [frame.rpartition(" in ")[0] for frame in frames_in(root.traceback)]
    return root.summary.partition(":")[0], own_line(reversed(places))


def _is_further(reach: Reach, before: Reach) -> bool:
    if reach.step is None:
        return reach.collectives > before.collectives or reach.seconds > _LONG
    return before.step is None or reach.step > before.step or (reach.step < before.step and reach.seconds > _LONG)
