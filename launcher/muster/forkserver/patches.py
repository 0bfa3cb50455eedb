"""Notices that a function, a class or a constant of a module has been replaced.

A module that is imported after a patch may take the new thing by name, call it or subclass it. A preloaded one
has taken the old thing.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from operator import is_

from .hooks import Tap, namespace_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MISSING = object()


class Snapshot:
    """A module's or a class's attributes, as they were."""

    def __init__(self, name: str, now: Mapping[str, Any]) -> None:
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
        self._snapshots: dict[str, dict[str, list[Snapshot]]] = {}  # by package and module
        for name, module in modules.items():
            namespace = namespace_of(module)
            classes = [it for it in namespace.values() if issubclass(type(it), type) and home(it) == name]
            snapshots = [Snapshot(name, namespace), *(Snapshot(f"{name}.{it.__name__}", vars(it)) for it in classes)]
            self._snapshots.setdefault(name.partition(".")[0], {})[name] = snapshots

    def expect(self, module: str, key: str, value: Any) -> None:
        """A preloaded import sets this, and those after it have seen it."""
        snapshot = self._snapshots[module.partition(".")[0]][module][0]
        if key in snapshot.then:
            snapshot.then[key] = value

    def renew(self, module: str) -> None:
        snapshot = self._snapshots[module.partition(".")[0]][module][0]
        snapshot.then = dict(snapshot.now)

    def find(self, packages: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """The patches to what the rank has imported of these packages: each one's name, and what it replaced."""
        for package in packages:
            for module, snapshots in self._snapshots.get(package, {}).items():
                if module in sys.modules:
                    for snapshot in snapshots:
                        if not snapshot.is_intact():
                            yield from _patches_in(snapshot, package)


def _patches_in(snapshot: Snapshot, package: str) -> Iterator[tuple[str, Any]]:
    for key, old, new in snapshot.changes():
        is_constant = key.isupper() and not key.startswith("_")
        if old is not MISSING and (is_definition(old) or is_constant) and type(new) is not Tap:
            # A library rearranges its own functions as it runs. The standard library does not.
            if package in sys.stdlib_module_names or home(new).partition(".")[0] != package:
                yield f"{snapshot.name}.{key}", old


def is_definition(thing: Any) -> bool:
    return callable(thing) or type(thing) in (property, classmethod, type(sys))


def home(thing: Any) -> str:
    """The module that defines it. A wrapper claims the module of what it wraps, but its globals do not."""
    if type(thing) is type(home):
        return str(thing.__globals__.get("__name__"))
    kind = thing if issubclass(type(thing), type) else type(thing)
    return str(vars(kind).get("__module__"))
