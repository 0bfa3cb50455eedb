"""Stdin for a rank whose frontend is on another host. One piece is in flight at a time."""

import binascii
import os
from collections.abc import Callable
from contextlib import suppress

from muster.agent.output import open_terminal
from muster.protocol import messages as m
from muster.system.pipes import write_all
from muster.system.waiting import in_thread


class RemoteStdin:
    """Asks the frontend for input, and writes it to the rank."""

    def __init__(self, terminal: tuple[int, int] | None, send: Callable[[m.Message], None]) -> None:
        self._send = send
        self._ours, self.rank_end = open_terminal(terminal) if terminal else (-1, -1)
        if not os.isatty(self._ours):
            self.rank_end, self._ours = os.pipe()
        self._busy = self._closed = False
        send(m.WantInput())

    def feed(self, message: m.Input) -> None:
        data = binascii.a2b_base64(message.data)
        if self._closed:
            return
        if not data and not os.isatty(self._ours):
            return self.close()
        self._busy = True
        in_thread(self._write, data or b"\x04").add_done_callback(lambda done: self._written(done.result()))

    def close(self) -> None:
        if not self._closed and not self._busy:
            os.close(self._ours)
        self._closed = True

    def _write(self, data: bytes) -> bool:
        with suppress(OSError):  # the rank has closed its end
            write_all(self._ours, data)
            return True
        return False

    def _written(self, taken: bool) -> None:
        self._busy = False
        if self._closed:
            os.close(self._ours)
        elif taken:
            self._send(m.WantInput())
