"""What the coordinator knows of one attempt."""

from dataclasses import field, replace

from muster.control import diagnosis
from muster.control.restarts import Reach
from muster.protocol import messages as m
from muster.protocol.endings import Failure, Outcome, Stack
from muster.system.dataclass import dataclass


@dataclass
class Attempt:
    hosts: dict[int, str] = field(default_factory=dict)  # of the agents that were started, unless they are Gone
    ranks: dict[int, range] = field(default_factory=dict)  # of all that were started
    began: float = 0
    pending: set[int] = field(default_factory=set)  # not yet done; in STOP, not yet empty; in CHECK, not yet checked
    failures: list[Failure] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    faults: dict[int, Failure] = field(default_factory=dict)  # that the checks have found afterwards
    usage: list[m.Usage] = field(default_factory=list)
    outcome: Outcome | None = None  # where it was stopped for another reason than its failures
    reach: Reach = Reach(0, None, 0)  # a tuple
    is_meeting: bool = False  # a process group of all ranks is being formed, or has been
    left_early: list[int] = field(default_factory=list)  # ranks that will never come to it
    counter: int | None = None  # the agent whose steps are shown
    stdin_reader: int | None = None

    def agent_of(self, rank: int | None) -> int | None:
        return None if rank is None else next((agent for agent, ranks in self.ranks.items() if rank in ranks), None)

    def note_stopped(self, stopped: m.Stopped) -> None:
        self.usage += stopped.usage
        steps = [step for step in (self.reach.step, stopped.step) if step is not None]
        self.reach = Reach(
            self.reach.seconds, max(steps, default=None), max(self.reach.collectives, stopped.collectives)
        )

    def diagnose(self) -> Outcome:
        if self.outcome:
            return self.outcome
        # A rank reports its exception before it exits, and its excepthook may then choose another code.
        codes: dict[int | None, int] = {each.rank: each.code for each in self.usage if each.code > 0}
        failures = [replace(each, code=codes.get(each.rank, each.code)) for each in self.failures]
        return diagnosis.of_failures(failures, self.stacks)
