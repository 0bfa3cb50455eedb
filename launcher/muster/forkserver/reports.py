"""How a rank tells its agent what only the rank knows."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from . import wire

_MAX_TEXT = 16_000


class Reporter:
    """Sends datagrams straight to the agent, so that they arrive before the news of the rank's exit."""

    def __init__(self, fd: int, slot: int, inode: int | None = None) -> None:
        self.fd, self.slot = fd, slot
        self.pid, self.inode = os.getpid(), inode or os.fstat(fd).st_ino

    def is_connected(self) -> bool:
        """A process that the script forked is not the rank; and the script or a wrapper may have closed the socket."""
        try:
            return os.getpid() == self.pid and os.fstat(self.fd).st_ino == self.inode
        except OSError:
            return False

    def send(self, report: wire.Message, fd: int | None = None) -> None:
        if not self.is_connected():
            return
        for name, value in vars(report).items():
            if isinstance(value, str):
                setattr(report, name, value[-_MAX_TEXT:])
        with suppress(OSError):
            if fd is None:
                os.write(self.fd, wire.pack(report))
            else:
                with socket.socket(fileno=os.dup(self.fd)) as link:
                    link.settimeout(None)  # a default timeout would leave it non-blocking, for all ranks
                    socket.send_fds(link, [wire.pack(report)], [fd])
