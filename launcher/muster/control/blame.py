"""Which nodes are bad. It takes evidence: a Python exception is never a node's fault."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from muster.control.attempt import Attempt
from muster.control.diagnosis import is_alike, is_waiting
from muster.protocol.endings import FailureKind, Outcome, RankState


class Strike(NamedTuple):
    """A failure that may be a node's or the program's."""

    first_rank: int  # of the node; these numbers go on to its spare
    signal: int  # 0 for a hang


class Blame:
    def __init__(self, hosts: list[str], name: Callable[[int], str]) -> None:
        """`hosts` are blamed already. `name` gives an agent's host."""
        self._earlier, self._name = hosts, name
        self._blamed: dict[int, str] = {}
        self._last: tuple[int, Strike] | None = None  # the agent that had one in the last attempt
        self._of_the_program: set[Strike] = set()

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys([*self._earlier, *self._blamed.values()]))

    def add(self, agent: int) -> None:
        self._blamed[agent] = self._name(agent)

    def clear(self, agents: Iterable[int]) -> None:
        for agent in agents:
            self._blamed.pop(agent, None)

    def add_host(self, host: str) -> None:
        """One that never joined."""
        self._earlier = [*self._earlier, host]

    def judge(
        self, outcome: Outcome, attempt: Attempt, members: Container[int], has_peers: bool
    ) -> tuple[int | None, int | None]:
        """The agent that this ending convicts, and the one that it clears. A node alone has no peers to differ from."""
        root, last = outcome.failure, self._last
        agent = attempt.agent_of(root.rank) if root else None
        self._last = None
        if not root or agent is None or agent not in members:
            return None, None
        if root.kind is FailureKind.HARDWARE:
            self.add(agent)
            return agent, None
        if not has_peers or (signal := _sign(outcome, attempt.ranks[agent])) is None:
            return None, None
        if (strike := Strike(attempt.ranks[agent].start, signal)) in self._of_the_program:
            return None, None
        self._last = agent, strike
        if last and last[0] == agent:
            self.add(agent)
            return agent, None
        if last and last[1] == strike and self._blamed.pop(last[0], None):  # it has followed the ranks to the spare
            self._of_the_program.add(strike)
            return None, last[0]
        return None, None


def _sign(outcome: Outcome, ranks: range) -> int | None:
    """The signal that has killed one of these ranks, or 0 if they have hung the job; unless others did likewise."""
    first, *later = outcome.failures
    root = first.example
    if root.kind is FailureKind.SIGNAL:
        twins = [group for group in later if is_alike(group.example, root)]
        return -root.code if all(group.members.hosts == root.host for group in twins) else None
    if root.kind not in (FailureKind.NEVER_ARRIVED, FailureKind.HANG) or first.members.hosts != root.host:
        return None
    stuck = [group for group in outcome.stacks if not is_waiting(group.example)]
    is_awaited = root.kind is FailureKind.NEVER_ARRIVED or len(stuck) < len(outcome.stacks)
    is_ours = all(
        group.example.rank in ranks and group.members.hosts == root.host and group.example.state is not RankState.EXITED
        for group in stuck
    )
    return 0 if stuck and is_awaited and is_ours and not any(group.example.exception for group in stuck) else None
