"""The coordinator's decisions, with no I/O and no clock.

An event and the time go in, and a list of (agent, message) comes out. An event is an agent's message, the end of its
connection, or a timer. TRANSITIONS, at the end of this file, says what each event does in each phase; a pair that is
not there is a ProtocolError.

              a node that the job needs cannot prepare
       +----------------------------------------------> ABORT ------------------------------------------------+
       |                                                                                                      v
    GATHER --enough nodes are prepared--> RUN --all done, a failure, a stop, a newcomer--> STOP --> CHECK --> OVER
      ^  ^                                 |                                              ^        |  |
      |  |                                 +--a rank failed for want of another--> INQUIRE         |  |
      |  +------------------------------- every node is empty, and the job restarts ---------------+  |
      +--------------- NextRun --------------- IDLE <-------- a run of --each or --watch has ended ---+

The rules:

- The first real failure is the cause.
- A node with a problem is never started. One that is blamed is not started again, if the job can do without it.
- No two attempts overlap: a node counts as empty when it says so, or when its connection is Gone.
- Nothing restarts after a request to stop. All other endings are for judge.py to rule on.
- While a node of the attempt is suspended, so are all ranks and all timers.
"""

import math
import signal
from collections.abc import Callable, Iterable
from dataclasses import field, replace
from enum import Enum, auto
from typing import Any, get_args

from muster.control import diagnosis
from muster.control.attempt import Attempt
from muster.control.judge import Judge
from muster.control.relay import Relayed, relay
from muster.control.restarts import Decision
from muster.control.roster import LEADER, Roster
from muster.control.versions import differences
from muster.errors import MusterError
from muster.job import sweep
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
_NO_GROUP = 2.0  # a process that a rank has left behind may yet come in its place
_LATE_CAUSE = 0.25  # a dead rank's sockets close before it is reaped, so the others may report first
_STACKS_TIMEOUT, _NATIVE_STACKS_TIMEOUT = 4.0, 12.0  # from the question, or the latest page of an answer
_MORE_PROBLEMS = 2.0  # how long one node's problem waits for the others to report theirs
_LAST_CHECK = 3.0  # how long the verdict waits for NVML's word, where the job ends anyway
_SLOW = 120.0
_ENDS_OF_A_RUN = (Reason.SUCCEEDED, Reason.RANK_FAILED, Reason.HUNG, Reason.SOURCE_SAVED)


class Phase(Enum):
    GATHER = auto()  # nodes join and prepare
    ABORT = auto()  # the job cannot start; other nodes may be about to say the same
    RUN = auto()
    INQUIRE = auto()  # only consequences have been seen, so the cause is sought before anyone is blamed
    STOP = auto()  # the nodes are ending their ranks
    CHECK = auto()  # the nodes are empty, and say whether they are sound
    IDLE = auto()  # between two runs
    OVER = auto()


class Timer(Enum):
    JOIN = auto()
    STILL_WAITING = auto()
    STILL_PREPARING = auto()
    LAST_CALL = auto()
    MORE_PROBLEMS = auto()
    NO_PROGRESS = auto()
    FINALIZE = auto()
    NO_GROUP = auto()
    LATE_CAUSE = auto()
    STACKS = auto()
    UNKILLABLE = auto()
    LAST_CHECK = auto()
    BACKOFF = auto()


@dataclass
class Gone:
    """After Leaving: the node's ranks are dead for certain."""


Event = m.Message | Gone | Timer


class ProtocolError(Exception):
    """An event that cannot happen in this phase has happened."""


@dataclass
class Survey:
    """One round of asking every node for its stacks."""

    request: m.AskStacks = field(default_factory=m.AskStacks)
    follow_up: m.AskStacks | None = None
    askers: set[int] = field(default_factory=set)
    unanswered: set[int] = field(default_factory=set)
    pages: list[m.Stacks] = field(default_factory=list)
    suspicion: Timer | None = None  # NO_PROGRESS, FINALIZE or NO_GROUP, if that is why we ask


