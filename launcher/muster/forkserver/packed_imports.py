"""Answers the import system's questions about installed files from a pack, and notes what the pack lacks.

The hooks sit beneath the finders and loaders, and give the bytes and names that the disk would. So Python finds,
checks and runs each module as ever, and none of our frames is on the stack while a module runs.
"""

from __future__ import annotations

import io
import marshal
import os
import sys
from contextlib import suppress
from os import pread, scandir, stat  # as they are now, whatever the script patches
from time import time_ns
from types import FunctionType

from .attributes import refresh
from .pack import GROUP, LISTING, TEXT, Pack, encode, seal, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .pack import Key, Stamp

NOTES = "muster-pack-notes"
# Some file systems count in seconds. A file that is younger could change again and keep its stamp.
SETTLED_NS = 2_000_000_000
_LIBRARY_ROOTS = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))  # Python's and ours
# At each import, transformers lists a thousand folders and reads two thousand sources, in this one function.
_SCANNER_MODULE, _SCANNER = "transformers.utils.import_utils", "create_import_structure_from_path"


def is_library(path: str) -> bool:
    """The user's own files are few, and change too often to be worth packing."""
    return "/site-packages" in path or "/dist-packages" in path or path.startswith(_LIBRARY_ROOTS)


def attach(settings: str) -> None:
    """`settings` are the agent's process id, four of its descriptors, and the devices of the network."""
    agent, notes, progress, refreshed, pack, *devices = map(int, settings.split(","))
    folder = f"/proc/{agent}/fd"
    try:
        if NOTES not in os.readlink(f"{folder}/{notes}"):  # we are in another namespace of processes
            return
        refreshed, pack = (os.open(f"{folder}/{fd}", os.O_RDONLY) if fd >= 0 else fd for fd in (refreshed, pack))
    except OSError:
        return
    PackedImports(Pack(pack), f"{folder}/{notes}", f"{folder}/{progress}", refreshed, set(devices)).install()


