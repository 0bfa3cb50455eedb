"""Ways into other people's modules: replacements that leave no trace, and actions that follow an import."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, ClassVar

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


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module as soon as it has run, before its importer sees it; or now, if it has.

    A preloaded module runs in the server. So an action for one must be set there, by `rank.adapt`.
    """
    if action in (actions := _AfterImport.actions.setdefault(name, [])):  # the server has set it already
        return
    actions.append(action)
    if _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)
    if module := sys.modules.get(name):
        action(module)


class _AfterImport:
    """An import finder that leaves the search to those behind it, and stands in for the loader that they find."""

    actions: ClassVar[dict[str, list[Callable[[Any], object]]]] = {}
    _sought: ClassVar[set[str]] = set()  # a finder such as wrapt's begins the search again from the top

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in cls.actions or name in cls._sought:
            return None
        finders: list[Any] = sys.meta_path
        cls._sought.add(name)
        try:
            for finder in finders[finders.index(cls) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    spec.loader = cls(spec)
                    return spec
        finally:
            cls._sought.discard(name)
        return None

    def __init__(self, spec: Any) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for action in self.actions[self._spec.name]:
            action(sys.modules[self._spec.name])


def namespace_of(module: object) -> dict[str, Any]:
    """Without waking a lazy module. What else stands in `sys.modules` has none."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), type(sys)) else {}


def caller(depth: int) -> str:
    """The module of the function that is `depth` frames above the one that asks."""
    return str(sys._getframe(depth + 1).f_globals.get("__name__"))
