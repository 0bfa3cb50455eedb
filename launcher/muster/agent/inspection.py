"""The agent's end of a rank's inspector (forkserver/inspector.py). A rank has none until it joins a process group."""

import asyncio
import socket
import time
from contextlib import suppress

from muster.forkserver import wire
from muster.protocol.endings import Call
from muster.system.waiting import within

_TIMEOUT = 1.5  # the answer needs the GIL, which native code may hold


class Inspection:
    def __init__(self) -> None:
        self.link: socket.socket | None = None
        self.latest: wire.Inspected | None = None
        self.last_word: wire.Inspected | None = None  # the latest DIAGNOSIS, which a rank that fails gives unasked
        self._answers: dict[int, asyncio.Future[wire.Inspected | None]] = {}  # by depth

    @property
    def collectives(self) -> int:
        return self.latest.done if self.latest else 0

    @property
    def runs_collectives(self) -> bool:
        return bool(self.link and self.latest and self.latest.has_groups and self.latest.done)

    def open(self, fd: int) -> None:
        self.close()  # a rank that execs listens anew
        self.link = socket.socket(fileno=fd)
        self.link.setblocking(False)

    def close(self) -> None:
        if self.link:
            self.link.close()
            self.link = None
        while self._answers:
            self._answers.popitem()[1].set_result(None)

    def send(self, message: wire.Inspect | wire.Typed) -> None:
        if self.link:
            with suppress(OSError):
                self.link.send(wire.pack(message))

    def request(self, depth: int) -> "asyncio.Future[wire.Inspected | None]":
        """A rank that does not answer is not asked again meanwhile."""
        if depth not in self._answers:
            self._answers[depth] = asyncio.get_running_loop().create_future()
            self.send(wire.Inspect(depth))
        return self._answers[depth]

    async def ask(self, depth: int) -> wire.Inspected | None:
        return await within(_TIMEOUT, self.request(depth), None) if self.link else None

    def hear(self, answer: wire.Inspected) -> None:
        self.latest = answer
        if answer.depth == wire.DIAGNOSIS:
            self.last_word = answer
        if awaited := self._answers.pop(answer.depth, None):
            awaited.set_result(answer)


def calls_in(answer: wire.Inspected | None) -> dict[str, list[Call]]:
    return {group: [Call(*fields) for fields in calls] for group, calls in answer.calls.items()} if answer else {}


def oldest_wait(calls: dict[str, list[Call]]) -> tuple[str, float]:
    """The collective that has been unfinished for longest, and for how many seconds."""
    unfinished = (call for group in calls.values() for call in group if not call.is_done)
    oldest = min(unfinished, key=lambda call: call.at, default=None)
    return (oldest.name, time.time() - oldest.at) if oldest else ("", 0)
