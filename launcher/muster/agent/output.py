"""Gathers one stream of one rank into whole lines."""

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Callable

from muster.system.pipes import Reader, Valve

MAX_LINE = 64 << 20  # a longer one is passed on in pieces
# How long an unfinished line waits for its end. Someone watches a terminal or a progress bar.
_WATCHED, _UNWATCHED = 0.05, 1.0
_TAIL = 1 << 15  # an error of NCCL's comes with pages of C++ frames


class Output:
    """Reads a rank's stdout or stderr, and calls `show` with whole lines, or with one that is slow to end."""

    def __init__(self, show: Callable[[bytes], None], valve: Valve, terminal: tuple[int, int] | None) -> None:
        self._show, self._valve, self._terminal = show, valve, terminal
        self._pending = bytearray()
        self._timer: asyncio.TimerHandle | None = None
        self._tail = b""
        self._hurried = False
        ours, self.rank_end = open_terminal(terminal) if terminal else os.pipe()
        self.reader = Reader(ours, self._receive, valve)

    def tail(self) -> list[str]:
        """The last lines that say something."""
        self.reader.drain()
        lines = self._tail.decode(errors="replace").split("\n")
        if len(self._tail) == _TAIL:
            del lines[0]  # it may have been cut
        shown = (line.rstrip().rpartition("\r")[2] for line in lines if line.strip())
        return [line[:1000] for line in shown if not line.startswith(("frame #", "Exception raised from "))]

    def flush(self) -> None:
        """A prompt is not to wait for the end of its line."""
        self.reader.drain()
        self._flush()

    def _receive(self, data: bytes) -> None:
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        end = data.rfind(b"\n") + 1
        if end:
            lines = data if end == len(data) else data[:end]
            self._show(b"".join([self._pending, lines]) if self._pending else lines)
            self._pending.clear()
        self._pending += data[end:]
        is_bar = b"\r" in data[end:]
        # A long line that is still streaming in has not stalled.
        if self._timer and (end or not data or len(data) > 1000 or (is_bar and not self._hurried)):
            self._timer.cancel()
            self._timer = None
        if not data or len(self._pending) > MAX_LINE:
            self._flush()
        elif self._pending and not self._timer:
            self._hurried = bool(self._terminal or is_bar) and len(self._pending) < 1000
            self._wait(_WATCHED if self._hurried else _UNWATCHED)

    def _wait(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._on_stall)

    def _on_stall(self) -> None:
        self._timer = None
        if self._valve.behind:  # it is we who stalled it
            self._wait(_UNWATCHED)
        else:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._show(bytes(self._pending))
            self._pending.clear()


def open_terminal(size: tuple[int, int]) -> tuple[int, int]:
    """Our end and the rank's of a pty that neither echoes nor changes a byte of output."""
    try:
        ours, theirs = os.openpty()
    except OSError:  # the machine has run out of them
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST
    modes[3] &= ~termios.ECHO
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
    return ours, theirs
