"""Compares what preloaded modules saw in the server with what their import would see here and now."""

from __future__ import annotations

import os
import sys
from collections.abc import Container
from importlib.machinery import PathFinder
from itertools import takewhile

from . import packages
from .batch import Batch
from .hooks import namespace_of
from .journal import Entry, Journal
from .patches import Patches, homes
from .search_path import SearchPath, changed_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A patch of these matters only to a module that takes one by name.
_CALLED_TO_NO_EFFECT = (
    # Scripts replace these all the time, and an import only calls them to report something.
    *("builtins.print", "warnings.showwarning", "warnings.formatwarning", "warnings._showwarnmsg_impl"),
    # DeepSpeed wraps this as it starts, ahead of its optimizer's import of torch._dynamo. No import makes a group.
    "torch.distributed.distributed_c10d._new_process_group_helper",
)


class Checks:
    """Each check returns the first difference that it finds, in words, or None."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.modules = dict(sys.modules)
        for entry in journal.entries.values():
            self.modules.update(entry.modules)
        self.patches = Patches(self.modules)
        self.dropped: dict[str, str] = {}  # why, by module

    def enter_rank(self) -> None:
        self.process = _process_settings()
        self.journal.finders.update(map(id, sys.meta_path))

    def at_start(self, batch: Batch, variables: set[str]) -> str | None:
        """What differs before the script's first line. `variables` are those that the server did not have."""
        for entry in batch.readers:
            read = variables.intersection(entry.variables)
            if entry.native_variables is not None:
                read |= {name for name in variables if packages.is_read_natively(entry.name, name)}
            if read:
                return f"{entry.name} reads {min(read)}, which is not known until the rank runs"
        return self._lookups(batch, at_start=True)

    def difference(self, batch: Batch, is_plain: bool) -> str | None:
        """`is_plain` says that the scan has understood all the code that has run so far."""
        reason = self._stand_ins(batch) or self._lookups(batch)
        if not (reason or is_plain):
            reason = self._process(batch) or self._patches(batch) or _changed_file(batch) or self._finders(batch)
        return reason or self._reads(batch)

    def native_difference(self, entry: Entry, to_come: Container[str]) -> str | None:
        """A difference that importing the package afresh would not cure. The modules `to_come` set variables first."""
        if (then := entry.native_variables) is None:
            return None
        now = packages.native_variables(entry.name)
        differing = {name for name, _ in now.items() ^ then.items()}
        differing = {name for name in differing if entry.native_setters.get(name, "") not in to_come}
        return f"{min(differing)} is set before the import" if differing else None

    def _stand_ins(self, batch: Batch) -> str | None:
        """Modules that the batch has used, and that the rank has other copies of."""
        if dropped := batch.needs & self.dropped.keys():
            return self.dropped[min(dropped)]
        for name in (batch.entries.keys() & sys.modules.keys()) | (batch.needs & sys.modules.keys()):
            if sys.modules[name] is not self.modules.get(name, sys.modules[name]):
                return f"the script brings its own {name}"
        for name in set().union(*batch.sought.values()) & sys.modules.keys() - self.modules.keys():
            if sys.modules[name] is None or not (name in sys.builtin_module_names or SearchPath().provider(name)):
                return f"the script brings its own {name}"
        return None

    def _reads(self, batch: Batch) -> str | None:
        readers = [entry for entry in batch.readers if entry.name not in sys.modules]
        for entry in readers:
            for name, (value, setter) in entry.variables.items():
                if setter not in batch.entries and os.environ.get(name) != value:
                    return f"{name} is set before the import"
            if reason := self.native_difference(entry, batch.entries):
                return reason
        # These come last of all, since asking tempfile fixes its answer.
        return next(filter(None, map(_other_answer, readers)), None)

    def _lookups(self, batch: Batch, at_start: bool = False) -> str | None:
        for then, names in batch.sought.items():
            if (now := SearchPath(then.folders if at_start else None)).is_same(then):
                continue
            if batch.has_library and (folder := now.installation(then)):
                return f"the packages in {folder} change before the import"
            for name in sorted(names):
                new, old = now.provider(name), then.provider(name)
                if new != old and (new or old not in self.journal.folders_added):
                    if name not in sys.modules or name not in self.modules:
                        return f"{name} is found elsewhere" if old else f"{name} appears before the import"
        return None

    def _process(self, batch: Batch) -> str | None:
        """Any library may depend on these, in ways that no hook sees."""
        if batch.has_library:
            for what, value in _process_settings().items():
                if value != self.process[what]:
                    return f"{what} changes before the import"
            # A library may make tensors as it is imported. torch itself says which kind it wants.
            torch = namespace_of(sys.modules.get("torch"))
            if "get_default_dtype" in torch and next(iter(batch.entries.values())).package != "torch":
                if torch["get_default_dtype"]() is not torch["float32"] or torch["_C"]._len_torch_function_stack():
                    return "torch's default dtype or device changes before the import"
        return None

    def _patches(self, batch: Batch) -> str | None:
        for name, old, new in self.patches.find(batch.packages_used):
            if not self.dropped.keys().isdisjoint([*homes(old), *homes(new)]):
                continue  # a module that is imported afresh has made it in the server too
            is_harmless = name in _CALLED_TO_NO_EFFECT or name.endswith("hook")
            if (batch.has_library and not is_harmless) or self._uses(batch, old, name):
                return f"{name} is patched before the import"
        return None

    def _uses(self, batch: Batch, old: Any, name: str) -> bool:
        """Whether a hidden module has taken it by name, or printed with it."""
        hidden = [module for module in batch.entries if module not in sys.modules]
        if name == "builtins.print" and any(batch.entries[module].printed for module in hidden):
            return True
        return callable(old) and any(self.patches.holds(module, old) for module in hidden)

    def _finders(self, batch: Batch) -> str | None:
        """An import hook that the script has installed may want to see one of these load."""
        for finder in takewhile(lambda finder: finder is not PathFinder, list(sys.meta_path)):
            if id(finder) not in self.journal.finders and hasattr(finder, "find_spec"):
                for name, entry in batch.entries.items():
                    folders = namespace_of(self.modules.get(entry.parent)).get("__path__")
                    if name not in sys.modules and finder.find_spec(name, folders):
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


def _changed_file(batch: Batch) -> str | None:
    changed = (file for file, time in zip(batch.files, batch.changed_at, strict=True) if changed_at(file) != time)
    return next((f"{file} changes before the import" for file in changed), None)


def _other_answer(entry: Entry) -> str | None:
    for what, (ask, answer) in entry.answers.items():
        if ask() != answer:
            return f"{entry.name} depends on {what}"
    return None
