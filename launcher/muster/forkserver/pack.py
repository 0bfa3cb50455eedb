"""A pack: what earlier launches read from a network file system as they imported, in one file.

Each entry stands for one file or folder, and holds only while the file server says of that what it said then. So every
launch asks about every file that it uses, but the agent asks ahead, and about many at once (caches/prefetch.py).

    header    the format's version, and where the index is
    data      in the order of first use
    index     sealed; by key: the stamp, the place in the index, and the offset, size and checksum of the data

New entries are added at the end with a new index, so whoever is reading by the old one is not disturbed.
"""

from __future__ import annotations

import marshal
from os import SEEK_END, fsync, pread
from zlib import crc32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from os import stat_result
    from typing import Any, BinaryIO

    Stamp = tuple[int, int, int, int]
    # The path to stat, and what is kept of it: its TEXT, its LISTING, or the path of its bytecode.
    # For a native library, that is only the numbers of the blocks that were used.
    Key = tuple[str, str | tuple[int, ...]]
    Index = dict[Key, tuple[Stamp, int, int, int, int]]

TEXT, LISTING = "text", "listing"
GROUP = 64  # entries are fetched this many at a time
_MARK = b"muster pack 1\n"
_HEADER = len(_MARK) + 8
_SEAL = 8  # bytes ahead of a sealed value: its length and its checksum
_MAX_SEALED = 1 << 27
_MARSHAL_VERSION = 4  # the agent's Python need not be the job's


def stamp_of(status: stat_result) -> Stamp:
    """No program can set the ctime, so even an edit that keeps the size and the mtime shows."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def encode(value: object) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)  # type: ignore[arg-type]


def seal(value: object) -> bytes:
    data = encode(value)
    return len(data).to_bytes(4, "little") + crc32(data).to_bytes(4, "little") + data


def unseal(fd: int, offset: int) -> tuple[Any, int]:
    """The value, and where it ends. Raises EOFError if it is cut short, and ValueError if it is damaged."""
    header = pread(fd, _SEAL, offset)
    size, checksum = int.from_bytes(header[:4], "little"), int.from_bytes(header[4:], "little")
    if len(header) < _SEAL or (size < _MAX_SEALED and len(data := pread(fd, size, offset + _SEAL)) < size):
        raise EOFError
    if size >= _MAX_SEALED or crc32(data) != checksum:
        raise ValueError("damaged")
    return marshal.loads(data), offset + _SEAL + size


class Pack:
    """The pack that is open as `fd`. One that is missing or damaged is empty."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.index: Index = {}
        try:
            if (header := pread(fd, _HEADER, 0)).startswith(_MARK):
                self.index, _ = unseal(fd, int.from_bytes(header[len(_MARK) :], "little"))
        except (OSError, EOFError, ValueError, OverflowError):
            pass
        self.paths = {path: entry[1] for (path, _), entry in self.index.items()}  # each with a number of its own

    def read(self, key: Key, stamp: Stamp) -> bytes | None:
        """None unless the entry is there, is whole, and was made when its file had this stamp."""
        if not (entry := self.index.get(key)) or entry[0] != stamp:
            return None
        _, _, offset, size, checksum = entry
        try:
            data = pread(self.fd, size, offset)
        except OSError:  # another node has replaced the pack, and the server has let go of this one
            return None
        return data if crc32(data) == checksum else None


def extend(file: BinaryIO, kept: Index, entries: Iterable[tuple[Key, Stamp, bytes]]) -> None:
    """Adds to a pack, or to an empty file. Of the entries that it has, only those in `kept` still count."""
    index = {key: (entry[0], place, *entry[2:]) for place, (key, entry) in enumerate(kept.items())}
    offset = file.seek(max(_HEADER, file.seek(0, SEEK_END)))
    for key, stamp, data in entries:
        index[key] = stamp, len(index), offset, len(data), crc32(data)
        offset += file.write(data)
    file.write(seal(index))
    file.flush()
    fsync(file.fileno())  # or the header could reach the server first
    file.seek(0)
    file.write(_MARK + offset.to_bytes(8, "little"))
