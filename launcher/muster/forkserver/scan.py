"""Follows the top level of the script and of its own modules, to learn what the server may import ahead.

The result is a list of steps, in the order in which a rank would meet them:

    ("import", module, names)    ("set" | "default" | "unset", variable, value)
    ("path", index, folder)

They are a guess, which each rank checks. Only `plain_steps` is a promise: up to there, no other code runs that
could change a setting.
"""

from __future__ import annotations

import ast
import io
import os
import sys
import warnings
from importlib.machinery import PathFinder

from . import packages
from .rank import is_archive
from .search_path import stamp_of
from .statements import Names, modules_of, statements

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Step = tuple[str, Any, Any]

# Parsing this much takes about a third of the time of `import torch`.
MAX_SOURCE = 1_500_000


def read_source(path: str) -> bytes | None:
    """As a rank would, and so the frozen text if there is one. Reading a pipe would take the script from the rank."""
    if os.path.exists(path) and not os.path.isfile(path):
        return None
    with io.open_code(path) as file:
        return file.read()


class Scan:
    """The reading of one script."""

    def __init__(
        self, path: list[str], denied: dict[str, str], read: Callable[[str], bytes | None] = read_source
    ) -> None:
        """`denied` holds the imports that went wrong before, each with its reason."""
        self.path, self.denied, self._read = list(path), denied, read
        self.steps: list[Step] = []
        self.plain_steps = 0
        self.notes: list[str] = []  # what is not preloaded, and why
        self.imports: set[str] = set()  # all that the sources import, anywhere
        self.files: dict[str, int] = {}  # the sources, with the stamps of their texts
        self.uses_mpi = False  # the script names mpi4py, or one of its modules imports that at once
        self.is_broken = False  # a source could not be read or parsed
        self._is_plain = True
        self._budget = MAX_SOURCE
        self._located: dict[str, tuple[str | None, list[str]]] = {}
        self._main_package = ""
        self._uses_lazy = False

    @property
    def preloads(self) -> list[str]:
        return list(dict.fromkeys(module for verb, module, _ in self.steps if verb == "import"))

    def read(self, kind: str, target: str, asked: list[str]) -> Scan:
        if kind == "module":
            self._main_package = target.partition(".")[0]
            self._follow(target, main=True)
            self._follow(f"{target}.__main__", main=True)
        else:
            path = os.path.join(target, "__main__.py") if is_archive(target) else target
            self._read_file(os.path.join(os.getcwd(), path), "", main=True)
        self._is_plain = False
        for module in sorted(self.imports - {name.partition(".")[0] for name in self.preloads}):  # as in a main()
            self._add_torch_for(module)
        for module in asked:
            self._add_import(module)
        if self._uses_lazy and any(name.partition(".")[0] in packages.ON_TORCH for name in self.preloads):
            self._add_import(packages.LAZY)
        return self

    def _read_file(self, path: str, package: str, main: bool) -> None:
        if path in self.files:
            return
        try:
            source = self._read(path) if self._budget >= 0 else b""
            if self._budget >= 0:
                self.files[path] = stamp_of(source)
            if source is None:
                return self._skip(f"the imports of {path}, which is not a regular file")
            self._budget -= len(source)
            if self._budget < 0:
                return self._skip(f"the imports past the first {MAX_SOURCE / 1e6} MB of the script's own modules")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(source).body
            self._uses_lazy |= any(word in source for word in packages.LAZY_USERS)
            names, known = Names(path), set(self.imports) if main else set()
            for node in statements(body):
                self._index(node, names)
            if main and "mpi4py" in self.imports - known:
                self.uses_mpi = bool(self._place("mpi4py"))
            self._read_block(body, names, package, main)
        except (OSError, SyntaxError, ValueError, RecursionError):
            self._is_plain, self.is_broken = False, True  # the rank will say what is wrong with it

    def _index(self, node: ast.stmt, names: Names) -> None:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            names.defined.setdefault(node.name, []).append(node)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            names.note_import(node)
            for module in modules_of(node):
                self.imports |= {module, module.partition(".")[0]}
                if isinstance(node, ast.ImportFrom):
                    self.imports.update(f"{module}.{alias.name}" for alias in node.names)

    def _read_block(self, body: list[ast.stmt], names: Names, package: str, main: bool) -> None:
        for node in body:
            match node:
                case ast.Try():
                    # If a statement fails, those after it are skipped.
                    self._is_plain &= len(node.body + node.orelse) == 1 and all(map(names.is_plain, node.handlers))
                    self._read_block(node.body + node.orelse + node.finalbody, names, package, main)
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                    self._read_block(node.body if main else node.orelse, names, package, main)
                case ast.If(test) if names.dotted(test).endswith("TYPE_CHECKING"):
                    self._read_block(node.orelse, names, package, main)
                case ast.Import() | ast.ImportFrom():
                    self._read_import(node, package)
                case _ if not self._replay(node, names):
                    self._is_plain = self._is_plain and names.is_plain(node)

    def _replay(self, node: ast.stmt, names: Names) -> bool:
        """Turn a plain edit of os.environ or sys.path into steps."""
        edits = None
        match node:
            case ast.Assign([ast.Name(name)], value):
                self._is_plain = self._is_plain and names.is_plain(value)
                names.values[name] = names.value(value)
                return True
            case ast.Assign([target], value) if edits := names.edits(target):
                edits = [("set", edits[0][1], names.text(value))]
            case ast.Delete([target]):
                edits = names.edits(target)
            case ast.If(ast.Compare(_, [ast.NotIn()], [where]), [inner], []) if names.dotted(where) == "sys.path":
                self._is_plain = False
                return self._replay(inner, names)
            case ast.Expr(ast.Call(function, [*place, last])) if names.dotted(function) in _PATH_EDITS:
                index = names.value(place[0]) if place else len(self.path)
                if isinstance(index, int) and (folder := names.text(last)) is not None:
                    self.path.insert(index, folder)
                    self.steps.append(("path", index, folder))
                    return True
            case ast.Expr(call):
                edits = names.edits(call)
        if not edits or any(name is None or (value is None and verb != "unset") for verb, name, value in edits):
            return False
        self.steps += edits
        return True

    def _read_import(self, node: ast.Import | ast.ImportFrom, package: str) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._follow(alias.name)
            return
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        members = [alias.name for alias in node.names if alias.name != "*"]
        if module := ".".join(filter(None, [base, node.module])):
            self._follow(module, members)
        if not members:  # there is no telling what a name stands for any more
            self._is_plain = False

    def _follow(self, module: str, members: list[str] | None = None, main: bool = False) -> None:
        top = module.partition(".")[0]
        place = self._place(top)
        is_own = bool(place) and (top == self._main_package or not packages.is_installed(str(place)))
        if top in sys.stdlib_module_names and (top in sys.builtin_module_names or not is_own):
            return
        self.uses_mpi |= top == "mpi4py" and bool(place)
        if is_own:
            parts = module.split(".")
            chain = [".".join(parts[: count + 1]) for count in range(len(parts))]
            for name in chain + [f"{module}.{member}" for member in members or ()]:
                origin, folders = self._locate(name)
                if origin and origin.endswith(".py"):
                    is_main = main and name == module and not folders
                    self._read_file(origin, name if folders else name.rpartition(".")[0], is_main)
                elif origin:
                    self._is_plain = False
        elif not (place and top in packages.LISTED and self._add_import(module, members)):
            self._is_plain = False
            self._add_torch_for(top)

    def _add_torch_for(self, name: str) -> None:
        """Preload torch alone, if this names a library that stands on it."""
        if "." in name or name in sys.stdlib_module_names or "torch" in self.preloads:
            return
        if (place := self._place(name)) and packages.is_installed(place):
            if name in packages.ON_TORCH or packages.needs_torch(name, os.path.dirname(place)):
                self._add_import("torch")

    def _place(self, name: str) -> str | None:
        """A package's folder, or a module's file."""
        origin, folders = self._locate(name)
        return next(iter(folders), origin)

    def _locate(self, name: str) -> tuple[str | None, list[str]]:
        """A module's file and the folders of its submodules, found without importing its parents."""
        if name not in self._located:
            parent, _, last = name.rpartition(".")
            places = self._locate(parent)[1] if parent else self.path
            spec = PathFinder.find_spec(last, places)
            if spec is None and not parent:  # an editable install has a finder of its own
                finders = (finder for finder in sys.meta_path if finder is not PathFinder)
                spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
            for finder in sys.meta_path:  # and so has a module that is newer than the frozen code
                if not (spec and spec.origin) and hasattr(type(finder), "frozen_names"):
                    spec = finder.find_spec(name, places) or spec
            # Iterating a namespace package's folders would look them up again, on the wrong path.
            folders = getattr(found := spec and spec.submodule_search_locations, "_path", found)
            self._located[name] = (spec.origin if spec else None, list(folders or ()))
        return self._located[name]

    def _add_import(self, module: str, members: list[str] | None = None) -> bool:
        top = module.partition(".")[0]
        needs = [module, top, "numpy"]
        if top in packages.ON_TORCH:
            needs.append("torch")
        if top not in packages.PINNED:
            needs.append("pyarrow")  # any of them may bring it
        if denied := next((name for name in needs if name in self.denied), None):
            self._skip(f"{denied} ({self.denied[denied]})")
            return False
        if (step := ("import", module, members or [])) not in self.steps:
            self.steps.append(step)
        if self._is_plain:
            self.plain_steps = len(self.steps)
        return True

    def _skip(self, what: str) -> None:
        self._is_plain = False
        if what not in self.notes:
            self.notes.append(what)


_PATH_EDITS = ("sys.path.insert", "sys.path.append")
