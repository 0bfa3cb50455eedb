"""Who has joined a job, whether they fit it, and which ranks each gets. Like state.py, it does no I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from muster.job.launch import Driven, Rendezvous
from muster.job.plan import Offer, Placement, fill_seats, place
from muster.job.spec import JobSpec, NodeRange
from muster.protocol import messages as m
from muster.system.address import is_loopback
from muster.words import beneath, counted, fold, fold_texts, indent, numbered

LEADER = 0  # the agent that the coordinator lives in


class Roster:
    """The agents of a job, each known by a number of the caller's choosing."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous, self.nnodes = rendezvous, rendezvous.nnodes  # the leader's
        self.members: dict[int, m.Join] = {}
        self.prepared: dict[int, m.Prepared] = {}
        self._by_node_rank: dict[int | None, m.Join] = {}
        self.size = NodeRange(self.nnodes.min, self.nnodes.max - rendezvous.spares)  # of the job that trains
        self.benched: set[int] = set()  # members that are blamed, and get no ranks
        self._seats: list[int] = []  # the agents of the last attempt, by node rank
        self._order = {node_rank: at for at, node_rank in enumerate(rendezvous.order)}
        self._gone: list[int | None] = []  # node ranks

    @property
    def expected(self) -> int:
        """How many members there are, when all have come."""
        return self.nnodes.max - len(self._gone)

    @property
    def nodes_left(self) -> float:
        """How many nodes a further attempt could have."""
        may_come = self.rendezvous.by_hand and (self.rendezvous.node_rank is None or self.size.is_elastic)
        return math.inf if may_come else self.expected - len(self.benched)

    @property
    def has_spare(self) -> bool:
        """Whether a node could be left out, without waiting for a new one."""
        return self._usable() > self.size.min and self.nnodes.is_elastic

    @property
    def has_enough(self) -> bool:
        return self._usable() >= self.size.min

    def _usable(self) -> float:
        return min(
            self.nodes_left, len(self.members) - len(self.benched) if self._seats else self.expected - len(self.benched)
        )

    def admit(self, agent: int, join: m.Join) -> None:
        self.members[agent] = join
        if join.node_rank is not None:
            self._by_node_rank[join.node_rank] = join
            if join.node_rank in self._gone:
                self._gone.remove(join.node_rank)

    def forget(self, agent: int, for_good: bool = True) -> None:
        self._by_node_rank.pop(node_rank := self.members.pop(agent).node_rank, None)
        self.prepared.pop(agent, None)
        self.benched.discard(agent)
        if for_good:
            self._gone.append(node_rank)

    def give_up_on(self, node_rank: int) -> bool:
        """Whether that is news: the node has never joined."""
        if is_news := node_rank not in self._by_node_rank and node_rank not in self._gone:
            self._gone.append(node_rank)
        return is_news

    def bench(self, agent: int) -> bool:
        """Whether the job can do without it, and so will."""
        if agent in self.members and self.has_spare:
            self.benched.add(agent)
        return agent in self.benched

    def name(self, agent: int) -> str:
        """As the user or the scheduler calls its host."""
        join, names = self.members[agent], self.rendezvous.names
        return names[join.node_rank] if names and join.node_rank is not None else join.host

    def awaits_first_choice(self) -> bool:
        """Whether a spare would now take the place of a node that is only slow."""
        if not self.rendezvous.spares or self.rendezvous.node_rank is None:
            return False
        settled = {self.members[agent].node_rank for agent in (*self.prepared, *self.benched)}
        return not settled.union(self._gone).issuperset(self._first_choice())

    def _first_choice(self) -> Sequence[int]:
        return (self.rendezvous.order or range(self.nnodes.max))[: self.size.max]

    def mistake(self, join: m.Join) -> str | None:
        """Why that node cannot be admitted."""
        host, most = join.host, self.nnodes.max
        if (theirs := NodeRange(join.min_nodes, join.max_nodes)) != self.nnodes:
            return (
                f"the nodes disagree on the job's size: {self.hosts([LEADER])} says {self.nnodes} "
                f"and {host} says {theirs}. Give every node the same --nnodes and --spares."
            )
        if (join.node_rank is None) != (self.rendezvous.node_rank is None):
            return f"{host} meets the others in another way. Give every node the same rendezvous options."
        if twin := self._by_node_rank.get(join.node_rank):
            return (
                f"node rank {join.node_rank} was given twice: on {twin.host} and on {host}. "
                "Give each node its own --node-rank."
            )
        if not 0 <= (join.node_rank or 0) < most or not 0 < join.nproc_per_node <= 1 << 16:
            return f"{host} has node rank {join.node_rank}, but the ranks of {most} nodes end at {most - 1}."
        if len(self.members) >= most and not self.nnodes.is_elastic:
            return f"{host} came to a job that already has its {most} nodes. Check --nnodes and the port."
        return None

    def hosts(self, agents: Iterable[int]) -> str:
        return fold(self.members[agent].host for agent in agents if agent in self.members)

    def missing(self) -> str:
        least, most = self.nnodes
        if self.rendezvous.takes_newcomers:
            return f"{least - len(self.members)} more of {least} nodes; here so far: {self.hosts(self.members)}"
        absent = [node_rank for node_rank in range(most) if node_rank not in self._by_node_rank]
        if self.rendezvous.names:
            return fold(self.rendezvous.names[node_rank] for node_rank in absent)
        return f"{numbered('node rank', absent)} of {most} nodes"

    def mismatch(self, driven: Driven, spec: JobSpec) -> str | None:
        """Once all are here: how the nodes differ from those that the driver asked for."""
        joins, names = list(self._by_node_rank.values()), self.rendezvous.names
        if driven.checks_hosts and (misplaced := _misplaced(joins, names)):
            moves = beneath(f"{names[join.node_rank or 0]}: started on {join.host}" for join in misplaced[:8])
            return (
                f"mpirun has not started muster where it was told to:{moves}\n"
                "Check the host names and --launcher-args, or use --backend ssh."
            )
        found = {names[join.node_rank or 0]: join.gpus for join in joins}
        goes_by_gpus = not isinstance(spec.resources.nproc_per_node, int) and len(joins) == len(names)
        if goes_by_gpus and driven.total_gpus and sum(found.values()) < driven.total_gpus:
            counts = fold_texts((name, counted(gpus, "GPU")) for name, gpus in found.items())
            return (
                f"the job was granted {driven.total_gpus} GPUs on these nodes, but srun has given them "
                f"{sum(found.values())}:\n{indent(counts)}\n"
                "Ask for --gpus-per-node, or give --nproc-per-node to run with what there is."
            )
        return None

    def _in_rank_order(self, agents: list[int]) -> list[int]:
        """Nodes that come in any order get the same ranks at each launch, and so find their shards again."""
        members = self.members
        if self.rendezvous.node_rank is not None:
            node_ranks = {agent: members[agent].node_rank or 0 for agent in agents}
            return sorted(agents, key=lambda agent: self._order.get(node_ranks[agent], node_ranks[agent]))
        wishes = {members[agent].node_order for agent in agents}
        if None not in wishes and len(wishes) == len(agents):
            return sorted(agents, key=lambda agent: members[agent].node_order or 0)
        return sorted(agents, key=lambda agent: (agent != LEADER, members[agent].host))

    def place(self, ready: Iterable[int]) -> dict[int, Placement]:
        """The ranks of as many of these agents as the job has room for, in order. Those that came last stand by."""
        if self.rendezvous.spares:
            self._seats = self._fill_seats(list(ready))
        else:
            agents = sorted(ready, key=lambda agent: (agent != LEADER, self.members[agent].node_rank or 0))
            self._seats = self._in_rank_order(agents[: self.nnodes.max])
        joins = {agent: self.members[agent] for agent in self._seats}
        # Where any task is a rank, all are, though one that is alone on its node cannot know that.
        if any(join.shares_node for join in joins.values()):
            offers = [Offer(join.host, 1, join.role) for join in joins.values()]
        else:
            offers = [Offer(f"#{agent}", join.nproc_per_node, join.role) for agent, join in joins.items()]
        return dict(zip(joins, place(offers), strict=True))

    def _fill_seats(self, ready: list[int]) -> list[int]:
        seats: Sequence[int | None] = self._seats
        if not seats and self.rendezvous.node_rank is not None:
            by_node_rank = {self.members[agent].node_rank: agent for agent in ready}
            seats = [by_node_rank.get(node_rank) for node_rank in self._first_choice()]
        return fill_seats(seats, self._in_rank_order(ready))[: self.size.max]

    def unequal(self, agents: Iterable[int]) -> str | None:
        """Why these could not take each other's places."""
        counts = {self.members[agent].nproc_per_node: self.members[agent].host for agent in agents}
        if not self.rendezvous.spares or len(counts) < 2:
            return None
        found = ", and ".join(f"{host} has {counted(count, 'rank')}" for count, host in counts.items())
        return f"a spare can stand in only among equal nodes, but {found}. Give --nproc-per-node."

    def master_addrs(self, agents: Iterable[int], named: str | None, loopback: str) -> dict[int, str]:
        """Where each agent's ranks find the store: by the nodes' own word for where node 0 is, unless it was named."""
        reached = {agent: self.members[agent].reached for agent in agents}
        first = next(iter(reached))
        if first != LEADER and not is_loopback(self.members[first].address):  # rank 0 serves the store there
            return dict.fromkeys(reached, self.members[first].address)
        outward = Counter(address for address in reached.values() if address and not is_loopback(address))
        usual = outward.most_common(1)[0][0] if outward else next(filter(None, reached.values()), loopback)
        if outward and named and (is_loopback(named) or named == "0.0.0.0"):
            named = None  # it is true on this host only
        # A node that could reach node 0 by another address only keeps to that one.
        return {agent: named or (own if own in outward else usual) for agent, own in reached.items()}


def _misplaced(joins: list[m.Join], names: Sequence[str]) -> list[m.Join]:
    """A name may be an alias. So it takes a host that has another name of the list, or that two names have led to."""

    def short(name: str) -> str:
        return name.lower() if name[:1].isdigit() else name.lower().partition(".")[0]

    listed = set(map(short, names))
    sent_to: dict[str, str] = {}
    misplaced = []
    for join in sorted(joins, key=lambda join: join.node_rank or 0):
        name, host = short(names[join.node_rank or 0]), short(join.host)
        if sent_to.setdefault(join.host, name) != name or (host != name and host in listed):
            misplaced.append(join)
    return misplaced
