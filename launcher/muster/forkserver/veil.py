"""Hides the preloaded packages from a rank until it imports them, and then checks that they are right for it.

That moment is the safety net. If the rank has changed something that the import would have seen, it asks
the agent to start the attempt again with that package left out.
"""

from __future__ import annotations

import copy
import os
import sys
import time
import warnings
from contextlib import suppress

from . import packages, store, wire
from .patches import Patches, Place, watch_imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .reports import Reporter

# After this many seconds a rank has done work that is not to be thrown away.
MAX_REWIND = 120


class Imported:
    """One import in the server: what it saw, and what it did."""

    def __init__(self, module: str) -> None:
        self.module, self.package = module, module.partition(".")[0]
        self.before = self.after = dict(os.environ)
        self.path, self.cpus = list(sys.path), os.sched_getaffinity(0)
        self.streams = sys.stdout, sys.stderr
        self.folders: list[str] = []  # that it added to sys.path, as setuptools does for what it vendors
        self.reads: set[str] = set()
        self.modules: set[str] = set()
        self.output: dict[int, bytes] = {}
        self.warnings: list[Any] = []
        self.filters: list[Any] = []
        self.place: Place | None = None
        self.checked = True
        self.redone = False

    def difference(self, package: str) -> str | None:
        """What would make `package`, as this import loaded it, come out differently here and now."""
        # Only these two load the native libraries that read variables, or count the CPUs.
        native = bool(self.modules & {"numpy", "torch"})
        names = {*self.reads, *filter(packages.is_read_natively, [*os.environ, *self.before] if native else ())}
        if package == "numpy" != self.package:  # some other library wants numpy, ahead of torch
            names = {name for name in names if packages.is_read_natively(name) and "TORCH" not in name}
        for name in sorted(names):
            if os.environ.get(name) not in (self.before.get(name), self.after.get(name)):
                return f"the script sets {name}"
        if native and os.sched_getaffinity(0) != self.cpus:
            return "the script sets the CPU affinity"
        if native and (sys.stdout, sys.stderr) != self.streams:
            return "the script replaces sys.stdout or sys.stderr"
        last_known = max((index for index, folder in enumerate(sys.path) if folder in self.path), default=0)
        for folder in sys.path[:last_known]:
            if folder not in self.path and (own := packages.names_in(str(folder)) & self.modules):
                return f"the script brings its own {min(own)}"
        return None

    def redo(self) -> None:
        """Do in the rank what the import did besides defining things."""
        if self.redone:
            return
        self.redone = True
        replace_environment(self.before, self.after)
        sys.path += [folder for folder in self.folders if folder not in sys.path]
        warnings.filters[:0] = self.filters  # type: ignore[index]
        for warning in self.warnings:
            warnings.warn_explicit(*warning)
        for fd, text in self.output.items():
            with suppress(OSError):
                os.write(fd, text)


def replace_environment(old: dict[str, str], new: dict[str, str]) -> None:
    for name in old.keys() - new.keys():
        os.environ.pop(name, None)
    os.environ.update(new.items() - old.items())


