"""Writes the ranks' output and muster's own messages, so that lines of different ranks never mix."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from muster.job.logs import Interleaver
from muster.system.pipes import Valve, Writer, write_all

_MUSTER = -1


class Screen:
    """One destination, which stdout and stderr may share."""

    def __init__(self, fd: int, valve: Valve, on_error: Callable[[OSError], object]) -> None:
        self.fd, self.on_error = fd, on_error
        self.writer = Writer(self._write, valve)
        self.lines = Interleaver(os.isatty(fd))

    def show(self, rank: int, data: bytes, prefix: bytes = b"") -> None:
        self.writer.write(self.lines.add(rank, data, prefix))

    def _write(self, data: bytes) -> None:
        try:
            write_all(self.fd, data)
        except OSError as error:
            self.on_error(error)


class Console:
    """Our stdout and stderr. Neither ever blocks us, and only the loss of stdout's reader ends the job."""

    def __init__(self, stdout: int, label: bool, on_closed: Callable[[], None], in_loop: Callable[..., object]) -> None:
        """`in_loop` runs a function in the event loop's thread."""
        self.label, self.on_closed = label, on_closed
        self.valve = Valve()
        self.errors: set[int | None] = set()
        out = Screen(stdout, self.valve, lambda error: in_loop(self._on_error, error))
        shared = os.path.sameopenfile(stdout, 2)
        self.screens = {1: out, 2: out if shared else Screen(2, self.valve, lambda _: None)}

    def output(self, rank: int, stream: int, data: bytes) -> None:
        self.screens[stream].show(rank, data, b"[%d] " % rank if self.label else b"")

    def say(self, text: str) -> None:
        self.screens[2].show(_MUSTER, f"muster: {text}\n".encode(errors="backslashreplace"))

    async def drain(self) -> None:
        for screen in self.screens.values():
            await screen.writer.drain()

    def abandon(self) -> None:
        """Stop waiting for a reader that takes nothing."""
        for screen in self.screens.values():
            if screen.writer.backlog:
                screen.writer.abandon()

    def _on_error(self, error: OSError) -> None:
        if error.errno not in self.errors:
            self.errors.add(error.errno)
            if error.errno == errno.EPIPE:
                self.on_closed()
            else:
                self.say(f"cannot write the job's output: {error.strerror}. The job goes on; see `muster logs`.")


def terminals(stdout: int) -> dict[int, tuple[int, int]]:
    """The size of each standard stream that is a terminal."""
    sizes = {}
    for stream, fd in enumerate((0, stdout, 2)):
        with suppress(OSError):
            columns, lines = os.get_terminal_size(fd)
            sizes[stream] = (columns, lines)
    return sizes
