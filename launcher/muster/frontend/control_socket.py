"""Lets `muster stacks` and `muster stop` reach a running job, with a key that only its private record holds."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from muster import schedulers
from muster.errors import MusterError
from muster.protocol import messages as m
from muster.protocol.channel import Channel, WrongPeer, WrongVersion
from muster.records.store import Record
from muster.system import address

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
        while isinstance(message := await channel.receive(), (m.AskStacks, m.StopJob)):
            self._request(message)
        self._channels.remove(channel)
        channel.close()


def ask_job(
    record: Record, request: m.Message, is_last: Callable[[m.Message], bool], timeout: float | None
) -> list[m.Message]:
    """The command's side: send a request to a running job, and return what it says, up to the last of the answer."""

    async def ask(host: str, port: int) -> list[m.Message]:
        channel = await asyncio.wait_for(Channel.dial(host, port, record.job["contact"]["key"]), _DIAL_TIMEOUT)
        channel.send(request)
        heard = []
        while message := await asyncio.wait_for(channel.receive(), timeout):
            heard.append(message)
            if is_last(message):
                channel.close()
                return heard
        raise MusterError(f"job {record.id} ended before it answered. See `muster show {record.id}`.", code=1)

    if (state := record.state()) != "running":
        raise MusterError(f"job {record.id} is not running ({state}). See `muster show {record.id}`.", code=1)
    host = record.job["host"]
    with suppress(OSError, WrongPeer, asyncio.TimeoutError):
        try:
            if where := record.address():
                return asyncio.run(ask(*where))
        except WrongVersion as error:
            raise MusterError(
                f"job {record.id} cannot be asked: {error}. Use that version; "
                f"or, to stop the job, send TERM to process {record.job['process'][1]} on {host}.",
                code=1,
            ) from None
    raise MusterError(f"job {record.id} does not answer from {host}. Run this command on {host}.", code=1)
