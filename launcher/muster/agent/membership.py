"""An agent's tie to the coordinator, which is either in this process or at the end of a channel."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from muster.control.coordinator import Coordinator
from muster.control.rendezvous import dial, is_here, listen, should_host
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.channel import Channel
from muster.protocol.endings import Failure, FailureKind, Outcome, Reason
from muster.protocol.timeouts import Timeouts, heartbeat_interval
from muster.system import address, debug
from muster.system.timers import ClockOffset
from muster.system.waiting import cancel, in_thread, within

_KNOWN_TO_LISTEN = 15.0  # how long to dial a coordinator that the driver has announced
_LAST_WORD = 3.0


class Membership:
    """Joins the job, by hosting the coordinator or dialling it, and keeps up the heartbeats afterwards.

    `post` takes what is meant for the frontend, and `hear` what the coordinator says, or the news of its loss.
    `heartbeat` makes each of ours. `on_error` gets a bug of the coordinator's.
    """

    def __init__(
        self,
        launch: Launch,
        post: Callable[[m.Message], None],
        hear: Callable[[m.Message], None],
        heartbeat: Callable[[], m.Heartbeat],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.launch, self.rendezvous = launch, launch.rendezvous
        self.post, self.hear, self.heartbeat, self.on_error = post, hear, heartbeat, on_error
        self.host, self.timeout = socket.gethostname(), Timeouts.of(launch).coordinator
        self.coordinator: Coordinator | None = None
        self.channel: Channel | None = None
        self.is_paused = False  # the coordinator may then be suspended, and rightly silent
        self.clock = ClockOffset()
        self._early: list[m.Message] = []  # for a coordinator that we are yet to host
        self._announced = asyncio.Event()
        self._listening: asyncio.Task[None] | None = None
        self._own_addresses: asyncio.Future[list[str]] | None = None  # what our name resolves to

    @property
    def is_host(self) -> bool:
        return self.coordinator is not None

    @property
    def joined(self) -> bool:
        return bool(self.coordinator or self.channel)

    def send(self, message: m.Message) -> None:
        if self.coordinator:
            self.coordinator.send(message)
        elif self.channel:
            if not m.is_routine(message):
                debug.log("to the coordinator", message)
            self.channel.send(message)
        elif isinstance(message, (m.Missed, m.NextRun)):
            self._early.append(message)

    def announce(self, where: m.CoordinatorAddress) -> None:
        self.rendezvous = replace(self.rendezvous, addresses=where.addresses, ports=[where.port])
        self._announced.set()

    async def join(self, nproc_per_node: int, gpus: int = 0) -> None:
        self._join = m.Join(
            os.urandom(8).hex(),
            self.host,
            self.rendezvous.node_rank,
            nproc_per_node,
            *self.rendezvous.nnodes,
            role=self.launch.spec.ranks.role,
            shares_node=self.launch.local_task is not None,
            node_order=self.rendezvous.node_order,
            gpus=gpus,
        )
        if self.rendezvous.nnodes.max == 1:
            self._host()
        else:
            self._own_addresses = in_thread(address.resolve, self.host)
            may_be_forwarded_to = self.rendezvous.node_order == 0 and self.rendezvous.is_host is None
            if not await self._try_to_host():
                await (self._dial_or_be_dialled() if may_be_forwarded_to else self._dial())
        self._send_heartbeat()

    async def gloo_variables(self, master_addr: str) -> dict[str, str]:
        if not self._own_addresses or address.is_loopback(master_addr):
            return {}
        channels = self.coordinator.channels.values() if self.coordinator else filter(None, [self.channel])
        in_use = [master_addr, *(channel.local_address for channel in channels)]
        outward = [each for each in in_use if not address.is_loopback(each)]
        interface = address.gloo_interface(await within(1, self._own_addresses, []), outward)
        return {"GLOO_SOCKET_IFNAME": interface} if interface else {}

    def disconnect(self) -> None:
        if self.channel:
            self.channel.close()

    async def outwait_coordinator(self) -> None:
        """Let node 0 end first: mpirun kills every task when one exits, and node 0 has the last word."""
        if self.channel and self._listening:
            await asyncio.wait([self._listening], timeout=_LAST_WORD)

    def _host(self) -> Coordinator:
        """We are its first member, before any other node can reach it."""
        self.coordinator = Coordinator(self.launch, self.hear, self.on_error)
        self.send(self._join)
        for message in self._early:
            self.send(message)
        return self.coordinator

    async def _try_to_host(self) -> bool:
        rendezvous, asked = self.rendezvous, self.launch.spec.rendezvous
        if not await should_host(rendezvous):
            return False
        is_forwarded = rendezvous.by_hand and rendezvous.is_host and not await is_here(rendezvous.addresses)
        try:
            listener = listen(rendezvous.ports)
        except MusterError:
            if rendezvous.by_hand:  # another node on this host has it, or another program; dialling tells which
                return False
            raise
        port = listener.getsockname()[1]
        debug.log("hosting the coordinator on port", port)
        await self._host().serve(listener)
        if not rendezvous.addresses:
            assert self._own_addresses
            found = address.candidates(await within(1, self._own_addresses, []), asked.interface)
            self.post(m.CoordinatorAddress([asked.master_addr] if asked.master_addr else found, port))
        if asked.master_addr and not rendezvous.by_hand and not await is_here([asked.master_addr]):
            # NAT, or a mistake.
            self.post(m.Notice(f"node 0 is {self.host}, but the master address {asked.master_addr} is not its own"))
        if is_forwarded:
            self._listening = asyncio.create_task(self._look_for_twin())
        return True

    async def _look_for_twin(self) -> None:
        """The address is not ours. It may be forwarded to us; or another node has node rank 0 too."""
        with suppress(MusterError):
            channel = await dial(self.rendezvous, self.rendezvous.join_timeout, lambda _: None)
            assert channel
            channel.send(self._join)
            while message := await channel.receive():
                if isinstance(message, m.Ending):
                    self.hear(message)

    async def _dial_or_be_dialled(self) -> None:
        """Nobody need own the endpoint's address. If what is sent there arrives here, we are the host."""
        if await is_here(self.rendezvous.addresses):  # another node on this host has the port
            return await self._dial()
        try:
            listener = listen(self.rendezvous.ports)
        except MusterError:
            return await self._dial()
        loop = asyncio.get_running_loop()
        dialled: asyncio.Future[None] = loop.create_future()
        loop.add_reader(listener, lambda: None if dialled.done() else dialled.set_result(None))
        dialling = asyncio.create_task(self._dial())
        try:
            await asyncio.wait([dialled, dialling], return_when=asyncio.FIRST_COMPLETED)
        finally:
            loop.remove_reader(listener)
            await cancel(dialling)
        if dialling.cancelled():
            await self._host().serve(listener)
        else:
            listener.close()
            dialling.result()

    async def _dial(self) -> None:
        timeout, by_hand = self.rendezvous.join_timeout, self.rendezvous.by_hand
        if not self.rendezvous.addresses:
            await self._announced.wait()
            timeout = min(timeout, _KNOWN_TO_LISTEN)

        def say(text: str) -> None:
            self.post(m.Notice(text if by_hand else f"{self.host} is {text}", is_warning=True))

        if channel := await dial(self.rendezvous, timeout, say, self._try_to_host if by_hand else None):
            self.channel = channel
            self.send(replace(self._join, reached=channel.peer_address))
            self._listening = asyncio.create_task(self._listen(channel))

    async def _listen(self, channel: Channel) -> None:
        while message := await channel.receive():
            if not m.is_routine(message):
                debug.log("from the coordinator", message)
            if isinstance(message, (m.Suspend, m.Resume)):
                self.is_paused = isinstance(message, m.Suspend)
            elif isinstance(message, m.Heartbeat) and message.sent_at:
                self.clock.measure(message.clock - time.time(), round_trip=time.monotonic() - message.sent_at)
            self.hear(message)
        self._lose(FailureKind.NODE_LOST, "muster there has ended or was killed")

    def _send_heartbeat(self) -> None:
        interval = heartbeat_interval(self.launch.spec.supervision.hang_timeout)
        if self.channel and not self.is_paused and self.channel.silence.outlasts(self.timeout, interval):
            self.lose_by_silence()
            return self.channel.abort()
        self.send(self.heartbeat())
        asyncio.get_running_loop().call_later(interval, self._send_heartbeat)

    def lose_by_silence(self) -> None:
        why = f"no word from it for {self.timeout:g} s; it is down, or {self.host} is cut off or was stalled"
        self._lose(FailureKind.NODE_SILENT, why)

    def _lose(self, kind: FailureKind, why: str) -> None:
        node_0 = (self.rendezvous.names or self.rendezvous.addresses)[0]
        self.hear(m.NodeEnded(Outcome.of(Reason.COORDINATOR_LOST, Failure(kind, node_0, summary=why))))
