"""Moves bytes without ever blocking the event loop, and without hoarding them."""

import asyncio
import collections
import fcntl
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress

_READ = 1 << 20
_QUEUE = 4 << 20


class Valve:
    """Shut while any writer is behind. Readers then stop reading, so a stuck terminal blocks the ranks."""

    def __init__(self) -> None:
        self.behind: set[Writer] = set()
        self.waiting: set[Reader] = set()

    def caught_up(self, writer: "Writer") -> None:
        self.behind.discard(writer)
        while self.waiting and not self.behind:
            self.waiting.pop().resume()


class Writer:
    """Writes from a thread: making a terminal non-blocking would do so for every program that shares it."""

    def __init__(self, write: Callable[[bytes], None], valve: Valve | None = None) -> None:
        self._write, self._valve = write, valve
        self._loop = asyncio.get_running_loop()
        self._queue: collections.deque[bytes] = collections.deque()
        self._more = threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._idle = asyncio.Event()
        self._idle.set()
        self._abandoned = False
        self.backlog = 0

    def write(self, data: bytes) -> None:
        if self._abandoned or not data:
            return
        if not self._thread:
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()
        self.backlog += len(data)
        self._idle.clear()
        self._queue.append(data)
        self._more.release()
        if self._valve and self.backlog > _QUEUE:
            self._valve.behind.add(self)

    async def drain(self) -> None:
        await self._idle.wait()

    def abandon(self) -> None:
        self._abandoned = True
        self._written(self.backlog)

    def _work(self) -> None:
        while self._more.acquire():
            batch = [self._queue.popleft()]
            while len(batch[-1]) < 1 << 16 and self._more.acquire(blocking=False):
                batch.append(self._queue.popleft())
            self._write(data := b"".join(batch))
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._written, len(data))

    def _written(self, count: int) -> None:
        self.backlog -= count
        if self.backlog <= 0:
            self._idle.set()
        if self._valve and self.backlog <= _QUEUE // 2:
            self._valve.caught_up(self)


def path_of(fd: int) -> str:
    """A name by which our ranks can open a file of ours that has none, and so can never be left behind."""
    return f"/proc/{os.getpid()}/fd/{fd}"


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # whoever shares the descriptor made it so
            select.select([], [fd], [])


class Reader:
    """Owns the read end of a pipe or a pty. `receive` gets b"" at the end."""

    def __init__(self, fd: int, receive: Callable[[bytes], None], valve: Valve | None = None) -> None:
        self._fd, self._receive, self._valve = fd, receive, valve
        self._loop = asyncio.get_running_loop()
        self._widened = False
        os.set_blocking(fd, False)
        self.resume()

    def resume(self) -> None:
        if self._fd >= 0:
            self._loop.add_reader(self._fd, self._on_readable)

    def drain(self) -> None:
        """Take what is there now. It is bounded, since a stray process may still be writing."""
        budget = 2 * _READ
        while budget > 0 and self._fd >= 0 and (count := self._read()):
            budget -= count

    def close(self) -> None:
        """We wait for processes and never for their pipes, so this does not wait for EOF."""
        self.drain()
        self._end()

    def _on_readable(self) -> None:
        if self._valve and self._valve.behind:
            self._loop.remove_reader(self._fd)
            self._valve.waiting.add(self)
        elif self._read() >= 1 << 16 and not self._widened:
            self._widened = True  # only for busy pipes: each user has a quota of pipe memory
            with suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _READ)

    def _read(self) -> int:
        try:
            data = os.read(self._fd, _READ if self._widened else 1 << 16)
        except BlockingIOError:
            return 0
        except OSError:  # a pty says EIO for EOF
            data = b""
        if data:
            self._receive(data)
        else:
            self._end()
        return len(data)

    def _end(self) -> None:
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = -1
            receive, self._receive = self._receive, _discard  # our owner holds us, so we let go of it
            receive(b"")
            if self._valve:
                self._valve.waiting.discard(self)


def _discard(data: bytes) -> None:
    pass
