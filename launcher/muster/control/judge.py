"""Rules on each attempt that has ended: whom to blame, and whether to go on. Like state.py, it does no I/O."""

from dataclasses import replace

from muster.control import diagnosis
from muster.control.attempt import Attempt
from muster.control.blame import Blame
from muster.control.restarts import FAILURES, Decision, Setbacks, decide
from muster.control.roster import Roster
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.endings import Outcome, Reason


class Judge:
    def __init__(self, launch: Launch, roster: Roster) -> None:
        self.supervision, self.roster = launch.spec.supervision, roster
        self.blame, self.setbacks = Blame([*launch.blamed], roster.name), Setbacks()
        self.restarts = launch.restarts
        self.may_restart = True  # until the job is asked to stop

    def begin_run(self) -> None:
        self.restarts, self.setbacks = 0, Setbacks()

    def of_job(self, outcome: Outcome) -> Outcome:
        return replace(outcome, restarts=self.restarts, blamed=self.blame.hosts)

    def decide(self, outcome: Outcome, sheds_node: bool = False) -> Decision:
        roster = self.roster
        if not self.may_restart:
            return Decision.END
        sheds_node |= outcome.reason is Reason.NODE_LOST and bool(roster.rendezvous.spares) and roster.has_enough
        outcome = replace(outcome, restarts=self.restarts)
        return decide(outcome, self.supervision, roster.size, roster.nodes_left, sheds_node)

    def may_go_on(self, outcome: Outcome) -> bool:
        """With a spare at hand, the checks may yet find a node to blame."""
        return self.decide(outcome, sheds_node=self.roster.has_spare) is not Decision.END

    def rule(self, attempt: Attempt, checked: int) -> tuple[Outcome, m.Restarting | None]:
        """The attempt's outcome, and the restart that follows it. `checked` nodes have had their checks."""
        roster, faults = self.roster, list(attempt.faults.values())
        outcome = replace(attempt.diagnose(), faults=faults[: diagnosis.MAX_GROUPS])
        if of_all := diagnosis.of_failed_checks(faults, checked):
            return _ended_by_faults(replace(outcome, faults=[of_all])), None
        shed = [each for each in self._convict(outcome, attempt) if roster.bench(each) and each in attempt.ranks]
        if not attempt.faults.keys() <= roster.benched:
            return _ended_by_faults(outcome), None
        if (decision := self.decide(outcome, sheds_node=bool(shed))) is Decision.RESTART:
            self.setbacks.note(outcome, attempt.reach)
            decision = self.decide(outcome := replace(outcome, is_repeated=self.setbacks.is_repeated))
        if decision is Decision.END:
            return outcome, None
        is_free = decision is Decision.RESTART_FREE
        self.restarts += not is_free
        return outcome, m.Restarting(
            self.of_job(outcome),
            self.supervision.max_restarts,
            is_free,
            delay=0 if is_free else self.setbacks.backoff(self.supervision.max_backoff),
            shed=list(map(roster.name, shed)),
            has_spare=len(roster.members) - len(roster.benched) >= len(attempt.ranks),
        )

    def _convict(self, outcome: Outcome, attempt: Attempt) -> list[int]:
        """The agents that there is new evidence against."""
        roster, convicted = self.roster, None
        if outcome.reason in FAILURES:
            convicted, cleared = self.blame.judge(outcome, attempt, roster.members, roster.nnodes.max > 1)
            roster.benched.discard(cleared)
        for each in attempt.faults:
            self.blame.add(each)
        return [each for each in dict.fromkeys([convicted, *attempt.faults]) if each is not None]


def _ended_by_faults(outcome: Outcome) -> Outcome:
    return outcome if outcome.reason in FAILURES else diagnosis.of_problems(outcome.faults)