class PackedImports:
    """`notes` is a file to append new entries to. `progress` is a pipe, which hears of each group that we reach.

    The file `refreshed` has a byte for each of the pack's paths, which is 1 once the agent has asked the server.
    """

    def __init__(self, pack: Pack, notes: str, progress: str, refreshed: int, devices: set[int]) -> None:
        self._pack, self._notes, self._progress, self._devices = pack, notes, progress, devices
        self._refreshed, self._unrefreshed = refreshed, dict(pack.paths)
        self._reached: set[int] = set()
        self._listings: dict[str, tuple[Stamp, dict[str, bool | None]]] = {}

    def install(self) -> None:
        machinery: Any = sys.modules["_frozen_importlib_external"]
        loader_class, finder_class = machinery.SourceFileLoader, machinery.FileFinder
        plain_data, plain_fill = loader_class.get_data, finder_class._fill_cache
        plain_stat, plain_is_file = machinery._path_stat, machinery._path_isfile

        def path_stat(path: Any) -> Any:
            self._refresh(path)
            return plain_stat(path)

        def get_data(loader: Any, path: Any) -> Any:
            if type(loader) is loader_class and type(path) is str and type(source := loader.path) is str:
                self._serve_scanner()
                if path == source:
                    return self._contents((source, TEXT), lambda: plain_data(loader, path))
                if path.endswith(".pyc") and path == machinery.cache_from_source(source):
                    return self._contents((source, path), lambda: plain_data(loader, path))
            return plain_data(loader, path)

        def fill_cache(finder: Any) -> None:
            # To list a folder a second time is to look for something new.
            if finder._path_cache or (names := self._listing(finder.path)) is None:
                plain_fill(finder)
            else:
                finder._path_cache = set(names)

        def is_file(path: str) -> Any:
            """Python tries three other names for each package's `__init__.py`."""
            folder, _, name = path.rpartition("/")
            if name.startswith("__init__.") and (names := self._listing(folder)) is not None and name not in names:
                return False
            return plain_is_file(path)

        loader_class.get_data, finder_class._fill_cache = get_data, fill_cache
        machinery._path_stat, machinery._path_isfile = path_stat, is_file
        for folder in sys.path:  # these were listed before we came, but the agent is to hear of them
            self._listing(folder)

    def _contents(self, key: Key, read: Any) -> Any:
        if not (stamp := self._stamp(key)):
            return read()
        if (data := self._pack.read(key, stamp)) is not None:
            return data
        what = key[1]
        # Bytecode is kept for as long as its source stays the same, so it must be that of this very source.
        is_in_order = what == TEXT or stat(str(what)).st_mtime_ns >= stamp[2]
        data = read()
        if is_in_order and (what == TEXT or _is_current(data, stamp)):
            self._note(key, stamp, data)
        return data

    def _listing(self, folder: str) -> dict[str, bool | None] | None:
        """By name, whether each is a folder; None for a link. None if the caller has to ask the disk."""
        if not (stamp := self._stamp(key := (folder, LISTING))):
            return None
        if folder not in self._listings or self._listings[folder][0] != stamp:
            if (data := self._pack.read(key, stamp)) is None:
                try:
                    with scandir(folder) as entries:
                        data = encode({each.name: None if each.is_symlink() else each.is_dir() for each in entries})
                except OSError:
                    return None
                self._note(key, stamp, data)
            self._listings[folder] = stamp, marshal.loads(data)
        return self._listings[folder][1]

    def _stamp(self, key: Key) -> Stamp | None:
        """The present one, or None for a file that is not for the pack."""
        if type(path := key[0]) is not str or not is_library(path):
            return None
        if (entry := self._pack.index.get(key)) and (group := entry[1] // GROUP) not in self._reached:
            self._reached.add(group)
            _tell(self._progress, group.to_bytes(4, "little"))
        try:
            self._refresh(path)
            status = stat(path)
        except (OSError, ValueError):
            return None
        is_settled = time_ns() - status.st_ctime_ns > SETTLED_NS
        return stamp_of(status) if is_settled and status.st_dev in self._devices else None

    def _refresh(self, path: str) -> None:
        """Once in each process, unless the agent has been quicker."""
        if (number := self._unrefreshed.pop(path, None)) is not None:
            with suppress(OSError):  # the script has closed the descriptor
                if pread(self._refreshed, 1, number) == b"\1":
                    return
            with suppress(OSError):  # the caller's own stat is about to fail too
                refresh(path)

    def _note(self, key: Key, stamp: Stamp, data: bytes) -> None:
        _tell(self._notes, seal((key, stamp, data)))

    def _serve_scanner(self) -> None:
        """Once transformers has defined it, give that function an `open` and an `os.scandir` that use the pack."""
        if (module := sys.modules.get(_SCANNER_MODULE)) is None or getattr(module.__spec__, "_initializing", True):
            return
        self._serve_scanner = lambda: None  # type: ignore[method-assign]
        cached: Any = vars(module).get(_SCANNER)
        plain: Any = getattr(cached, "__wrapped__", cached)
        if type(plain) is not FunctionType or plain.__closure__ or plain.__kwdefaults__:
            return
        their_os = type(os)("os")
        vars(their_os).update(vars(os), scandir=self._scandir, listdir=self._listdir)
        names = vars(module) | {"open": self._open, "os": their_os}
        scanner: Any = FunctionType(plain.__code__, names, _SCANNER, plain.__defaults__)
        if cached is not plain:
            if not hasattr(cached, "cache_parameters"):
                return
            scanner = type(cached)(scanner, *cached.cache_parameters().values(), type(cached.cache_info()))
            vars(scanner).update(vars(cached))
        names[_SCANNER] = vars(module)[_SCANNER] = scanner

    def _open(self, path: Any, mode: str = "r", **options: Any) -> Any:
        if type(path) is not str or mode != "r" or options.keys() - {"encoding"}:
            return open(path, mode, **options)

        def read() -> bytes:
            with open(path, "rb") as file:
                return file.read()

        return io.TextIOWrapper(io.BytesIO(self._contents((path, TEXT), read)), **options)

    def _listdir(self, folder: Any) -> Any:
        names = self._listing(path) if type(path := os.fspath(folder)) is str else None
        return os.listdir(folder) if names is None else list(names)

    def _scandir(self, folder: Any) -> Any:
        names = self._listing(path) if type(path := os.fspath(folder)) is str else None
        return scandir(folder) if names is None else _Entries(_Entry(path, *each) for each in names.items())


class _Entry:
    """As much of `os.DirEntry` as a scan needs."""

    def __init__(self, folder: str, name: str, is_folder: bool | None) -> None:
        self.name, self.path, self._is_folder = name, os.path.join(folder, name), is_folder

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self) -> bool:
        return os.path.isdir(self.path) if self._is_folder is None else self._is_folder

    def is_file(self) -> bool:
        return os.path.isfile(self.path)


class _Entries(list[_Entry]):
    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _is_current(bytecode: bytes, source: Stamp) -> bool:
    """By its header (PEP 552). Python checks that again, but would then compile the source at every launch."""
    flags, seconds, size = (int.from_bytes(bytecode[at : at + 4], "little") for at in (4, 8, 12))
    return flags != 0 or (size, seconds) == (source[1] % 2**32, source[2] // 10**9 % 2**32)


def _tell(path: str, message: bytes) -> None:
    """It never waits, and keeps no descriptor, which the script could close and use for a file of its own."""
    with suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        try:
            os.write(fd, message)
        finally:
            os.close(fd)
