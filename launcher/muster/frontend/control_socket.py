"""Lets `muster top`, `stacks`, `signal` and `stop` reach a running job, with a key from its private record."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from muster import schedulers
from muster.errors import MusterError
from muster.protocol import messages as m
from muster.protocol.channel import Channel, WrongPeer, WrongVersion
from muster.records.store import Record
from muster.system import address

T = TypeVar("T")
_DIAL_TIMEOUT = 10


class ControlSocket:
    """The job's side: takes requests, and tells all who are connected the answers."""

    def __init__(self, request: Callable[[m.Message], None]) -> None:
        self._request = request
        self._channels: set[Channel] = set()
        public = bool(schedulers.current(os.environ))  # the user then sits at another machine, the login node
        self._listener = address.listen(0, only_loopback=not public)
        self.contact: dict[str, Any] = {
            "loopback": address.loopback(),
            "port": self._listener.getsockname()[1],
            "public": public,
            "key": os.urandom(16).hex(),
        }

    async def open(self) -> None:
        self._server = await Channel.serve(self._listener, self.contact["key"], self._serve)

    def tell(self, message: m.Message) -> None:
        for channel in self._channels:
            channel.send(message)

    async def _serve(self, channel: Channel) -> None:
        self._channels.add(channel)
        while isinstance(message := await channel.receive(), (m.AskStacks, m.AskSamples, m.Signal, m.StopJob)):
            self._request(message)
        self._channels.remove(channel)
        channel.close()


def ask_job(
    record: Record, request: m.Message, is_last: Callable[[m.Message], bool], timeout: float | None
) -> list[m.Message]:
    """Send a request to a running job, and return what it says, up to the last of the answer."""

    async def ask(channel: Channel) -> list[m.Message]:
        channel.send(request)
        heard = []
        while message := await asyncio.wait_for(channel.receive(), timeout):
            heard.append(message)
            if is_last(message):
                return heard
        raise MusterError(f"job {record.id} ended before it answered. See `muster show {record.id}`.", code=1)

    return talk_to_job(record, ask)


def talk_to_job(record: Record, talk: Callable[[Channel], Awaitable[T]]) -> T:
    """The command's side of the socket."""

    async def connect(host: str, port: int) -> T:
        channel = await asyncio.wait_for(Channel.dial(host, port, record.job["contact"]["key"]), _DIAL_TIMEOUT)
        try:
            return await talk(channel)
        finally:
            channel.close()

    if (state := record.state()) != "running":
        raise MusterError(f"job {record.id} is not running ({state}). See `muster show {record.id}`.", code=1)
    host = record.job["host"]
    with suppress(OSError, WrongPeer, asyncio.TimeoutError):
        try:
            if where := record.address():
                return asyncio.run(connect(*where))
        except WrongVersion as error:
            raise MusterError(
                f"job {record.id} cannot be asked: {error}. Use that version; "
                f"or, to stop the job, send TERM to process {record.job['process'][1]} on {host}.",
                code=1,
            ) from None
    raise MusterError(f"job {record.id} does not answer from {host}. Run this command on {host}.", code=1)
