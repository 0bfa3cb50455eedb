"""The coordinator's decisions, with no I/O and no clock.

Messages and the time go in; a list of (recipient, message) comes out. Agents are known by a number of
the caller's choosing.

    GATHER --enough nodes are prepared--> RUN --all done, a failure, a halt, a newcomer--> STOP
       ^                                   |                                                |
       |                                INQUIRE: a rank failed for want of a peer,          |
       |                                   so find that peer before blaming anyone          |
       +------------------------- restart ------------- every node is empty ---------------+--> OVER

Rules: the first real failure is the cause. A restart begins only when every old process is gone. A change
of membership or a rewind costs no restart. Nothing restarts after a halt.
"""

import math
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from muster.control import diagnosis
from muster.control.roster import LEADER, Roster
from muster.job.launch import Launch, loopback_hint
from muster.protocol import messages as m

Outbox = list[tuple[int, m.Message]]

SILENCE = 300.0  # without --hang-timeout, this long a silence is reported
_SETTLE = 0.25  # a dead rank's sockets close before it is reaped, so its peers may report first
_ANSWER = 3.0
_FOLD = 2.0  # how long one node's problem waits for the others to report theirs
_SLOW = 120.0
_UNKILLABLE = 15.0
_ADVICE = "Check that muster was started there, with this address and port, or raise --join-timeout."


class Phase(Enum):
    GATHER = auto()
    RUN = auto()
    INQUIRE = auto()
    STOP = auto()
    OVER = auto()


class Timer(Enum):
    JOIN = auto()
    WAITING = auto()
    PREPARING = auto()
    LAST_CALL = auto()
    PROBLEM = auto()
    QUIET = auto()
    SETTLE = auto()
    STACKS = auto()
    GIVE_UP = auto()


@dataclass
class Attempt:
    agents: set[int] = field(default_factory=set)
    pending: set[int] = field(default_factory=set)  # not yet done; in STOP, not yet empty
    failures: list[m.Failure] = field(default_factory=list)
    stacks: list[m.Stack] = field(default_factory=list)
    usage: list[m.Usage] = field(default_factory=list)
    hang: str = ""
    free_restart: str = ""  # why, if the next attempt costs nothing


@dataclass
class Survey:
    """One round of asking every node for its stacks."""

    askers: set[int] = field(default_factory=set)
    unanswered: set[int] = field(default_factory=set)
    answers: list[m.Stacks] = field(default_factory=list)


def heartbeat_interval(hang_timeout: float | None) -> float:
    return min(2.0, (hang_timeout or math.inf) / 4)


