"""Notices that a function, a class or a constant of a module has been replaced.

A module that is imported after a patch may take the new thing by name, call it or subclass it. A preloaded one
has taken the old thing.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, count
from operator import is_, ne

from .hooks import Tap, namespace_of
from .renewals import RENEWALS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MISSING = object()
# Until Python 3.14 a dict has a number that changes with its contents (PEP 509). Reading it writes nothing, whereas
# comparing the values would touch their reference counts, and so copy most of the pages that ranks share.
_HAS_VERSIONS = sys.version_info < (3, 14) and sys.implementation.name == "cpython" and sys.maxsize > 1 << 32
_MEMORY = (ctypes.c_uint64 * (sys.maxsize // 8)).from_address(0)
_HEAP_TYPE = 1 << 9  # the others cannot be patched


class Snapshot:
    """A module's or a class's attributes, as they were."""

    def __init__(self, name: str, now: dict[str, Any]) -> None:
        self.name, self.now, self.then = name, now, dict(now)

    def is_intact(self) -> bool:
        """Nothing is replaced or removed. Additions come last in a dict, and do not count."""
        return all(map(is_, self.now.values(), self.then.values())) and len(self.now) >= len(self.then)

    def changes(self) -> list[tuple[str, Any, Any]]:
        """The name, the old value and the new value of each attribute that differs."""
        pairs = ((key, self.then.get(key, MISSING), self.now.get(key, MISSING)) for key in {**self.then, **self.now})
        return [(key, old, new) for key, old, new in pairs if old is not new]


class Patches:
    """Snapshots of modules and of the classes that they define."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._of_modules = {name: Snapshot(name, namespace_of(module)) for name, module in modules.items()}
        # Addresses, since a rank that went through the values themselves would copy the pages of them all.
        self._held = {name: array("Q", map(id, each.then.values())) for name, each in self._of_modules.items()}
        packages: dict[str, list[tuple[str, Snapshot]]] = {}
        for name, snapshot in self._of_modules.items():
            members = packages.setdefault(name.partition(".")[0], [])
            members.append((name, snapshot))
            for it in snapshot.then.values():
                if issubclass(type(it), type) and it.__flags__ & _HEAP_TYPE and home(it) == name:
                    members.append((name, Snapshot(f"{name}.{it.__name__}", gc.get_referents(vars(it))[0])))
        self._packages = {name: _Package(members) for name, members in packages.items()}

    def assign(self, module: str, namespace: dict[str, Any], key: str, value: Any) -> None:
        """As a preloaded import did. That is no patch, since the imports after it have seen it."""
        namespace[key] = value
        if (snapshot := self._of_modules.get(module)) and key in snapshot.then:
            snapshot.then[key] = value

    def holds(self, module: str, thing: Any) -> bool:
        """Whether the module had it among its globals in the server."""
        return id(thing) in self._held.get(module, ())

    def untouched(self) -> Iterator[str]:
        """The libraries' modules whose namespaces are as the server left them."""
        for name, package in self._packages.items():
            if name not in sys.stdlib_module_names and name != "__main__":
                yield from package.modules - {module for module, _ in package.suspects()}

    def find(self, packages: Iterable[str]) -> Iterator[tuple[str, Any, Any]]:
        """The patches to what the rank has imported of these packages: each one's name, old value and new value."""
        for package in self._packages.keys() & packages:
            for module, snapshot in self._packages[package].suspects():
                if module in sys.modules and not snapshot.is_intact():
                    yield from _patches_in(snapshot, package)


class _Package:
    """The snapshots of one package, each with its module."""

    def __init__(self, members: list[tuple[str, Snapshot]]) -> None:
        self._members, self.modules = members, {module for module, _ in members}
        if _HAS_VERSIONS:
            self._places = array("Q", [(id(each.now) + object.__basicsize__) // 8 + 1 for _, each in members])
            self._versions = array("Q", map(_MEMORY.__getitem__, self._places))

    def suspects(self) -> Iterable[tuple[str, Snapshot]]:
        if not _HAS_VERSIONS:
            return self._members
        changed = map(ne, self._versions, map(_MEMORY.__getitem__, self._places))
        return [self._members[index] for index in compress(count(), changed)]


def _patches_in(snapshot: Snapshot, package: str) -> Iterator[tuple[str, Any, Any]]:
    for key, old, new in snapshot.changes():
        is_constant = key.isupper() and not key.startswith("_") and snapshot.name not in RENEWALS
        if old is not MISSING and (is_definition(old) or is_constant) and type(new) is not Tap:
            # A library rearranges its own functions as it runs. The standard library does not.
            if package in sys.stdlib_module_names or home(new).partition(".")[0] != package:
                yield f"{snapshot.name}.{key}", old, new


def is_definition(thing: Any) -> bool:
    return callable(thing) or type(thing) in (property, classmethod, type(sys))


def is_cached(function: Any) -> bool:
    """By name, since the libraries have a functools of their own."""
    return type(function).__name__ == "_lru_cache_wrapper"


def home(thing: Any) -> str:
    """The module that defines it. A wrapper claims the module of what it wraps, but its globals do not."""
    if type(thing) is type(home):
        return str(thing.__globals__.get("__name__"))
    kind = thing if issubclass(type(thing), type) else type(thing)
    return str(vars(kind).get("__module__"))


def homes(thing: Any) -> list[str]:
    """A decorated function belongs to the decorator's module, and to its own."""
    return [home(thing), thing.__module__] if type(thing) is type(home) or is_cached(thing) else [home(thing)]
