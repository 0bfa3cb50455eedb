"""Collects the Python sources under some folders. Data, environments and other projects cost it next to nothing."""

import os
import stat
import time
from collections import deque
from contextlib import suppress

from muster.frozen.inside.view import MAX_FILE, is_own
from muster.system.files import read
from muster.system.folders import answers

MAX_FILES, MAX_BYTES = 20_000, 256 << 20
# A folder is given up when it has shown this many more entries than ten for each source.
_CROWD = 2000
# What the search through folders that hold no source may cost, in entries: beneath one such folder, and in all.
_PER_BRANCH, _IN_ALL = 4000, 20_000
_PER_FOLDER = 50  # to open one costs as much as that many entries, on a network file system
# Once reading has taken this long, at more than this for a file, each must be a round trip to a server.
_SLOW_IN_ALL, _SLOW_FILE, _READERS = 0.02, 0.0002, 32
_SLOW_FOLDER = 0.02  # seconds. Such a one costs its time too, so that a branch of an object store takes about a second
_NEVER = {"__pycache__", "node_modules", "wandb", "mlruns"}
_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


class Walk:
    """What has been collected so far, by real folder and name."""

    def __init__(self) -> None:
        self.folders: dict[str, dict[str, bytes]] = {}
        self.links: dict[str, str] = {}  # to folders, each with its real path
        self.partial: set[str] = set()  # the folders that were not searched to the end
        self.is_full = False
        self._seen: set[str] = set()
        self._mounts = {line.split(" ")[1] for line in read("/proc/self/mounts", 1 << 22).splitlines()}
        self._count = self._size = self._wasted = 0

    def add_tree(self, root: str, descend: bool = True) -> None:
        """Breadth first, so that what lies near the root is there whatever runs out."""
        root = self.resolve(root)
        if not (is_own(root) and os.path.isdir(root)):
            return
        self.folders.setdefault(root, {})
        found: list[tuple[str, str]] = []
        # With each folder: whether it is a link, and what is left to spend on its branch if that has shown no source.
        queue: deque[tuple[str, bool, list[int] | None]] = deque([(root, False, None)])
        while queue and not self.is_full and self._count + len(found) < MAX_FILES:
            folder, is_link, budget = queue.popleft()
            if budget and (budget[0] <= 0 or self._wasted >= _IN_ALL):
                self.partial.add(os.path.dirname(folder))
                continue
            if folder != root and (is_link or folder in self._mounts):
                if not (answers(folder) and os.path.isdir(folder)):  # a data set's server may be down
                    continue
                folder = self.resolve(folder)
            if folder in self._seen:
                continue
            began = time.monotonic()
            sources, inner, cost = self._list(folder, is_root=folder == root)
            found += ((folder, name) for name in sources if name not in self.folders.get(folder, ()))
            if sources:
                self._add_parents(folder, root)
                budget = None
            elif folder != root:
                budget = budget or [_PER_BRANCH]
                seconds = time.monotonic() - began
                cost += int(seconds * _PER_BRANCH) if seconds > _SLOW_FOLDER else 0
                budget[0] -= cost
                self._wasted += cost
            if len(inner) * _PER_FOLDER > _PER_BRANCH and "__init__.py" not in sources:  # runs, or classes of images
                budget = budget or [_PER_BRANCH]
            if descend:
                queue += ((entry.path, entry.is_symlink(), budget) for entry in inner)
            else:
                self.partial.add(folder)
        self._add_files(found)

    def add_file(self, folder: str, name: str) -> bytes | None:
        """`folder` is a real path. Returns the text, if it is a regular file of a fit size."""
        if (text := self.folders.get(folder, {}).get(name)) is not None or self.is_full:
            return text
        return self._store(folder, name, _read(f"{folder}/{name}"))

    def _add_files(self, files: list[tuple[str, str]]) -> None:
        began = time.monotonic()
        for done, (folder, name) in enumerate(files):
            if time.monotonic() - began > max(_SLOW_IN_ALL, done * _SLOW_FILE):
                return self._add_side_by_side(files[done:])
            self.add_file(folder, name)

    def _add_side_by_side(self, files: list[tuple[str, str]]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_READERS) as pool:
            texts = pool.map(lambda file: None if self.is_full else _read("/".join(file)), files)
            for (folder, name), text in zip(files, texts, strict=True):
                self._store(folder, name, text)

    def _store(self, folder: str, name: str, text: bytes | None) -> bytes | None:
        if text is None or self.is_full:
            return None
        self.folders.setdefault(folder, {})[name] = text
        self._count, self._size = self._count + 1, self._size + len(text)
        self.is_full = self._count >= MAX_FILES or self._size >= MAX_BYTES
        return text

    def resolve(self, folder: str) -> str:
        real = os.path.realpath(folder)
        if real != (typed := os.path.abspath(folder)) and os.pardir not in folder.split(os.sep):
            self.links[typed] = real
        return real

    def _add_parents(self, folder: str, root: str) -> None:
        """They may be namespace packages."""
        while (folder := os.path.dirname(folder)).startswith(f"{root}/"):
            self.folders.setdefault(folder, {})

    def _list(self, folder: str, is_root: bool) -> tuple[list[str], list[os.DirEntry[str]], int]:
        """Its sources, the folders in it that may hold more, and what the look has cost."""
        sources: list[str] = []
        inner, marks, count = [], set(), 0
        with suppress(OSError), os.scandir(folder) as entries:
            for count, entry in enumerate(entries):
                name = entry.name
                if count > _CROWD + 10 * len(sources):
                    self.partial.add(folder)
                    if os.path.isfile(f"{folder}/__init__.py"):
                        sources.append("__init__.py")
                    break
                if name in _OF_AN_ENVIRONMENT or (name == ".git" and entry.is_dir(follow_symlinks=False)):
                    marks.add(name)
                elif name.endswith(".py"):
                    sources.append(name)
                elif name[0] != "." and ("." not in name if entry.is_symlink() else entry.is_dir()):
                    if name not in _NEVER or os.path.exists(f"{entry.path}/__init__.py"):
                        inner.append(entry)
        # A repository within ours is another project, unless it is a package. A submodule's .git is no folder.
        if not is_root and (not is_own(folder) or (marks and "__init__.py" not in sources)):
            self.partial.add(os.path.dirname(folder))
            return [], [], _PER_FOLDER
        self._seen.add(folder)
        return sources, sorted(inner, key=lambda entry: entry.name), _PER_FOLDER + count


def _read(path: str) -> bytes | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)  # to open a pipe would wake its writer
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE:
            with open(path, "rb", buffering=0) as file:
                return file.readall()
    return None