class JobState:
    """The state of a whole job, and the only thing that starts, stops or restarts its ranks.

    `claim_store` is called for each attempt. It returns node 0's loopback address and a port for the store.
    """

    def __init__(self, launch: Launch, now: float, claim_store: Callable[[], tuple[str, int]]) -> None:
        self.spec, self.rendezvous, self._claim_store = launch.spec, launch.rendezvous, claim_store
        self.driven = launch.driven
        self.supervision = launch.spec.supervision
        self.phase, self.now = Phase.GATHER, now
        self.roster = Roster(launch.rendezvous)
        self.size, self.judge = self.roster.size, Judge(launch, self.roster)
        self.run, self.number = launch.run, launch.attempts - 1  # the latter counts attempts, through all runs
        self.next_run: m.NextRun | None = None  # that waits for the ranks to end
        self.have_run: set[int] = set()  # the agents that have had ranks
        self.attempt, self.survey = Attempt(), Survey()
        self.problems: dict[int, Failure] = {}
        self.suspended: set[int] = set()
        self.paused_at: float | None = None
        self.silence_reported = False
        self.torch_differences: str | None = None  # as last said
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
            case m.Failed(n) | m.Done(n) | m.Finalizing(n) | m.Stopped(n) | m.Meeting(n) | m.LeftEarly(n):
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
            if not self.have_run:
                self._finish(outcome)
                self._turn_away(agent, join)
            else:
                self._tell([agent], m.NodeEnded(outcome))
            return
        self.roster.admit(agent, join)
        if len(members) >= self.size.min:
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
        if len(attempt.pending) == len(attempt.hosts) < self.size.max:
            attempt.outcome = Outcome(Reason.NODE_JOINED, 1, host=self.roster.members[agent].host)
            self._stop()
        elif self.rendezvous.by_hand:
            self._tell([agent], m.Notice("the job has the nodes it needs; standing by"))

    def _gather_problem(self, agent: int, message: m.NotPrepared) -> None:
        if message.failure.is_failed_check:
            can_do_without = self.roster.has_spare
        else:  # a job of fixed size that has never run is most likely mistyped, and would wait for a stand-in in vain
            may_go_on = self.rendezvous.nnodes.is_elastic or bool(self.have_run)
            can_do_without = agent != LEADER and may_go_on and self.roster.nodes_left > self.size.min
        if can_do_without:
            self._dismiss(agent, message)
            self._gather()
        else:
            self._enter(Phase.ABORT)
            # A check is the likelier fault if it fails everywhere, so the others' are worth waiting for.
            patience = self.supervision.health_timeout if message.failure.kind is FailureKind.HEALTH_CHECK else 0
            self._set_timer(Timer.MORE_PROBLEMS, _MORE_PROBLEMS + patience)
            self._collect_report(agent, message)

    def _dismiss(self, agent: int, message: m.NotPrepared) -> None:
        """A node that the job can do without has its trouble to itself."""
        failure = message.failure
        if failure.is_failed_check:  # it stays, since it may be the one that we live in
            self.problems[agent] = failure
            self.roster.benched.add(agent)
            self.judge.blame.add(agent)
            self._warn(f"going on without {failure.host}: {failure.summary}")
        else:
            self._tell([agent], m.NodeEnded(diagnosis.of_problems([failure])))
            self._forget(agent)
            self._warn(f"{failure.host} could not prepare; going on without it")

    def _collect_report(self, agent: int, report: m.Prepared | m.NotPrepared) -> None:
        if isinstance(report, m.NotPrepared):
            self.problems[agent] = report.failure
        else:
            self._note_prepared(agent, report)
        if len(self.problems) + len(self.roster.prepared) >= self.roster.expected:
            self._abort(agent, report)

    def _abort(self, agent: int, event: Event) -> None:
        problems = list(self.problems.values())
        if of_all := diagnosis.of_failed_checks(problems, len(self.roster.members)):
            self.judge.blame.clear(self.problems)
            return self._finish(diagnosis.of_problems([of_all]))
        for each in self.problems.keys() & self.roster.members.keys():
            if self.problems[each].is_failed_check:
                self.judge.blame.add(each)
        self._finish(diagnosis.of_problems(problems))

    def _on_missed(self, agent: int, missed: m.Missed) -> None:
        if self.roster.give_up_on(missed.node_rank):
            self.judge.blame.add_host(missed.host)
            if self.phase is Phase.GATHER:
                self._gather()

    def _ready(self) -> list[int]:
        idle = self.suspended | self.roster.benched
        return [agent for agent in self.roster.prepared if agent not in idle]

    def _gather(self, agent: int = LEADER, timer: Timer | None = None) -> None:
        """Start, if enough nodes are ready and no more are worth waiting for."""
        roster, size = self.roster, self.size
        ready = len(roster.prepared) - len((self.suspended | roster.benched) & roster.prepared.keys())
        has_leader = (LEADER in roster.prepared or LEADER in roster.benched) and LEADER not in self.suspended
        if ready < size.min or not has_leader or Timer.BACKOFF in self.timers:
            self.timers.cancel(Timer.LAST_CALL)
            if len(roster.members) - len(roster.benched) < size.min and Timer.JOIN not in self.timers:
                self._wait_for_nodes()
        elif self.have_run or (ready >= min(size.max, roster.nodes_left) and not roster.awaits_first_choice()):
            self._start()
        elif Timer.LAST_CALL not in self.timers:
            asked = self.spec.rendezvous
            self._set_timer(
                Timer.LAST_CALL, asked.last_call_timeout if size.is_elastic else self.rendezvous.join_timeout
            )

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
        if slow := self.roster.members.keys() - self.roster.prepared.keys() - self.roster.benched:
            self._show(m.Notice(f"still importing or building on {self.roster.hosts(slow)}"))
        self._set_timer(timer, _SLOW)

    def _start(self, agent: int = LEADER, timer: Timer | None = None) -> None:
        members, asked = self.roster.members, self.spec.rendezvous
        placements = self.roster.place(ready := self._ready())
        try:
            self.spec.check_ranks(world_size=next(iter(placements.values())).world_size)
            mismatch = self.driven and self.number < 0 and self.roster.mismatch(self.driven, self.spec)
            if mistake := mismatch or self.roster.unequal(ready):
                raise MusterError(mistake)
            loopback, port = self._claim_store()
        except MusterError as error:
            return self._finish(Outcome.of_error(error, members[LEADER].host))
        torches = [(members[each].host, self.roster.prepared[each].torch) for each in placements]
        if (text := differences(torches)) and text != self.torch_differences:
            self._warn(text)
        self.torch_differences = text
        self._enter(Phase.RUN)
        self.number += 1
        self.have_run.update(placements)
        hosts = {each: members[each].host for each in placements}
        ranks = {each: placement.ranks for each, placement in placements.items()}
        self.attempt = Attempt(hosts, ranks, self.now, set(placements))
        self._expect_progress()
        masters = self.roster.master_addrs(placements, asked.local_addr or asked.master_addr, loopback)
        nodes, sizes = [], node_sizes(placements.values())
        for each, placement in placements.items():
            assignment = Assignment(placement, self.number, self.judge.restarts, masters[each], port, sizes, self.run)
            self._tell([each], m.StartRanks(assignment))
            spans = self.roster.prepared[each].spans
            nodes.append(m.PlannedNode(hosts[each], list(ranks[each]), spans, members[each].node_rank))
        self._tell([LEADER], m.AttemptStarted(self.number, join_address(next(iter(masters.values())), port), nodes))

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

    def _relay(self, agent: int, message: Relayed) -> None:
        for agents, each in relay(agent, message, self.attempt, self.roster.members):
            self._tell(agents, each)

    # Losing nodes.

    def _forget(self, agent: int) -> None:
        # Until the job has begun, a node that is started by hand may be started again.
        self.roster.forget(agent, for_good=bool(self.have_run) or not self.rendezvous.by_hand)
        self.suspended.discard(agent)
        self._note_answer(agent)

    def _lose(self, agent: int, leaving: m.Leaving) -> None:
        if not leaving.was_stopped and (self.have_run or not self.rendezvous.by_hand):
            self.judge.blame.add(agent)
        self._forget(agent)

    def _leave_gathering(self, agent: int, leaving: m.Leaving) -> None:
        self._lose(agent, leaving)
        outcome = diagnosis.of_failures([leaving.failure])
        can_be_started_again = self.rendezvous.by_hand and (not self.have_run or self.roster.nodes_left == math.inf)
        if not can_be_started_again and self.judge.decide(outcome) is Decision.END:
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
        self._lose(agent, leaving)
        if self.phase is Phase.STOP and agent in self.attempt.pending:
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
        attempt = self.attempt
        # Nodes may stand a step apart, so one of them speaks for the job: the first to have a step.
        if heartbeat.step not in (None, attempt.reach.step) and attempt.counter in (None, agent):
            attempt.counter, attempt.reach = agent, attempt.reach._replace(step=heartbeat.step)
            self._show(m.Step(heartbeat.step or 0))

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

    def _on_meeting(self, agent: int, message: m.Meeting | m.LeftEarly) -> None:
        if isinstance(message, m.LeftEarly):
            self.attempt.left_early.append(message.rank)
        else:
            self.attempt.is_meeting = True
        if self.attempt.is_meeting and self.attempt.left_early:
            self._set_timer(Timer.NO_GROUP, _NO_GROUP)

    def _suspect_hang(self, agent: int, timer: Timer) -> None:
        if self.survey.suspicion is not Timer.NO_PROGRESS:
            self.survey.suspicion = timer
        self._ask_stacks(
            m.AskStacks(native=timer is Timer.NO_PROGRESS, for_diagnosis=bool(self.supervision.hang_timeout))
        )

    def _seek_cause(self, agent: int, timer: Timer) -> None:
        self._ask_stacks(m.AskStacks(for_diagnosis=True))

    def _on_ask_stacks(self, agent: int, request: m.AskStacks) -> None:
        self.survey.askers.add(agent)
        self._ask_stacks(request)

    def _ask_stacks(self, request: m.AskStacks) -> None:
        if self.survey.unanswered:  # those that are on their way will do, unless they say too little
            if request.for_diagnosis and not self.survey.request.for_diagnosis:
                self.survey.follow_up = request
            return
        self.survey.request = request
        self.survey.unanswered = self.attempt.hosts.keys() & self.roster.members.keys() - self.suspended
        if self.survey.unanswered:
            self._set_timer(Timer.STACKS, _NATIVE_STACKS_TIMEOUT if request.native else _STACKS_TIMEOUT)
            self._tell(self.survey.unanswered, request)
        else:
            self._close_survey()

    def _on_stacks(self, agent: int, page: m.Stacks) -> None:
        if agent in self.survey.unanswered:
            self.survey.pages.append(page)
            self.timers[Timer.STACKS] = max(self.timers[Timer.STACKS], self.now + _STACKS_TIMEOUT)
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
        if survey.follow_up and self.phase in (Phase.RUN, Phase.INQUIRE):
            self.survey.suspicion = survey.suspicion
            self._ask_stacks(survey.follow_up)
        elif self.phase is Phase.INQUIRE and Timer.LATE_CAUSE not in self.timers:
            self.attempt.stacks = stacks
            self._stop()
        elif self.phase is Phase.RUN and survey.suspicion is Timer.FINALIZE:
            if diagnosis.is_stuck_in_finalize(stacks):
                self._stop_hung(FINALIZE_TIMEOUT, stacks)
        elif self.phase is Phase.RUN and survey.suspicion is Timer.NO_GROUP:
            if outcome := diagnosis.of_unformed_group(self.attempt.left_early, stacks):
                self.attempt.outcome = outcome
                self._stop()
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
        if self.judge.may_restart and (attempt.outcome or all(map(is_its_doing, attempt.failures))):
            attempt.outcome = request.outcome
        self.judge.may_restart = False

    def _stop(self, number: int = signal.SIGTERM, from_outside: bool = False) -> None:
        attempt = self.attempt
        self._enter(Phase.STOP)
        self._set_timer(Timer.UNKILLABLE, self.supervision.grace + UNKILLABLE)
        self.survey.suspicion, attempt.pending = None, set(attempt.hosts)
        attempt.reach = attempt.reach._replace(seconds=self.now - attempt.began)
        # A rank that raised is left to finish its traceback and its exit handlers.
        spared = [each.rank for each in attempt.failures if each.rank is not None and not each.is_consequence]
        self._tell(attempt.hosts, m.StopRanks(int(number), from_outside, spared))

    def _on_stopped(self, agent: int, stopped: m.Stopped) -> None:
        self.attempt.note_stopped(stopped)
        self._on_empty(agent)

    def _on_empty(self, agent: int) -> None:
        self.attempt.pending.discard(agent)
        self._end_attempt_if_empty()

    def _end_attempt_if_empty(self) -> None:
        """A job that ends anyway does not wait for a suspended node, which will end its ranks when it wakes."""
        pending = self.attempt.pending
        if len(pending) > len(self.suspended) or LEADER in pending or not pending <= self.suspended:
            return
        outcome = self.attempt.diagnose()
        if not pending:
            self.attempt.outcome = outcome
            self._check_nodes(outcome)
        elif not self._may_go_on(outcome):
            self._end_job_with_attempt(outcome)

    def _give_up_on_ranks(self, agent: int, timer: Timer) -> None:
        attempt, roster = self.attempt, self.roster
        stuck = fold(attempt.hosts[each] for each in attempt.pending)
        self._warn(f"processes on {stuck} outlast SIGKILL, as if stuck in a driver")
        outcome = attempt.diagnose()
        for each in attempt.pending & roster.members.keys():
            self.judge.blame.add(each)
        if self.judge.decide(outcome) is Decision.RESTART_FREE:
            outcome = Outcome.of(Reason.ERROR, Failure(FailureKind.UNKILLABLE, stuck))
        self._end_job_with_attempt(outcome)

    # Checking the nodes, and deciding.

    def _check_nodes(self, outcome: Outcome) -> None:
        attempt, roster = self.attempt, self.roster
        may_go_on = self._may_go_on(outcome)
        with_checks = {agent for agent in self._ready() if roster.prepared[agent].has_checks}
        if may_go_on:
            attempt.pending = with_checks
        elif self.judge.may_restart and outcome.reason in (Reason.RANK_FAILED, Reason.HUNG):
            attempt.pending = with_checks & attempt.hosts.keys()
        if not attempt.pending:
            return self._conclude()
        self._enter(Phase.CHECK)
        self._tell(attempt.pending, m.Check(may_go_on))
        if not may_go_on:
            self._set_timer(Timer.LAST_CHECK, _LAST_CHECK)

    def _on_checked(self, agent: int, checked: m.Checked) -> None:
        if checked.fault:
            self.attempt.faults[agent] = checked.fault
        self._stop_waiting_for_check(agent)

    def _leave_checking(self, agent: int, leaving: m.Leaving) -> None:
        self._lose(agent, leaving)
        self.attempt.hosts.pop(agent, None)
        self.attempt.faults.pop(agent, None)
        if not self.roster.has_enough and self.attempt.diagnose().reason is Reason.NODE_JOINED:
            self.attempt.outcome = diagnosis.of_failures([leaving.failure])
        self._stop_waiting_for_check(agent)

    def _stop_waiting_for_check(self, agent: int) -> None:
        self.attempt.pending.discard(agent)
        if not self.attempt.pending:
            self._conclude()

    def _conclude_on_request(self, agent: int, request: m.StopJob) -> None:
        outcome = self.attempt.diagnose()
        self._end_job_with_attempt(outcome, request.outcome if self._may_go_on(outcome) else None)

    def _may_go_on(self, outcome: Outcome) -> bool:
        return self.judge.may_go_on(outcome) or self._only_ends_run(outcome)

    def _conclude(self, agent: int = LEADER, timer: Timer | None = None) -> None:
        attempt = self.attempt
        outcome, restart = self.judge.rule(attempt, checked=len(self._ready()))
        if self.next_run and self.judge.may_restart and outcome.reason in _ENDS_OF_A_RUN:
            restart = None
        self._tell([LEADER], m.AttemptEnded(self.number, outcome, attempt.usage, attempt.reach.step))
        if restart:
            self._show(restart)
            self._gather_anew(restart.delay)
        elif self._only_ends_run(outcome) and attempt.faults.keys() <= self.roster.benched:
            self._end_run(outcome)
        else:
            self._finish(outcome)

    def _gather_anew(self, delay: float = 0) -> None:
        self._enter(Phase.GATHER)
        self.attempt = Attempt()
        self._follow_suspension()
        if delay:
            self._set_timer(Timer.BACKOFF, delay)
        self._gather()

    def _end_job_with_attempt(self, outcome: Outcome, of_job: Outcome | None = None) -> None:
        self._tell([LEADER], m.AttemptEnded(self.number, outcome, self.attempt.usage, self.attempt.reach.step))
        self._finish(of_job or outcome)

    # From run to run.

    def _only_ends_run(self, outcome: Outcome) -> bool:
        may_follow = self.spec.runs.are_several and self.judge.may_restart and self.roster.has_enough
        return may_follow and outcome.reason in _ENDS_OF_A_RUN

    def _end_run(self, outcome: Outcome) -> None:
        self._tell(self.roster.members, m.RunEnded(replace(outcome, restarts=self.judge.restarts)))
        self._enter(Phase.IDLE)
        self.attempt = Attempt()
        if self.next_run:
            self._begin_run(LEADER, self.next_run)

    def _begin_run(self, agent: int, request: m.NextRun) -> None:
        if self.spec.runs.each and request.number >= sweep.count(self.spec):
            return self._finish(Outcome(Reason.SWEPT, request.code))
        self.run, self.next_run, self.silence_reported = request.number, None, False
        self.judge.begin_run()
        self._gather_anew()

    def _cut_run_short(self, agent: int, request: m.NextRun) -> None:
        self.next_run = request
        if self.phase in (Phase.RUN, Phase.INQUIRE):
            self.attempt.outcome = Outcome(Reason.SOURCE_SAVED, exit_status(-signal.SIGTERM))
            self._stop()

    def _leave_idle(self, agent: int, leaving: m.Leaving) -> None:
        self._lose(agent, leaving)
        if self.roster.nodes_left < self.size.min:
            self._finish(diagnosis.of_failures([leaving.failure]))

    def _finish(self, outcome: Outcome) -> None:
        self.phase, self.outcome = Phase.OVER, self.judge.of_job(outcome)
        self.timers.clear()
        members = self.roster.members
        # Where each node has a command of its own, that of a spare which was never needed has done its job.
        has_spares = self.rendezvous.spares and self.have_run and not self.driven
        unused = members.keys() - self.have_run - self.roster.benched - {LEADER} if has_spares else set()
        self._tell(unused, m.JobEnded(Outcome(Reason.SUCCEEDED, 0)))
        self._tell((agent for agent in members if agent not in unused), m.JobEnded(self.outcome))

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
    m.Missed: JobState._on_missed,
    m.NextRun: JobState._cut_run_short,
    m.Suspend: JobState._suspend,
    m.Resume: JobState._resume,
    **dict.fromkeys(get_args(Relayed), JobState._relay),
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
        Timer.BACKOFF: JobState._gather,
        m.NextRun: JobState._begin_run,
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
        Timer.NO_GROUP: JobState._suspect_hang,
        m.Meeting: JobState._on_meeting,
        m.LeftEarly: JobState._on_meeting,
    },
    Phase.INQUIRE: {
        **_WHILE_ALIVE,
        **_WHILE_RANKS_RUN,
        m.Prepared: JobState._note_prepared,
        **dict.fromkeys((m.Finalizing, m.Meeting, m.LeftEarly), JobState._ignore),
        Timer.LATE_CAUSE: JobState._seek_cause,
    },
    Phase.STOP: {
        **_WHILE_ALIVE,
        m.Prepared: JobState._note_prepared,
        m.NotPrepared: JobState._dismiss,
        m.Failed: JobState._note_failure,
        m.Done: JobState._ignore,
        **dict.fromkeys((m.Finalizing, m.Meeting, m.LeftEarly), JobState._ignore),
        m.Stopped: JobState._on_stopped,
        m.Leaving: JobState._leave_stopping,
        Gone: JobState._on_gone,
        m.Suspend: JobState._suspend_stopping,
        m.StopJob: JobState._hasten_on_request,
        Timer.UNKILLABLE: JobState._give_up_on_ranks,
    },
    Phase.CHECK: {
        **_WHILE_ALIVE,
        m.Prepared: JobState._note_prepared,
        m.NotPrepared: JobState._dismiss,
        m.Checked: JobState._on_checked,
        m.Leaving: JobState._leave_checking,
        m.StopJob: JobState._conclude_on_request,
        Timer.LAST_CHECK: JobState._conclude,
    },
    Phase.IDLE: {
        **_WHILE_ALIVE,
        m.Prepared: JobState._note_prepared,
        m.NotPrepared: JobState._dismiss,
        m.Leaving: JobState._leave_idle,
        m.StopJob: JobState._finish_on_request,
        m.NextRun: JobState._begin_run,
    },
}
# Whatever agents may say is still on its way when the job ends.
TRANSITIONS[Phase.OVER] = {
    **{kind: JobState._ignore for row in TRANSITIONS.values() for kind in row if not isinstance(kind, Timer)},
    m.Join: JobState._turn_away,
}
