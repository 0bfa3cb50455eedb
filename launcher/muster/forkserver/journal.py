"""What each preloaded module saw and did as the server imported it."""

from __future__ import annotations

from collections.abc import Callable, Collection

from .search_path import SearchPath

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Effect = Callable[[], object]


class Entry:
    """The import of one module."""

    def __init__(self, name: str, step: int) -> None:
        self.name, self.package, self.parent = name, name.partition(".")[0], name.rpartition(".")[0]
        self.step = step  # of the scan
        self.modules: dict[str, Any] = {}  # what it put into sys.modules: itself, and any aliases
        self.file: str | None = None
        self.changed_at = 0
        # What it saw.
        self.variables: dict[str, tuple[str | None, str]] = {}  # the value, and the module that had set it, if any
        self.native_variables: dict[str, str] | None = None  # for a package whose libraries read some as they load
        self.native_setters: dict[str, str] = {}  # by variable, the module that had set it by then
        self.answers: dict[str, tuple[Callable[[], object], object]] = {}  # by what it is: how to ask, and the answer
        self.sought: set[str] = set()  # the top-level names that it looked for, whether or not it found them
        self.search_path: SearchPath
        # What it did.
        self.events: list[str | Effect] = []  # in order: the modules that it imported, and its effects on shared state
        self.imports = {self.parent} if self.parent else set()
        self.assignments: list[tuple[str, dict[str, Any], str, Any]] = []  # to a module: its namespace, key, value
        self.unregister: list[Effect] = []  # takes back what a second import could not register again
        self.printed = False
        self.group = self.package  # a group is dropped as one

    def note_import(self, name: str) -> None:
        if name not in self.imports:
            self.imports.add(name)
            self.events.append(name)

    def absorb(self, failed: Entry) -> None:
        """Take over the account of a module that this one tried to import."""
        self.variables = failed.variables | self.variables
        self.answers |= failed.answers
        self.sought |= failed.sought
        self.imports |= failed.imports - {failed.parent}
        self.events += failed.events


class Journal:
    """The entries of all preloaded modules."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.roots: list[str] = []  # the modules that the steps asked for themselves, in order
        self.filled_later: list[tuple[dict[str, Any], str]] = []  # globals that were None after their own import
        self.set_by_imports: dict[str, str] = {}  # variables, each with the module that set it
        self.folders_added: set[str] = set()  # to sys.path, as setuptools does for what it vendors
        self.finders: set[int] = set()  # on sys.meta_path, by id

    def files(self) -> dict[str, int]:
        """All that a package's upgrade would change, with the times of change that the imports saw."""
        files = {entry.file: entry.changed_at for entry in self.entries.values() if entry.file}
        for search_path in dict.fromkeys(entry.search_path for entry in self.entries.values()):
            files |= search_path.installed
        return files


def side_by_side(strings: Collection[str]) -> list[str]:
    """Copies that share a few pages. To touch a string is to write to its page, which a rank must then copy."""
    return "\0".join(strings).split("\0") if strings else []
