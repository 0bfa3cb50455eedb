"""A pack: an index, and then the texts of all the files. Equal sources make equal packs."""

import marshal
import os
import zlib
from collections.abc import Iterator, Mapping

from muster.frozen.inside.view import framed

try:
    from _blake2 import blake2b  # hashlib would load OpenSSL first, in every launch
except ImportError:
    from hashlib import blake2b


def make(folders: Mapping[str, Mapping[str, bytes]], links: Mapping[str, str], modules: Mapping[str, str]) -> bytes:
    """`links` says where each link to a folder leads, and `modules` where editable installs have their packages."""
    index: dict[str, dict[str, tuple[int, int]]] = {}
    texts, size = [], 0
    for folder in sorted(folders):
        index[folder] = {}
        for name, text in sorted(folders[folder].items()):
            index[folder][name] = size, len(text)
            texts.append(text)
            size += len(text)
    return b"".join([framed((index, dict(sorted(links.items())), dict(sorted(modules.items())))), *texts])


def digest_of(pack: bytes) -> str:
    return blake2b(pack, digest_size=16).hexdigest()


def files_in(pack: bytes) -> Iterator[tuple[str, memoryview]]:
    start, data = 4 + int.from_bytes(pack[:4], "big"), memoryview(pack)
    for folder, files in marshal.loads(data[4:start])[0].items():
        for name, (at, size) in files.items():
            yield os.path.join(folder, name), data[start + at : start + at + size]


def checksums(pack: bytes, cwd: str) -> dict[str, int]:
    """By the path from the working folder, so that nodes can compare copies that lie in different places."""
    return {os.path.relpath(path, cwd): zlib.crc32(text) for path, text in files_in(pack)}
