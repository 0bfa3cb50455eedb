"""The driver's decisions, with no I/O and no clock. It has the shape of control/state.py.

An event and the time go in, and a list of actions comes out. TRANSITIONS, at the end of this file, says what each event
does in each phase; a pair that is not there is a ProtocolError.

    STARTING --a rank runs--> RUNNING --the coordinator's outcome--> DRAINING --all output is in--> CLOSING --> OVER
        |                        |                                                                    ^
        +------------------------+-------- no outcome will come, or no rank has run ------------------+

The rules:

- The coordinator's outcome is the job's. The driver adds what it alone saw: what became of each node's transport.
- It hangs up only when every sound node's last output has come, or has stopped coming.
"""

import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

from muster.control.restarts import Decision, decide
from muster.control.state import ProtocolError
from muster.errors import MusterError
from muster.job import sweep
from muster.job.hosts import expand
from muster.job.launch import Launch
from muster.job.plan import fill_seats
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, Outcome, Reason
from muster.protocol.timeouts import HEARTBEAT, Silence, Timeouts
from muster.system.dataclass import dataclass
from muster.system.timers import Timers
from muster.words import fold

_MORE_TROUBLE = 0.2  # hosts that fail alike mostly do so together
_SLOW = 20.0
_HASTE = 1.0  # how long output may stall after a node was lost, or a kill
_TRANSPORTS_END = 5.0  # for them to end by themselves, so that Slurm's accounts get the agents' own codes


class Phase(Enum):
    STARTING = auto()
    RUNNING = auto()
    DRAINING = auto()  # mpirun drops the output that it still holds when its last task ends, so node 0 stays
    CLOSING = auto()
    OVER = auto()


class Timer(Enum):
    HEARTBEAT = auto()
    STILL_WAITING = auto()
    MORE_TROUBLE = auto()
    STALL = auto()


# Events. A node is known by its node rank.


@dataclass
class Connected:
    """A transport to these nodes has been started."""

    nodes: range


@dataclass
class FromNode:
    node: int
    message: m.Message


@dataclass
class FromUser:
    message: m.Message


@dataclass
class Output:
    """A rank has written something."""


@dataclass
class NotListening:
    """Our own reader is stuck, so we read nothing, and nobody's silence counts."""


@dataclass
class Disconnected:
    node: int
    summary: str  # as in "ssh exited with code 255"
    code: int | None  # of the process that ended, if one did
    stderr_tail: str


@dataclass
class TransportsEnded:
    pass


Event = Connected | FromNode | FromUser | Output | NotListening | Disconnected | TransportsEnded


# Actions.


@dataclass
class Send:
    message: m.Message
    node: int | None = None  # None is all


@dataclass
class Show:
    message: m.Message


@dataclass
class HangUp:
    """Close every agent's stdin, which also ends one that never joined."""


Action = Send | Show | HangUp


class Relaunch(NamedTuple):
    delay: float
    nodes: Sequence[int] = ()  # those to go on with, which costs no restart; with none, all
    order: Sequence[int] = ()


