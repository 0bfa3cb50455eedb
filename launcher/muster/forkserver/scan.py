"""Follows the top level of the script and of its own modules, to learn what the server may import ahead.

The result is a list of steps, in the order in which a rank would meet them:

    ("import", module, names)    ("set" | "default" | "unset", variable, value)
    ("path", index, folder)      ("unknown", variable, None)   the script sets it, to we know not what

The steps end at the first statement after which an import might differ from the rank's own.
"""

from __future__ import annotations

import ast
import os
import sys
import warnings
from importlib.machinery import PathFinder

from . import packages
from .effects import Doubt, Names, modules_of, run_at_once, statements
from .rank import is_archive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .patches import Place

    Step = tuple[str, Any, Any]

# Parsing this much takes about a third of the time of `import torch`.
MAX_SOURCE = 1_500_000


class Scan:
    def __init__(self, path: list[str], refused: dict[str, str]) -> None:
        """`refused` holds the imports that went wrong in the server before, each with its reason."""
        self.path, self.refused = list(path), refused
        self.steps: list[Step] = []
        self.places: dict[int, Place] = {}  # by step: the name of its file, and its line
        self.notes: list[str] = []  # why not more
        self.imports: set[str] = set()  # all that the sources import, anywhere
        self.files: dict[str, int] = {}  # the sources, with their times of change
        self._own_names = set().union(*(packages.names_in(f) for f in path if not packages.is_installed(f)))
        self._stopped = False
        self._budget = MAX_SOURCE
        self._located: dict[str, tuple[str | None, list[str]]] = {}
        self._main_package = ""
        self._definitions: dict[str, list[tuple[ast.AST, Names]]] = {}
        self._uses_lazy = False
        self.uses_mpi = False  # the script names mpi4py, or one of its modules imports that at once

    @property
    def preloads(self) -> list[str]:
        return list(dict.fromkeys(module for verb, module, _ in self.steps if verb in ("import", "lazy")))

    def shadows(self, name: str) -> bool:
        return name in self._own_names

    def read(self, kind: str, target: str, asked: list[str]) -> Scan:
        if kind == "module":
            self._main_package = target.partition(".")[0]
            self._follow(target, main=True)
            self._follow(f"{target}.__main__", main=True)
        else:
            path = os.path.join(target, "__main__.py") if is_archive(target) else target
            self._read_file(os.path.join(os.getcwd(), path), "", main=True)
        for module in self.imports:  # even if only inside main()
            self._add_torch_for(module)
        for module in asked:
            if module != packages.LAZY:
                self._add_import(module)
        self._uses_lazy |= packages.LAZY in asked
        # A rank asks for this one late, when starting again would repeat real work. So any doubt rules it out.
        if (
            self._uses_lazy
            and not self._stopped
            and any(module.partition(".")[0] == "torch" for module in self.preloads)
        ):
            self._add_import(packages.LAZY, verb="lazy")
        return self

    def _read_file(self, path: str, package: str, main: bool) -> None:
        if path in self.files:
            return
        try:
            status = os.stat(path)
            self.files[path] = status.st_mtime_ns
            self._budget -= status.st_size
            if self._budget < 0:
                return self._stop(f"the script's own modules are over {MAX_SOURCE / 1e6} MB")
            if not os.path.isfile(path):  # reading a pipe would take the script from the rank
                return self._stop(f"{path} is not a regular file")
            with open(path, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                source = file.read()
                body = ast.parse(source).body
            self._uses_lazy |= any(word in source for word in packages.LAZY_USERS)
            names, known = Names(path), set(self.imports) if main else set()
            for node in statements(body):
                self._index(node, names)
            if main and "mpi4py" in self.imports - known:
                self.uses_mpi = bool(self._place("mpi4py"))
            self._read_block(body, names, package, main)
        except (OSError, SyntaxError, ValueError, RecursionError):
            self._stop(f"{path} cannot be read as Python")

    def _index(self, node: ast.stmt, names: Names) -> None:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            self._definitions.setdefault(node.name, []).append((node, names))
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
                    self._read_block(node.body + node.orelse + node.finalbody, names, package, main)
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                    self._read_block(node.body if main else node.orelse, names, package, main)
                case ast.If(test) if names.dotted(test).endswith("TYPE_CHECKING"):
                    self._read_block(node.orelse, names, package, main)
                case _:
                    try:
                        if not self._stopped and not self._replay(node, names):
                            self._weigh(node, names)
                    except Doubt as doubt:
                        self._stop(f"{os.path.relpath(names.values['__file__'])}, line {node.lineno}: {doubt}")
                    if isinstance(node, (ast.Import, ast.ImportFrom)):
                        self._read_import(node, package, (os.path.basename(names.values["__file__"]), node.lineno))

    def _replay(self, node: ast.stmt, names: Names) -> bool:
        """Turn a plain edit of os.environ or sys.path into steps."""
        edits = None
        match node:
            case ast.Assign([ast.Name(name)], value):
                names.values[name] = names.value(value)
            case ast.Assign([target], value) if edits := names.edits(target):
                edits = [("set", edits[0][1], names.text(value))]
            case ast.Delete([target]):
                edits = names.edits(target)
            case ast.If(ast.Compare(_, [ast.NotIn()], [where]), [inner], []) if names.dotted(where) == "sys.path":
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

    def _weigh(self, statement: ast.AST, names: Names) -> None:
        """Raise Doubt unless the statement, and the user's functions that it calls, may be skipped."""
        pending = [(run_at_once(statement), names)]
        while pending:
            nodes, names = pending.pop()
            for node in nodes:
                if hazard := names.hazard(node):
                    raise Doubt(f"it {hazard}")
                for _, variable, _ in names.edits(node) or ():
                    if variable is None or packages.is_read_natively(variable):
                        raise Doubt(f"it sets {variable or 'a variable'} in a way that cannot be replayed")
                    self.steps.append(("unknown", variable, None))
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    if not (isinstance(statement, ast.Assign) and statement.targets == [node]):
                        names.values.pop(node.id, None)
                called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
                for function in called:
                    for body, its_names in self._definitions.pop(names.dotted(function).split(".")[-1], ()):
                        pending.append((ast.walk(body), its_names))

    def _read_import(self, node: ast.Import | ast.ImportFrom, package: str, at: Place) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._follow(alias.name, at=at)
            return
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        if module := ".".join(filter(None, [base, node.module])):
            self._follow(module, [alias.name for alias in node.names if alias.name != "*"], at=at)

    def _follow(
        self, module: str, members: list[str] | None = None, main: bool = False, at: Place | None = None
    ) -> None:
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names and not self.shadows(top):
            return
        if not (place := self._place(top)):
            return
        self.uses_mpi |= top == "mpi4py"
        if top == self._main_package or not packages.is_installed(place):
            parts = module.split(".")
            chain = [".".join(parts[: count + 1]) for count in range(len(parts))]
            for name in chain + [f"{module}.{member}" for member in members or ()]:
                origin, folders = self._locate(name)
                if origin and origin.endswith(".py"):
                    is_main = main and name == module and not folders
                    self._read_file(origin, name if folders else name.rpartition(".")[0], is_main)
        elif self._stopped or top not in packages.LISTED or not self._add_import(module, members, at=at):
            self._add_torch_for(top)

    def _add_torch_for(self, name: str) -> None:
        """Preload torch alone, if this names a library that stands on it."""
        if self._stopped or "." in name or name in sys.stdlib_module_names or "torch" in self.preloads:
            return
        if (place := self._place(name)) and packages.is_installed(place):
            if name in packages.LISTED[1:] or packages.needs_torch(name, os.path.dirname(place)):
                self._add_import("torch")

    def _place(self, name: str) -> str | None:
        """A package's folder, or a module's file."""
        origin, folders = self._locate(name)
        return next(iter(folders), origin)

    def _locate(self, name: str) -> tuple[str | None, list[str]]:
        """A module's file and the folders of its submodules, found without importing its parents."""
        if name not in self._located:
            parent, _, last = name.rpartition(".")
            spec = PathFinder.find_spec(last, self._locate(parent)[1] if parent else self.path)
            if spec is None and not parent:  # an editable install has a finder of its own
                finders = (finder for finder in sys.meta_path if finder is not PathFinder)
                spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
            # Iterating a namespace package's folders would look them up again, on the wrong path.
            folders = getattr(found := spec and spec.submodule_search_locations, "_path", found)
            self._located[name] = (spec.origin if spec else None, list(folders or ()))
        return self._located[name]

    def _add_import(
        self, module: str, members: list[str] | None = None, verb: str = "import", at: Place | None = None
    ) -> bool:
        reason = self.refused.get(module) or self.refused.get(module.partition(".")[0])
        if reason and (note := f"{module}: {reason}") not in self.notes:
            self.notes.append(note)
        if not reason and (step := (verb, module, members or [])) not in self.steps:
            if at and (members or "." in module):  # the veil itself sees a bare package's import
                self.places[len(self.steps)] = at
            self.steps.append(step)
        return not reason

    def _stop(self, why: str) -> None:
        if not self._stopped:
            self._stopped = True
            self.notes.append(why)


_PATH_EDITS = ("sys.path.insert", "sys.path.append")
