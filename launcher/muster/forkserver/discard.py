"""Clears the way for a second import of modules that were preloaded and never handed out."""

from __future__ import annotations

import gc
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

from .hooks import namespace_of
from .journal import Entry, Journal
from .patches import homes
from .scratch import memory_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    _Registered = dict[str, list[tuple[dict[Any, Any], Any, Any]]]  # by the module that it comes from


class Discarder:
    """Takes back what dropped modules have registered, and loads their extension modules anew."""

    def __init__(self, journal: Journal, modules: dict[str, Any]) -> None:
        """`modules` are all that the server had."""
        self._journal, self._modules = journal, modules
        self._extensions: dict[str, Entry] = {}
        self._registered: _Registered | None = None

    def discard(self, dropped: dict[str, Entry]) -> None:
        for name in namespace_of(self._modules.get("torch._library.opaque_object")).get("_OPAQUE_TYPES_BY_NAME", ()):
            if name.rpartition(".")[0] in dropped:
                self._modules["torch._C"]._unregister_opaque_type(name)
        for namespace, name in self._journal.filled_later:  # a module that stays may have cached what goes
            cached = namespace.get(name)
            if any(dropped.keys() & homes(each) for each in (cached.values() if type(cached) is dict else [cached])):
                namespace[name] = None
        if self._registered is None:
            self._registered = _find_registered(self._modules)
        for entry in dropped.values():
            for unregister in entry.unregister:
                unregister()
            for table, key, value in self._registered.pop(entry.name, ()):
                if dict.get(table, key) is value:
                    del table[key]
            if entry.file and entry.file.endswith(".so"):
                self._extensions[entry.name] = entry
        # What transformers has found to be installed, it remembers in a module that the rank may already have.
        for name, function in namespace_of(sys.modules.get("transformers.utils.import_utils")).items():
            if name.endswith("_available") and hasattr(function, "cache_clear"):
                function.cache_clear()

    def find_spec(self, name: str, path: Any) -> ModuleSpec | None:
        if name not in self._extensions or not (spec := PathFinder.find_spec(name, path)):
            return None
        if spec.origin == self._extensions[name].file:
            spec.loader = _CopyLoader(name, str(spec.origin))
        return spec


class _CopyLoader(ExtensionFileLoader):
    """An extension module that is loaded already keeps the dropped modules in its globals. A copy has its own."""

    def create_module(self, spec: ModuleSpec) -> Any:
        with open(self.path, "rb") as file:
            library = file.read()
        if b"__pybind11_internals" in library or b"__nb_internals" in library:  # these register each type once
            return super().create_module(spec)
        fd = memory_file(spec.name)  # stays open, since the linker knows a library by its path
        with open(fd, "wb", closefd=False) as copy:
            copy.write(library)
        module = super().create_module(ModuleSpec(spec.name, self, origin=f"/proc/{os.getpid()}/fd/{fd}"))
        module.__file__, module.__spec__ = self.path, spec
        return module


def _find_registered(modules: dict[str, Any]) -> _Registered:
    """Registries, such as torch's of decompositions, refuse a second entry under one key, or keep the first."""
    namespaces = list(map(namespace_of, modules.values()))
    members = [it for namespace in namespaces for it in namespace.values()]
    members += [it for kind in members if issubclass(type(kind), type) for it in vars(kind).values()]
    # A dict with names for keys may be an object's attributes, unless a module or a class holds it.
    by_name = set(map(id, members)) - {id(sys.modules), *map(id, namespaces)}
    found: _Registered = {}
    gc.unfreeze()
    for table in gc.get_objects():
        if issubclass(type(table), dict) and (id(table) in by_name or set(map(type, dict.keys(table))) != {str}):
            for key, value in list(dict.items(table)):
                for module in {*homes(key), *homes(value)}:
                    found.setdefault(module, []).append((table, key, value))
    return found
