"""Replaces functions and attributes for a while, and leaves no trace of it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_MISSING = object()


class Tap:
    """Calls `listener` with a call's arguments, and then the function. Like a built-in, it never binds as a method."""

    def __init__(self, function: Callable[..., Any], listener: Callable[..., object]) -> None:
        self.__wrapped__ = function
        self.listener: Callable[..., object] | None = listener

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if self.listener:
            self.listener(*arguments, **named)
        return self.__wrapped__(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class Hooks:
    """A set of replacements that are removed together."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def replace(self, owner: Any, name: str, new: Any) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _MISSING), new))
        setattr(owner, name, new)

    def tap(self, owner: Any, name: str, listener: Callable[..., object]) -> None:
        if function := getattr(owner, name, None):
            self.replace(owner, name, Tap(function, listener))

    def remove(self, modules: Iterable[object] = ()) -> None:
        """`modules` may have taken a replacement by name, and get the original too."""
        originals = {id(new): old for _, _, old, new in self._replaced if old is not _MISSING}
        for owner, name, old, new in reversed(self._replaced):
            if type(new) is Tap:  # a default argument may keep it
                new.listener = None
            if vars(owner).get(name) is not new:  # somebody has patched it in turn
                continue
            if old is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, old)
        for namespace in map(namespace_of, modules):
            if not originals.keys().isdisjoint(map(id, namespace.values())):
                namespace.update({name: originals[id(it)] for name, it in namespace.items() if id(it) in originals})
        self._replaced.clear()


def namespace_of(module: object) -> dict[str, Any]:
    """Without waking a lazy module. What else stands in `sys.modules` has none."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}


def caller(depth: int) -> str:
    """The module of the function that is `depth` frames above the one that asks."""
    return str(sys._getframe(depth + 1).f_globals.get("__name__"))
