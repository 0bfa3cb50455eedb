"""Messages between the agent and its fork server: tuples of plain values, with descriptors attached."""

from __future__ import annotations

import marshal
import socket
from collections.abc import Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The two ends may be different Pythons; all of them read this version.
_MARSHAL_VERSION = 4
MAX_REPORT = 1 << 17


def pack(*message: Any) -> bytes:
    return marshal.dumps(message, _MARSHAL_VERSION)


def send(link: socket.socket, *message: Any, fds: Sequence[int] = ()) -> None:
    body = pack(*message)
    socket.send_fds(link, [len(body).to_bytes(4, "big")], fds)
    link.sendall(body)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors. Raises EOFError when the other end is gone."""
    try:
        head, fds, _, _ = socket.recv_fds(link, 4, 8)
        body = bytearray()
        while missing := int.from_bytes(head, "big") - len(body):
            if not (piece := link.recv(missing)):
                raise EOFError
            body += piece
    except ConnectionError:
        raise EOFError from None
    return marshal.loads(body), fds
