"""Spares a warm rank torch's back-off.

Forked ranks reach init_process_group within milliseconds of each other. One that dials before rank 0 listens
sleeps for most of a second, so here it first waits for the port, in short steps.
"""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A wait longer than this is no race; torch's own retries and messages take over.
_TIMEOUT = 20.0


def hasten(rendezvous: Any) -> None:
    if not (create_store := getattr(rendezvous, "_create_c10d_store", None)):
        return

    def _create_c10d_store(
        hostname: str, port: int, rank: int, world_size: int, timeout: Any, *more: Any, **named: Any
    ) -> Any:
        held, environ = None, os.environ
        if str(port) == environ.get("MASTER_PORT"):
            on_one_host = str(world_size) == environ.get("LOCAL_WORLD_SIZE", environ.get("LOCAL_SIZE"))
            if rank != 0:
                _await_port(hostname, port, min(_TIMEOUT, timeout.total_seconds() / 4))
            elif on_one_host and hostname == "127.0.0.1":
                held = _serve_on_loopback(rendezvous.TCPStore, port, *more, **named)
        store = create_store(hostname, port, rank, world_size, timeout, *more, **named)
        del held  # the store shares its server
        return store

    # Another signature means another torch, which is left alone.
    if create_store.__code__.co_varnames[:5] == ("hostname", "port", "rank", "world_size", "timeout"):
        rendezvous._create_c10d_store = _create_c10d_store


def _serve_on_loopback(store: Any, port: int, use_libuv: bool = True) -> Any:
    """torch would listen on every interface, and lets anyone in."""
    try:
        fd = socket.create_server(("127.0.0.1", port), backlog=4096).detach()
    except OSError:  # an earlier store of this rank still serves
        return None
    try:
        return store("127.0.0.1", port, None, True, multi_tenant=True, master_listen_fd=fd, use_libuv=use_libuv)
    except (TypeError, RuntimeError):  # before 2.8, torch cannot take a socket
        with suppress(OSError):
            os.close(fd)
        return None


def _await_port(host: str, port: int, timeout: float) -> None:
    start = time.monotonic()
    with suppress(OSError, UnicodeError):
        while (waited := time.monotonic() - start) < timeout:
            with suppress(ConnectionRefusedError), socket.create_connection((host, port), timeout=1):
                return
            time.sleep(0.002 + waited / 20)
