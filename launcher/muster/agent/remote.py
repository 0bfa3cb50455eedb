"""The process that a backend starts on each node: an agent whose frontend is at the other end of a transport."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import suppress

from muster.agent.agent import Agent
from muster.control.coordinator import HEARTBEAT
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol import transport as framing
from muster.protocol.signals import watch_signals
from muster.protocol.transport import Transport
from muster.system.limits import allow_many_files
from muster.system.pipes import Reader, Valve, Writer, write_all

_TIMEOUT = 40  # longer than the coordinator's, whose account of a partition is the better one


class Remote:
    is_remote = True

    def __init__(self, launch: Launch, transport: Transport, node: int) -> None:
        self.launch, self.transport, self.node = launch, transport, node
        self.valve = Valve()
        self.writer = Writer(self._write, self.valve)
        self.agent = Agent(launch, self)
        self.rest, self.missed = b"", 0
        self.deserted = asyncio.Event()

    async def run(self, unread: bytes) -> int:
        watch_signals(self.launch.spec, self.agent.request, self.agent.pass_on, f" on {socket.gethostname()}")
        has_stdin = self.transport.reaches_all or self.node == 0
        if has_stdin:
            if unread:
                self._receive(unread)
            self.reader = Reader(os.dup(0), self._receive)
        self._beat(has_stdin)
        finished = await self.agent.run()
        self.post(finished)
        await self.writer.drain()
        if has_stdin and not self.transport.reaches_all:
            await self.deserted.wait()  # the driver hangs up when it has everyone's last output
        return finished.code if self.launch.exits_with_code else 0

    def post(self, message: m.Message) -> None:
        self.writer.write(framing.encode(self.node, framing.message_frame(message), self.transport))

    def output(self, rank: int, stream: int, data: bytes) -> None:
        self.writer.write(framing.encode(self.node, framing.output_frame(rank, stream, data), self.transport))

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # the driver is gone, as stdin is about to tell us
            write_all(self.transport.stream, data)

    def _receive(self, data: bytes) -> None:
        self.missed = 0
        if not data:
            return self._desert("lost its connection to the driver.")
        *lines, self.rest = (self.rest + data).split(b"\n")
        for message in map(m.decode, lines):
            if not isinstance(message, m.Heartbeat):
                self.agent.request(message)

    def _beat(self, listening: bool) -> None:
        if not self.writer.backlog:
            self.post(m.Heartbeat())
        self.missed += listening and not self.agent.suspended
        if self.missed * HEARTBEAT > _TIMEOUT:
            self._desert(f"had no word from the driver for {_TIMEOUT} s.")
            self.writer.abandon()
        asyncio.get_running_loop().call_later(HEARTBEAT, self._beat, listening)

    def _desert(self, why: str) -> None:
        """With nobody to report to, the ranks are killed at once, as they are when a local muster is."""
        self.deserted.set()
        self.agent.leave(m.Halt(int(signal.SIGKILL), 1, why))


def _receive_launch() -> bytes:
    if pieces := sorted(name for name in os.environ if name.startswith(framing.LAUNCH_VARIABLE)):
        return "".join(map(os.environ.pop, pieces)).encode()
    received = bytearray()
    while chunk := os.read(0, 1 << 16):
        received += chunk
        if b"\n" in chunk:
            return bytes(received)
    return b""


def main(node: str) -> int:
    """`node` is our index, or the name of the variable in which the launcher puts it."""
    allow_many_files()
    line, _, unread = _receive_launch().partition(b"\n")
    if not line:
        return 1
    try:
        launch, transport = framing.unpack_launch(line)
    except MusterError as error:
        print(error, file=sys.stderr)
        return error.code
    if launch.folder:
        launch.spec.cwd = os.path.abspath(launch.folder)
    if launch.own_python:
        launch.spec.python = sys.executable
    rendezvous, index = launch.rendezvous, int(node if node.isdigit() else os.environ[node])
    rendezvous.index, rendezvous.leads = index, index == 0
    if rendezvous.slots:  # a task for each rank
        here = [at for at, name in enumerate(rendezvous.names) if name == rendezvous.names[index]]
        rendezvous.local = here.index(index), len(here)

    async def run() -> int:
        return await Remote(launch, transport, index).run(unread)

    code = asyncio.run(run())
    gc.freeze()  # spares the exit a last collection
    return code
