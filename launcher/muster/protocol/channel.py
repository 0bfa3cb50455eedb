"""A TCP connection that carries messages, opened by a hello in which both ends prove the job's key."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from muster import __version__
from muster.protocol import messages as m
from muster.protocol.timeouts import Silence

MAX_MESSAGE = 16 << 20
HELLO_TIMEOUT = 10.0
_MAGIC = b"muster\r\n"  # the line end makes a web server answer, and so give itself away
_GREETING = _MAGIC + __version__.encode().ljust(22) + b"\r\n"


class WrongPeer(Exception):
    """The other end is not of this job."""


class WrongVersion(WrongPeer):
    """The other end has this job's key, but another muster."""


class HungUp(WrongPeer):
    """The other end has closed without a word, as a proxy does while nothing listens behind it."""


class Channel:
    """One end of such a connection: between an agent and the coordinator, or a command and a running job."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.silence = Silence()
        self.was_closed = False  # by the other end, in good order; else the connection broke, or carried nonsense
        # The kernel of a suspended muster still answers these, and that of a dead host does not.
        link = writer.get_extra_info("socket")
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    @classmethod
    async def dial(cls, address: str, port: int, key: str) -> "Channel":
        channel = cls(*await asyncio.open_connection(address, port, limit=MAX_MESSAGE))
        await channel._greet(key, dialled=True)
        return channel

    @classmethod
    async def serve(
        cls, listener: socket.socket, key: str, serve_one: Callable[["Channel"], Awaitable[None]]
    ) -> asyncio.Server:
        """Has `serve_one` look after each connection that proves the key."""
        serving: set[asyncio.Task[None]] = set()

        async def greet(channel: Channel) -> None:
            with suppress(WrongPeer):
                await channel._greet(key, dialled=False)
                await serve_one(channel)

        # A task of asyncio's own making would be reported when our exit cancels it.
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            serving.add(task := asyncio.create_task(greet(cls(reader, writer))))
            task.add_done_callback(serving.discard)

        return await asyncio.start_server(accept, sock=listener, limit=MAX_MESSAGE, backlog=65535)

    async def _greet(self, key: str, dialled: bool) -> None:
        """Closes the connection and raises WrongPeer, unless the other end knows the key."""
        try:
            await asyncio.wait_for(self._hello(key, dialled), HELLO_TIMEOUT)
        except BaseException as error:
            self.close()
            if isinstance(error, (OSError, EOFError, asyncio.TimeoutError)):
                raise WrongPeer("something else listens there") from None
            raise

    async def _hello(self, key: str, dialled: bool) -> None:
        import hmac

        def proof(of_dialler: bool) -> bytes:
            said = ours + theirs if of_dialler == dialled else theirs + ours
            return hmac.digest(os.fsencode(key), bytes([of_dialler]) + said, "sha256")

        self._writer.write(ours := _GREETING + os.urandom(16))
        first = b""
        with suppress(ConnectionError):
            first = await self._reader.read(1)
        if not first:
            raise HungUp("connected, and was closed at once")
        if first + await self._reader.readexactly(len(_MAGIC) - 1) != _MAGIC:
            raise EOFError
        theirs = _MAGIC + await self._reader.readexactly(len(ours) - len(_MAGIC))
        self._writer.write(proof(dialled))
        if not hmac.compare_digest(await self._reader.readexactly(32), proof(not dialled)):
            raise WrongPeer("another muster job listens there")
        if not theirs.startswith(_GREETING):
            version = theirs[len(_MAGIC) : len(_GREETING)].decode(errors="replace").strip()
            raise WrongVersion(f"it runs muster {version} and this node {__version__}")

    @property
    def local_address(self) -> str:
        return self._address("sockname")

    @property
    def peer_address(self) -> str:
        return self._address("peername")

    def _address(self, end: str) -> str:
        return str(self._writer.get_extra_info(end)[0]).removeprefix("::ffff:")

    def send(self, message: m.Message | bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(message if isinstance(message, bytes) else m.encode(message))

    async def receive(self) -> m.Message | None:
        """None when the connection has ended, or has carried nonsense."""
        try:
            line = await self._reader.readline()
            self.was_closed = not line
            message = m.decode(line)
        except BrokenPipeError:  # we wrote after it had closed
            self.was_closed = True
        except (OSError, ValueError):
            pass
        else:
            self.silence.end()
            return message
        return None

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()
