"""Reads one statement of the user's source for what it would do to later imports. Nothing is run."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator

from .packages import LISTED, MUST_COME_FIRST

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_READS = {"get", "copy", "items", "keys", "values"}
_HAZARDS = {
    "os.putenv": "edits the environment",
    "os.unsetenv": "edits the environment",
    "os.sched_setaffinity": "sets the CPU affinity",
    "sys.modules": "looks into sys.modules",
    "sys.meta_path": "changes how modules are found",
    "sys.setdlopenflags": "changes how libraries are loaded",
    "ctypes.CDLL": "loads a library",
    "ctypes.cdll": "loads a library",
    "logging.config.dictConfig": "configures the loggers that exist so far",
    "logging.config.fileConfig": "configures the loggers that exist so far",
    "logging.setLoggerClass": "changes what loggers are",
}
_PURE: dict[str, Any] = {
    f"os.path.{name}": getattr(os.path, name)
    for name in ("abspath", "realpath", "dirname", "join", "normpath", "expanduser")
} | {"os.getcwd": os.getcwd, "str": str, "os.fspath": os.fspath}


class Doubt(Exception):
    """From here on, an import in the server might differ from one in the rank."""


class Names:
    """What the names of one module stand for."""

    def __init__(self, path: str) -> None:
        self.imported: dict[str, str] = {}
        self.values: dict[str, Any] = {"__file__": path}
        self._harmless: set[ast.AST] = set()

    def note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                self.imported[alias.asname or alias.name] = f"{'.' * node.level}{node.module}.{alias.name}"
            elif alias.asname:
                self.imported[alias.asname] = alias.name

    def dotted(self, node: ast.AST) -> str:
        """`os.environ.get`, whatever os was imported as. What is no name reads as "?"."""
        if isinstance(node, ast.Attribute):
            return f"{self.dotted(node.value)}.{node.attr}"
        return self.imported.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    def text(self, node: ast.expr) -> str | None:
        value = self.value(node)
        return value if isinstance(value, str) else None

    def value(self, node: ast.expr) -> Any:
        """The value of a literal or of arithmetic on paths; else None."""
        try:
            return self._evaluate(node)
        except (LookupError, TypeError, ValueError, AttributeError, OSError):
            return None

    def _evaluate(self, node: ast.expr) -> Any:
        value = self._evaluate
        match node:
            case ast.Constant(value=str() | int() as constant):
                return constant
            case ast.Name(id=name):
                return self.values[name]
            case ast.BinOp(left, ast.Add(), right):
                return value(left) + value(right)
            case ast.BinOp(left, ast.Div(), right):
                return value(left) / value(right)
            case ast.Attribute(owner, "parent" | "parents" as attribute):
                return getattr(value(owner), attribute)
            case ast.Attribute() if self.dotted(node) in ("os.pardir", "os.path.pardir"):
                return os.pardir
            case ast.Subscript(owner, index):
                return value(owner)[value(index)]
            case ast.Call(ast.Attribute(owner, "resolve" | "absolute" | "as_posix" as method), [], []):
                return getattr(value(owner), method)()
            case ast.Call(function, arguments, []) if self.dotted(function) == "pathlib.Path":
                return __import__("pathlib").Path(*map(value, arguments))
            case ast.Call(function, arguments, []):
                return _PURE[self.dotted(function)](*map(value, arguments))
        raise ValueError

    def edits(self, node: ast.AST) -> list[tuple[str, str | None, str | None]] | None:
        """If the node edits os.environ: (verb, name, value) for each variable, with None for not known."""
        match node:
            case ast.Subscript(owner, key, ast.Store() | ast.Del() as use) if self._is_environ(owner):
                return [("set" if isinstance(use, ast.Store) else "unset", self.text(key), None)]
            case ast.Call(ast.Attribute(owner, method), arguments, keywords) if self._is_environ(owner):
                pairs: list[tuple[str | None, ast.expr]] = [(each.arg, each.value) for each in keywords]
                match method, arguments:
                    case "setdefault", [key, value]:
                        return [("default", self.text(key), self.text(value))]
                    case "pop", [key, *_]:
                        return [("unset", self.text(key), None)]
                    case "update", [ast.Dict(keys, values)]:
                        pairs += zip([self.text(key) if key else None for key in keys], values, strict=True)
                    case "update", []:
                        pass
                    case _:
                        return None if method in _READS else [("set", None, None)]
                return [("set", key, self.text(value)) for key, value in pairs]
            case ast.AugAssign(target) if self._is_environ(target):
                return [("set", None, None)]
        return None

    def hazard(self, node: ast.AST) -> str | None:
        """What the node does that rules out importing ahead of it, if anything."""
        match node:
            case ast.Attribute(ctx=ast.Store()):
                name = self.dotted(node)
                if name.startswith(("sys.std", "builtins.", "os.environ")):
                    return f"replaces {name}"
                # Settings such as torch.backends.cudnn.benchmark are switches, and patch nothing.
                if name.partition(".")[0] in LISTED and not {"backends", "config"} & set(name.split(".")):
                    return f"patches {name}"
            case ast.Attribute(attr="cpu_affinity"):
                return _HAZARDS["os.sched_setaffinity"]
            case ast.Subscript(owner, ast.Name("__name__")):  # how a package makes itself lazy
                self._harmless.add(owner)
            case ast.Attribute() | ast.Name() if node not in self._harmless:
                return _HAZARDS.get(self.dotted(node))
            case ast.Call(function, [first, *_]):
                name = self.dotted(function)
                if name == "setattr" and self.dotted(first).partition(".")[0] in LISTED:
                    return f"patches {self.dotted(first)}"
                if name == "logging.getLogger" and (self.text(first) or "").partition(".")[0] in LISTED:
                    return f"sets up the logger {self.text(first)}"
            case ast.Import() | ast.ImportFrom():
                for module in modules_of(node):
                    if module.partition(".")[0] in MUST_COME_FIRST:
                        return f"imports {module}, which must come first"
        return None

    def _is_environ(self, node: ast.AST) -> bool:
        return self.dotted(node) == "os.environ"


def modules_of(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if node.module and not node.level else []


def run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement, without the bodies of the functions that it only defines."""
    yield node
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        children: Iterator[ast.AST] = iter([*node.decorator_list, *node.args.defaults])
    else:
        children = ast.iter_child_nodes(node)
    for child in children:
        yield from run_at_once(child)


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Every statement at any depth. Much quicker than ast.walk, which visits expressions too."""
    for node in body:
        yield node
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            yield from statements(getattr(node, field, []))