class DriverState:
    """What the driver knows of the agents that it has started once. `outcome` is there when the phase is OVER."""

    def __init__(self, launch: Launch, transport: str, now: float) -> None:
        self.launch, self.transport, self.timeouts = launch, transport, Timeouts.of(launch)
        self.names = list(launch.rendezvous.names)
        self.phase, self.now = Phase.STARTING, now
        self.alive = set(range(len(self.names)))  # not ended, nor lost
        self.connected: set[int] = set()
        self.greeted: set[int] = set()
        self.sound: set[int] = set()  # greeted, and in no trouble since
        self.silences: dict[int, Silence] = {}
        self.troubles: dict[int, Outcome] = {}  # of nodes that ended by themselves, or were lost
        self.lost: dict[int, Outcome] = {}  # those that the job has gone on without
        self.verdict: Outcome | None = None  # the coordinator's
        # What the coordinator has said of the job so far, for the one that may follow it.
        self.attempts, self.restarts, self.blamed = launch.attempts, launch.restarts, list(launch.blamed)
        self.run = launch.run
        self.run_ended: dict[int, m.RunEnded] = {}  # by node, until all have said so
        self.seats = list(launch.rendezvous.order or self.alive)[: len(self.names) - launch.rendezvous.spares]
        self.coordinator_address: m.CoordinatorAddress | None = None
        self.stop_requested = self.in_haste = self.node_0_is_dead = False
        self.timers: Timers[Timer] = Timers({Timer.HEARTBEAT: now + HEARTBEAT, Timer.STILL_WAITING: now + _SLOW})
        self._actions: list[Action] = []

    @property
    def deadline(self) -> float:
        """When to call `tick` next."""
        return self.timers.earliest

    def receive(self, event: Event, now: float) -> list[Action]:
        self.now = now
        self._step(event)
        return self._flush()

    def tick(self, now: float) -> list[Action]:
        self.now = now
        for timer in self.timers.due(now):
            self._step(timer)
        return self._flush()

    @property
    def outcome(self) -> Outcome:
        troubles = {
            node: trouble
            for node, trouble in self.troubles.items()
            # That the others then lost node 0 is no news, if we know what became of it.
            if not (trouble.reason is Reason.COORDINATOR_LOST and 0 in self.troubles)
        }
        nobody_spoke = MusterError("the agents ended without a word.", code=1)
        outcome = self.verdict or next(iter(troubles.values()), None) or Outcome.of_error(nobody_spoke, self.names[0])
        others = [trouble for _, trouble in sorted(troubles.items()) if trouble is not outcome]
        lost = [self.names[node] for node, each in {**self.lost, **troubles}.items() if each.reason is Reason.NODE_LOST]
        if outcome.was_stopped or len(lost) == len(self.names):  # then it is the transports that have ended
            lost = []
        blamed = outcome.blamed if self.verdict and outcome.blamed else list(dict.fromkeys([*self.blamed, *lost]))
        return replace(outcome, other_nodes=others, restarts=max(outcome.restarts, self.restarts), blamed=blamed)

    def relaunch(self) -> Relaunch | None:
        """Whether to start the agents again: without node 0, whose coordinator has gone with it; or on new nodes."""
        outcome, driven, nnodes = self.outcome, self.launch.driven, self.launch.rendezvous.nnodes
        if self.stop_requested or (self.launch.spec.runs.each and self.run >= sweep.count(self.launch.spec)):
            return None
        # The coordinator has waited for the ranks of any other node. Its own may run on until it misses us.
        may_be_cut_off = 0 in self.troubles and not self.node_0_is_dead and self.attempts > self.launch.attempts
        lease = self.timeouts.driver + 2 * HEARTBEAT
        delay = max(0, lease - self.silences[0].seconds) if may_be_cut_off else 0
        if 0 in self.troubles and not self.verdict and len(nodes := self._survivors()) >= nnodes.min:
            return Relaunch(delay, nodes, self._order_among(nodes))
        if not (driven and driven.replaces_nodes and outcome.lost_a_node):
            return None
        decision = decide(outcome, self.launch.spec.supervision, nnodes._replace(min=nnodes.max), nodes_left=math.inf)
        return None if decision is Decision.END else Relaunch(delay)

    def _survivors(self) -> list[int]:
        """Blamed nodes are left out too, if enough others are there."""
        ended = {**self.lost, **self.troubles}
        gone = {node for node, each in ended.items() if each.reason is not Reason.COORDINATOR_LOST}
        nodes = [node for node in range(len(self.names)) if node not in gone]
        sound = [node for node in nodes if self.names[node] not in self.blamed]
        return sound if len(sound) >= self.launch.rendezvous.nnodes.min else nodes

    def _order_among(self, nodes: list[int]) -> list[int]:
        """Their new node ranks, in the order in which they are to get ranks."""
        new = {node: at for at, node in enumerate(nodes)}
        return [new[node] for node in fill_seats(self.seats, nodes)]

    def _step(self, event: Event | Timer) -> None:
        kind = event if isinstance(event, Timer) else type(event)
        if not (handler := TRANSITIONS[self.phase].get(kind)):
            raise ProtocolError(f"{getattr(kind, '__name__', kind)} came in the driver's phase {self.phase.name}")
        handler(self, event)

    def _ignore(self, event: Event) -> None:
        pass

    # While the job goes on.

    def _on_connected(self, event: Connected) -> None:
        self.connected.update(event.nodes)
        for node in event.nodes:  # a transport that is tried again gets no more time
            self.silences.setdefault(node, Silence())
        if self.coordinator_address:
            self._actions.append(Send(self.coordinator_address, event.nodes[0]))

    def _hear(self, event: FromNode) -> bool:
        """Whether the node is one that we still listen to."""
        if event.node not in self.alive:
            return False
        self.silences[event.node].end()
        self.greeted.add(event.node)
        self.sound.add(event.node)
        if isinstance(message := event.message, m.NodeEnded):
            ended, failure = message.outcome, message.outcome.failure
            saw_it_end = ended.reason is Reason.COORDINATOR_LOST and failure and failure.kind is FailureKind.NODE_LOST
            self.node_0_is_dead |= event.node == 0 or bool(saw_it_end)
        return True

    def _on_node(self, event: FromNode) -> None:
        if not self._hear(event):
            return
        match event.message:
            case m.Heartbeat():
                pass
            case m.CoordinatorAddress() as address:
                self.coordinator_address = address
                self._actions.append(Send(address))
            case m.NodeEnded(outcome):
                self._on_trouble(event.node, outcome)
            case m.JobEnded(outcome):
                self.alive.remove(event.node)
                self._on_verdict(outcome)
            case m.RunEnded() as ended:
                if event.node == 0 or event.node in self.seats:
                    self.run_ended[event.node] = ended
                    self._end_run_if_drained()
            case message:
                if isinstance(message, m.AttemptStarted):
                    self.phase, self.attempts = Phase.RUNNING, message.attempt + 1
                    self.seats = [node.node_rank or 0 for node in message.nodes]
                elif isinstance(message, m.Restarting):
                    self.restarts, self.blamed = message.outcome.restarts, message.outcome.blamed
                    self._doubt_lost_nodes(message.outcome)
                self._actions.append(Show(message))

    def _doubt_lost_nodes(self, outcome: Outcome) -> None:
        """srun does not tell us of one task's end. The job's end is not to wait for such a node, unless it speaks."""
        lost = {
            host for group in outcome.failures if group.example.is_node_loss for host in expand(group.members.hosts)
        }
        self.sound -= {node for node, name in enumerate(self.names) if name in lost}

    def _end_run_if_drained(self) -> None:
        if 0 in self.run_ended and all(node in self.run_ended for node in self.seats if node in self.alive):
            self._actions.append(Show(self.run_ended[0]))
            self.run_ended = {}

    def _on_first_output(self, event: Output) -> None:
        self.phase = Phase.RUNNING

    def _on_user(self, event: FromUser) -> None:
        request = event.message
        if isinstance(request, m.StopJob):
            self._note_stop(request)
            # No rank is there to be gentle with; or no coordinator, and the other nodes are stopping by themselves.
            if self.phase is Phase.STARTING or (0 not in self.alive and self.in_haste):
                return self._on_verdict(request.outcome)
        if isinstance(request, m.NextRun):
            self.run, self.restarts = request.number, 0
        if 0 in self.alive:
            self._actions.append(Send(request, 0))

    def _note_stop(self, request: m.StopJob) -> None:
        self.stop_requested = True
        self.in_haste |= request.signal == signal.SIGKILL

    def _on_disconnected(self, event: Disconnected) -> None:
        self._note_disconnected(event)
        if event.node in self.alive:
            self._lose(event, FailureKind.NODE_LOST)

    def _note_disconnected(self, event: Disconnected) -> None:
        self.connected.discard(event.node)
        self.node_0_is_dead |= event.node == 0 and event.code is not None

    def _send_heartbeats(self, timer: Timer) -> None:
        self._actions.append(Send(m.Heartbeat()))
        self.timers[timer] = self.now + HEARTBEAT

    def _watch_nodes(self, timer: Timer) -> None:
        self._send_heartbeats(timer)
        join_timeout = self.launch.rendezvous.join_timeout
        for node in sorted(self.alive & self.silences.keys()):
            # For a node that never came, we speak before the coordinator: we know more.
            timeout, lead = (self.timeouts.agent, 0.0) if node in self.greeted else (join_timeout, 1.5 * HEARTBEAT)
            if self.silences[node].outlasts(timeout - lead):
                self._lose(Disconnected(node, f"no answer within {timeout:g} s", None, ""), FailureKind.NODE_SILENT)

    def _say_who_is_missing(self, timer: Timer) -> None:
        """The coordinator does, once it is there itself."""
        if 0 in self.connected and 0 not in self.greeted:
            missing = fold(self.names[node] for node in sorted(self.alive - self.greeted))
            self._actions.append(Show(m.Notice(f"waiting for {self.transport} to start muster on {missing}")))
            self.timers[timer] = self.now + 3 * _SLOW

    def _forgive_silence(self, event: NotListening) -> None:
        for silence in self.silences.values():
            silence.end()

    def _lose(self, event: Disconnected, kind: FailureKind) -> None:
        self._on_trouble(event.node, self._loss(event, kind))

    def _loss(self, event: Disconnected, kind: FailureKind) -> Outcome:
        reason = Reason.NODE_LOST
        if event.node not in self.greeted:
            reason, kind = Reason.ERROR, FailureKind.NODE_UNREACHED
        failure = Failure(kind, self.names[event.node], None, event.code or 1, event.summary)
        failure.stderr_tail, failure.transport = event.stderr_tail, self.transport
        return replace(Outcome.of(reason, failure), code=1)

    def _note_trouble(self, node: int, outcome: Outcome) -> Outcome:
        self.alive.remove(node)
        self.sound.discard(node)
        self.troubles[node] = replace(outcome, node=self.names[node])
        return self.troubles[node]

    def _on_trouble(self, node: int, outcome: Outcome) -> None:
        trouble, supervision = self._note_trouble(node, outcome), self.launch.spec.supervision
        nodes_left = len(self.alive) if 0 in self.alive else 0  # whatever its trouble, to the job the node is lost
        lost = replace(trouble, reason=Reason.NODE_LOST)
        if decide(lost, supervision, self.launch.rendezvous.nnodes, nodes_left) is Decision.RESTART_FREE:
            self.lost[node] = self.troubles.pop(node)
            self._end_run_if_drained()
            if outcome.reason is not Reason.COORDINATOR_LOST:  # which of the two is lost, time will tell
                self._actions.append(Show(m.Restarting(trouble, supervision.max_restarts, is_free=True)))
                self._actions.append(Send(m.Missed(node, self.names[node]), 0))
        elif not self.alive:
            self._close()
        elif len(self.troubles) == 1:
            self.timers[Timer.MORE_TROUBLE] = self.now + _MORE_TROUBLE

    def _give_up_starting(self, timer: Timer) -> None:
        self._close()

    def _give_up_running(self, timer: Timer) -> None:
        if 0 in self.alive:  # without node 0, the others stop by themselves
            self._actions.append(Send(m.StopJob(next(iter(self.troubles.values())), int(signal.SIGTERM)), 0))

    def _on_verdict(self, outcome: Outcome) -> None:
        self.verdict = outcome
        self.in_haste |= outcome.lost_a_node  # the lost node is among those that we would wait for
        if self.phase is Phase.STARTING:
            return self._close()
        self.phase = Phase.DRAINING
        self.timers.cancel(Timer.MORE_TROUBLE, Timer.STILL_WAITING)
        self._expect_output(Output())
        self._close_if_drained()

    # Afterwards.

    def _expect_output(self, event: Output | NotListening) -> None:
        if self.phase is Phase.CLOSING:
            self.timers[Timer.STALL] = self.now + _TRANSPORTS_END
        else:
            self.timers[Timer.STALL] = self.now + (_HASTE if self.in_haste else self.timeouts.agent)

    def _on_late_user(self, event: FromUser) -> None:
        if isinstance(event.message, m.StopJob):
            self._note_stop(event.message)
        if isinstance(event.message, m.Resume) or self.in_haste:
            self._expect_output(NotListening())

    def _on_late_node(self, event: FromNode) -> None:
        if not self._hear(event):
            return
        match event.message:
            case m.JobEnded(outcome):
                self.alive.remove(event.node)
                self.verdict = self.verdict or outcome
            case m.NodeEnded():  # most likely because node 0 has ended, or we have hung up
                self.alive.remove(event.node)
            case m.Heartbeat() | m.CoordinatorAddress():
                pass
            case message:
                self._actions.append(Show(message))
        if self.phase is Phase.DRAINING:
            self._close_if_drained()

    def _on_disconnected_draining(self, event: Disconnected) -> None:
        self._note_disconnected(event)
        if event.node in self.alive and event.node in self.greeted:
            self._note_trouble(event.node, self._loss(event, FailureKind.NODE_LOST))
        self._close_if_drained()

    def _close_if_drained(self) -> None:
        if self.alive.isdisjoint(self.sound):
            self._close()

    def _give_up_draining(self, timer: Timer) -> None:
        for node in sorted(self.alive & self.sound):
            missed = Disconnected(node, "its last output did not arrive", None, "")
            self._note_trouble(node, self._loss(missed, FailureKind.NODE_SILENT))
        self._close()

    def _close(self) -> None:
        self.phase = Phase.CLOSING
        self.timers.clear()
        self._actions.append(HangUp())
        self._expect_output(Output())
        self._finish_if_closed()

    def _on_disconnected_closing(self, event: Disconnected) -> None:
        self._note_disconnected(event)
        self._finish_if_closed()

    def _finish_if_closed(self) -> None:
        if self.connected.isdisjoint(self.sound):
            self._finish(TransportsEnded())

    def _finish(self, event: TransportsEnded | Timer) -> None:
        self.phase = Phase.OVER
        self.timers.clear()

    def _flush(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions


_Row = dict[type | Timer, Callable[[DriverState, Any], None]]

_UNTIL_THE_VERDICT: _Row = {
    Connected: DriverState._on_connected,
    FromNode: DriverState._on_node,
    FromUser: DriverState._on_user,
    NotListening: DriverState._forgive_silence,
    Disconnected: DriverState._on_disconnected,
    TransportsEnded: DriverState._finish,
    Timer.HEARTBEAT: DriverState._watch_nodes,
    Timer.STILL_WAITING: DriverState._say_who_is_missing,
}
_AFTER_IT: _Row = {
    FromNode: DriverState._on_late_node,
    FromUser: DriverState._on_late_user,
    Output: DriverState._expect_output,
    NotListening: DriverState._expect_output,
    TransportsEnded: DriverState._finish,
    Connected: DriverState._on_connected,
}

TRANSITIONS: dict[Phase, _Row] = {
    Phase.STARTING: {
        **_UNTIL_THE_VERDICT,
        Output: DriverState._on_first_output,
        Timer.MORE_TROUBLE: DriverState._give_up_starting,
    },
    Phase.RUNNING: {
        **_UNTIL_THE_VERDICT,
        Output: DriverState._ignore,
        Timer.MORE_TROUBLE: DriverState._give_up_running,
    },
    Phase.DRAINING: {
        **_AFTER_IT,
        Disconnected: DriverState._on_disconnected_draining,
        Timer.HEARTBEAT: DriverState._send_heartbeats,
        Timer.STALL: DriverState._give_up_draining,
    },
    Phase.CLOSING: {**_AFTER_IT, Disconnected: DriverState._on_disconnected_closing, Timer.STALL: DriverState._finish},
    # The transports are being ended, and what they still held comes out.
    Phase.OVER: dict.fromkeys((*_AFTER_IT, Disconnected), DriverState._ignore),
}
