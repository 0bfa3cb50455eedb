"""Imports in the server what the scan found, behind tripwires, and leaves no other trace of having done so."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec

from . import packages
from .scratch import memory_file
from .veil import Imported, Veil, replace_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .patches import Place
    from .scan import Step

# Without it, torch.cuda.is_available() starts the driver, which no fork can then use.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CUDA_ERROR_NOT_INITIALIZED = 3


class PreloadRejected(Exception):
    """(module, reason, path): this server is stale. The verdict holds until `path` changes."""


class Tripped(BaseException):
    """Not an Exception, so that the package cannot swallow it."""


def preload(steps: list[Step], places: dict[int, Place], late: list[str]) -> Veil:
    """`late` names the variables that ranks are given only when they start."""
    environment, path, filters = dict(os.environ), list(sys.path), list(warnings.filters)
    unknown, veil = set(late), Veil()
    edited = False
    for index, (verb, subject, detail) in enumerate(steps):
        if verb in ("import", "lazy"):
            if imported := _import(subject, detail, unknown):
                imported.place = places.get(index)
                veil.add(imported, lazy=verb == "lazy", after_edit=edited)
            continue
        edited = bool(veil.imports)
        if verb == "path":
            sys.path.insert(subject, detail)
        elif verb == "unknown":
            unknown.add(subject)
        elif verb == "unset":
            os.environ.pop(subject, None)
        elif verb == "set" or subject not in os.environ:
            os.environ[subject] = detail
    # LLVM's and Intel's OpenMP read their variables again at a fork, so the edits are undone only after it.
    loaded = [each for imports in veil.imports.values() for each in imports if "torch" in each.modules]
    veil.at_fork, veil.environment = loaded[0].before if loaded else environment, environment
    replace_environment(os.environ.copy(), veil.at_fork)
    sys.path[:], warnings.filters[:] = path, filters  # type: ignore[index]
    veil.hide()
    return veil


def _import(module: str, members: list[str], unknown: set[str]) -> Imported | None:
    top = module.partition(".")[0]
    if module in sys.modules and all(member in vars(sys.modules[module]) for member in members):
        return None
    if not (spec := find_spec(top)):
        return None
    imported, before = Imported(module), _Traces()
    try:
        with _watching(imported, unknown):
            try:
                loaded = __import__(module, fromlist=members or ["__name__"])
            except ModuleNotFoundError as error:
                if not f"{module}.".startswith(f"{error.name}."):  # else nothing is half imported
                    raise
            else:
                for member in members:  # transformers imports a class when it is first named
                    getattr(loaded, member, None)
        before.check()
    except BaseException as error:
        reason = str(error) if isinstance(error, Tripped) else f"its import failed ({error!r:.200})"
        site = os.path.dirname(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
        raise PreloadRejected(module, reason, site) from None
    return imported


@contextmanager
def _watching(imported: Imported, unknown: set[str]) -> Iterator[None]:
    """Record what the import reads, prints and sets, so that a rank can check the first and redo the rest."""
    walk: list[str] = []
    plain: Any = type(os.environ)

    class Watched(plain):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            walk[:] = reversed(names := list(super().__iter__()))
            return iter(names)

        def __getitem__(self, name: str) -> Any:
            if walk and walk[-1] == name:  # tqdm goes through them all; that is not a read
                walk.pop()
            elif name in unknown:
                raise Tripped(f"its import reads {name}, which is not known until the rank runs")
            elif isinstance(name, str) and name != _NVML_CHECK:  # os.get_exec_path tries bytes
                imported.reads.add(name)
            return super().__getitem__(name)

    def keep_warning(message: Any, category: Any, filename: str, line: int, *_: Any) -> None:
        imported.warnings.append((message, category, filename, line))

    modules, filters, show_warning = set(sys.modules), list(warnings.filters), warnings.showwarning
    outputs = {fd: (os.dup(fd), memory_file("output")) for fd in (1, 2)}
    for fd, (_, captured) in outputs.items():
        os.dup2(captured, fd)
    os.environ.setdefault(_NVML_CHECK, "1")
    sys.meta_path.insert(0, guard := _Guard())
    os.environ.__class__, warnings.showwarning = Watched, keep_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        os.environ.__class__ = plain
        if warnings.showwarning.__name__ == keep_warning.__name__:
            warnings.showwarning = show_warning
        sys.meta_path.remove(guard)
        for fd, (saved, captured) in outputs.items():
            imported.output[fd] = os.pread(captured, 1 << 20, 0)
            os.dup2(saved, fd)
            os.close(saved)
            os.close(captured)
    if _NVML_CHECK not in imported.before and "deepspeed" not in set(sys.modules) - modules:  # which sets it
        os.environ.pop(_NVML_CHECK, None)
    imported.after = dict(os.environ)
    imported.folders = [folder for folder in sys.path if folder not in imported.path]
    imported.filters = [each for each in warnings.filters if each not in filters]
    imported.modules = set(sys.modules) - modules


class _Guard:
    """Stops an import before it runs the user's own code, or starts MPI."""

    def __init__(self) -> None:
        own = (folder for folder in sys.path if not packages.is_installed(folder))
        self.own = set().union(*map(packages.names_in, own))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "mpi4py.MPI":
            raise Tripped("its import starts MPI")
        spec = PathFinder.find_spec(name) if name in self.own else None
        if not spec or not spec.origin or packages.is_installed(spec.origin):
            return None
        spec.loader = self  # type: ignore[assignment]  # merely looking for the module does no harm
        return spec

    def create_module(self, spec: Any) -> None:
        raise Tripped(f"its import would run {spec.origin}")

    exec_module = create_module


class _Traces:
    """What an import may leave that a fork would lose, or that ranks must not share."""

    def __init__(self) -> None:
        self.channels = set()
        for fd in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith(("socket:", "pipe:")):
                    self.channels.add(target)
        self.handlers = [signal.getsignal(number) for number in range(1, signal.SIGRTMIN - 2)]
        self.streams = sys.stdout, sys.stderr
        self.log_handlers = list(sys.modules["logging"].root.handlers) if "logging" in sys.modules else []

    def check(self) -> None:
        now = _Traces()
        if now.channels - self.channels:
            raise Tripped("its import leaves a socket or a pipe open")
        if (now.handlers, now.streams, now.log_handlers) != (self.handlers, self.streams, self.log_handlers):
            raise Tripped("its import takes over a signal, the output or the root logger")
        if _has_threads() and _has_threads(after_a_fork=True):
            raise Tripped("its import leaves a thread running")
        version = sys.modules.get("torch.version")
        if getattr(version, "hip", None) or getattr(version, "xpu", None):
            raise Tripped("warm start is untested with ROCm and XPU builds")
        with suppress(OSError):  # not loaded, so not started
            cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            if cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
                raise Tripped("its import starts the CUDA driver")


def _has_threads(after_a_fork: bool = False) -> bool:
    """OpenBLAS ends its pool at a fork, and starts it again when it is needed."""
    if after_a_fork:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if (pid := os.fork()) == 0:
                os._exit(0)
        os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) > 1
