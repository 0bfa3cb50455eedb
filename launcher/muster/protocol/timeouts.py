"""Who gives up on whom, and after how long a silence. The order of these timeouts matters, so they stand together."""

import math
from typing import NamedTuple

from muster.job.launch import Launch

HEARTBEAT = 2.0
UNKILLABLE = 15.0  # a process that outlasts SIGKILL by this long is stuck in the kernel


class Timeouts(NamedTuple):
    """Each is longer than the one before, so that whoever knows most about a silence speaks first."""

    coordinator: float  # an agent gives up on the coordinator. If the job outlives nodes, its ranks die by then
    node: float  # the coordinator gives up on an agent, and may hand its rank numbers to another
    agent: float = 35  # the driver gives up on an agent
    driver: float = 40  # an agent gives up on the driver, and kills its ranks

    @classmethod
    def of(cls, launch: Launch) -> "Timeouts":
        node = 15 if launch.rendezvous.nnodes.is_elastic else 30  # it goes on without the node, so it decides sooner
        return cls(coordinator=node - 5 if launch.outlives_nodes else node, node=node)


def heartbeat_interval(hang_timeout: float | None) -> float:
    """An agent's heartbeats also tell of progress, so a short --hang-timeout needs more of them."""
    return min(HEARTBEAT, (hang_timeout or math.inf) / 4)


class Silence:
    """Measures it in our own heartbeats and not by the clock, so that a stall of ours does not look like theirs."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def end(self) -> None:
        self.seconds = 0.0

    def outlasts(self, timeout: float, interval: float = HEARTBEAT) -> bool:
        """Call this once in each interval."""
        self.seconds += interval
        return self.seconds > timeout
