"""The coordinator's decisions, with no I/O and no clock.

An event and the time go in, and a list of (agent, message) comes out. An event is an agent's message, the end of its
connection, or a timer. TRANSITIONS, at the end of this file, says what each event does in each phase; a pair that is
not there is a ProtocolError.

              a node that the job needs cannot prepare
       +----------------------------------------------> ABORT ----------------------------------+
       |                                                                                        v
    GATHER --enough nodes are prepared--> RUN --all done, a failure, a stop, a newcomer--> STOP --> OVER
       ^                                   |                                              ^   |
       |                                   +--a rank failed for want of another--> INQUIRE    |
       +------------------------------- every node is empty, and the job restarts ------------+

The rules:

- The first real failure is the cause.
- A node with a problem is never started.
- No two attempts overlap: a node counts as empty when it says so, or when its connection is Gone.
- Nothing restarts after a request to stop. All other endings are for restarts.py to judge.
- While a node of the attempt is suspended, so are all ranks and all timers.
"""

import math
import signal
from collections.abc import Callable, Iterable
from dataclasses import field, replace
from enum import Enum, auto
from typing import Any

from muster.control import diagnosis
from muster.control.restarts import Decision, decide
from muster.control.roster import LEADER, Roster
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.job.plan import Assignment, node_sizes
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, Outcome, RankState, Reason, Stack
from muster.protocol.timeouts import UNKILLABLE, heartbeat_interval
from muster.system.address import join_address
from muster.system.dataclass import dataclass
from muster.system.timers import Timers
from muster.words import exit_status, fold

Outbox = list[tuple[int, m.Message]]

SILENCE = 300.0  # without --hang-timeout, this long a silence is reported
FINALIZE_TIMEOUT = 60.0  # and this long a wait of all ranks in MPI_Finalize ends the job
_LATE_CAUSE = 0.25  # a dead rank's sockets close before it is reaped, so the others may report first
_STACKS_TIMEOUT, _NATIVE_STACKS_TIMEOUT = 3.0, 12.0
_MORE_PROBLEMS = 2.0  # how long one node's problem waits for the others to report theirs
_SLOW = 120.0


class Phase(Enum):
    GATHER = auto()  # nodes join and prepare
    ABORT = auto()  # the job cannot start; other nodes may be about to say the same
    RUN = auto()
    INQUIRE = auto()  # only consequences have been seen, so the cause is sought before anyone is blamed
    STOP = auto()  # the nodes are ending their ranks
    OVER = auto()


class Timer(Enum):
    JOIN = auto()
    STILL_WAITING = auto()
    STILL_PREPARING = auto()
    LAST_CALL = auto()
    MORE_PROBLEMS = auto()
    NO_PROGRESS = auto()
    FINALIZE = auto()
    LATE_CAUSE = auto()
    STACKS = auto()
    UNKILLABLE = auto()


@dataclass
class Gone:
    """After Leaving: the node's ranks are dead for certain."""


Event = m.Message | Gone | Timer


class ProtocolError(Exception):
    """An event that cannot happen in this phase has happened."""


@dataclass
class Attempt:
    hosts: dict[int, str] = field(default_factory=dict)  # of the agents that were started, unless they are Gone
    pending: set[int] = field(default_factory=set)  # not yet done; in STOP, not yet empty
    failures: list[Failure] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    usage: list[m.Usage] = field(default_factory=list)
    outcome: Outcome | None = None  # where it was stopped for another reason than its failures
    stdin_reader: int | None = None


@dataclass
class Survey:
    """One round of asking every node for its stacks."""

    askers: set[int] = field(default_factory=set)
    unanswered: set[int] = field(default_factory=set)
    pages: list[m.Stacks] = field(default_factory=list)
    suspicion: Timer | None = None  # NO_PROGRESS or FINALIZE, if that is why we ask


