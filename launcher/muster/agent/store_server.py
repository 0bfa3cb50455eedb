"""A server for torch's TCPStore clients, which needs no torch.

A request is a byte for its kind, and then its fields. Numbers have 8 bytes, and a key or a value comes after its
length. The kinds have kept their numbers since torch 2.2 (`QueryType` in c10d/TCPStoreBackend.hpp).
"""

import asyncio
import socket
import struct
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from muster.forkserver.store import HIDDEN, JOINED_KEY, OWN, SERVER_KEY

_NUMBER = struct.Struct("=q")
_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)
_YES, _NO = b"\0", b"\1"  # also: the wait is over, and the wait is cancelled
_MAX_LENGTH = 1 << 30
_RETRY = 0.1  # when we are out of descriptors
# A client puts a slash before each key, except the one under which it counts itself.
_HIDDEN, _SERVER_KEY, _JOINED_KEY = (f"/{key}".encode() for key in (HIDDEN, SERVER_KEY, JOINED_KEY))
_CLIENTS_KEY = b"init/"


class StoreServer:
    """Accepts clients. It may give up its port and take it again, and they stay connected meanwhile."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.listener: socket.socket | None = None
        self.table = Table()
        self.stand_ins: set[Client] = set()  # those that their ranks take for the server
        self._arriving: set[asyncio.Task[object]] = set()

    def listen(self, listener: socket.socket | None) -> None:
        if self.listener:
            self._accept()  # these clients think that they are connected
            self.loop.remove_reader(self.listener)
            self.listener.close()
        self.listener = listener
        if listener:
            listener.setblocking(False)
            listener.listen(65535)
            self._watch()

    def _watch(self) -> None:
        if self.listener:
            self.loop.add_reader(self.listener, self._accept)

    def _accept(self) -> None:
        while self.listener:
            try:
                link, _ = self.listener.accept()
            except BlockingIOError:
                return
            except OSError:
                self.loop.remove_reader(self.listener)
                self.loop.call_later(_RETRY, self._watch)
                return
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a lost node closes nothing
            self._arriving.add(task := self.loop.create_task(self._connect(link)))
            task.add_done_callback(self._arriving.discard)

    async def _connect(self, link: socket.socket) -> None:
        with suppress(OSError):
            await self.loop.connect_accepted_socket(lambda: Client(self), link)


class Table:
    """The keys, and the clients that wait for some."""

    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.queues: dict[bytes, deque[bytes]] = defaultdict(deque)
        self.waiting: dict[bytes, dict[Client, None]] = defaultdict(dict)  # in the order in which they came

    def has(self, key: bytes) -> bool:
        return key in self.values or bool(self.queues.get(key))

    def visible_keys(self) -> list[bytes]:
        return [key for key in self.values if not key.startswith(_HIDDEN)]

    def put(self, key: bytes, value: bytes) -> None:
        self.values[key] = value
        self.wake(key)

    def count(self, key: bytes, amount: int) -> int:
        """It wakes nobody. The sum wraps round, as one of 64 bits does."""
        total = (int(self.values.get(key, 0)) + amount + 2**63) % 2**64 - 2**63
        self.values[key] = b"%d" % total
        return total

    def wake(self, key: bytes) -> None:
        for client in self.waiting.pop(key, ()):
            client.has_come(key)


class _Incomplete(Exception):
    """The rest of the request is still on its way."""


class Client(asyncio.Protocol):
    """One connection. Each request reads all its fields before it changes anything, and returns its answer."""

    def __init__(self, server: StoreServer) -> None:
        self.server, self.table = server, server.table
        self.awaited: set[bytes] = set()
        self.is_greeted = self.is_owner = False
        self.data, self.at = bytearray(), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.data += data
        self.at = done = 0
        try:
            if not self.is_greeted:
                if self._take(len(_GREETING)) != _GREETING:
                    raise ValueError("this is no TCPStore")
                self.is_greeted, done = True, self.at
            while done < len(self.data):
                self.at += 1
                if answer := _REQUESTS[self.data[done]](self):
                    self.transport.write(answer)
                done = self.at
        except _Incomplete:
            del self.data[:done]
        except (KeyError, ValueError):
            self.transport.abort()
        else:
            self.data.clear()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self.cancel_wait()
        self.server.stand_ins.discard(self)
        if self.is_owner and self.server.table is self.table:
            self.server.table = Table()  # the script has closed its store, and its next one is to be empty

    def has_come(self, key: bytes) -> None:
        self.awaited.remove(key)
        if not self.awaited:
            self.transport.write(_YES)

    def _take(self, length: int) -> bytes:
        start, self.at = self.at, self.at + length
        if self.at > len(self.data):
            raise _Incomplete
        return bytes(self.data[start : self.at])

    def _number(self) -> int:
        number: int = _NUMBER.unpack(self._take(8))[0]
        return number

    def _length(self) -> int:
        if not 0 <= (length := self._number()) <= _MAX_LENGTH:
            raise ValueError("no such length")
        return length

    def _text(self) -> bytes:
        return self._take(self._length())

    def _texts(self) -> list[bytes]:
        return [self._text() for _ in range(self._length())]

    def _await(self, keys: set[bytes]) -> bytes | None:
        self.cancel_wait()
        self.awaited = keys
        for key in keys:
            self.table.waiting[key][self] = None
        return None if keys else _YES

    # The requests.

    def put(self) -> None:
        key, value = self._text(), self._text()
        if key == _SERVER_KEY:
            self.server.stand_ins.add(self)
            self.is_owner = value == OWN.encode()
        self.table.put(key, value)

    def compare_set(self) -> bytes:
        key, expected, value = self._text(), self._text(), self._text()
        if self.table.values.get(key, b"") == expected:
            self.table.put(key, value)
        return _with_length(self.table.values.get(key, expected))

    def get(self) -> bytes:
        return _with_length(self.table.values.get(self._text(), b""))

    def add(self) -> bytes:
        key, amount = self._text(), self._number()
        total = self.table.count(key, amount)
        self.table.wake(key)
        if key == _CLIENTS_KEY:
            self.table.put(_JOINED_KEY % total, b"")
        return _NUMBER.pack(total)

    def check(self) -> bytes:
        return _YES if all(map(self.table.has, self._texts())) else _NO

    def wait(self) -> bytes | None:
        return self._await({key for key in self._texts() if not self.table.has(key)})

    def num_keys(self) -> bytes:
        return _NUMBER.pack(len(self.table.visible_keys()))

    def delete_key(self) -> bytes:
        return _NUMBER.pack(self.table.values.pop(self._text(), None) is not None)

    def append(self) -> None:
        key, value = self._text(), self._text()
        self.table.put(key, self.table.values.get(key, b"") + value)

    def multi_get(self) -> bytes:
        return b"".join(_with_length(self.table.values.get(key, b"")) for key in self._texts())

    def multi_set(self) -> None:
        for key, value in [(self._text(), self._text()) for _ in range(self._length())]:
            self.table.put(key, value)

    def cancel_wait(self) -> bytes:
        while self.awaited:
            del self.table.waiting[self.awaited.pop()][self]
        return _NO

    def ping(self) -> bytes:
        return self._take(4)

    def queue_push(self) -> None:
        key, value = self._text(), self._text()
        self.table.queues[key].append(value)
        if first := next(iter(self.table.waiting.get(key, ())), None):
            del self.table.waiting[key][first]
            first.has_come(key)

    def queue_pop(self) -> bytes:
        queue = self.table.queues.get(self._text(), deque())
        return _NUMBER.pack(len(queue)) + (_with_length(queue.popleft()) if queue else b"")

    def queue_len(self) -> bytes:
        return _NUMBER.pack(len(self.table.queues.get(self._text(), ())))

    def list_keys(self) -> bytes:
        keys = self.table.visible_keys()
        return _NUMBER.pack(len(keys)) + b"".join(map(_with_length, keys))

    def barrier(self) -> bytes | None:
        key, world_size = self._text(), self._number()
        if self.table.count(key, 1) < world_size:
            return self._await({key})
        self.table.wake(key)
        return _YES


_REQUESTS: dict[int, Callable[[Client], bytes | None]] = dict(
    enumerate(
        [
            *(Client.put, Client.compare_set, Client.get, Client.add, Client.check, Client.wait, Client.num_keys),
            *(Client.delete_key, Client.append, Client.multi_get, Client.multi_set, Client.cancel_wait, Client.ping),
            *(Client.queue_push, Client.queue_pop, Client.queue_len, Client.list_keys, Client.barrier),
        ],
        start=1,
    )
)


def _with_length(value: bytes) -> bytes:
    return _NUMBER.pack(len(value)) + value
