"""Imports in the server what the scan found. An import that trips a wire spoils the server, which is replaced."""

from __future__ import annotations

import _warnings
import gc
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

from . import packages
from .recorder import Recorder
from .search_path import SearchPath
from .traces import Nvml, Traces, Tripped
from .veil import Veil
from .watchers import WATCHERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .journal import Journal
    from .scan import Scan
    from .wire import Configure


class PreloadRejected(Exception):
    """This server is spoilt. The arguments are those of `wire.Rejected`."""


def preload(scan: Scan, config: Configure) -> Veil:
    """Leaves the process as it was, apart from the modules that the veil holds."""
    environ, path, filters = dict(os.environ), list(sys.path), list(_warnings.filters)
    cpus = os.sched_getaffinity(0)
    if config.cpus:
        os.sched_setaffinity(0, config.cpus)
    _warnings.filters[:] = [("always", None, Warning, None, 0)]
    gc.disable()  # imports make many objects and little garbage; collecting takes a seventh of their time
    preloader = Preloader(config.late_variables)
    for index, (verb, subject, detail) in enumerate(scan.steps):
        if verb == "import":
            preloader.load(index, subject, detail)
        elif verb == "path":
            sys.path.insert(subject, detail)
        else:
            preloader.edit(verb, subject, detail)
    journal = preloader.finish()
    sys.path[:], _warnings.filters[:] = path, filters
    veil = Veil(journal, scan.plain_steps, environ, config.cpus)
    os.sched_setaffinity(0, cpus)
    gc.freeze()
    gc.enable()
    return veil


class Preloader:
    """Makes the imports, one step of the scan at a time."""

    def __init__(self, late_variables: list[str]) -> None:
        self.late_variables, self.package = set(late_variables), ""
        self.nvml = Nvml()
        self.watchers = WATCHERS | {"ctypes": self.nvml.watch}
        self.guard = _Guard()
        sys.meta_path.insert(0, self.guard)
        self.recorder = Recorder(self._after_load, self._on_read)
        for name in self.watchers.keys() & sys.modules.keys():
            self._after_load(name, sys.modules[name])

    def load(self, step: int, module: str, members: list[str]) -> None:
        self.package = module.partition(".")[0]
        self.guard.look_at_path()
        self.recorder.begin_step(step)
        if not (spec := find_spec(self.package)):
            return
        before, cpus = Traces(), os.sched_getaffinity(0)
        try:
            __import__("warnings")  # without it, the interpreter would print a warning by itself
            _import(module, members)
            if loaded := self.recorder.end_step():
                before.check(self.nvml)
        except Tripped as tripped:
            installed = os.path.dirname(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
            files = [installed, spec.origin or installed] if tripped.will_recur else []
            raise PreloadRejected(module, tripped.reason, files) from None
        except BaseException as error:  # the ranks will meet it too, and show it in full
            raise PreloadRejected(module, f"its import failed ({error!r:.200})", []) from None
        if loaded and (bound := os.sched_getaffinity(0)) != cpus:  # OpenMP does that under OMP_PROC_BIND
            binder = next((each for each in loaded if each.name == "torch"), loaded[-1])
            binder.events.append(lambda: os.sched_setaffinity(0, bound))
            os.sched_setaffinity(0, cpus)

    def edit(self, verb: str, variable: str, value: str) -> None:
        """As the script will, ahead of the imports that follow."""
        self.recorder.begin_step(0)
        self.package = ""
        if verb == "default" and variable in os.environ:
            return
        if verb == "unset":
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = value
        self.recorder.journal.set_by_imports.pop(variable, None)

    def finish(self) -> Journal:
        # The look for traces after the last step may itself have led a library to import something.
        self.recorder.begin_step(0)
        self.recorder.end_step()
        sys.meta_path.remove(self.guard)
        self.nvml.shut_down()
        # The interpreter keeps the list of filters that it last used, which may be that of a `catch_warnings`.
        _warnings.warn("")
        return self.recorder.finish()

    def _after_load(self, name: str, module: Any) -> None:
        if watch := self.watchers.get(name):
            watch(self.recorder, module)

    def _on_read(self, variable: str) -> None:
        # Every rank would have to import it afresh. A package that only came along is left to do so.
        reader = self.recorder.current
        if variable in self.late_variables and reader.name and reader.package in (self.package, *packages.PINNED):
            raise Tripped(f"its import reads {variable}, which is not known until the rank runs")


def _import(module: str, members: list[str]) -> None:
    try:
        loaded = __import__(module, fromlist=members or ["__name__"])
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # else nothing is half imported
            raise
    else:
        for member in members:  # transformers imports a class when it is first named
            getattr(loaded, member, None)


class _Guard:
    """Stops an import before it runs the user's own code, or starts MPI."""

    def look_at_path(self) -> None:
        self.own = SearchPath().own_names()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "mpi4py.MPI":
            raise Tripped("its import starts MPI")
        spec = PathFinder.find_spec(name) if name in self.own else None
        if not spec or not spec.origin or packages.is_installed(spec.origin):
            return None
        spec.loader = self  # type: ignore[assignment]  # merely looking for the module does no harm
        return spec

    def create_module(self, spec: Any) -> None:
        raise Tripped(f"its import would run {spec.origin}", will_recur=False)

    exec_module = create_module