class JobState:
    """The state of a whole job, and the only thing that starts, stops or restarts its ranks.

    `claim_store` is called for each attempt. It returns node 0's loopback address and a port for the store.
    """

    def __init__(self, launch: Launch, now: float, claim_store: Callable[[], tuple[str, int]]) -> None:
        self.spec, self.rendezvous, self._claim_store = launch.spec, launch.rendezvous, claim_store
        self.driven = launch.driven
        self.supervision, self.nnodes = launch.spec.supervision, launch.rendezvous.nnodes
        self.phase, self.now = Phase.GATHER, now
        self.roster = Roster(launch.rendezvous)
        self.number, self.restarts = -1, launch.restarts
        self.attempt, self.survey = Attempt(), Survey()
        self.problems: dict[int, Failure] = {}
        self.suspended: set[int] = set()
        self.paused_at: float | None = None
        self.may_restart, self.silence_reported = True, False
        self.outcome: Outcome | None = None
        self.timers: Timers[Timer] = Timers({Timer.STILL_PREPARING: now + _SLOW})
        self._outbox: Outbox = []
        self._wait_for_nodes()

    @property
    def deadline(self) -> float:
        """When to call `tick` next."""
        return self.timers.earliest if self.paused_at is None else math.inf

    def receive(self, agent: int, event: m.Message | Gone, now: float) -> Outbox:
        self.now = now
        if not self._is_stale(agent, event):
            self._step(agent, event)
        return self._flush()

    def tick(self, now: float) -> Outbox:
        self.now = now
        if self.paused_at is None:
            for timer in self.timers.due(now):
                self._step(LEADER, timer)
        return self._flush()

    def _is_stale(self, agent: int, event: m.Message | Gone) -> bool:
        """News that was on its way when its sender left the job, or when its attempt ended."""
        match event:
            case m.Join():
                return False
            case Gone():
                return agent not in self.attempt.hosts
            case m.Failed(n) | m.Done(n) | m.Finalizing(n) | m.Stopped(n):
                return n != self.number or agent not in self.attempt.hosts or agent not in self.roster.members
        return agent not in self.roster.members

    def _step(self, agent: int, event: Event) -> None:
        kind = event if isinstance(event, Timer) else type(event)
        if not (handler := TRANSITIONS[self.phase].get(kind)):
            raise ProtocolError(f"{getattr(kind, '__name__', kind)} came in the phase {self.phase.name}")
        handler(self, agent, event)
        self._follow_suspension()

    def _enter(self, phase: Phase) -> None:
        """Timers belong to their phase, but for that of a survey."""
        self.phase = phase
        self.timers.cancel(*(timer for timer in Timer if timer is not Timer.STACKS))

    def _ignore(self, agent: int, event: Event) -> None:
        pass

    # Joining and preparing.

    def _admit(self, agent: int, join: m.Join) -> None:
        members = self.roster.members
        if agent in members:
            raise ProtocolError("Join came twice")
        if LEADER in members and join.nonce == members[LEADER].nonce:
            return
        if mistake := self.roster.mistake(join):
            outcome = Outcome.of_error(MusterError(mistake), join.host, FailureKind.RENDEZVOUS)
            if self.number < 0:
                self._finish(outcome)
                self._turn_away(agent, join)
            else:
                self._tell([agent], m.NodeEnded(outcome))
            return
        self.roster.admit(agent, join)
        if len(members) >= self.nnodes.min:
            self.timers.cancel(Timer.JOIN, Timer.STILL_WAITING)
        if self.paused_at is not None:
            self._tell([agent], m.Suspend())

    def _turn_away(self, agent: int, join: m.Join) -> None:
        assert self.outcome
        self._tell([agent], m.JobEnded(self.outcome))

    def _note_prepared(self, agent: int, prepared: m.Prepared) -> None:
        self.roster.prepared[agent] = prepared

    def _gather_prepared(self, agent: int, prepared: m.Prepared) -> None:
        self._note_prepared(agent, prepared)
        self._gather()

    def _grow(self, agent: int, prepared: m.Prepared) -> None:
        """A newcomer is ready while the job runs."""
        self._note_prepared(agent, prepared)
        attempt = self.attempt
        if len(attempt.pending) == len(attempt.hosts) < self.nnodes.max:
            attempt.outcome = Outcome(Reason.NODE_JOINED, 1, host=self.roster.members[agent].host)
            self._stop()
        else:
            self._tell([agent], m.Notice("the job has the nodes it needs; standing by"))

    def _gather_problem(self, agent: int, message: m.NotPrepared) -> None:
        # A job of fixed size that has never run is most likely mistyped, and would wait for a stand-in in vain.
        may_go_on = self.nnodes.is_elastic or self.number >= 0
        if agent != LEADER and may_go_on and self.roster.nodes_left > self.nnodes.min:
            self._dismiss(agent, message)
            self._gather()
        else:
            self._enter(Phase.ABORT)
            self._set_timer(Timer.MORE_PROBLEMS, _MORE_PROBLEMS)
            self._collect_report(agent, message)

    def _dismiss(self, agent: int, message: m.NotPrepared) -> None:
        """A node that the job can do without has its trouble to itself."""
        self._tell([agent], m.NodeEnded(diagnosis.of_problems([message.failure])))
        self._forget(agent)
        self._warn(f"{message.failure.host} could not prepare; going on without it")

    def _collect_report(self, agent: int, report: m.Prepared | m.NotPrepared) -> None:
        if isinstance(report, m.NotPrepared):
            self.problems[agent] = report.failure
        else:
            self._note_prepared(agent, report)
        if len(self.problems) + len(self.roster.prepared) >= min(self.nnodes.max, self.roster.nodes_left):
            self._abort(agent, report)

    def _abort(self, agent: int, event: Event) -> None:
        self._finish(diagnosis.of_problems(list(self.problems.values())))

    def _ready(self) -> list[int]:
        return [agent for agent in self.roster.prepared if agent not in self.suspended]

    def _gather(self) -> None:
        """Start, if enough nodes are ready and no more are worth waiting for."""
        ready = len(self.roster.prepared) - len(self.suspended & self.roster.prepared.keys())
        if ready < self.nnodes.min or LEADER not in self.roster.prepared or LEADER in self.suspended:
            self.timers.cancel(Timer.LAST_CALL)
            if len(self.roster.members) < self.nnodes.min and Timer.JOIN not in self.timers:
                self._wait_for_nodes()
        elif ready >= min(self.nnodes.max, self.roster.nodes_left) or self.number >= 0:
            self._start()
        elif Timer.LAST_CALL not in self.timers:
            self._set_timer(Timer.LAST_CALL, self.spec.rendezvous.last_call_timeout)

    def _wait_for_nodes(self) -> None:
        self._set_timer(Timer.JOIN, self.rendezvous.join_timeout)
        self._set_timer(Timer.STILL_WAITING, 3 if self.rendezvous.by_hand else 10)

    def _give_up_waiting(self, agent: int, timer: Timer) -> None:
        error = MusterError(
            f"gave up after {self.rendezvous.join_timeout:g} s of waiting for {self.roster.missing()}. "
            "Check that muster was started there, with this address and port, or raise --join-timeout.",
            code=1,
        )
        self._finish(Outcome.of_error(error, self.roster.hosts([LEADER]), FailureKind.RENDEZVOUS))

    def _say_who_is_missing(self, agent: int, timer: Timer) -> None:
        hint = self.rendezvous.loopback_hint
        self._show(m.Notice(f"waiting for {self.roster.missing()}{hint}", is_warning=bool(hint)))
        self._set_timer(timer, 30)

    def _say_who_is_slow(self, agent: int, timer: Timer) -> None:
        if slow := self.roster.members.keys() - self.roster.prepared.keys():
            self._show(m.Notice(f"still importing or building on {self.roster.hosts(slow)}"))
        self._set_timer(timer, _SLOW)

    def _start(self, agent: int = LEADER, timer: Timer | None = None) -> None:
        members, asked = self.roster.members, self.spec.rendezvous
        placements = self.roster.place(self._ready())
        try:
            if (reader := self.spec.console.stdin_rank) >= (world_size := placements[LEADER].world_size):
                raise MusterError(f"--stdin-rank is {reader}, but the ranks end at {world_size - 1}.")
            if self.driven and self.number < 0 and (mismatch := self.roster.mismatch(self.driven, self.spec)):
                raise MusterError(mismatch)
            loopback, port = self._claim_store()
        except MusterError as error:
            return self._finish(Outcome.of_error(error, members[LEADER].host))
        self._enter(Phase.RUN)
        self.number += 1
        self.attempt = Attempt({each: members[each].host for each in placements}, set(placements))
        self._expect_progress()
        masters = self.roster.master_addrs(placements, asked.local_addr or asked.master_addr, loopback)
        nodes, sizes = [], node_sizes(placements.values())
        for each, placement in placements.items():
            self._tell(
                [each], m.StartRanks(Assignment(placement, self.number, self.restarts, masters[each], port, sizes))
            )
            nodes.append(m.PlannedNode(members[each].host, list(placement.ranks), self.roster.prepared[each].spans))
        self._tell([LEADER], m.AttemptStarted(self.number, join_address(masters[LEADER], port), nodes))

    # Running.

    def _on_failure(self, agent: int, failed: m.Failed) -> None:
        self._note_failure(agent, failed)
        if not failed.failure.is_consequence:
            self._stop()
        elif self.phase is Phase.RUN:
            self._enter(Phase.INQUIRE)
            self._set_timer(Timer.LATE_CAUSE, _LATE_CAUSE)

    def _note_failure(self, agent: int, failed: m.Failed) -> None:
        self.attempt.failures.append(failed.failure)

    def _on_done(self, agent: int, done: m.Done) -> None:
        self.attempt.pending.discard(agent)
        if not self.attempt.pending:
            self._stop()

    def _pass_signal(self, agent: int, message: m.Signal) -> None:
        self._tell(self.roster.members, message)

    def _pass_want_input(self, agent: int, message: m.WantInput) -> None:
        self.attempt.stdin_reader = agent
        self._tell([LEADER], message)

    def _pass_input(self, agent: int, message: m.Input) -> None:
        if self.attempt.stdin_reader is not None:
            self._tell([self.attempt.stdin_reader], message)

    # Nodes that leave.

    def _forget(self, agent: int) -> None:
        # Until the job has begun, a node that is started by hand may be started again.
        self.roster.forget(agent, for_good=self.number >= 0 or not self.rendezvous.by_hand)
        self.suspended.discard(agent)
        self._note_answer(agent)

    def _leave_gathering(self, agent: int, leaving: m.Leaving) -> None:
        self._forget(agent)
        outcome = diagnosis.of_failures([leaving.failure])
        if not self.rendezvous.by_hand and self._decide(outcome) is Decision.END:
            self._finish(outcome)
        else:
            self._gather()

    def _leave_aborted(self, agent: int, leaving: m.Leaving) -> None:
        self._forget(agent)

    def _leave_running(self, agent: int, leaving: m.Leaving) -> None:
        if agent in self.attempt.hosts:
            self.attempt.failures.append(leaving.failure)
            self._stop()
        self._await_departure(agent, leaving)

    def _leave_stopping(self, agent: int, leaving: m.Leaving) -> None:
        attempt = self.attempt
        if agent in attempt.hosts and attempt.failures:
            attempt.failures.append(leaving.failure)
        if agent in attempt.hosts and attempt.outcome and attempt.outcome.reason is Reason.NODE_JOINED:
            attempt.outcome = diagnosis.of_failures([leaving.failure])
        self._await_departure(agent, leaving)

    def _await_departure(self, agent: int, leaving: m.Leaving) -> None:
        self._forget(agent)
        if agent in self.attempt.pending:
            self.timers[Timer.UNKILLABLE] = max(self.timers[Timer.UNKILLABLE], self.now + leaving.grace + UNKILLABLE)

    def _on_gone(self, agent: int, gone: Gone) -> None:
        del self.attempt.hosts[agent]
        self._on_empty(agent)

    # Ctrl-Z.

    def _suspend(self, agent: int, message: m.Suspend) -> None:
        self.suspended.add(agent)

    def _resume(self, agent: int, message: m.Resume) -> None:
        self.suspended.discard(agent)

    def _gather_suspension(self, agent: int, message: m.Suspend | m.Resume) -> None:
        if isinstance(message, m.Suspend):
            self._suspend(agent, message)
        else:
            self._resume(agent, message)
        self._follow_suspension()  # the agents must hear of a Resume before they are started
        self._gather()

    def _suspend_stopping(self, agent: int, message: m.Suspend) -> None:
        self._suspend(agent, message)
        self._end_attempt_if_empty()

    def _follow_suspension(self) -> None:
        is_paused = any(agent == LEADER or agent in self.attempt.hosts for agent in self.suspended)
        if is_paused and self.paused_at is None:
            self.paused_at = self.now
            self._tell(self.roster.members, m.Suspend())
            if LEADER not in self.suspended:
                self._warn(f"muster on {self.roster.hosts(self.suspended)} is suspended, and the job waits for it")
        elif self.paused_at is not None and not is_paused:
            for timer in self.timers:
                self.timers[timer] += self.now - self.paused_at
            self.paused_at = None
            self._tell(self.roster.members, m.Resume())

    # Stacks and hangs.

    def _on_heartbeat(self, agent: int, heartbeat: m.Heartbeat) -> None:
        if heartbeat.progress:
            self._expect_progress()

    def _expect_progress(self) -> None:
        if self.survey.suspicion is Timer.NO_PROGRESS:
            self.survey.suspicion = None
        if not self.silence_reported:
            limit = self.supervision.hang_timeout
            # Progress is reported with the next heartbeat, so allow for one.
            self._set_timer(Timer.NO_PROGRESS, (limit or SILENCE) + heartbeat_interval(limit))

    def _on_finalizing(self, agent: int, message: m.Finalizing) -> None:
        if not self.supervision.hang_timeout:
            self._set_timer(Timer.FINALIZE, FINALIZE_TIMEOUT)

    def _suspect_hang(self, agent: int, timer: Timer) -> None:
        if self.survey.suspicion is not Timer.NO_PROGRESS:
            self.survey.suspicion = timer
        self._ask_stacks(m.AskStacks(native=timer is Timer.NO_PROGRESS))

    def _seek_cause(self, agent: int, timer: Timer) -> None:
        self._ask_stacks(m.AskStacks())

    def _on_ask_stacks(self, agent: int, request: m.AskStacks) -> None:
        self.survey.askers.add(agent)
        self._ask_stacks(request)

    def _ask_stacks(self, request: m.AskStacks) -> None:
        if self.survey.unanswered:
            return  # those that are on their way will do
        self.survey.unanswered = self.attempt.hosts.keys() & self.roster.members.keys() - self.suspended
        if self.survey.unanswered:
            self._set_timer(Timer.STACKS, _NATIVE_STACKS_TIMEOUT if request.native else _STACKS_TIMEOUT)
            self._tell(self.survey.unanswered, request)
        else:
            self._close_survey()

    def _on_stacks(self, agent: int, page: m.Stacks) -> None:
        if agent in self.survey.unanswered:
            self.survey.pages.append(page)
            if page.is_last:
                self._note_answer(agent)

    def _note_answer(self, agent: int) -> None:
        if agent in self.survey.unanswered:
            self.survey.unanswered.remove(agent)
            if not self.survey.unanswered:
                self._close_survey()

    def _close_survey(self, agent: int = LEADER, timer: Timer | None = None) -> None:
        survey, self.survey = self.survey, Survey()
        self.timers.cancel(Timer.STACKS)
        stacks = [stack for page in survey.pages for stack in page.stacks]
        stacks += [Stack(self.roster.members[each].host, None, RankState.NODE_SILENT) for each in survey.unanswered]
        for page in m.Stacks.pages(stacks) if survey.askers else ():
            self._tell(survey.askers, page)
        if self.phase is Phase.INQUIRE and Timer.LATE_CAUSE not in self.timers:
            self.attempt.stacks = stacks
            self._stop()
        elif self.phase is Phase.RUN and survey.suspicion is Timer.FINALIZE:
            if diagnosis.is_stuck_in_finalize(stacks):
                self._stop_hung(FINALIZE_TIMEOUT, stacks)
        elif self.phase is Phase.RUN and survey.suspicion is Timer.NO_PROGRESS:
            self._judge_silence(stacks, any(page.building for page in survey.pages))

    def _judge_silence(self, stacks: list[Stack], is_building: bool) -> None:
        if is_building or diagnosis.in_debugger(stacks) or self.paused_at is not None or not stacks:
            self._expect_progress()
        elif self.supervision.hang_timeout or diagnosis.is_stuck_in_finalize(stacks):
            self._stop_hung(self.supervision.hang_timeout or SILENCE, stacks)
        else:
            self.silence_reported = True
            self._show(m.Silent(SILENCE, diagnosis.group_stacks(stacks)))

    def _stop_hung(self, seconds: float, stacks: list[Stack]) -> None:
        self.attempt.outcome = diagnosis.of_hang(seconds, stacks)
        self._stop()

    # Stopping.

    def _finish_on_request(self, agent: int, request: m.StopJob) -> None:
        self._finish(request.outcome)

    def _stop_on_request(self, agent: int, request: m.StopJob) -> None:
        self._note_request(request)
        self._stop(request.signal, request.from_outside)

    def _hasten_on_request(self, agent: int, request: m.StopJob) -> None:
        self._note_request(request)
        if request.signal == signal.SIGKILL:
            self._tell(self.attempt.pending, m.StopRanks(request.signal))
        self._end_attempt_if_empty()

    def _note_request(self, request: m.StopJob) -> None:
        def is_its_doing(failure: Failure) -> bool:
            """A scheduler's signal can kill ranks before it reaches an agent."""
            return failure.is_consequence or exit_status(failure.code) == exit_status(-request.signal)

        attempt = self.attempt
        if self.may_restart and (attempt.outcome or all(map(is_its_doing, attempt.failures))):
            attempt.outcome = request.outcome
        self.may_restart = False

    def _stop(self, number: int = signal.SIGTERM, from_outside: bool = False) -> None:
        attempt = self.attempt
        self._enter(Phase.STOP)
        self._set_timer(Timer.UNKILLABLE, self.supervision.grace + UNKILLABLE)
        self.survey.suspicion, attempt.pending = None, set(attempt.hosts)
        # A rank that raised is left to finish its traceback and its exit handlers.
        spared = [each.rank for each in attempt.failures if each.rank is not None and not each.is_consequence]
        self._tell(attempt.hosts, m.StopRanks(int(number), from_outside, spared))

    def _on_stopped(self, agent: int, stopped: m.Stopped) -> None:
        self.attempt.usage += stopped.usage
        self._on_empty(agent)

    def _on_empty(self, agent: int) -> None:
        self.attempt.pending.discard(agent)
        self._end_attempt_if_empty()

    def _end_attempt_if_empty(self) -> None:
        """A job that ends anyway does not wait for a suspended node, which will end its ranks when it wakes."""
        pending = self.attempt.pending
        if len(pending) > len(self.suspended) or LEADER in pending or not pending <= self.suspended:
            return
        outcome = self._diagnose()
        decision = self._decide(outcome)
        if decision is Decision.END or not pending:
            self._end_attempt(outcome, decision)

    def _give_up_on_ranks(self, agent: int, timer: Timer) -> None:
        stuck = fold(self.attempt.hosts[each] for each in self.attempt.pending)
        self._warn(f"processes on {stuck} outlast SIGKILL, as if stuck in a driver")
        outcome = self._diagnose()
        if self._decide(outcome) is Decision.RESTART_FREE:
            outcome = Outcome.of(Reason.ERROR, Failure(FailureKind.UNKILLABLE, stuck))
        self._end_attempt(outcome, Decision.END)

    def _diagnose(self) -> Outcome:
        attempt = self.attempt
        # A rank reports its exception before it exits, and its excepthook may then choose another code.
        codes: dict[int | None, int] = {each.rank: each.code for each in attempt.usage if each.code > 0}
        failures = [replace(each, code=codes.get(each.rank, each.code)) for each in attempt.failures]
        return attempt.outcome or diagnosis.of_failures(failures, attempt.stacks)

    def _decide(self, outcome: Outcome) -> Decision:
        if not self.may_restart:
            return Decision.END
        return decide(replace(outcome, restarts=self.restarts), self.supervision, self.nnodes, self.roster.nodes_left)

    def _end_attempt(self, outcome: Outcome, decision: Decision) -> None:
        self._tell([LEADER], m.AttemptEnded(self.number, outcome, self.attempt.usage))
        if decision is Decision.END:
            return self._finish(outcome)
        if decision is Decision.RESTART:
            self.restarts += 1
        is_free = decision is Decision.RESTART_FREE
        self._show(m.Restarting(replace(outcome, restarts=self.restarts), self.supervision.max_restarts, is_free))
        self._enter(Phase.GATHER)
        self.attempt = Attempt()
        self._follow_suspension()
        self._gather()

    def _finish(self, outcome: Outcome) -> None:
        self.phase, self.outcome = Phase.OVER, replace(outcome, restarts=self.restarts)
        self.timers.clear()
        self._tell(self.roster.members, m.JobEnded(self.outcome))

    # The way out.

    def _set_timer(self, timer: Timer, seconds: float) -> None:
        """While the job is paused, its clock stands."""
        self.timers[timer] = (self.now if self.paused_at is None else self.paused_at) + seconds

    def _warn(self, text: str) -> None:
        self._show(m.Notice(text, is_warning=True))

    def _show(self, message: m.Message) -> None:
        """Where the user sees the output of all nodes in one place, once is enough."""
        self._tell(self.roster.members if self.rendezvous.by_hand else [LEADER], message)

    def _tell(self, agents: Iterable[int], message: m.Message) -> None:
        self._outbox += [(agent, message) for agent in agents]

    def _flush(self) -> Outbox:
        outbox, self._outbox = self._outbox, []
        return outbox


