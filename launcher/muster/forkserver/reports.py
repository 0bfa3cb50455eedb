"""How a rank tells its agent what only the rank knows."""

from __future__ import annotations

import os
from contextlib import suppress

from . import wire

_MAX_TEXT = 16_000


class Reporter:
    """Sends datagrams straight to the agent, so that they arrive before the news of the rank's exit."""

    def __init__(self, fd: int, slot: int) -> None:
        self.fd, self.slot = fd, slot
        self.pid, self.inode = os.getpid(), os.fstat(fd).st_ino

    def send(self, report: wire.Message) -> None:
        if os.getpid() != self.pid:  # a process that the script forked is not the rank
            return
        for name, value in vars(report).items():
            if isinstance(value, str):
                setattr(report, name, value[-_MAX_TEXT:])
        with suppress(OSError):
            if os.fstat(self.fd).st_ino == self.inode:  # the script may have closed it
                os.write(self.fd, wire.pack(report))