class Veil:
    """An import finder that answers for the hidden modules."""

    def __init__(self) -> None:
        self.imports: dict[str, list[Imported]] = {}  # by the package that they are revealed with
        self.hidden: dict[str, dict[str, Any]] = {}
        self.vouched: list[Imported] = []
        self.at_fork: dict[str, str] = {}
        self.environment: dict[str, str] = {}  # as a cold rank would have it

    def add(self, imported: Imported, lazy: bool, after_edit: bool) -> None:
        if lazy:
            self.imports[imported.module] = [imported]
            return
        if imported.package not in packages.LISTED:  # --preload names it, so the user vouches for it
            self.vouched.append(imported)
        # A rank is checked at its first import of the package, before it reaches the edit.
        imported.checked = not (after_edit and imported.package in self.imports)
        for package in packages.LISTED:
            if package == imported.package or package in imported.modules:
                self.imports.setdefault(package, []).append(imported)

    def hide(self) -> None:
        self.torch, self.numpy_random = sys.modules.get("torch"), sys.modules.get("numpy.random")
        # Libraries are not scanned. What one does to the loggers of the hidden packages, it does to this one.
        self.logging = sys.modules.get("logging")
        self.canary: Any = self.logging and self.logging.getLogger("muster_canary")
        if rendezvous := sys.modules.get("torch.distributed.rendezvous"):
            store.hasten(rendezvous)
        if packages.LAZY in self.imports:
            self.hidden[packages.LAZY] = {packages.LAZY: sys.modules.pop(packages.LAZY)}
            torch: Any = self.torch
            del torch._dynamo
            # It also wraps manual_seed in a function that would import it, long before a cold rank does.
            self.wrapped_seed, torch.manual_seed = torch.manual_seed, torch.random.manual_seed
        for name in list(sys.modules):
            if (package := name.partition(".")[0]) in self.imports:
                self.hidden.setdefault(package, {})[name] = sys.modules.pop(name)
        self.patches = Patches(pair for modules in self.hidden.values() for pair in modules.items())

    def enter_rank(self, reporter: Reporter) -> None:
        self.reporter, self.born = reporter, time.monotonic()
        replace_environment(self.at_fork, self.environment)
        if tempfile := sys.modules.get("tempfile"):  # it remembers TMPDIR, which the script may yet set
            tempfile.tempdir = None  # type: ignore[attr-defined]
        # torch and numpy draw their default seeds at import, so every fork would otherwise drop out the
        # same neurons.
        if self.torch:
            self.torch.default_generator.seed()
        if self.numpy_random:
            self.numpy_random.seed()
        sys.meta_path.insert(0, self)
        self.ahead = {each.place: each.module for imports in self.imports.values() for each in imports if each.place}
        watch_imports(self.ahead, self._check_patches)
        for imported in self.vouched:
            imported.redo()
            for package in packages.LISTED:
                self.reveal(package)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.hidden:
            self.patches.sought.add(name.partition(".")[0])
            return None
        spec = copy.copy(self.hidden[name][name].__spec__)
        spec.loader = _Loader(self, spec.loader)
        return spec

    def reveal(self, package: str) -> None:
        if package not in self.hidden:
            return
        if package != "numpy" and self.logging:
            if self.canary.disabled or type(self.canary) is not self.logging.getLoggerClass():
                self._rewind(package, "the script configures logging before importing it")
        self._check_patches(package)
        imports = self.imports[package]
        for imported in imports:
            if imported.checked and (why := imported.difference(package)):
                self._rewind(package, f"{why} before importing it")
            if package in (imported.package, imported.module):
                imported.redo()
        sys.modules.update(self.hidden.pop(package))
        torch: Any = self.torch
        if package == packages.LAZY and torch.manual_seed is torch.random.manual_seed:
            torch.manual_seed = self.wrapped_seed
        if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
            # Imported after init_process_group, torch._dynamo keeps the group alive in default arguments.
            # Scripts lean on that: were a DDP model its last owner, Gloo's destructor could deadlock on the GIL.
            vars(sys.modules[package])["_muster_group"] = c10d.group.WORLD
        # It holds on to the packages that it imported, so they must be in sight too.
        earlier = list(self.imports)[: list(self.imports).index(package)]
        for other in packages.LISTED:
            brought = any(other in each.modules for each in imports if each.package == package)
            if brought or (other in earlier and other in packages.LISTED[:2]):
                self.reveal(other)

    def _check_patches(self, module: str) -> None:
        if patched := self.patches.first():
            # Any import that is still to come may bring this module with it.
            later = [*self.ahead.values(), *self.hidden]
            self._rewind(module, f"a library replaces {patched} before the script imports it", *later)

    def _rewind(self, module: str, reason: str, *more: str) -> None:
        in_time = time.monotonic() - self.born < MAX_REWIND
        # All that brought the package in must go with it.
        modules = list(dict.fromkeys([module, *(each.module for each in self.imports.get(module, ())[:1]), *more]))
        self.reporter.send(wire.PreloadMismatch(self.reporter.slot, modules, reason, in_time))
        if in_time:
            time.sleep(60)  # until the agent kills us
            os._exit(1)


class _Loader:
    def __init__(self, veil: Veil, real: Any) -> None:
        self.veil, self.real = veil, real

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        # Python hands out whatever stands in sys.modules afterwards.
        self.veil.reveal(placeholder.__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)
