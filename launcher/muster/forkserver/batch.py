"""All that one import brings with it."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Container, Mapping

from .journal import Effect, Entry, side_by_side

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .search_path import SearchPath


class Batch:
    """The hidden modules that importing one of them would load, with their entries summed up.

    The server makes those for the script's own imports. Going through every entry in a rank would copy the pages
    that the ranks share.
    """

    def __init__(self, name: str, entries: Mapping[str, Entry], hidden: Container[str]) -> None:
        self.entries: dict[str, Entry] = {}
        self.modules: dict[str, Any] = {}
        self.effects: list[tuple[str, Effect]] = []  # in the order of a real import, each with its module
        self.needs: set[str] = set()  # the modules outside it that it imports
        self._visit(name, entries, hidden)
        members = self.entries.values()
        self.needs -= self.entries.keys()
        self.packages_used = {"builtins", *(name.partition(".")[0] for name in [*self.needs, *self.entries])}
        self.has_library = any(entry.package not in sys.stdlib_module_names for entry in members)
        self.readers = [
            entry for entry in members if entry.variables or entry.answers or entry.native_variables is not None
        ]
        self.files = side_by_side([entry.file for entry in members if entry.file])
        self.changed_at = array("q", [entry.changed_at for entry in members if entry.file])
        self.sought: dict[SearchPath, set[str]] = {}
        for entry in members:
            self.sought.setdefault(entry.search_path, set()).update(entry.sought, [entry.package])

    def _visit(self, name: str, entries: Mapping[str, Entry], hidden: Container[str]) -> None:
        if name not in hidden:
            self.needs.add(name)
            return
        entry = entries[name]
        if entry.parent and entry.parent not in self.entries:
            self._visit(entry.parent, entries, hidden)
        if name in self.entries:
            return
        self.entries[entry.name] = entry
        for event in entry.events:
            if not isinstance(event, str):
                self.effects.append((entry.name, event))
            elif event not in self.entries:
                self._visit(event, entries, hidden)
        # In sys.modules, a module comes after those that it imports. pickle searches them in that order.
        self.modules.update(entry.modules)
