"""What a driver and its agents write to each other through ssh, pdsh, srun, mpirun or Ray.

Upward, a frame is cut into tagged lines of text, since those tools pass on nothing else unharmed. Whatever
has no tag is the tool's own output, or a login banner. Downward go the Launch, and then JSON lines.
"""

import binascii
import pickle
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from muster import __version__
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol import messages as m

LAUNCH_VARIABLE = "MUSTER_LAUNCH"
_TAG = b"@muster:"
_HEAD = re.compile(rb"(\d+)([+.])")
_MAX_NOISE = 1 << 20


class Transport(NamedTuple):
    """What the tool between a driver and its agents can carry."""

    name: str
    max_line: int = 65536  # the longest line that arrives whole
    padded: bool = False  # make every line that long, for a tool that mixes chunks of a multiple of it
    stream: int = 1
    reaches_all: bool = True  # else only node 0 has stdin, and the Launch goes in the environment


def pack_launch(launch: Launch, transport: Transport) -> bytes:
    return __version__.encode() + b" " + binascii.b2a_base64(zlib.compress(pickle.dumps((launch, transport), 4)))


def unpack_launch(line: bytes) -> tuple[Launch, Transport]:
    """Pickle is safe here: whoever wrote this has just started us."""
    version, _, body = line.partition(b" ")
    if version != __version__.encode():
        raise MusterError(
            f"this node has muster {__version__}, and the driver {version.decode()}. Install the same on both."
        )
    launch, transport = pickle.loads(zlib.decompress(binascii.a2b_base64(body)))
    return launch, transport


def message_frame(message: m.Message) -> bytes:
    return b"M" + m.encode(message)


def output_frame(rank: int, stream: int, data: bytes) -> bytes:
    return b"%d%b%b" % (stream, rank.to_bytes(4, "big"), data)


def encode(node: int, frame: bytes, transport: Transport) -> bytes:
    head = _TAG + b"%d" % node
    room = (transport.max_line - len(head) - 2) // 4 * 3
    lines = (
        head + (b"+" if at + room < len(frame) else b".") + binascii.b2a_base64(frame[at : at + room], newline=False)
        for at in range(0, len(frame), room)
    )
    width = transport.max_line - 1 if transport.padded else 0
    return b"".join(line.ljust(width) + b"\n" for line in lines)


class Decoder:
    """Takes apart one stream that comes up from agents."""

    def __init__(
        self,
        on_message: Callable[[int, m.Message], None],
        on_output: Callable[[int, int, bytes], None],
        on_noise: Callable[[str], None],
    ) -> None:
        self._on_message, self._on_output, self._on_noise = on_message, on_output, on_noise
        self._rest = b""
        self._pieces: dict[int, list[bytes]] = {}

    def feed(self, data: bytes) -> None:
        """b"" ends the stream."""
        *lines, self._rest = (self._rest[-_MAX_NOISE:] + (data or b"\n")).split(b"\n")
        for line in lines:
            noise, _, tagged = line.partition(_TAG)
            if noise.strip():
                self._on_noise(noise.decode(errors="replace").strip())
            if head := _HEAD.match(tagged):
                try:
                    self._on_piece(int(head[1]), head[2] == b".", binascii.a2b_base64(tagged[head.end() :]))
                except ValueError:  # its writer was killed in mid-line
                    self._pieces.pop(int(head[1]), None)

    def _on_piece(self, node: int, last: bool, piece: bytes) -> None:
        self._pieces.setdefault(node, []).append(piece)
        if last:
            frame = b"".join(self._pieces.pop(node))
            if frame[:1].isdigit():
                self._on_output(int.from_bytes(frame[1:5], "big"), int(frame[:1]), frame[5:])
            else:
                self._on_message(node, m.decode(frame[1:]))
