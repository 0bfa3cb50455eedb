"""Shares our stdin between the rank that reads it from another host, and the ranks that stop in a debugger."""

import asyncio
import binascii
import errno
import os
import signal
import time
from collections.abc import Callable

from muster.forkserver import wire
from muster.protocol import messages as m
from muster.system.waiting import in_thread


class Keyboard:
    """It reads only while somebody waits for input. Debuggers come first, one at a time, in turn."""

    def __init__(self, stdin_rank: int, request: Callable[[m.Message], None], say: Callable[[str], None]) -> None:
        self._stdin_rank, self._request, self._say = stdin_rank, request, say
        self._debuggers: list[int] = []  # the first has the terminal
        self._announced = stdin_rank
        self._typed_ahead = b""
        self._wants_line = self._wants_input = self._is_reading = False

    def want_input(self) -> None:
        self._wants_input = True
        self._serve()

    def prompt(self, prompt: m.Prompt) -> None:
        holder = self._debuggers[:1]
        if prompt.wanted == wire.LINE:
            self._wants_line = True
        elif prompt.wanted == wire.TURN:
            self._debuggers.append(prompt.rank)
        elif prompt.rank in self._debuggers:
            self._debuggers.remove(prompt.rank)
        if self._debuggers[:1] != holder:
            self._pass_the_turn()
        self._serve()

    def forget_debuggers(self) -> None:
        """Their attempt is over, and a node that was lost has not said so."""
        self._debuggers.clear()
        self._pass_the_turn()

    def _pass_the_turn(self) -> None:
        self._wants_line = False
        for rank in self._debuggers[:1]:
            if rank != self._announced:
                self._announced = rank
                self._say(f"rank {rank} has stopped in the debugger, and has the terminal")
            self._request(m.Typed(rank, ""))

    @property
    def _is_lent(self) -> bool:
        return self._debuggers[:1] not in ([], [self._stdin_rank])

    def _serve(self, is_at_end: bool = False) -> None:
        if self._wants_line and (b"\n" in self._typed_ahead or is_at_end):
            line, end, self._typed_ahead = self._typed_ahead.partition(b"\n")
            self._wants_line = False
            self._request(m.Typed(self._debuggers[0], (line + end).decode(errors="replace")))
        elif (self._wants_line or (self._wants_input and not self._is_lent)) and not self._is_reading:
            self._is_reading = True
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # a job in the background is not to be stopped
            in_thread(_read_stdin).add_done_callback(self._on_read)

    def _on_read(self, read: "asyncio.Future[bytes]") -> None:
        self._is_reading = False
        if self._is_lent or not self._wants_input:
            self._typed_ahead += read.result()
        else:
            self._wants_input = False
            self._request(m.Input(binascii.b2a_base64(read.result(), newline=False).decode()))
        self._serve(is_at_end=not read.result())


def _read_stdin() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 15)  # encoded, it fits a pipe; Hydra gives up on one that is full
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                return b""
        time.sleep(0.2)  # until we are in the foreground again
