"""The shell around the job's state machine: its sockets, its clock, and the store's port."""

import asyncio
import itertools
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from muster.control.roster import LEADER
from muster.control.state import Gone, JobState, Outbox, ProtocolError
from muster.frozen.node import answer
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.channel import Channel
from muster.protocol.endings import Failure, FailureKind
from muster.protocol.timeouts import HEARTBEAT, Timeouts
from muster.system import debug
from muster.system.address import StorePort, candidates, is_loopback, is_own, loopback
from muster.system.timers import Alarm

_KILL_TIME = 0.25  # what a fork server gets, after the death of its agent, to kill the ranks


class Coordinator:
    """Lives in node 0's agent. Turns connections and time into events for a JobState, and sends its answers.

    `on_error` gets a ProtocolError of our own making, which is a bug and must end the job.
    """

    def __init__(
        self, launch: Launch, to_leader: Callable[[m.Message], None], on_error: Callable[[Exception], None]
    ) -> None:
        self.launch, self.to_leader, self.on_error = launch, to_leader, on_error
        self.timeout = Timeouts.of(launch).node
        self.loop = asyncio.get_running_loop()
        self.state = JobState(launch, self.loop.time(), self._claim_store)
        self.alarm = Alarm(self._on_alarm)
        self.channels: dict[int, Channel] = {}
        self.numbers = itertools.count(LEADER + 1)
        self.server: asyncio.Server | None = None
        self.store: StorePort | None = None

    async def serve(self, listener: socket.socket) -> None:
        self.server = await Channel.serve(listener, self.launch.rendezvous.key, self._serve_agent)
        self._watch_agents()

    def send(self, message: m.Message) -> None:
        """From the agent that we live in."""
        try:
            self._receive(LEADER, message)
        except ProtocolError as error:
            self.on_error(error)

    async def _serve_agent(self, channel: Channel) -> None:
        self.channels[agent := next(self.numbers)] = channel
        try:
            while (message := await channel.receive()) and agent in self.channels:
                if isinstance(message, (m.Code, m.WantCode)):
                    channel.send(answer(self.launch, message))
                    continue
                if isinstance(message, m.Heartbeat):
                    channel.send(m.Heartbeat(message.sent_at, clock=time.time()))
                elif isinstance(message, m.Join):
                    message = self._with_addresses(message, channel)
                self._receive(agent, message)
        except ProtocolError as error:
            self._lose(agent, FailureKind.NODE_LOST, f"it broke muster's protocol ({error})", self.timeout)
        # If the connection broke, the node may live on, and its ranks with it until their lease ends.
        dying = _KILL_TIME if channel.was_closed else self.timeout
        self._lose(agent, FailureKind.NODE_LOST, "muster there has ended or was killed", dying)

    def _with_addresses(self, join: m.Join, channel: Channel) -> m.Join:
        """An address that is not ours forwards our port to us, and need not forward the store's."""
        rendezvous, reached = self.launch.rendezvous, join.reached
        store_has_our_port = rendezvous.master_port in rendezvous.ports and not rendezvous.nnodes.is_elastic
        if rendezvous.by_hand and not store_has_our_port and reached and not is_own(reached):
            reached = channel.local_address
            if is_loopback(reached):  # by a proxy on this host
                reached = candidates([], self.launch.spec.rendezvous.interface)[0]
        return replace(join, reached=reached, address=channel.peer_address)

    def _watch_agents(self) -> None:
        for agent, channel in list(self.channels.items()):
            if agent not in self.state.suspended and channel.silence.outlasts(self.timeout):
                why = f"no word from it for {self.timeout:g} s; it is down or cut off"
                self._lose(agent, FailureKind.NODE_SILENT, why, dying=0)
        self.loop.call_later(HEARTBEAT, self._watch_agents)

    def _lose(self, agent: int, kind: FailureKind, why: str, dying: float) -> None:
        """`dying` is how long its ranks may still live."""
        if not (channel := self.channels.pop(agent, None)):
            return
        channel.abort()
        if not self.launch.outlives_nodes:
            dying = 0  # no later attempt could meet them
        if join := self.state.roster.members.get(agent):
            self._receive(agent, m.Leaving(Failure(kind, join.host, summary=why), dying))
        self.loop.call_later(dying, self._receive, agent, Gone())

    def _receive(self, agent: int, event: m.Message | Gone) -> None:
        if isinstance(event, Gone) or not m.is_routine(event):
            debug.log(f"coordinator, in {self.state.phase.name}, from agent {agent}", event)
        self._deliver(self.state.receive(agent, event, self.loop.time()))

    def _on_alarm(self) -> None:
        now = self.loop.time()
        if due := [timer.name for timer, deadline in self.state.timers.items() if deadline <= now]:
            debug.log(f"coordinator, in {self.state.phase.name}, timers", due)
        try:
            self._deliver(self.state.tick(now))
        except ProtocolError as error:
            self.on_error(error)

    def _deliver(self, outbox: Outbox) -> None:
        last, encoded = None, b""
        for agent, message in outbox:
            debug.log(f"coordinator, in {self.state.phase.name}, to agent {agent}", message)
            if agent == LEADER:
                self.loop.call_soon(self.to_leader, message)
            elif agent in self.channels:
                if message is not last:
                    last, encoded = message, m.encode(message)
                self.channels[agent].send(encoded)
        self.alarm.set(self.state.deadline)

    def _claim_store(self) -> tuple[str, int]:
        """Each attempt gets a store of its own, so that no rank can read a dead attempt's keys."""
        rendezvous = self.launch.rendezvous
        if self.server and not rendezvous.takes_newcomers:
            self.server.close()  # everyone is here, and the port may be the one that the store needs
        if self.store:
            self.store.release()
        self.store = StorePort(None if rendezvous.nnodes.is_elastic else rendezvous.master_port)
        return loopback(), self.store.port
