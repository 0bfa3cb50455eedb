"""One attempt's store. Rank 0's agent serves it, so that it outlives every rank.

The port is bound only once a rank wants a TCPStore on it, which it says here first (forkserver/store.py). Until
then a script may serve MASTER_PORT in any way, in native code too, and its peers cannot reach the wrong server.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from muster.forkserver.store import CONNECT, OWN, RELEASE, VARIABLE
from muster.job.plan import Placement
from muster.system import address

if TYPE_CHECKING:
    from muster.agent.store_server import StoreServer

_RETRY = 0.25  # while the script has the port


class Store:
    """Answers this agent's ranks. `tell_rank_0` has the agent of rank 0 call `serve`."""

    def __init__(self, placement: Placement, port: int, tell_rank_0: Callable[[], None]) -> None:
        self.placement, self.port, self.tell_rank_0 = placement, port, tell_rank_0
        self.loop = asyncio.get_running_loop()
        self.server: StoreServer | None = None
        self.only_loopback = placement.nnodes == 1
        self._has_told = self._is_closed = False
        self._retry: asyncio.TimerHandle | None = None
        # Every user of the host can find an abstract socket, but only the ranks know the password.
        name, self._password = f"muster-store-{os.urandom(8).hex()}", os.urandom(8).hex()
        self.variables = {VARIABLE: f"{port}:{placement.world_size}:{name}:{self._password}"}
        self._requests = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._requests.bind(f"\0{name}")
        self.loop.add_reader(self._requests, self._read)

    def serve(self, listener: socket.socket | None = None) -> bool:
        """Whether the store listens now. If the port is taken, it will once that is free."""
        if self._is_closed or self.placement.first_rank:
            return False
        if not self.server:
            from muster.agent.store_server import StoreServer

            self.server = StoreServer()
        if listener or not self.server.listener:
            try:
                self.server.listen(listener or address.listen(self.port, self.only_loopback))
            except OSError:
                self._serve_later()
                return False
        return True

    def close(self) -> None:
        """The port is the next attempt's. Ranks of other nodes that are still saving stay connected."""
        self._is_closed = True
        self.loop.remove_reader(self._requests)
        self._requests.close()
        if self.server:
            self.server.listen(None)

    def _serve_later(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = self.loop.call_later(_RETRY, self.serve)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            data, fds, _, sender = socket.recv_fds(self._requests, 1024, 1)
            match data.decode(errors="replace").split(" ", 2):
                case [self._password, request, host]:
                    # A rank that has just closed a TCPStore is to find it closed, and that news may be next in line.
                    self.loop.call_soon(self._answer, sender, request, host, fds)
                case _:
                    for fd in fds:
                        os.close(fd)

    def _answer(self, sender: bytes, request: str, host: str, fds: list[int]) -> None:
        is_done = False
        with suppress(OSError):
            is_done = self._release() if request == RELEASE else self._provide(request, host, fds)
        for fd in fds:
            os.close(fd)
        with suppress(OSError):
            self._requests.sendto(b"y" if is_done else b"n", sender)

    def _provide(self, request: str, host: str, fds: list[int]) -> bool:
        if self.placement.first_rank:
            if request == CONNECT and not self._has_told:
                self._has_told = True
                self.tell_rank_0()
            return False
        if request == OWN and self.server and self.server.stand_ins:
            return False  # torch then finds the port in use, as it would be
        if self.only_loopback and host not in ("localhost", address.loopback()):
            self.only_loopback = False
            if self.server:
                self.server.listen(None)
        return self.serve(socket.socket(fileno=os.dup(fds[0])) if fds else None)

    def _release(self) -> bool:
        """Not while a rank has a TCPStore that it takes for the server: then the port is rightly in use."""
        if not self.server or not self.server.listener or self.server.stand_ins:
            return False
        self.server.listen(None)
        self._serve_later()
        return True