class Job:
    def __init__(self, launch: Launch, now: float) -> None:
        self.spec, self.rendezvous, self.join_timeout = launch.spec, launch.rendezvous, launch.join_timeout
        self.least, self.most = launch.rendezvous.size
        self.phase, self.now = Phase.GATHER, now
        self.roster = Roster(launch.rendezvous)
        self.members, self.prepared = self.roster.members, self.roster.prepared
        self.number, self.restarts = -1, launch.restarts
        self.attempt = Attempt()
        self.halt: m.Halt | None = None
        self.reader: int | None = None  # the agent whose rank reads stdin
        self.survey = Survey()
        self.suspect_hang = self.silence_reported = False
        self.restarts_allowed = True
        self.timers: dict[Timer, float] = {}
        self.outbox: Outbox = []
        self._wait_for_nodes()
        self.timers[Timer.PREPARING] = now + _SLOW

    @property
    def deadline(self) -> float:
        """When to call `tick` next."""
        return min(self.timers.values(), default=math.inf)

    def receive(self, agent: int, message: m.Message, now: float) -> Outbox:
        self.now = now
        if self.phase is not Phase.OVER and isinstance(message, m.Join) != (agent in self.members):
            self._on_message(agent, message)
        return self._flush()

    def lose(self, agent: int, why: str, now: float) -> Outbox:
        self.now = now
        if self.phase is not Phase.OVER and agent in self.members:
            self._on_loss(agent, why)
        return self._flush()

    def tick(self, now: float) -> Outbox:
        self.now = now
        while self.deadline <= now:
            timer = min(self.timers, key=self.timers.__getitem__)
            del self.timers[timer]
            self._on_timer(timer)
        return self._flush()

    def _on_message(self, agent: int, message: m.Message) -> None:
        attempt, running = self.attempt, self.phase in (Phase.RUN, Phase.INQUIRE)
        match message:
            case m.Join():
                self._on_join(agent, message)
            case m.Prepared():
                self._on_prepared(agent, message)
            case m.Halt():
                self._on_halt(message)
            case m.Pass():
                self._tell(self.members, message)
            case m.Input() if self.reader is not None:
                self._tell([self.reader], message)
            case m.WantInput():
                self.reader = agent
                self._tell([LEADER], message)
            case m.AskStacks():
                self.survey.askers.add(agent)
                self._ask_stacks(message)
            case m.Stacks() if agent in self.survey.unanswered:
                self.survey.answers.append(message)
                self._answered(agent)
            case m.Heartbeat(progress=True) if self.phase is Phase.RUN:
                self._watch_for_silence()
            case m.Failed(n) | m.Done(n) | m.Rewind(n) | m.Stopped(n) if (
                n != self.number or agent not in attempt.agents
            ):
                pass  # late news from before the last restart
            case m.Failed(failure=failure):
                self._on_failure(failure)
            case m.Done() if running:
                attempt.pending.discard(agent)
                if not attempt.pending:
                    self._stop()
            case m.Rewind() if running:
                attempt.free_restart = "starting again"
                self._tell(self.members, message)
                self._stop(signal.SIGKILL)
            case m.Stopped(usage=usage) if self.phase is Phase.STOP:
                attempt.usage += usage
                self._emptied(agent)

    def _on_timer(self, timer: Timer) -> None:
        match timer:
            case Timer.JOIN:
                self._finish(
                    1, f"gave up after {self.join_timeout:g} s of waiting for {self.roster.missing()}. {_ADVICE}"
                )
            case Timer.WAITING:
                self._tell(
                    self.members, m.Notice(f"waiting for {self.roster.missing()}{loopback_hint(self.rendezvous)}")
                )
                self.timers[Timer.WAITING] = self.now + 30
            case Timer.PREPARING:
                slow = self.roster.hosts(self.members.keys() - self.prepared.keys())
                self._tell(self.members if slow else [], m.Notice(f"still importing or building on {slow}"))
                self.timers[Timer.PREPARING] = self.now + _SLOW
            case Timer.LAST_CALL:
                self._start()
            case Timer.PROBLEM:
                self._finish(*self.roster.problems())
            case Timer.QUIET:
                self.suspect_hang = True
                self._ask_stacks(m.AskStacks(native=True))
            case Timer.SETTLE:
                self._ask_stacks(m.AskStacks())
            case Timer.STACKS:
                self._on_stacks()
            case Timer.GIVE_UP:
                stuck = self.roster.hosts(self.attempt.pending)
                self._tell(self.members, m.Notice(f"processes on {stuck} outlast SIGKILL, as if stuck in a driver"))
                if self.attempt.free_restart:
                    self.halt = m.Halt(0, 1, f"cannot start again beside the processes on {stuck}.")
                self.restarts_allowed = False
                self._after_attempt()

    # Gathering.

    def _on_join(self, agent: int, join: m.Join) -> None:
        leader = self.members.get(LEADER)
        if leader and join.token == leader.token:
            return
        if mistake := self.roster.mistake(join):
            self._tell([agent], m.Finished(2, mistake))
            if self.number < 0:
                self._finish(2, mistake)
            return
        self.roster.admit(agent, join)
        if len(self.members) >= self.least:
            self._cancel(Timer.JOIN, Timer.WAITING)

    def _on_prepared(self, agent: int, prepared: m.Prepared) -> None:
        if prepared.problem and self.number >= 0:  # a newcomer's trouble is its own
            text = f"{self.members[agent].host}: {prepared.problem}"
            self._tell([agent], m.Finished(prepared.code, text))
            self.roster.forget(agent)
            self._gather()
            return
        self.prepared[agent] = prepared
        if prepared.problem:
            self.timers.setdefault(Timer.PROBLEM, self.now + _FOLD)
        if self.phase is Phase.RUN and len(self.attempt.pending) == len(self.attempt.agents) < self.most:
            self.attempt.free_restart = f"{self.members[agent].host} has joined; starting again with it"
            self._stop()
        elif self.phase is Phase.RUN:
            self._tell([agent], m.Notice("the job has the nodes it needs; standing by"))
        else:
            self._gather()

    def _gather(self) -> None:
        if self.phase is not Phase.GATHER:
            return
        if Timer.PROBLEM in self.timers:
            if len(self.prepared) >= self.most:
                self._finish(*self.roster.problems())
        elif len(self.prepared) < self.least or LEADER not in self.prepared:
            self._cancel(Timer.LAST_CALL)
            if len(self.members) < self.least and Timer.JOIN not in self.timers:
                self._wait_for_nodes()
        elif len(self.prepared) >= self.most or self.number >= 0:
            self._start()
        else:
            self.timers.setdefault(Timer.LAST_CALL, self.now + self.spec.last_call)

    def _wait_for_nodes(self) -> None:
        self.timers[Timer.JOIN] = self.now + self.join_timeout
        self.timers[Timer.WAITING] = self.now + (3 if self.rendezvous.by_hand else 10)

    def _start(self) -> None:
        plan = self.roster.plan(self.spec.local_addr or self.spec.master_addr)
        if self.spec.stdin_rank >= (world := plan[LEADER].world_size):
            return self._finish(2, f"--stdin-rank is {self.spec.stdin_rank}, but the ranks end at {world - 1}.")
        self.phase, self.number = Phase.RUN, self.number + 1
        self.attempt, self.timers, self.reader = Attempt(set(plan), set(plan)), {}, None
        self._watch_for_silence()
        nodes = []
        for agent, placement in plan.items():
            placement.attempt, placement.restarts = self.number, self.restarts
            self._tell([agent], m.Start(placement))
            nodes.append(m.Node(self.members[agent].host, list(placement.ranks), self.prepared[agent].spans))
        self._tell([LEADER], m.Planned(self.number, plan[LEADER].master_addr, nodes))

    # Running.

    def _on_failure(self, failure: m.Failure) -> None:
        self.attempt.failures.append(failure)
        if self.phase is Phase.RUN and diagnosis.is_consequence(failure):
            self.phase = Phase.INQUIRE
            self.timers[Timer.SETTLE] = self.now + _SETTLE
        elif self.phase in (Phase.RUN, Phase.INQUIRE) and not diagnosis.is_consequence(failure):
            self._stop()

    def _on_loss(self, agent: int, why: str) -> None:
        host = self.members[agent].host
        if agent in self.prepared and self.prepared[agent].problem:
            return  # its problem is about to end the job
        self.roster.forget(agent)
        if self.phase is Phase.GATHER and not self.rendezvous.by_hand:
            self._finish(1, diagnosis.explain([m.Failure(host, None, 1, why)], [])[1], node_lost=True)
        elif agent not in self.attempt.agents or self.phase is Phase.GATHER:
            self._gather()
        else:
            self.attempt.agents.remove(agent)
            self.attempt.pending.discard(agent)
            if self.phase is not Phase.STOP or self.attempt.failures:
                self.attempt.failures.append(m.Failure(host, None, 1, why))
                if self.least < self.most:
                    self.attempt.free_restart = f"lost {host} ({why}); going on without it"
            if self.phase is Phase.STOP:
                self._emptied(agent)
            else:
                self._stop()
        self._answered(agent)

    def _on_halt(self, halt: m.Halt) -> None:
        # A scheduler's signal can kill ranks before it reaches an agent. Any other failure came first.
        if not self.halt and all(
            failure.code in (-halt.signal, 128 + halt.signal) or diagnosis.is_consequence(failure)
            for failure in self.attempt.failures
        ):
            self.halt = halt
        self.attempt.free_restart, self.restarts_allowed = "", False
        if self.phase is Phase.GATHER:
            self._finish(halt.code, halt.text)
        elif self.phase is not Phase.STOP:
            self._stop(halt.signal, halt.from_outside)
        elif halt.signal == signal.SIGKILL:
            self._tell(self.attempt.pending, m.Stop(signal.SIGKILL))

    def _watch_for_silence(self) -> None:
        if self.silence_reported:
            return
        # Progress is reported with the next beat, so allow for one.
        limit = self.spec.hang_timeout or SILENCE
        self.timers[Timer.QUIET] = self.now + limit + heartbeat_interval(self.spec.hang_timeout)
        self.suspect_hang = False

    def _ask_stacks(self, request: m.AskStacks) -> None:
        if not self.survey.unanswered:
            self.survey.unanswered = set(self.attempt.agents) if self.phase is not Phase.GATHER else set()
            self.timers[Timer.STACKS] = self.now + _ANSWER * (1 + 3 * request.native) * bool(self.survey.unanswered)
            self._tell(self.survey.unanswered, request)

    def _answered(self, agent: int) -> None:
        if agent in self.survey.unanswered:
            self.survey.unanswered.remove(agent)
            if not self.survey.unanswered:
                self._on_stacks()

    def _on_stacks(self) -> None:
        stacks = [stack for answer in self.survey.answers for stack in answer.stacks]
        silent = [self.members[agent].host for agent in self.survey.unanswered if agent in self.members]
        stacks += [m.Stack(host, -1, [], "did not answer") for host in silent]
        building = any(answer.building for answer in self.survey.answers)
        self._tell(self.survey.askers, m.Stacks(stacks, building))
        self.survey = Survey()
        self._cancel(Timer.STACKS)
        if self.phase is Phase.INQUIRE and Timer.SETTLE not in self.timers:
            self.attempt.stacks = stacks
            self._stop()
        elif self.phase is Phase.RUN and self.suspect_hang:
            self.suspect_hang = False
            if building or diagnosis.in_debugger(stacks):
                self._watch_for_silence()
            elif self.spec.hang_timeout:
                self.attempt.hang = diagnosis.explain_silence(self.spec.hang_timeout, stacks, fatal=True)
                self._stop()
            else:
                self.silence_reported = True
                self._tell(self.members, m.Notice(diagnosis.explain_silence(SILENCE, stacks, fatal=False)))

    # Stopping.

    def _stop(self, number: int = signal.SIGTERM, from_outside: bool = False) -> None:
        attempt = self.attempt
        self.phase, attempt.pending = Phase.STOP, set(attempt.agents)
        self._cancel(Timer.QUIET, Timer.SETTLE)
        self.timers[Timer.GIVE_UP] = self.now + self.spec.grace + _UNKILLABLE
        # A rank that raised is left to finish its traceback and its exit handlers.
        spare = [each.rank for each in attempt.failures if each.rank is not None and not diagnosis.is_consequence(each)]
        self._tell(attempt.agents, m.Stop(int(number), from_outside, spare))

    def _emptied(self, agent: int) -> None:
        self.attempt.pending.discard(agent)
        if not self.attempt.pending:
            self._after_attempt()

    def _after_attempt(self) -> None:
        attempt = self.attempt
        self._cancel(Timer.GIVE_UP)
        # A rank reports its exception before it exits, and its excepthook may then choose another code.
        codes: dict[int | None, int] = {each.rank: each.code for each in attempt.usage if each.code > 0}
        for failure in attempt.failures:
            failure.code = codes.get(failure.rank, failure.code)
        if self.halt:
            code, text = self.halt.code, self.halt.text
        elif attempt.free_restart:
            code, text = 1, attempt.free_restart
        elif attempt.hang:
            code, text = diagnosis.HUNG, attempt.hang
        else:
            code, text = diagnosis.explain(attempt.failures, attempt.stacks)
        self._tell([LEADER], m.Ended(self.number, text, attempt.usage))
        lost = any(failure.rank is None for failure in attempt.failures)
        replaceable = self.least < self.most or self.rendezvous.index is None
        if not self.restarts_allowed or code == 0 or (lost and not replaceable):
            return self._finish(code, text, node_lost=lost and self.restarts_allowed)
        if not attempt.free_restart:
            if self.restarts >= self.spec.max_restarts or code in self.spec.no_restart_on:
                return self._finish(code, text)
            self.restarts += 1
            text += f"\nRestarting ({self.restarts} of {self.spec.max_restarts})."
        self._tell(self.members, m.Notice(text))
        self.phase, self.attempt = Phase.GATHER, Attempt()
        self._gather()

    def _finish(self, code: int, text: str, node_lost: bool = False) -> None:
        self.phase, self.timers = Phase.OVER, {}
        halted_by = self.halt.signal if self.halt else 0
        rank = diagnosis.root_of(self.attempt.failures).rank if self.attempt.failures and not self.halt else None
        self._tell(self.members, m.Finished(code, text, self.restarts, node_lost, halted_by, rank))

    def _tell(self, agents: Iterable[int], message: m.Message) -> None:
        self.outbox += [(agent, message) for agent in agents]

    def _cancel(self, *timers: Timer) -> None:
        for timer in timers:
            self.timers.pop(timer, None)

    def _flush(self) -> Outbox:
        outbox, self.outbox = self.outbox, []
        return outbox
