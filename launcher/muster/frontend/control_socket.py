"""Lets `muster stacks` and `muster stop` reach a running job, with a key that only its private record holds."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from muster.errors import MusterError
from muster.job.allocation import scheduler_ids
from muster.protocol import messages as m
from muster.protocol.channel import Channel, Stranger
from muster.records.store import Record
from muster.system import address


class ControlSocket:
    def __init__(self, request: Callable[[m.Message], None]) -> None:
        self._request = request
        self._channels: set[Channel] = set()
        public = bool(scheduler_ids(os.environ))  # the user then sits at another machine, the login node
        self._listener = address.listen(0, only_loopback=not public)
        self.contact: dict[str, Any] = {
            "loopback": address.loopback(),
            "port": self._listener.getsockname()[1],
            "public": public,
            "key": os.urandom(16).hex(),
        }

    async def open(self) -> None:
        self._server = await Channel.serve(self._listener, self.contact["key"], self._attend)

    def tell(self, message: m.Message) -> None:
        for channel in self._channels:
            channel.send(message)

    async def _attend(self, channel: Channel) -> None:
        self._channels.add(channel)
        while isinstance(message := await channel.receive(), (m.AskStacks, m.Halt)):
            self._request(message)
        self._channels.remove(channel)
        channel.close()


def ask_job(record: Record, request: m.Message, answer: type, timeout: float | None) -> Any:
    """Send a request to a running job, and return the first answer of that kind."""

    async def ask(host: str, port: int) -> Any:
        channel = await asyncio.wait_for(Channel.dial(host, port, record.job["contact"]["key"]), 10)
        channel.send(request)
        while message := await asyncio.wait_for(channel.receive(), timeout):
            if isinstance(message, answer):
                channel.close()
                return message
        raise MusterError(f"job {record.id} ended before it answered. See `muster show {record.id}`.", code=1)

    if (state := record.state()) != "running":
        raise MusterError(f"job {record.id} is not running ({state}). See `muster show {record.id}`.", code=1)
    with suppress(OSError, Stranger, asyncio.TimeoutError):
        if where := record.address():
            return asyncio.run(ask(*where))
    host = record.job["host"]
    raise MusterError(f"job {record.id} does not answer from {host}. Run this command on {host}.", code=1)
