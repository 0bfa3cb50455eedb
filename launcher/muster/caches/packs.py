"""Keeps the pack of an environment that is on a network file system.

Importers, in this process and below it, read the pack for themselves (forkserver/packed_imports.py). Threads here
fetch ahead of them, and add to the pack what they found missing.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from zlib import crc32

from muster.caches import pages, store
from muster.caches.prefetch import Prefetcher, in_background
from muster.errors import MusterError
from muster.forkserver import pack
from muster.forkserver.pack import Pack, stamp_of
from muster.forkserver.packed_imports import NOTES, PackedImports, is_library
from muster.forkserver.scratch import memory_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

    from muster.forkserver.pack import Key, Stamp

_NAME = "imports.pack"
_TICK = 0.25
_QUIET = 5.0  # seconds without a new note, after which the imports are taken to be over
_EXIT_TIMEOUT = 15.0
_MAX_SIZE = 512 << 20  # a pack that has grown to this is begun anew
_SAMPLED = 4  # processes: the fork server and its first ranks stand for the rest

_keepers: dict[str, "Keeper | None"] = {}


def keeper_of(python: str, devices: set[int]) -> "Keeper | None":
    """None if there is no place for a pack. `devices` are those of the network file systems."""
    if (environment := os.path.dirname(python)) not in _keepers:
        _keepers[environment] = None
        root = store.root(store.PACKS)
        with suppress(OSError):
            if store.is_usable(root):
                _keepers[environment] = Keeper(f"{root}/{crc32(os.fsencode(environment)):08x}", devices)
    return _keepers[environment]


def use_for_own_imports(devices: set[int]) -> None:
    # Process 1 is about to fork, which threads do not survive. And our descriptors must not become a closed stream's.
    if _keepers or os.getpid() == 1 or not all(os.path.exists(f"/proc/self/fd/{fd}") for fd in (0, 1, 2)):
        return
    if keeper := keeper_of(sys.executable, devices):
        notes, progress = (f"/proc/{os.getpid()}/fd/{fd}" for fd in (keeper.notes, keeper.progress))
        PackedImports(keeper.pack, notes, progress, keeper.refreshed, devices).install()


def ask_again() -> None:
    for keeper in filter(None, _keepers.values()):
        keeper.prefetcher.begin()


class Keeper:
    """Looks after the pack in `folder` until this process ends."""

    def __init__(self, folder: str, devices: set[int]) -> None:
        self._folder, self._devices = folder, devices
        self.pack = Pack(self._open())
        self.notes, self.refreshed = memory_file(NOTES), memory_file("refreshed")
        heard, self.progress = os.pipe()
        self.prefetcher = Prefetcher(self.pack, heard, self.refreshed)
        self._noted = 0  # bytes of the notes that have been taken
        self._learnt: dict[Key, tuple[Stamp, bytes]] = {}
        self._known_blocks: dict[tuple[str, Stamp], set[int]] = {}
        self._is_ending, self._has_ended = threading.Event(), threading.Event()
        in_background(self.prefetcher.follow)
        in_background(self._learn)
        atexit.register(self._finish)

    @property
    def settings(self) -> str:
        """For `packed_imports.attach`."""
        return ",".join(
            map(str, [os.getpid(), self.notes, self.progress, self.refreshed, self.pack.fd, *self._devices])
        )

    def _open(self, flags: int = os.O_RDONLY) -> int:
        try:
            fd = os.open(f"{self._folder}/{_NAME}", flags)
        except OSError:
            return -1
        if (status := os.fstat(fd)).st_uid != os.geteuid() or status.st_mode & 0o022:
            os.close(fd)
            return -1
        return fd

    def _finish(self) -> None:
        self._is_ending.set()
        if os.fstat(self.notes).st_size > self._noted or self._learnt:  # in the order in which a note moves
            with suppress(KeyboardInterrupt):
                self._has_ended.wait(_EXIT_TIMEOUT)

    def _learn(self) -> None:
        store.mark_used(self._folder)
        for (path, what), (stamp, *_) in self.pack.index.items():
            if isinstance(what, tuple):
                self._known_blocks.setdefault((path, stamp), set()).update(what)
        heard_at = 0.0
        try:
            while not self._is_ending.wait(_TICK):
                if self._learnt and time.monotonic() - heard_at < _QUIET:
                    self._sample_libraries()  # first, so that they come ahead of the imports that needed them
                if self._take_notes():
                    heard_at = time.monotonic()
                elif self._learnt and time.monotonic() - heard_at > _QUIET:
                    self._save()
            if self._take_notes() or self._learnt:
                self._save()
        finally:
            self._has_ended.set()

    def _take_notes(self) -> bool:
        import mmap

        start = self._noted
        try:
            while True:
                (key, stamp, data), end = pack.unseal(self.notes, self._noted)
                self._learnt[key] = stamp, data
                self._noted = end
        except EOFError:
            pass
        except ValueError:  # a writer was killed in the middle of a note
            self._noted = os.fstat(self.notes).st_size
        # Each cold rank notes the same, which would add up to gigabytes.
        if self._noted > start and (taken := self._noted - self._noted % mmap.PAGESIZE):
            with suppress(OSError), mmap.mmap(self.notes, taken) as memory:
                memory.madvise(mmap.MADV_REMOVE)
        return self._noted > start

    def _sample_libraries(self) -> None:
        from muster.forkserver import tree

        below = sorted(tree.descendants(os.getpid()), key=lambda process: process.started)
        for pid in [os.getpid(), *(process.pid for process in below[:_SAMPLED])]:
            found: dict[str, set[int]] = {}
            for path, blocks in pages.touched_blocks(pid, self._devices):
                found.setdefault(path, set()).update(blocks)
            for path, blocks in found.items():
                with suppress(OSError):
                    known = self._known_blocks.setdefault((path, stamp := stamp_of(os.stat(path))), set())
                    if is_library(path) and (new := blocks - known):
                        known |= new
                        self._learnt[path, tuple(sorted(new))] = stamp, b""

    def _save(self) -> None:
        try:
            with self._latest() as latest:  # another node may have learnt the same by now
                is_news = any(isinstance(key[1], str) for key, _, _ in self._lacking(latest))
            if is_news:
                with store.turn(self._folder) as draft, self._latest() as latest:
                    self._write(latest, draft)
                store.prune()
        except FileExistsError:  # it is another node's turn
            self._is_ending.wait(_QUIET)
            return
        except (OSError, MusterError):  # the next launch tries again
            pass
        self._learnt = {}

    @contextmanager
    def _latest(self) -> Iterator[Pack]:
        fd = self._open(os.O_RDWR)
        try:
            yield Pack(fd)
        finally:
            if fd >= 0:
                os.close(fd)

    def _lacking(self, old: Pack) -> "Iterator[tuple[Key, Stamp, bytes]]":
        return ((key, stamp, data) for key, (stamp, data) in self._learnt.items() if old.read(key, stamp) is None)

    def _write(self, old: Pack, draft: "BinaryIO") -> None:
        new = list(self._lacking(old))
        gone = self.prefetcher.outdated | {(key, old.index[key][0]) for key, _, _ in new if key in old.index}
        kept = {key: entry for key, entry in old.index.items() if (key, entry[0]) not in gone}
        live = sum(size for _, _, _, size, _ in kept.values())
        if live > _MAX_SIZE:
            kept = {}
        if kept and live > os.fstat(old.fd).st_size / 2:
            with open(old.fd, "r+b", buffering=1 << 20, closefd=False) as file:
                pack.extend(file, kept, new)
        else:  # most of it is out of date
            found = ((key, stamp, old.read(key, stamp)) for key, (stamp, *_) in kept.items())
            pack.extend(draft, {}, [*((key, stamp, data) for key, stamp, data in found if data is not None), *new])
            store.put_in_place(draft, _NAME)
