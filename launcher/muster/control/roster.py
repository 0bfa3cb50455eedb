"""Who has joined a job, whether they fit it, and which ranks each gets. Like state.py, it does no I/O."""

from collections import Counter
from collections.abc import Iterable

from muster.job.launch import Rendezvous
from muster.job.plan import Offer, Placement, place
from muster.protocol import messages as m
from muster.system.address import is_loopback
from muster.words import fold, fold_texts, numbered

LEADER = 0  # the agent that the coordinator lives in


class Roster:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous  # the leader's
        self.least, self.most = rendezvous.size
        self.members: dict[int, m.Join] = {}
        self.prepared: dict[int, m.Prepared] = {}
        self._by_index: dict[int | None, m.Join] = {}

    def admit(self, agent: int, join: m.Join) -> None:
        self.members[agent] = join
        if join.index is not None:
            self._by_index[join.index] = join

    def forget(self, agent: int) -> None:
        self._by_index.pop(self.members.pop(agent).index, None)
        self.prepared.pop(agent, None)

    def mistake(self, join: m.Join) -> str | None:
        """Why that node cannot be admitted."""
        host, most = join.host, self.most
        if (join.least, join.most) != (self.least, most):
            return (
                f"the nodes disagree on the job's size: {self.hosts([LEADER])} says {_size(self.least, most)} "
                f"and {host} says {_size(join.least, join.most)}. Give every node the same --nnodes."
            )
        if (join.index is None) != (self.rendezvous.index is None):
            return f"{host} meets the others in another way. Give every node the same rendezvous options."
        if twin := self._by_index.get(join.index):
            return (
                f"node rank {join.index} was given twice: on {twin.host} and on {host}. "
                "Give each node its own --node-rank."
            )
        if not 0 <= (join.index or 0) < most or not 0 < join.slots <= 1 << 16:
            return f"{host} has node rank {join.index}, but the ranks of {most} nodes end at {most - 1}."
        if len(self.members) >= most == self.least:
            return f"{host} came to a job that already has its {most} nodes. Check --nnodes and the port."
        return None

    def hosts(self, agents: Iterable[int]) -> str:
        return fold(self.members[agent].host for agent in agents if agent in self.members)

    def missing(self) -> str:
        if self.rendezvous.index is None or self.least < self.most:
            here = self.hosts(self.members)
            return f"{self.least - len(self.members)} more of {self.least} nodes; here so far: {here}"
        absent = [index for index in range(self.most) if index not in self._by_index]
        if self.rendezvous.names:
            return fold(self.rendezvous.names[index] for index in absent)
        return f"{numbered('node rank', absent)} of {self.most} nodes"

    def problems(self) -> tuple[int, str]:
        """The exit code and the words for the nodes that could not prepare."""
        failed = {agent: each for agent, each in self.prepared.items() if each.problem}
        texts = ((self.members[agent].host, each.problem) for agent, each in failed.items())
        name_hosts = self.most > 1 or bool(self.rendezvous.names)
        return max(each.code for each in failed.values()), fold_texts(texts, name_hosts)

    def plan(self, named_master: str | None) -> dict[int, Placement]:
        """The share of each prepared agent that the job has room for. The port is left to the caller."""
        agents = sorted(self.prepared, key=lambda agent: (agent != LEADER, self.members[agent].index or 0))
        joins = {agent: self.members[agent] for agent in agents[: self.most]}
        # Where any task is a rank, all are, though one that is alone on its node cannot know that.
        if any(join.shares_node for join in joins.values()):
            offers = [Offer(join.host, 1, join.role) for join in joins.values()]
        else:
            offers = [Offer(f"#{agent}", join.slots, join.role) for agent, join in joins.items()]
        plan = dict(zip(joins, place(offers), strict=True))

        # The others' word for where node 0 is, and a loopback address only if no node has a better one.
        reached = [join.reached for join in joins.values()]
        outward = Counter(address for address in reached if address and not is_loopback(address))
        usual = outward.most_common(1)[0][0] if outward else reached[-1]
        if outward and named_master and (is_loopback(named_master) or named_master == "0.0.0.0"):
            named_master = None  # it is true on this host only
        for placement, own in zip(plan.values(), reached, strict=True):
            # A node that could reach node 0 by another address only keeps to that one.
            placement.master_addr = named_master or (own if own in outward else usual)
        return plan


def _size(least: int, most: int) -> str:
    return str(most) if least == most else f"{least}:{most}"
