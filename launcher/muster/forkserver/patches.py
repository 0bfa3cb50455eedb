"""Notices that a library has patched a preloaded package, ahead of an import that would have seen the patch.

The scan sees such patches in the user's own code only. In `import lib; from transformers import Trainer`, lib
may replace a function that Trainer's module takes by name, and the preloaded module has taken the old one.
"""

from __future__ import annotations

import builtins
import operator
import os
import sys
from collections.abc import Callable, Iterable

from .packages import LISTED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Place = tuple[str, int]  # of an import statement: its file's name, and its line


class Patches:
    def __init__(self, modules: Iterable[tuple[str, Any]]) -> None:
        spaces = ((name, getattr(module, "__dict__", {})) for name, module in modules)
        self._spaces = [(name, space, space.copy()) for name, space in spaces]
        self.sought: set[str] = set()  # the modules that the rank has tried to import

    def first(self) -> str | None:
        """The name of a function or class that has been replaced."""
        # Looking copies the pages that ranks share, so do it only once there is a suspect.
        if not any(name in sys.modules for name in self.sought - sys.stdlib_module_names - {*LISTED}):
            return None
        for name, now, then in self._spaces:
            if not all(map(operator.is_, now.values(), then.values())):
                for key, old in then.items():
                    if (new := now.get(key, old)) is not old and callable(old) and _home(new) not in LISTED:
                        return f"{name}.{key}"
        return None


def _home(thing: Any) -> str:
    """The package that defines it. A wrapper claims the module of what it wraps, but its globals do not."""
    module = getattr(thing, "__globals__", {}).get("__name__") or getattr(thing, "__module__", "")
    return str(module).partition(".")[0]


def watch_imports(ahead: dict[Place, str], check: Callable[[str], None]) -> None:
    """Takes each module off `ahead` and checks it when its statement is about to run, loaded though it is."""
    plain = builtins.__import__

    class Import:
        # A property has returned before the import begins, so no warning or traceback meets a frame of ours.
        @property
        def __call__(self) -> Any:
            if frame := sys._getframe().f_back:
                if module := ahead.pop((os.path.basename(frame.f_code.co_filename), frame.f_lineno), None):
                    check(module)
            if not ahead and builtins.__import__ is self:
                builtins.__import__ = plain
            return plain

    if ahead:
        builtins.__import__ = Import()
