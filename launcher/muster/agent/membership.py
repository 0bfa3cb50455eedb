"""An agent's tie to the coordinator, which is either in this process or at the end of a channel."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from muster.control.coordinator import HEARTBEAT, Coordinator, node_timeout
from muster.control.rendezvous import dial, is_here, listen
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.channel import Channel
from muster.system import address
from muster.system.waiting import in_thread, within


class Membership:
    def __init__(self, launch: Launch, post: Callable[[m.Message], None], hear: Callable[[m.Message], None]) -> None:
        self.launch, self.rendezvous, self.post, self.hear = launch, launch.rendezvous, post, hear
        self.host = socket.gethostname()
        self.coordinator: Coordinator | None = None
        self.channel: Channel | None = None
        self.told = asyncio.Event()
        self.tasks: list[asyncio.Task[None]] = []
        self.muted = False
        self.own_name: asyncio.Future[list[str]] | None = None

    @property
    def leads(self) -> bool:
        return self.coordinator is not None

    @property
    def joined(self) -> bool:
        return bool(self.coordinator or self.channel)

    def send(self, message: m.Message) -> None:
        if (way := self.coordinator or self.channel) and not self.muted:
            way.send(message)

    def mute(self) -> None:
        """We are leaving. The others are to hear of a lost node, and not of ranks that failed."""
        self.muted = True
        if self.channel:
            self.channel.close()

    def meet(self, meet: m.CoordinatorAddress) -> None:
        self.rendezvous.addresses, self.rendezvous.ports = meet.addresses, [meet.port]
        self.told.set()

    async def join(self, slots: int) -> None:
        rendezvous, spec = self.rendezvous, self.launch.spec
        self.join_message = m.Join(os.urandom(8).hex(), self.host, rendezvous.index, slots, *rendezvous.size, spec.role)
        self.join_message.shares_node = rendezvous.local is not None
        if rendezvous.size[1] == 1:
            self.coordinator = Coordinator(self.launch, self.hear)
            return self.send(self.join_message)
        self.own_name = in_thread(address.resolve, self.host)
        if not await self._lead():
            timeout = self.launch.join_timeout
            if not rendezvous.addresses:
                await self.told.wait()
                timeout = min(timeout, 15)  # node 0 is known to be listening
            if channel := await dial(rendezvous, timeout, self._say, self._lead if rendezvous.by_hand else None):
                self._follow(channel)

    async def gloo_variables(self, master_addr: str) -> dict[str, str]:
        if not self.own_name or address.is_loopback(master_addr):
            return {}
        if self.channel:
            in_use = [self.channel.local_address]
        else:
            assert self.coordinator
            in_use = [channel.local_address for channel in self.coordinator.channels.values()]
        outward = [each for each in (master_addr, *in_use) if not address.is_loopback(each)]
        interface = address.gloo_interface(await within(1, self.own_name, []), outward)
        return {"GLOO_SOCKET_IFNAME": interface} if interface else {}

    async def part(self) -> None:
        """Let node 0 end first: mpirun kills every task when one exits, and node 0 has the last word."""
        if self.channel and self.tasks and not self.muted:
            await asyncio.wait(self.tasks[:1], timeout=3)

    async def _lead(self) -> bool:
        rendezvous, spec = self.rendezvous, self.launch.spec
        owns = await is_here(rendezvous.addresses) if rendezvous.by_hand else True
        if not (owns if rendezvous.leads is None else rendezvous.leads):
            return False
        try:
            listener = listen(rendezvous.ports)
        except MusterError:
            if rendezvous.by_hand:  # another node on this host has it, or a stranger; dialling tells which
                return False
            raise
        coordinator = Coordinator(self.launch, self.hear)
        await coordinator.serve(listener)
        if not rendezvous.addresses:
            assert self.own_name
            found = address.candidates(await within(1, self.own_name, []), spec.interface)
            self.post(
                m.CoordinatorAddress([spec.master_addr] if spec.master_addr else found, listener.getsockname()[1])
            )
        if spec.master_addr and not rendezvous.by_hand and not await is_here([spec.master_addr]):
            # NAT, or a mistake.
            self.post(m.Notice(f"node 0 is {self.host}, but the master address {spec.master_addr} is not its own"))
        self.coordinator = coordinator
        self.send(self.join_message)
        if not owns:
            self.tasks.append(asyncio.create_task(self._look_for_twin()))
        return True

    async def _look_for_twin(self) -> None:
        """The address is not ours. It may be forwarded to us; or another node has node rank 0 too."""
        with suppress(MusterError):
            channel = await dial(self.rendezvous, self.launch.join_timeout, lambda _: None)
            assert channel
            channel.send(self.join_message)
            while message := await channel.receive():
                if isinstance(message, m.Finished):
                    self.hear(message)

    def _follow(self, channel: Channel) -> None:
        self.channel = channel
        self.join_message.reached = channel.peer_address
        channel.send(self.join_message)
        self.tasks += [asyncio.create_task(self._listen(channel)), asyncio.create_task(self._watch(channel))]

    async def _listen(self, channel: Channel) -> None:
        while message := await channel.receive():
            self.hear(message)
        self._lose("muster there has ended or was killed")

    async def _watch(self, channel: Channel) -> None:
        while channel.missed * HEARTBEAT <= node_timeout(self.launch):
            await asyncio.sleep(HEARTBEAT)
            channel.missed += 1
        self._lose(f"no word from it for {node_timeout(self.launch):g} s; it is down, or {self.host} is cut off")
        channel.abort()

    def _lose(self, why: str) -> None:
        leader = (self.rendezvous.names or self.rendezvous.addresses)[0]
        self.hear(m.Finished(1, f"lost node 0, {leader}: {why}.", node_lost=True, host=self.host))

    def _say(self, text: str) -> None:
        self.post(m.Notice(text if self.rendezvous.by_hand else f"{self.host} is {text}"))
