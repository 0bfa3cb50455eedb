"""Asks the file server, many questions at once, what an importing process is about to ask one by one.

It only fills the kernel's caches. It keeps a little ahead of the importer, and no more: NFS forgets attributes after as
little as 3 s, and a script that needs a part of the pack is not to pay for the rest.
"""

import marshal
import os
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from muster.forkserver.attributes import refresh
from muster.forkserver.pack import GROUP, LISTING, Pack, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from muster.forkserver.pack import Key, Stamp

BLOCK = 128 << 10
_AHEAD = 6  # groups
_THREADS = 24
_LOOKERS = 4  # of those, for the top of site-packages
_PIECE = 1 << 20  # the most that NFS reads with one request


def in_background(function: Callable[[], object]) -> None:
    """In a thread that takes no signal, and that our exit does not wait for."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with suppress(RuntimeError):  # at the limit of threads, a launch is only slower
            threading.Thread(target=function, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Prefetcher:
    """Follows the numbers of groups that importers write to the pipe `progress`. Tells them through `refreshed`."""

    def __init__(self, pack: Pack, progress: int, refreshed: int) -> None:
        self.outdated: set[tuple[Key, Stamp]] = set()
        self._pack, self._progress, self._keys = pack, progress, list(pack.index)
        self._refreshed = refreshed
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._workers: set[object] = set()
        self.begin()

    def begin(self) -> None:
        """What the server has said until now no longer counts."""
        os.ftruncate(self._refreshed, 0)
        self._unrefreshed = dict(self._pack.paths)
        self._fetched: set[int] = set()

    def follow(self) -> None:
        while numbers := os.read(self._progress, 4096):
            for reached in memoryview(numbers).cast("I"):
                for group in range(reached, reached + _AHEAD + 1):
                    if group not in self._fetched:
                        self._fetched.add(group)
                        self._fetch(self._keys[group * GROUP : (group + 1) * GROUP])

    def _fetch(self, keys: "list[Key]") -> None:
        if not keys:
            return
        for offset, size in _joined(self._pack.index[key][2:4] for key in keys):
            self._tasks.put(partial(os.pread, self._pack.fd, size, offset))
        for key in keys:
            self._tasks.put(partial(self._visit, key))
        for _ in range(_THREADS - len(self._workers)):
            self._workers.add(worker := object())
            in_background(partial(self._work, worker))

    def _work(self, worker: object) -> None:
        with suppress(Empty):
            while True:
                task = self._tasks.get(timeout=5)
                with suppress(OSError):
                    task()
        self._workers.remove(worker)

    def _visit(self, key: "Key") -> None:
        (path, what), stamp = key, self._pack.index[key][0]
        try:
            if (number := self._unrefreshed.pop(path, None)) is not None:
                refresh(path)
                os.pwrite(self._refreshed, b"\1", number)
            is_same = stamp_of(os.stat(path)) == stamp
        except FileNotFoundError:
            is_same = False
        if not is_same:
            self.outdated.add((key, stamp))
        elif isinstance(what, tuple):
            self._read_blocks(path, what)
        elif what == LISTING and path.endswith("-packages") and (data := self._pack.read(key, stamp)):
            names = list(marshal.loads(data))
            for share in range(_LOOKERS):
                self._tasks.put(partial(_look_into_packages, path, names[share::_LOOKERS]))

    def _read_blocks(self, path: str, blocks: tuple[int, ...]) -> None:
        library = _Library(path)
        for offset, size in _joined((block * BLOCK, BLOCK) for block in blocks):
            self._tasks.put(partial(library.read, size, offset))


class _Library:
    """A file that several threads read, and that closes when the last has done so."""

    def __init__(self, path: str) -> None:
        self._fd = -1
        self._fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)  # what we ask for, and nothing after it

    def read(self, size: int, offset: int) -> None:
        os.pread(self._fd, size, offset)

    def __del__(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


def _joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Offsets and sizes, with neighbours made one."""
    pieces: list[tuple[int, int]] = []
    for offset, size in ranges:
        if pieces and sum(pieces[-1]) == offset and pieces[-1][1] < _PIECE:
            pieces[-1] = pieces[-1][0], pieces[-1][1] + size
        else:
            pieces.append((offset, size))
    return pieces


def _look_into_packages(site: str, names: list[str]) -> None:
    """Warm start asks which of the folders are packages, and torch asks which distributions have entry points."""
    for name in names:
        if name.isidentifier():
            os.path.exists(f"{site}/{name}/__init__.py")
    for name in names:
        if name.endswith(".dist-info"):
            os.path.exists(f"{site}/{name}/entry_points.txt")
