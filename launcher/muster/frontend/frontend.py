"""The frontend: in a driven job it is the driver's, and otherwise it shares a process with an agent."""

import asyncio
import binascii
import errno
import os
import signal
import time
from collections.abc import Callable

from muster.frontend.console import Console
from muster.frontend.control_socket import ControlSocket
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.signals import watch_signals
from muster.protocol.transport import RESULT
from muster.records.recorder import Recorder
from muster.system.waiting import in_thread
from muster.words import fold_texts

_FOLD = 0.3  # how long a node's notice waits for the same from the others


class Frontend:
    is_remote = False

    def __init__(self, launch: Launch, backend: str, stdout: int, on_finish: Callable[[m.Finished], None]) -> None:
        self.launch, self.backend, self.on_finish = launch, backend, on_finish
        self.results: dict[int, bytes] = {}
        self.loop = asyncio.get_running_loop()
        self.console = Console(stdout, launch.spec.label, self._on_reader_gone, self.loop.call_soon_threadsafe)
        self.valve = self.console.valve
        self.connected: list[float] = []  # how long each node's agent took to start
        self.notices: list[tuple[str, str]] = []
        self.control_socket: ControlSocket | None = None
        self.recorder: Recorder | None = None
        self.reading = self.halted = self.over = False
        self.request: Callable[[m.Message], None] = lambda _: None

    async def open(self, pass_on: Callable[[int], None]) -> None:
        watch_signals(self.launch.spec, self._halt, pass_on)
        if self.launch.rendezvous.size[1] == 1 or self.launch.origin:  # we speak for every node
            self.loop.add_signal_handler(signal.SIGTSTP, self._suspend, pass_on)
        if self.launch.spec.record:
            self.control_socket = ControlSocket(self._on_control_request)
            await self.control_socket.open()
            self.recorder = Recorder(self.launch, self.backend, self.control_socket.contact)

    def output(self, rank: int, stream: int, data: bytes) -> None:
        if stream == RESULT:
            self.results[rank] = data
            return
        self.console.output(rank, stream, data)
        if self.recorder:
            self.recorder.output(rank, stream, data)

    def post(self, message: m.Message) -> None:
        match message:
            case m.Notice(text) if "\n" not in text and self.launch.spec.quiet:
                pass
            case m.Notice(text, host) if host and self.launch.rendezvous.size[1] > 1:
                self.notices.append((host, text))
                self.loop.call_later(_FOLD, self._say_notices)
            case m.Notice(text):
                self._say_notices()
                self.console.say(text)
            case m.Planned() if self.recorder:
                self.recorder.planned(message, self.connected)
            case m.Ended() if self.recorder:
                self.recorder.ended(message)
            case m.Stacks() if self.control_socket:
                self.control_socket.tell(message)
            case m.WantInput() if not self.reading:
                self.reading = True
                signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # a job in the background is not to be stopped
                in_thread(_read_stdin).add_done_callback(self._on_input)

    async def close(self, finished: m.Finished, speak: bool = True) -> None:
        """The cause comes last, after all that the ranks wrote."""
        self.over = True
        self.on_finish(finished)
        if self.recorder:
            self.recorder.finish(finished)
        if self.control_socket:
            self.control_socket.tell(finished)
        self._say_notices()
        await self.console.drain()
        if finished.text and speak:
            self.console.say(finished.text)
            await self.console.drain()

    def _say_notices(self) -> None:
        if self.notices:
            self.console.say(fold_texts(self.notices))
            self.notices.clear()

    def _halt(self, halt: m.Halt) -> None:
        self.halted = True
        self.request(halt)
        # A reader that takes nothing must not keep us from ending when told to.
        at_once = self.over or halt.signal == signal.SIGKILL
        self.loop.call_later(0.5 if at_once else self.launch.spec.grace + 2, self._abandon_output)
        if halt.signal == signal.SIGINT:
            self.loop.call_later(1, self._mention_second_interrupt)

    def _abandon_output(self) -> None:
        self.console.abandon()
        self.loop.call_later(1, self._abandon_output)

    def _mention_second_interrupt(self) -> None:
        if not self.over:
            self.console.say("waiting for the ranks to end; Ctrl-C again kills them")

    def _on_control_request(self, message: m.Message) -> None:
        if isinstance(message, m.Halt):
            self._halt(message)
        else:
            self.request(message)

    def _on_reader_gone(self) -> None:
        self.request(m.Halt(int(signal.SIGTERM), 128 + signal.SIGPIPE))

    def _on_input(self, read: "asyncio.Future[bytes]") -> None:
        self.reading = False
        self.request(m.Input(binascii.b2a_base64(read.result(), newline=False).decode()))

    def _suspend(self, pass_on: Callable[[int], None]) -> None:
        """Ctrl-Z. The ranks are in sessions of their own, where the terminal cannot reach them."""

        def sleep() -> None:
            os.kill(os.getpid(), signal.SIGSTOP)
            pass_on(int(signal.SIGCONT))

        pass_on(int(signal.SIGSTOP))
        self.loop.call_later(0.1, sleep)


def _read_stdin() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 15)  # encoded, it fits a pipe; Hydra gives up on one that is full
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                return b""
        time.sleep(0.2)  # until we are in the foreground again
