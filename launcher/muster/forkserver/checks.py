"""Compares what preloaded modules saw in the server with what their import would see here and now."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from . import packages
from .hooks import namespace_of
from .journal import Entry, Journal
from .patches import Patches
from .search_path import SearchPath, changed_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Batch = Mapping[str, Entry]  # the hidden modules that one import would bring

# Scripts replace these all the time, and an import only calls them to report something.
_REPORTERS = ("builtins.print", "warnings.showwarning", "warnings.formatwarning", "warnings._showwarnmsg_impl")


class Checks:
    """Each check returns the first difference that it finds, in words, or None."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.modules = dict(sys.modules)
        for entry in journal.entries.values():
            self.modules.update(entry.modules)
        self.patches = Patches(self.modules)

    def enter_rank(self) -> None:
        self.process = _process_settings()
        self.finders = list(sys.meta_path)

    def at_start(self, batch: Batch, variables: dict[str, str]) -> str | None:
        """What differs before the script's first line. `variables` are those that the server did not have."""
        for entry in batch.values():
            read = entry.variables.keys() & variables.keys() if entry.variables else set()
            if entry.native_variables is not None:
                read |= {name for name in variables if packages.is_read_natively(entry.name, name)}
            if read:
                return f"{entry.name} reads {min(read)}, which is not known until the rank runs"
            # The answers of tempfile depend on variables that the script may yet set.
            if entry.answers and (reason := _other_answer(entry, skip="the temporary folder")):
                return reason
        return self._lookups(batch, at_start=True)

    def difference(self, batch: Batch, is_plain: bool) -> str | None:
        """`is_plain` says that the scan has understood all the code that has run so far."""
        reason = self._dependencies(batch) or self._reads(batch) or self._lookups(batch)
        if reason or is_plain:
            return reason
        return self._process(batch) or self._patches(batch) or self._files(batch) or self._finders(batch)

    def native_difference(self, entry: Entry) -> str | None:
        """A difference that importing the package afresh would not cure."""
        if (then := entry.native_variables) is None:
            return None
        now = packages.native_variables(entry.name)
        differing = {name for name, _ in now.items() ^ then.items()} - self.journal.set_by_imports.keys()
        return f"{min(differing)} is set before the import" if differing else None

    def _dependencies(self, batch: Batch) -> str | None:
        for name in batch.keys() & sys.modules.keys():
            return f"the script brings its own {name}"
        for name in _imports(batch) - batch.keys():
            if (entry := self.journal.entries.get(name)) and entry.dropped:
                return entry.dropped
            if name in sys.modules and sys.modules[name] is not self.modules.get(name, sys.modules[name]):
                return f"the script brings its own {name}"
        return None

    def _reads(self, batch: Batch) -> str | None:
        for entry in batch.values():
            for name, (value, setter) in entry.variables.items():
                if setter not in batch and os.environ.get(name) != value:
                    return f"{name} is set before the import"
            if reason := self.native_difference(entry):
                return reason
        # Only now, since asking tempfile fixes its answer.
        return next(filter(None, (_other_answer(entry) for entry in batch.values() if entry.answers)), None)

    def _lookups(self, batch: Batch, at_start: bool = False) -> str | None:
        for then in {entry.search_path for entry in batch.values()}:
            if (now := SearchPath(then.folders if at_start else None)).is_same(then):
                continue
            entries = [entry for entry in batch.values() if entry.search_path is then]
            if (folder := now.installation(then)) and not all(map(_is_standard, entries)):
                return f"the packages in {folder} change before the import"
            for name in {name for entry in entries for name in entry.sought | {entry.package}} - sys.modules.keys():
                new, old = now.provider(name), then.provider(name)
                if new != old and (new or old not in self.journal.folders_added):
                    return f"{name} is found elsewhere" if old else f"{name} appears before the import"
        for name in {name for entry in batch.values() for name in entry.sought} & sys.modules.keys():
            if name not in self.modules and (sys.modules[name] is None or not SearchPath().provider(name)):
                if name not in sys.builtin_module_names:
                    return f"the script brings its own {name}"
        return None

    def _process(self, batch: Batch) -> str | None:
        """Any library may depend on these, through calls that no hook sees."""
        if not all(map(_is_standard, batch.values())):
            for what, value in _process_settings().items():
                if value != self.process[what]:
                    return f"{what} changes before the import"
        return None

    def _patches(self, batch: Batch) -> str | None:
        has_library = not all(map(_is_standard, batch.values()))
        for name, old in self.patches.find({"builtins", *(each.partition(".")[0] for each in _imports(batch))}):
            is_reporter = name in _REPORTERS or name.endswith("hook")
            if (has_library and not is_reporter) or any(_uses(entry, old, name) for entry in batch.values()):
                return f"{name} is patched before the import"
        return None

    def _files(self, batch: Batch) -> str | None:
        for entry in batch.values():
            if entry.file and changed_at(entry.file) != entry.changed_at:
                return f"{entry.file} changes before the import"
        return None

    def _finders(self, batch: Batch) -> str | None:
        """An import hook that the script has installed may want to see one of these load."""
        ours = {id(finder) for finder in self.finders} | self.journal.finders_added
        for finder in [finder for finder in sys.meta_path if id(finder) not in ours]:
            if sys.meta_path.index(finder) < sys.meta_path.index(self.finders[-1]) and hasattr(finder, "find_spec"):
                for name, entry in batch.items():
                    folders = namespace_of(self.modules.get(entry.parent)).get("__path__")
                    if finder.find_spec(name, folders):
                        return f"an import hook is set for {name}"
        return None


def _process_settings() -> dict[str, object]:
    with open("/proc/self/status") as status:  # asking os.umask would change it for a moment, for every thread
        umask = [line for line in status if line.startswith("Umask")]
    folder = os.stat(".")
    return {
        "the working folder": (folder.st_dev, folder.st_ino),
        "the umask": umask,
        "the CPU affinity": os.sched_getaffinity(0),
        "the way to load libraries": sys.getdlopenflags(),
        "sys.stdin": sys.stdin,
        "sys.stdout": sys.stdout,
        "sys.stderr": sys.stderr,
    }


def _imports(batch: Batch) -> set[str]:
    return set().union(*(entry.imports for entry in batch.values()))


def _is_standard(entry: Entry) -> bool:
    return entry.package in sys.stdlib_module_names


def _other_answer(entry: Entry, skip: str = "") -> str | None:
    for what, (ask, answer) in entry.answers.items():
        if what != skip and ask() != answer:
            return f"{entry.name} depends on {what}"
    return None


def _uses(entry: Entry, old: Any, name: str) -> bool:
    """Whether the module has taken it by name, or printed with it."""
    if entry.printed and name == "builtins.print":
        return True
    return callable(old) and id(old) in map(id, namespace_of(entry.modules.get(entry.name)).values())
