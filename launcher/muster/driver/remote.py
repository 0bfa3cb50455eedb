"""The process that a backend starts on each node: an agent whose front is at the other end of a road."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import suppress

from muster.control import messages as m
from muster.control.coordinator import BEAT
from muster.driver import road as roads
from muster.driver.road import Road
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.node.agent import Agent
from muster.node.signals import watch_signals
from muster.system.limits import allow_many_files
from muster.system.pipes import Reader, Valve, Writer, write_all

_PATIENCE = 40  # longer than the coordinator's, whose account of a partition is the better one


class Remote:
    is_remote = True

    def __init__(self, launch: Launch, road: Road, node: int) -> None:
        self.launch, self.road, self.node = launch, road, node
        self.valve = Valve()
        self.writer = Writer(self._write, self.valve)
        self.agent = Agent(launch, self)
        self.rest, self.missed = b"", 0
        self.deserted = asyncio.Event()

    async def run(self, unread: bytes) -> int:
        watch_signals(self.launch.spec, self.agent.request, self.agent.pass_on, f" on {socket.gethostname()}")
        has_stdin = self.road.reaches_all or self.node == 0
        if has_stdin:
            if unread:
                self._receive(unread)
            self.reader = Reader(os.dup(0), self._receive)
        self._beat(has_stdin)
        finished = await self.agent.run()
        self.post(finished)
        await self.writer.drain()
        if has_stdin and not self.road.reaches_all:
            await self.deserted.wait()  # the driver hangs up when it has everyone's last output
        return finished.code if self.launch.exits_with_code else 0

    def post(self, message: m.Message) -> None:
        self.writer.write(roads.encode(self.node, roads.message_frame(message), self.road))

    def output(self, rank: int, stream: int, data: bytes) -> None:
        self.writer.write(roads.encode(self.node, roads.output_frame(rank, stream, data), self.road))

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # the driver is gone, as stdin is about to tell us
            write_all(self.road.stream, data)

    def _receive(self, data: bytes) -> None:
        self.missed = 0
        if not data:
            return self._desert("lost its connection to the driver.")
        *lines, self.rest = (self.rest + data).split(b"\n")
        for message in map(m.decode, lines):
            if not isinstance(message, m.Beat):
                self.agent.request(message)

    def _beat(self, listening: bool) -> None:
        if not self.writer.backlog:
            self.post(m.Beat())
        self.missed += listening and not self.agent.suspended
        if self.missed * BEAT > _PATIENCE:
            self._desert(f"had no word from the driver for {_PATIENCE} s.")
            self.writer.abandon()
        asyncio.get_running_loop().call_later(BEAT, self._beat, listening)

    def _desert(self, why: str) -> None:
        """With nobody to report to, the ranks are killed at once, as they are when a local muster is."""
        self.deserted.set()
        self.agent.leave(m.Halt(int(signal.SIGKILL), 1, why))


def _receive_launch() -> bytes:
    if pieces := sorted(name for name in os.environ if name.startswith(roads.LAUNCH_VARIABLE)):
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
        launch, road = roads.unpack_launch(line)
    except MusterError as error:
        print(error, file=sys.stderr)
        return error.code
    if launch.folder:
        launch.spec.cwd = os.path.abspath(launch.folder)
    if launch.own_python:
        launch.spec.python = sys.executable
    seat, index = launch.seat, int(node if node.isdigit() else os.environ[node])
    seat.index, seat.leads = index, index == 0
    if seat.slots:  # a task for each rank
        here = [at for at, name in enumerate(seat.names) if name == seat.names[index]]
        seat.local = here.index(index), len(here)

    async def run() -> int:
        return await Remote(launch, road, index).run(unread)

    code = asyncio.run(run())
    gc.freeze()  # spares the exit a last collection
    return code
