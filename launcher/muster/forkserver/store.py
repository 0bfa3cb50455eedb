"""The rank's side of the store that its agent serves (agent/store.py).

torch has rank 0 serve the store, which would then end with it. Here a TCPStore that would serve the job's port has
the agent serve it instead, and connects. One on any other port is left alone.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "MUSTER_STORE"  # the job's port and world size, the name of the agent's socket, and a password
# What a rank asks of its agent: to serve for a client, in place of a multi-tenant server, or in place of one that
# would have the port to itself; or to let go of the port.
CONNECT, SHARE, OWN, RELEASE = "connect", "share", "own", "release"
# Keys of our own, which the store does not list. A client sets the first to SHARE or OWN, if it stands for a server.
# The store sets the second as it counts its clients.
HIDDEN = "muster/"
SERVER_KEY, JOINED_KEY = HIDDEN + "server", HIDDEN + "joined/%d"

_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
)
# Those of torch up to 2.14. A TCPStore that can do more may make a request that the agent does not know.
_KNOWN = {
    *("add", "append", "barrier", "check", "clone", "compare_set", "delete_key", "get", "has_extended_api", "host"),
    *("libuvBackend", "list_keys", "multi_get", "multi_set", "num_keys", "port", "queue_len", "queue_pop"),
    *("queue_push", "set", "set_timeout", "timeout", "wait", "collect_client_counters"),
}
# A wait longer than this is no race; torch's own retries and messages take over.
_PATIENCE = 20.0


def adapt_socket(socket: Any) -> None:
    if not hasattr(socket, "SocketIO"):  # a module of the user's has that name
        return
    plain = socket.socket.bind

    def bind(self: Any, address: Any) -> None:
        while True:
            try:
                return plain(self, address)  # type: ignore[no-any-return]
            except OSError as error:
                is_in_use = error.errno == socket.errno.EADDRINUSE and isinstance(address, tuple)
                if not (is_in_use and _is_ours(address[1]) and _ask(RELEASE)):
                    raise
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the store's clients stay connected

    socket.socket.bind = bind


def adapt_torch(rendezvous: Any) -> None:
    names = {name for name in dir(getattr(rendezvous, "TCPStore", None)) if not name.startswith("_")}
    if "libuvBackend" in names and names <= _KNOWN:  # the protocol was another before torch 2.2
        _adapt_constructor(rendezvous.TCPStore)
        _adapt_rendezvous(rendezvous)


def _adapt_constructor(TCPStore: Any) -> None:
    plain = TCPStore.__init__

    def __init__(self: Any, *arguments: Any, **named: Any) -> None:
        given = dict(zip(_PARAMETERS, arguments, strict=False), **named)
        if _is_ours(given.get("port")) and isinstance(host := given.get("host_name"), str):
            if given.get("is_master"):
                role = SHARE if given.get("multi_tenant") else OWN
                if _ask(role, host, given.get("master_listen_fd")):
                    return stand_for_server(self, role, given)
            # Only torch's rendezvous makes a multi-tenant client, and there rank 0 will ask.
            elif given.get("multi_tenant") or not _ask(CONNECT, host):
                _await_port(host, given["port"], given.get("timeout"))
        plain(self, *arguments, **named)

    def stand_for_server(store: Any, role: str, given: dict[str, Any]) -> None:
        given.pop("master_listen_fd", None)
        plain(store, **given | {"is_master": False})
        store.set(SERVER_KEY, role)
        if (clients := given.get("world_size") or 0) <= 0 or not given.get("wait_for_workers", True):
            return
        try:
            store.wait([JOINED_KEY % clients])
        except RuntimeError as error:
            if "timeout" in str(error).lower():
                joined = sum(store.check([JOINED_KEY % (count + 1)]) for count in range(clients))
                waited = f"Timed out after {store.timeout.total_seconds():.0f} seconds waiting for clients"
                error.args = (f"{waited}. {joined}/{clients} clients joined.",)  # as torch's server says it
            raise

    __init__.__doc__ = plain.__doc__
    TCPStore.__init__ = __init__


def _adapt_rendezvous(rendezvous: Any) -> None:
    plain = rendezvous._create_c10d_store

    def _create_c10d_store(hostname: str, port: int, rank: int, world_size: int, *more: Any, **named: Any) -> Any:
        """A second init_process_group would find the addresses of the first, so it gets keys of its own."""
        store = plain(hostname, port, rank, world_size, *more, **named)
        handler: Any = sys._getframe(1)
        if not (_is_ours(port) and handler.f_back and handler.f_back.f_code.co_name == "init_process_group"):
            return store
        # The store counts, since a rank may be one process after another, and may sit out a smaller world.
        turn = store.add(f"{HIDDEN}turn/{world_size}/{rank}", 1)
        if turn == 1 and os.environ[VARIABLE].startswith(f"{port}:{world_size}:"):
            return store  # as a peer without adapters has it
        return sys.modules["torch.distributed"].PrefixStore(f"{world_size}.{turn}", store)

    rendezvous._create_c10d_store = _create_c10d_store


def _is_ours(port: object) -> bool:
    return os.environ.get(VARIABLE, "").startswith(f"{port}:")


def _ask(request: str, host: str = "", listener: int | None = None) -> bool:
    """Whether the agent has done it. `host` is the address that the rank will dial."""
    socket = __import__("socket")
    *_, name, password = os.environ[VARIABLE].split(":")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.settimeout(None)
            link.bind("")  # any name, for the answer
            link.connect(f"\0{name}")
            socket.send_fds(link, [f"{password} {request} {host}".encode()], [] if listener is None else [listener])
            return bool(link.recv(1) == b"y")
    except OSError:  # the rank is in a container with a network of its own
        return False


def _await_port(host: str, port: int, timeout: Any) -> None:
    """A client that dials too early sleeps for most of a second. So wait for the port, in short steps."""
    socket, start = __import__("socket"), time.monotonic()
    patience = min(_PATIENCE, timeout.total_seconds() / 4) if hasattr(timeout, "total_seconds") else _PATIENCE
    while (waited := time.monotonic() - start) < patience:
        try:
            socket.create_connection((host.encode(), port), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(0.002 + waited / 20)
        except OSError:
            return
        else:
            return
