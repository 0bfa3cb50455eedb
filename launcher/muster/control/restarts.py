"""The one place that decides whether a job goes on after an ending. The coordinator and the driver both ask it."""

from enum import Enum, auto

from muster.job.spec import NodeRange, Supervision
from muster.protocol.endings import Outcome, Reason

_FAILURES = (Reason.RANK_FAILED, Reason.HUNG, Reason.NODE_LOST, Reason.COORDINATOR_LOST)
NOBODYS_FAULT = (Reason.NODE_JOINED,)


class Decision(Enum):
    END = auto()
    RESTART = auto()
    RESTART_FREE = auto()  # it does not count against --max-restarts


def decide(outcome: Outcome, supervision: Supervision, nnodes: NodeRange, nodes_left: float) -> Decision:
    """`nodes_left` is how many nodes the next attempt could have: infinity, where new ones may come."""
    if nodes_left < nnodes.min:
        return Decision.END
    if outcome.reason in NOBODYS_FAULT or (outcome.reason is Reason.NODE_LOST and nnodes.is_elastic):
        return Decision.RESTART_FREE
    if outcome.reason not in _FAILURES or outcome.code in supervision.no_restart_on:
        return Decision.END
    return Decision.RESTART if outcome.restarts < supervision.max_restarts else Decision.END