_Row = dict[type | Timer, Callable[[JobState, int, Any], None]]

_WHILE_ALIVE: _Row = {
    m.Join: JobState._admit,
    m.Heartbeat: JobState._ignore,
    m.Signal: JobState._pass_signal,
    m.Suspend: JobState._suspend,
    m.Resume: JobState._resume,
    m.WantInput: JobState._pass_want_input,
    m.Input: JobState._pass_input,
    m.AskStacks: JobState._on_ask_stacks,
    m.Stacks: JobState._on_stacks,
    Timer.STACKS: JobState._close_survey,
}
_WHILE_RANKS_RUN: _Row = {
    m.NotPrepared: JobState._dismiss,
    m.Failed: JobState._on_failure,
    m.Done: JobState._on_done,
    m.Leaving: JobState._leave_running,
    m.StopJob: JobState._stop_on_request,
}

TRANSITIONS: dict[Phase, _Row] = {
    Phase.GATHER: {
        **_WHILE_ALIVE,
        m.Prepared: JobState._gather_prepared,
        m.NotPrepared: JobState._gather_problem,
        m.Leaving: JobState._leave_gathering,
        m.Suspend: JobState._gather_suspension,
        m.Resume: JobState._gather_suspension,
        m.StopJob: JobState._finish_on_request,
        Timer.JOIN: JobState._give_up_waiting,
        Timer.STILL_WAITING: JobState._say_who_is_missing,
        Timer.STILL_PREPARING: JobState._say_who_is_slow,
        Timer.LAST_CALL: JobState._start,
    },
    Phase.ABORT: {
        **_WHILE_ALIVE,
        m.Prepared: JobState._collect_report,
        m.NotPrepared: JobState._collect_report,
        m.Leaving: JobState._leave_aborted,
        m.StopJob: JobState._abort,
        Timer.MORE_PROBLEMS: JobState._abort,
    },
    Phase.RUN: {
        **_WHILE_ALIVE,
        **_WHILE_RANKS_RUN,
        m.Prepared: JobState._grow,
        m.Heartbeat: JobState._on_heartbeat,
        m.Finalizing: JobState._on_finalizing,
        Timer.NO_PROGRESS: JobState._suspect_hang,
        Timer.FINALIZE: JobState._suspect_hang,
    },
    Phase.INQUIRE: {
        **_WHILE_ALIVE,
        **_WHILE_RANKS_RUN,
        m.Prepared: JobState._note_prepared,
        m.Finalizing: JobState._ignore,
        Timer.LATE_CAUSE: JobState._seek_cause,
    },
    Phase.STOP: {
        **_WHILE_ALIVE,
        m.Prepared: JobState._note_prepared,
        m.NotPrepared: JobState._dismiss,
        m.Failed: JobState._note_failure,
        m.Done: JobState._ignore,
        m.Finalizing: JobState._ignore,
        m.Stopped: JobState._on_stopped,
        m.Leaving: JobState._leave_stopping,
        Gone: JobState._on_gone,
        m.Suspend: JobState._suspend_stopping,
        m.StopJob: JobState._hasten_on_request,
        Timer.UNKILLABLE: JobState._give_up_on_ranks,
    },
}
# Whatever agents may say is still on its way when the job ends.
TRANSITIONS[Phase.OVER] = {
    **{kind: JobState._ignore for row in TRANSITIONS.values() for kind in row if not isinstance(kind, Timer)},
    m.Join: JobState._turn_away,
}
