"""The agent's entry point on a remote host. It talks to the driver over stdin and stdout."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import suppress

from muster.agent.agent import Agent
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol import transport as framing
from muster.protocol.endings import Outcome
from muster.protocol.signals import watch_signals
from muster.protocol.timeouts import HEARTBEAT, Silence, Timeouts
from muster.protocol.transport import Transport
from muster.system import debug
from muster.system.limits import allow_many_files
from muster.system.pipes import Reader, Valve, Writer, write_all
from muster.system.secrets import Redactor


class Remote:
    """Stands in for the frontend beside an agent, and passes everything on to the real one, through the driver."""

    is_remote = True

    def __init__(self, launch: Launch, transport: Transport, node_rank: int) -> None:
        self.launch, self.transport, self.node_rank = launch, transport, node_rank
        self.has_stdin = transport.reaches_all or node_rank == 0
        self.valve = Valve()
        self.writer = Writer(self._write, self.valve)
        self.agent = Agent(launch, self)
        self.unfinished = b""
        self.silence = Silence()
        self.driver_is_gone = asyncio.Event()

    async def run(self, unread: bytes) -> int:
        launch = self.launch
        if launch.debug:
            debug.enable(Redactor(os.environ, launch.driven.environ if launch.driven else {}))
            debug.send_to(lambda line: self.post(m.DebugLine(line)))
        watch_signals(launch.spec.supervision, self.agent.request, self.agent.pass_on, socket.gethostname())
        if self.has_stdin:
            if unread:
                self._receive(unread)
            self.reader = Reader(os.dup(0), self._receive)
        self._send_heartbeat()
        ending = await self.agent.run()
        self.post(ending)
        await self.writer.drain()
        if self.has_stdin and not self.transport.reaches_all:
            await self.driver_is_gone.wait()  # the driver hangs up when it has everyone's last output
        return ending.outcome.code if launch.driven and launch.driven.exits_with_code else 0

    def post(self, message: m.Message) -> None:
        self.writer.write(framing.encode(self.node_rank, framing.message_frame(message), self.transport))

    def output(self, rank: int, stream: int, data: bytes) -> None:
        self.writer.write(framing.encode(self.node_rank, framing.output_frame(rank, stream, data), self.transport))

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # the driver is gone, as stdin is about to tell us
            write_all(self.transport.stream, data)

    def _receive(self, data: bytes) -> None:
        self.silence.end()
        if not data:
            return self._lose_driver("lost its connection to the driver.")
        *lines, self.unfinished = (self.unfinished + data).split(b"\n")
        for message in map(m.decode, lines):
            if not m.is_routine(message):
                debug.log("from the driver", message)
            self.agent.request(message)

    def _send_heartbeat(self) -> None:
        if not self.writer.backlog:
            self.post(m.Heartbeat())
        timeout = Timeouts.of(self.launch).driver
        if self.has_stdin and not self.agent.is_paused and self.silence.outlasts(timeout):
            self._lose_driver(f"had no word from the driver for {timeout:g} s.")
            self.writer.abandon()
        asyncio.get_running_loop().call_later(HEARTBEAT, self._send_heartbeat)

    def _lose_driver(self, why: str) -> None:
        """With nobody to report to, the ranks are killed at once, as they are when a local muster is."""
        self.driver_is_gone.set()
        outcome = Outcome.of_error(MusterError(why, code=1), socket.gethostname())
        self.agent.leave(m.StopJob(outcome, int(signal.SIGKILL)))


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
    """`node` is our node rank, or the name of the variable in which the launcher puts it."""
    allow_many_files()
    line, _, unread = _receive_launch().partition(b"\n")
    if not line:
        return 1
    try:
        launch, transport = framing.unpack_launch(line)
    except MusterError as error:
        print(error, file=sys.stderr)
        return error.code
    if launch.driven and launch.driven.shell:
        launch.driven.shell.apply()
    node_rank = int(node if node.isdigit() else os.environ[node])

    async def run() -> int:
        return await Remote(launch.for_agent(node_rank), transport, node_rank).run(unread)

    code = asyncio.run(run())
    gc.freeze()  # spares the exit a last collection
    return code
