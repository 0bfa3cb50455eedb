"""Writes the journal: watches each import in the server, and can then take back what the imports did."""

from __future__ import annotations

import _warnings
import builtins
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

from . import packages
from .hooks import Hooks, Tap, caller, namespace_of
from .journal import Effect, Entry, Journal, side_by_side
from .patches import MISSING, Snapshot, home, is_cached, is_definition
from .renewals import AFFINITY, RANDOM_DRAW, TERMINAL, VARIABLES, is_renewed
from .scratch import memory_file
from .search_path import SearchPath, changed_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHARED_LISTS: tuple[Callable[[], list[Any]], ...] = (
    lambda: sys.path,
    lambda: sys.meta_path,
    lambda: sys.path_hooks,
    lambda: getattr(sys.modules.get("warnings"), "filters", _warnings.filters),
)


class Recorder:
    """Attributes each read of a setting, and each change of shared state, to the module that is being imported."""

    def __init__(self, after_load: Callable[[str, Any], None], on_read: Callable[[str], None]) -> None:
        self.journal, self.hooks = Journal(), Hooks()
        self.current = Entry("", 0)  # outside any module, what happens is the rank's to do again
        self.undo: list[Effect] = []
        self.is_on = True  # a hook that a module has kept hold of outlives the recording
        self._lists: dict[Callable[[], list[Any]], list[Any]] = {}
        self._after_load, self._on_read = after_load, on_read
        self._known = set(sys.modules)
        self._snapshots = {name: Snapshot(name, namespace_of(module)) for name, module in sys.modules.items()}
        self._fresh: list[Entry] = []
        self._outputs = {fd: memory_file("output") for fd in (1, 2)}
        self._read_up_to = dict.fromkeys(self._outputs, 0)
        self._saved_outputs = {fd: os.dup(fd) for fd in self._outputs}
        for fd, captured in self._outputs.items():
            os.dup2(captured, fd)
        self._watch_imports()
        self._watch_environment()
        self._watch_process()

    def effect(self, redo: Effect, undo: Effect | None = None) -> None:
        """The current module has changed shared state. A rank does that when it imports the module, and no sooner."""
        if self.is_on:
            self._flush()
            self.current.events.append(redo)
            if undo:
                self.undo.append(undo)

    def observe(self, what: str, ask: Callable[[], object]) -> None:
        """The module depends on the answer, so a rank must get the same. With `object` to ask, none does."""
        if self.is_on and what not in self.current.answers and not is_renewed(self.current.name, what):
            self.current.answers[what] = ask, ask()

    def begin_step(self, step: int) -> None:
        self.current = Entry("", step)
        self._lists = {get: list(get()) for get in _SHARED_LISTS}
        self._path_before = list(sys.path)

    def end_step(self) -> list[Entry]:
        """Returns the modules that the step has loaded."""
        self._flush()
        fresh, self._fresh = self._fresh, []
        if fresh:
            self.journal.roots += [event for event in self.current.events if isinstance(event, str)]
            self.journal.folders_added.update(map(os.path.realpath, set(sys.path) - set(self._path_before)))
            search_path = SearchPath()
            for entry in fresh:
                entry.search_path = search_path
            self._follow_replacements()
            for snapshot in self._snapshots.values():
                if len(snapshot.now) != len(snapshot.then) or not snapshot.is_intact():
                    self._attribute_changes(snapshot)
        return fresh

    def finish(self) -> Journal:
        """Take the modules out of sight and their effects back, as if nothing had been imported."""
        self.is_on = False
        sys.meta_path.remove(self)
        self.journal.finders.update(map(id, sys.meta_path))
        self.hooks.remove(list(sys.modules.values()))
        for fd, saved in self._saved_outputs.items():
            os.dup2(saved, fd)
            os.close(saved)
            os.close(self._outputs[fd])
        for undo in reversed(self.undo):
            undo()
        entries, self.journal.entries = self.journal.entries, {}
        for entry, name in zip(entries.values(), side_by_side(entries), strict=True):
            names = [name, *(alias for alias in entry.modules if alias not in entries)]
            entry.name, entry.modules = name, {each: sys.modules.pop(each) for each in names if each in sys.modules}
            self.journal.entries[name] = entry
        return self.journal

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self.current.sought.add(name.partition(".")[0])

    def find_distributions(self, context: Any = None) -> tuple[()]:
        if name := getattr(context, "name", None):
            self.current.sought.add(name.lower().replace("-", "_").replace(".", "_"))
        return ()

    def _watch_imports(self) -> None:
        machinery: Any = sys.modules["_frozen_importlib"]
        plain_load, plain_by_name, plain_import = machinery._load_unlocked, machinery._gcd_import, builtins.__import__

        def load(spec: Any) -> Any:
            importer = self._enter(spec)
            try:
                module = plain_load(spec)
            except BaseException:
                self._flush()
                importer.absorb(self.current)
                self.current = importer
                raise
            self._leave(importer, module)
            return module

        def import_by_name(name: str, package: Any = None, level: int = 0) -> Any:
            module = plain_by_name(name, package, level)
            self.current.note_import(machinery._resolve_name(name, package, level) if level else name)
            return module

        def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            module = plain_import(name, globals, locals, fromlist, level)
            namespace = namespace_of(module) if level or fromlist else {}
            if level:
                name = namespace.get("__name__", name)
            self.current.note_import(name)
            if "__path__" in namespace:
                for member in fromlist or ():
                    if f"{name}.{member}" in self._known:
                        self.current.note_import(f"{name}.{member}")
                    elif type(module) is not type(os) and home(namespace.get(member)) in self.journal.entries:
                        self.current.note_import(home(namespace[member]))  # a lazy package had it at hand
            return module

        for function in (load, import_by_name, import_):  # a warning's stacklevel skips the frames of such a file
            function.__code__ = function.__code__.replace(co_filename="<muster importlib._bootstrap>")
        self.hooks.replace(machinery, "_load_unlocked", load)
        self.hooks.replace(machinery, "_gcd_import", import_by_name)
        self.hooks.replace(builtins, "__import__", import_)
        sys.meta_path.insert(0, self)

    def _enter(self, spec: Any) -> Entry:
        self._flush()
        importer, entry = self.current, Entry(spec.name, self.current.step)
        self.current = entry
        self._known.add(spec.name)
        if spec.has_location:
            entry.file, entry.changed_at = spec.origin, changed_at(spec.origin)
        if spec.name in packages.READ_NATIVELY:
            entry.native_variables = packages.native_variables(spec.name)
            entry.native_setters = dict(self.journal.set_by_imports)
        return importer

    def _leave(self, importer: Entry, module: Any) -> None:
        entry = self.current
        self._flush()
        self._after_load(entry.name, module)
        entry.modules[entry.name] = module
        self.journal.entries[entry.name] = entry
        self._fresh.append(entry)
        self._snapshots[entry.name] = Snapshot(entry.name, namespace_of(module))
        self.current = importer
        importer.note_import(entry.name)

    def _flush(self) -> None:
        """Write down, for the current module, the changes that no hook has announced."""
        entry = self.current
        if len(sys.modules) != len(self._known):
            self._known, aliases = set(sys.modules), sys.modules.keys() - self._known
            entry.modules.update(dict.fromkeys(aliases))
        for get, old in self._lists.items():
            if (new := get()) != old:
                self._lists[get] = list(new)
                entry.events.append(partial(_edit, get, *_difference(old, new)))
                self.undo.append(partial(_edit, get, *_difference(new, old)))
        for fd, start in self._read_up_to.items():
            if (end := os.lseek(self._outputs[fd], 0, os.SEEK_CUR)) != start:
                entry.events.append(partial(_print, fd, os.pread(self._outputs[fd], end - start, start)))
                self._read_up_to[fd], entry.printed = end, True

    def _follow_replacements(self) -> None:
        """transformers runs its `__init__.py` a second time, which puts another lazy package into `sys.modules`."""
        for name, entry in self.journal.entries.items():
            if (module := sys.modules.get(name, entry.modules[name])) is not entry.modules[name]:
                self._attribute_changes(self._snapshots[name])
                entry.modules[name], self._snapshots[name] = module, Snapshot(name, namespace_of(module))
                self._snapshots[name].then = {}

    def _attribute_changes(self, snapshot: Snapshot) -> None:
        """Find who has set attributes of a module since its own import ended."""
        namespace: Any = snapshot.now
        is_lazy = "__getattr__" in namespace or hasattr(type(sys.modules.get(snapshot.name)), "__getattr__")
        offered = set(namespace.get("__all__", ())) if is_lazy else set()
        for key, old, new in snapshot.changes():
            if old is None:
                self.journal.filled_later.append((namespace, key))
            author = self.journal.entries.get(f"{snapshot.name}.{key}")
            if not author or new is not author.modules[author.name]:  # it is not a submodule, bound to its package
                author = None
                if is_definition(old) and type(new) is not Tap:
                    name = packages.PATCHED_BY.get(f"{snapshot.name}.{key}")
                    if not name and home(new).partition(".")[0] != snapshot.name.partition(".")[0]:
                        name = home(new)
                    author = self.journal.entries.get(name or "")
            if author:
                author.assignments.append((snapshot.name, namespace, key, new))
            if author or (old is MISSING and key in offered):  # a lazy package would otherwise hand it out unchecked
                self.undo.append(partial(assign, namespace, key, old))
        snapshot.then = dict(namespace)

    def _watch_environment(self) -> None:
        plain: Any = type(os.environ)
        get, walk, put, delete = plain.__getitem__, plain.__iter__, plain.__setitem__, plain.__delitem__
        walking: list[str] = []

        def getitem(environ: Any, name: Any) -> Any:
            if walking and walking[-1] == name:
                walking.pop()
            elif name == packages.NVML_CHECK and "torch.cuda" in map(caller, (2, 3, 4)):
                return "1"
            elif isinstance(name, str) and not is_renewed(self.current.name, name):
                self._on_read(name)
                self._note_cached_readers()
                value = environ._data.get(os.fsencode(name))
                setter = self.journal.set_by_imports.get(name, "")
                self.current.variables.setdefault(name, (value if value is None else os.fsdecode(value), setter))
            return get(environ, name)

        def iterate(environ: Any) -> Iterator[str]:
            prefix = packages.WALKS_FOR.get(self.current.package, "")
            self.observe(f"{VARIABLES} {prefix}*" if prefix else "the environment", partial(_variables, prefix))
            walking[:] = reversed(names := list(walk(environ)))
            return iter(names)

        def change(environ: Any, name: Any, value: Any = None) -> None:
            if value is None:
                delete(environ, name)
            else:
                put(environ, name, value)
            self.journal.set_by_imports[os.fsdecode(name)] = self.current.name
            self.effect(partial(assign, environ, name, MISSING if value is None else value))

        self.hooks.replace(plain, "__getitem__", getitem)
        self.hooks.replace(plain, "__iter__", iterate)
        self.hooks.replace(plain, "__setitem__", change)
        self.hooks.replace(plain, "__delitem__", change)

    def _note_cached_readers(self) -> None:
        """A cached function of an earlier module must not have its answer until the rank makes this import."""
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            function = frame.f_globals.get(frame.f_code.co_name)
            if is_cached(function) and frame.f_globals.get("__name__") in self.journal.entries:
                self.undo.append(function.cache_clear)
                if not frame.f_code.co_argcount:
                    self.effect(function)
            frame = frame.f_back

    def _watch_process(self) -> None:
        def on_getpid() -> None:
            if caller(2).partition(".")[0] not in packages.FORK_AWARE:
                self.observe("the process id", getpid)

        def watched(method: Any) -> Any:
            def read(*arguments: Any) -> Any:
                self.observe("sys.argv", lambda: list.copy(sys.argv))
                return method(*arguments)

            return read

        getpid, affinity, size = os.getpid, os.sched_getaffinity, os.get_terminal_size
        self.hooks.tap(os, "getpid", on_getpid)
        self.hooks.tap(os, "urandom", lambda _: self.observe(RANDOM_DRAW, object))
        self.hooks.tap(os, "sched_getaffinity", lambda _: self.observe(AFFINITY, partial(affinity, 0)))
        self.hooks.tap(os, "get_terminal_size", lambda fd=1: self.observe(TERMINAL, partial(_terminal, size)))
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            ask = partial(os.isatty, stream.fileno())
            self.hooks.tap(stream, "isatty", partial(self.observe, f"whether {stream.name} is a terminal", ask))
        reads = {name: watched(vars(list)[name]) for name in ("__getitem__", "__iter__", "__len__", "__contains__")}
        self.hooks.replace(sys, "argv", type("list", (list,), reads)(sys.argv))


def assign(mapping: Any, key: str, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _variables(prefix: str) -> dict[bytes, bytes]:
    data: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
    return {name: value for name, value in data.items() if name.startswith(prefix.encode())}


def _terminal(size: Callable[[int], object]) -> object:
    return os.isatty(1) and size(1)


def _difference(old: list[Any], new: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """What is gone, what has come ahead of the items that stayed, and what has come after them."""
    stayed = [index for index, item in enumerate(new) if item in old]
    first = stayed[0] if stayed else 0
    return [item for item in old if item not in new], new[:first], [item for item in new[first:] if item not in old]


def _edit(get: Callable[[], list[Any]], gone: list[Any], ahead: list[Any], after: list[Any]) -> None:
    items = get()
    for item in gone:
        if item in items:
            items.remove(item)
    items[:0] = ahead
    items += after


def _print(fd: int, data: bytes) -> None:
    stream = sys.stdout if fd == 1 else sys.stderr
    stream.write(data.decode(errors="replace"))
