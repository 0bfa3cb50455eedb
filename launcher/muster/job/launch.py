"""What an agent is told when it starts. It travels by the backend's own transport, never on the channel."""

import os
from dataclasses import dataclass, field

from muster.job.spec import JobSpec
from muster.system.address import is_loopback


@dataclass
class Rendezvous:
    """One agent's place in the job, and how it finds the others. The defaults make a job of one node."""

    key: str = field(default_factory=lambda: os.urandom(16).hex())
    size: tuple[int, int] = (1, 1)  # how many agents, at least and at most
    index: int | None = 0  # None takes the next place
    leads: bool | None = True  # None: if it can take the port
    addresses: list[str] = field(default_factory=list)  # the leader's; with none, the driver will say
    ports: list[int] = field(default_factory=list)  # the first free one is used; with none, any
    names: list[str] = field(default_factory=list)  # the agents' hosts, where they are known
    by_hand: bool = False  # the user starts each node, and reads each node's output apart
    local: tuple[int, int] | None = None  # where a task is a rank: its index and the count on its node
    slots: int | None = None  # fixed by the launcher that started the task


@dataclass
class Launch:
    spec: JobSpec
    rendezvous: Rendezvous
    environ: dict[str, str] = field(default_factory=dict)  # on top of the node's own
    origin: str = ""  # the driver's host
    origin_devices: dict[str, str] = field(default_factory=dict)  # what was granted there
    terminals: dict[int, tuple[int, int]] = field(default_factory=dict)  # columns and lines, by stream
    folder: str | None = None  # where each node has its own copy: the working folder, from the agent's
    own_python: bool = False  # the agent's interpreter is the job's, wherever it is on that node
    restarts: int = 0  # already spent
    signals_everyone: bool = False  # the scheduler signals every process of a job, ranks included
    exits_with_code: bool = False  # for the scheduler's accounts; ssh and mpirun would only complain

    @property
    def join_timeout(self) -> float:
        return self.spec.join_timeout or (600 if self.rendezvous.by_hand else 60)


def loopback_hint(rendezvous: Rendezvous) -> str:
    """Several nodes on one host may well meet on loopback, so this is said and not refused."""
    if not (rendezvous.by_hand and rendezvous.addresses and is_loopback(rendezvous.addresses[0])):
        return ""
    return (
        f"\n  {rendezvous.addresses[0]} is a loopback address, so only nodes on this host can meet there."
        "\n  If the nodes are on several hosts, give them all node 0's name or address."
    )
