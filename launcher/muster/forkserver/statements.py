"""Reads one statement of the user's source for what it would do to later imports. Nothing is run."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The prefixes of what a plain statement may name, of all that it has imported. None of it changes a setting.
_PLAIN = (
    *("os.path.", "os.getenv", "os.environ.get", "os.getpid", "os.getppid", "os.getcwd", "os.makedirs", "os.sep"),
    *("sys.argv", "sys.executable", "sys.version", "sys.platform", "sys.exit", "sys.stdin.read", "socket.gethostname"),
    *("sys.stdout.write", "sys.stdout.flush", "sys.stderr.write", "sys.stderr.flush", "signal.signal", "signal.SIG"),
    *("time.", "datetime.", "json.", "math.", "re.", "random.", "argparse.", "pathlib.", "typing.", "__future__."),
    *("collections.", "dataclasses.", "enum.", "functools.", "itertools.", "abc.", "atexit.register"),
    *("warnings.filterwarnings", "warnings.simplefilter", "logging.getLogger", "logging.basicConfig", "logging.info"),
    *("logging.DEBUG", "logging.INFO", "logging.WARN", "logging.ERROR"),
)
_NOT_PLAIN = {"exec", "eval", "compile", "getattr", "setattr", "delattr", "vars", "globals", "locals", "__import__"}
_NOT_PLAIN |= {"__builtins__", "breakpoint", "help"}
_PURE: dict[str, Any] = {
    f"os.path.{name}": getattr(os.path, name)
    for name in ("abspath", "realpath", "dirname", "join", "normpath", "expanduser")
} | {"os.getcwd": os.getcwd, "str": str, "os.fspath": os.fspath}


class Names:
    """What the names of one module stand for."""

    def __init__(self, path: str) -> None:
        self.imported: dict[str, str] = {}
        self.values: dict[str, Any] = {"__file__": path}
        self.defined: dict[str, list[ast.stmt]] = {}  # its functions and classes, until they are first named

    def note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                self.imported[alias.asname or alias.name] = f"{'.' * node.level}{node.module}.{alias.name}"
            elif alias.asname:
                self.imported[alias.asname] = alias.name
            else:
                top = alias.name.partition(".")[0]
                self.imported[top] = top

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
                        return None
                return [("set", key, self.text(value)) for key, value in pairs]
        return None

    def is_plain(self, node: ast.AST) -> bool:
        """Whether it surely changes nothing that an import depends on, provided that all before it was plain."""
        parts = list(ast.iter_child_nodes(node))
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                parts = [node.args, *node.decorator_list]
            case ast.Import() | ast.ImportFrom() | ast.Global():  # the scan follows only those at the top level
                return False
            case ast.Constant(value=str(text)):  # it may be about to write a module
                return not text.endswith((".py", ".pyc", ".so", ".pth", "-info"))
            case ast.keyword("file" | "stream", stream) if self.dotted(stream) in ("sys.stdout", "sys.stderr"):
                return True
            case ast.Call(function, [ast.Constant(str(name))]) if self.dotted(function) == "importlib.util.find_spec":
                return "." not in name  # else it imports the parent
            case ast.Subscript(owner, key, ast.Load()) if self._is_environ(owner):
                parts = [key]
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return False
            case ast.Name(name, ast.Store()):
                self.values.pop(name, None)
            case ast.Attribute() | ast.Name():
                return self._is_plain_reference(node)
        return all(map(self.is_plain, parts))

    def _is_plain_reference(self, node: ast.expr) -> bool:
        root = node
        while isinstance(root, ast.Attribute):
            if root.attr.startswith("_") or root.attr in (
                "os",
                "sys",
                "addHandler",
                "addFilter",
                "handlers",
                "filters",
            ):
                return False
            root = root.value
        if not isinstance(root, ast.Name):
            return self.is_plain(root)
        if root.id in self.imported:
            return self.dotted(node).startswith(_PLAIN)
        return root.id not in _NOT_PLAIN and all(map(self.is_plain, statements(self.defined.pop(root.id, []))))

    def _is_environ(self, node: ast.AST) -> bool:
        return self.dotted(node) == "os.environ"


def modules_of(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if node.module and not node.level else []


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Every statement at any depth. Much quicker than ast.walk, which visits expressions too."""
    for node in body:
        yield node
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            yield from statements(getattr(node, field, []))
