"""Tells whether an import would find the same modules now as it did in the server."""

from __future__ import annotations

import os
import sys
import zlib
from contextlib import suppress

from .packages import is_installed

# By folder and time of change: the names that it offers, and whether each is more than a bare folder.
_listings: dict[tuple[str, int], dict[str, bool]] = {}


class SearchPath:
    """The folders of `sys.path` and their contents, at one moment."""

    def __init__(self, folders: list[str] | None = None) -> None:
        self.folders = [folder for folder in folders or sys.path if isinstance(folder, str)]
        self._times = [changed_at(folder) for folder in self.folders]
        self._names = [_listing(*pair) for pair in zip(self.folders, self._times, strict=True)]
        self.installed = {f: time for f, time in zip(self.folders, self._times, strict=True) if is_installed(f)}

    def is_same(self, other: SearchPath) -> bool:
        return (self.folders, self._names) == (other.folders, other._names)

    def installation(self, earlier: SearchPath) -> str | None:
        """A folder of libraries in which a package has been installed, upgraded or removed since."""
        for folder, names in zip(self.folders, self._names, strict=True):
            if folder in earlier.installed and names != earlier._names[earlier.folders.index(folder)]:
                return folder
        return None

    def own_names(self) -> set[str]:
        """The modules that the user's own folders offer."""
        own = [names for folder, names in zip(self.folders, self._names, strict=True) if folder not in self.installed]
        return {name for names in own for name, is_module in names.items() if is_module}

    def provider(self, name: str) -> str | None:
        """The folder that a top-level module comes from. A bare folder counts only if there is nothing else."""
        offers = [
            (names[name], folder) for folder, names in zip(self.folders, self._names, strict=True) if name in names
        ]
        return os.path.realpath(max(offers, key=lambda offer: offer[0])[1]) if offers else None


def forget_listings() -> None:
    """A folder's time of change may be too coarse to show a new file."""
    _listings.clear()


def changed_at(path: str) -> int:
    try:
        return os.stat(path or ".").st_mtime_ns
    except OSError:
        return 0


def stamp_of(source: bytes | None) -> int:
    """For the user's own files, whose time of change says nothing of their frozen text. No time is below 0."""
    return -1 if source is None else -2 - zlib.crc32(source)


def _listing(folder: str, time: int) -> dict[str, bool]:
    if (folder, time) not in _listings:
        names = _listings[folder, time] = {}
        for entry in _entries(folder):
            if entry.endswith((".py", ".pyc", ".so")):
                names[entry.partition(".")[0]] = True
            elif entry.endswith("-info"):  # metadata is looked up by name, and an upgrade changes the rest
                names[entry] = True
                names.setdefault(entry.partition("-")[0].partition(".")[0].lower(), False)
            elif entry.isidentifier() and entry != "__pycache__" and not names.get(entry):
                names[entry] = not os.path.isdir(folder or ".") or os.path.exists(
                    os.path.join(folder, entry, "__init__.py")
                )
        _as_frozen(folder, names)
    return _listings[folder, time]


def _as_frozen(folder: str, names: dict[str, bool]) -> None:
    """A frozen module is there even if its file is gone. One that has come since counts only if there is no other."""
    for finder in sys.meta_path:
        if hasattr(type(finder), "frozen_names"):
            names |= finder.frozen_names(folder or os.curdir, names)  # type: ignore[attr-defined]


def _entries(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder or ".")
    with suppress(ImportError):  # a zip file
        files = sys.modules["zipimport"].zipimporter(folder)._files
        return [name.partition("/")[0] for name in files]
    return []
