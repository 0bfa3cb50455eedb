"""Where the user's own source lies, as far as that can be told without running it."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from muster.frozen.inside.view import is_own
from muster.frozen.walk import Walk
from muster.job.environment import expand, without_frozen_code
from muster.job.spec import JobSpec, Program
from muster.system import files, sites
from muster.system.folders import answers, home

_MAX_FOLLOWED = 500_000  # bytes of source in which to look for imports and for edits of sys.path
_PATH_EDITS = ("sys.path.insert", "sys.path.append", "sys.path.extend", "site.addsitedir")


class Sources:
    """The script, its folder, the working folder, their projects, PYTHONPATH, and the editable installs."""

    def __init__(self, spec: JobSpec, environ: Mapping[str, str]) -> None:
        program, asked = spec.program, spec.environment
        environ = without_frozen_code(environ)
        environ |= {name: expand(text, environ) for name, text in asked.env_templates.items()} | dict(asked.env)
        self.walk, self.cwd = Walk(), program.cwd
        libraries = sites.site_folders(sites.prefix_of(program.python, environ), environ | {"PYTHONPATH": ""})
        self.libraries = {folder: _listing(folder) for folder in libraries}
        self.modules: dict[str, str] = {}  # the places of those that an editable install has a finder for
        self._path: list[str] = []  # real folders from which the job may import
        # These hold all sorts of things, so only what the script imports is taken from beneath them.
        self._general = {"/", "/tmp", "/home"}
        if answers(home(environ)):
            self._general.add(os.path.realpath(home(environ)))

        scripts = [os.path.realpath(os.path.join(self.cwd, word)) for word in _scripts(program)]
        scripts = [path for path in scripts if is_own(path) and os.path.exists(path)]
        for script in scripts:
            self.walk.add_file(*os.path.split(script))
        target = os.path.split(os.path.join(self.cwd, program.target))  # it may be a link, and so have another name
        self.has_script = program.kind == "script" and bool(scripts)
        self.has_script = self.has_script and self.walk.add_file(self.walk.resolve(target[0]), target[1]) is not None
        near = [*(script if os.path.isdir(script) else os.path.dirname(script) for script in scripts), self.cwd]
        on_path = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
        for folder in [*near, *on_path, *_of_the_caller(program), *self._editable_folders()]:
            self._add(folder)
        self._follow_imports(scripts, [program.target] if program.kind == "module" else [])
        self.project = next(filter(None, map(self._project_of, near)), None)
        if self.project:
            self.walk.add_tree(self.project)

    def _add(self, folder: str) -> None:
        real = self.walk.resolve(os.path.join(self.cwd, folder))
        if real not in self._path and is_own(real):
            self._path.append(real)
            self.walk.add_tree(real, descend=real not in self._general)

    def _project_of(self, folder: str) -> str | None:
        folder = os.path.realpath(folder)
        while folder not in self._general:
            if os.path.exists(f"{folder}/.git"):
                return folder
            folder = os.path.dirname(folder)
        return None

    def _editable_folders(self) -> Iterator[str]:
        """Those that .pth files name. What a finder maps is added here and now."""
        for library, names in self.libraries.items():
            for name in names:
                if name.endswith(".pth"):
                    for line in files.read(f"{library}/{name}").splitlines():
                        if line and not line.startswith(("#", "import ", "import\t")):
                            yield os.path.join(library, line.rstrip())
                elif name.endswith(".py") and "editable" in name:
                    text = files.read(f"{library}/{name}", 1 << 20)
                    for module, place in re.findall(r"""['"]([\w.]+)['"][:,] \[?['"](/[^'"\n]+)['"]""", text):
                        self.modules[module] = place.removesuffix("/__init__.py").removesuffix(".py")
                        self._add_module(self.modules[module])

    def _add_module(self, stem: str) -> None:
        folder, name = os.path.split(stem)
        if os.path.exists(f"{stem}.py"):
            self.walk.add_file(self.walk.resolve(folder), f"{name}.py")
        if os.path.isdir(stem):
            self.walk.add_tree(stem)

    def _follow_imports(self, sources: list[str], modules: list[str]) -> None:
        """The script's imports lead to what the walk has passed over, and to edits of sys.path."""
        sources, seen, budget = [*sources], set(), _MAX_FOLLOWED
        while budget > 0 and (modules or sources):
            if modules:
                parts = modules.pop().split(".")
                for folder in self._path:
                    sources += self._sources_of(folder, parts)
            elif (path := sources.pop(0)) not in seen:
                seen.add(path)
                text = self.walk.folders.get(os.path.dirname(path), {}).get(os.path.basename(path), b"")
                budget -= len(text)
                if b"sys.path" in text or b"addsitedir" in text:
                    for folder in _added_to_path(path, text):
                        self._add(folder)
                modules += sorted(set(_imports(text)) - seen)
                seen.update(modules)

    def _sources_of(self, folder: str, parts: list[str]) -> Iterator[str]:
        for name in [*parts, "__main__"]:
            stem = f"{folder}/{name}"
            if folder in self.walk.partial:
                self._add_module(stem)
            if f"{name}.py" in self.walk.folders.get(folder, ()):
                yield f"{stem}.py"
            if (folder := self.walk.links.get(stem, stem)) not in self.walk.folders:
                return
            yield f"{folder}/__init__.py"


def _scripts(program: Program) -> list[str]:
    if program.kind == "program":  # as in `bash tools/run.sh`, or `python tools/train.py`
        return [word for word in program.command if word.endswith((".py", ".sh"))]
    return [program.target] if program.kind == "script" and not program.target.startswith(("/dev/fd", "/proc")) else []


def _of_the_caller(program: Program) -> list[str]:
    """The call of `muster.launch` begins with its caller's own part of sys.path."""
    if not program.call:
        return []
    import pickle

    return list(pickle.loads(program.call))


def _imports(text: bytes) -> list[str]:
    """A guess, and much quicker than parsing."""
    found = []
    for line in text.decode(errors="replace").splitlines():
        if "import " in line:
            match line.replace(",", " ").replace("(", " ").replace(";", " ").split():
                case ["import", *modules]:
                    found += modules
                case ["from", package, "import", *names]:
                    found += [package, *(f"{package}.{name}" for name in names)]
    return [name for name in found if all(map(str.isidentifier, name.split(".")))]


def _added_to_path(path: str, text: bytes) -> list[str]:
    import ast
    import warnings

    from muster.forkserver.statements import Names, statements

    names = Names(path)
    folders: list[str | None] = []
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in statements(ast.parse(text).body):
            match node:
                case ast.Import() | ast.ImportFrom():
                    names.note_import(node)
                case ast.Assign([ast.Name(name)], value):
                    names.values[name] = names.value(value)
                case ast.Expr(ast.Call(function, [*_, last])) if names.dotted(function) in _PATH_EDITS:
                    added = last.elts if isinstance(last, (ast.List, ast.Tuple)) else [last]
                    folders += map(names.text, added)
                case ast.AugAssign(target, _, ast.List(added)) if names.dotted(target) == "sys.path":
                    folders += map(names.text, added)
    return [folder for folder in folders if folder and "\0" not in folder]


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
