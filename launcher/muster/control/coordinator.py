"""The shell around the state machine: its sockets, its clock, and the store's port."""

import asyncio
import itertools
import math
import socket
from collections.abc import Callable

from muster.control.roster import LEADER
from muster.control.state import Job, Outbox, Phase
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.channel import Channel
from muster.system.address import StorePort, join_address, loopback

HEARTBEAT = 2.0


def node_timeout(launch: Launch) -> float:
    """How long a node may be silent. An elastic job goes on without it, so it decides sooner."""
    return 10 if launch.spec.elastic else 30


class Coordinator:
    def __init__(self, launch: Launch, to_leader: Callable[[m.Message], None]) -> None:
        self.launch, self.to_leader = launch, to_leader
        self.loop = asyncio.get_running_loop()
        self.job = Job(launch, self.loop.time())
        self.channels: dict[int, Channel] = {}
        self.numbers = itertools.count(LEADER + 1)
        self.server: asyncio.Server | None = None
        self.store: StorePort | None = None
        self.alarm: asyncio.TimerHandle | None = None

    async def serve(self, listener: socket.socket) -> None:
        self.server = await Channel.serve(listener, self.launch.rendezvous.key, self._attend)
        self._beat()

    def send(self, message: m.Message) -> None:
        """From the agent that we live in."""
        self._act(self.job.receive(LEADER, message, self.loop.time()))

    async def _attend(self, channel: Channel) -> None:
        self.channels[agent := next(self.numbers)] = channel
        while message := await channel.receive():
            self._act(self.job.receive(agent, message, self.loop.time()))
        self._lose(agent, "muster there has ended or was killed")

    def _lose(self, agent: int, why: str) -> None:
        if channel := self.channels.pop(agent, None):
            channel.abort()
            self._act(self.job.lose(agent, why, self.loop.time()))

    def _beat(self) -> None:
        # Counting beats, and not seconds, keeps a stall of our own from looking like everyone else's.
        beat = m.encode(m.Heartbeat())
        for agent, channel in list(self.channels.items()):
            channel.missed += 1
            channel.send(beat)
            if channel.missed * HEARTBEAT > node_timeout(self.launch):
                self._lose(agent, f"no word from it for {node_timeout(self.launch):g} s; it is down or cut off")
        self.loop.call_later(HEARTBEAT, self._beat)

    def _act(self, outbox: Outbox) -> None:
        if any(isinstance(message, m.Start) for _, message in outbox):
            try:
                self._open_store(outbox)
            except MusterError as error:
                self.job.phase = Phase.OVER
                outbox = [(agent, m.Finished(error.code, str(error))) for agent in self.job.members]
        last, encoded = None, b""
        for agent, message in outbox:
            if agent == LEADER:
                self.loop.call_soon(self.to_leader, message)
            elif agent in self.channels:
                if message is not last:
                    last, encoded = message, m.encode(message)
                self.channels[agent].send(encoded)
        if self.job.deadline < (self.alarm.when() if self.alarm else math.inf):
            if self.alarm:
                self.alarm.cancel()
            self.alarm = self.loop.call_at(self.job.deadline, self._ring)

    def _ring(self) -> None:
        self.alarm = None
        self._act(self.job.tick(self.loop.time()))

    def _open_store(self, outbox: Outbox) -> None:
        """Each attempt gets a store of its own, so that no rank can read a dead peer's keys."""
        spec = self.launch.spec
        if self.server and self.launch.rendezvous.index is not None and not spec.elastic:
            self.server.close()  # everyone is here, and the port may be the one that the store needs
        if self.store:
            self.store.release()
        self.store = StorePort(spec.master_port if not spec.elastic else None)
        for _, message in outbox:
            if isinstance(message, m.Start):
                message.placement.master_addr = message.placement.master_addr or loopback()
                message.placement.master_port = self.store.port
            elif isinstance(message, m.Planned):
                message.master = join_address(message.master or loopback(), self.store.port)
