"""Which ranks each agent runs in one attempt."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muster.system.dataclass import dataclass


class Offer(NamedTuple):
    """What one agent brings to the job."""

    node: str  # agents that share a node give the same name; any others differ
    nproc_per_node: int
    role: str = "default"


@dataclass
class Placement:
    """One agent's ranks. They count up from the three `first_` numbers."""

    nproc_per_node: int
    first_rank: int
    world_size: int
    first_local_rank: int
    local_world_size: int
    node_rank: int
    nnodes: int
    first_role_rank: int
    role_world_size: int

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.nproc_per_node)


@dataclass
class Assignment:
    """All that an agent is told for one attempt."""

    placement: Placement
    attempt: int
    restarts: int  # attempts that a failure paid for
    master_addr: str
    master_port: int
    node_sizes: list[list[int]]  # runs of equal nodes, in order: their ranks, and how many such nodes
    run: int = 0  # of --each or --watch


def place(offers: Sequence[Offer]) -> list[Placement]:
    """Ranks go to the agents in order."""
    on_node: Counter[str] = Counter()
    in_role: Counter[str] = Counter()
    firsts, world = [], 0
    for offer in offers:
        firsts.append((world, on_node[offer.node], in_role[offer.role]))
        world += offer.nproc_per_node
        on_node[offer.node] += offer.nproc_per_node
        in_role[offer.role] += offer.nproc_per_node
    node_ranks = {node: index for index, node in enumerate(on_node)}
    return [
        Placement(
            nproc_per_node=offer.nproc_per_node,
            first_rank=rank,
            world_size=world,
            first_local_rank=local_rank,
            local_world_size=on_node[offer.node],
            node_rank=node_ranks[offer.node],
            nnodes=len(on_node),
            first_role_rank=role_rank,
            role_world_size=in_role[offer.role],
        )
        for offer, (rank, local_rank, role_rank) in zip(offers, firsts, strict=True)
    ]


def fill_seats(seats: Sequence[int | None], nodes: Sequence[int]) -> list[int]:
    """All the nodes, in order. Each that has a seat keeps it, since it may have shards on its disk.

    The others take the seats that are empty, and then follow behind.
    """
    present, seated = set(nodes), set(seats)
    idle = (node for node in nodes if node not in seated)
    filled = [node if node in present else next(idle, None) for node in seats]
    return [node for node in (*filled, *idle) if node is not None]


def node_sizes(placements: Iterable[Placement]) -> list[list[int]]:
    sizes = {each.node_rank: each.local_world_size for each in placements}
    return [[size, len(list(nodes))] for size, nodes in itertools.groupby(sizes.values())]


# For learning which variables an assignment gives.
ANY_ASSIGNMENT = Assignment(place([Offer("any", 1)])[0], 0, 0, "", 0, [])
