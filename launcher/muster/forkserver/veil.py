"""Hides every preloaded module from a rank until the rank imports it.

At that moment the module's entry in the journal is checked against the rank, with those of all that it would
bring along. If they hold, their effects are replayed and the modules appear. If not, the rank imports for itself.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec

from . import packages, wire
from .checks import Checks
from .discard import Discarder
from .hooks import namespace_of
from .journal import Entry, Journal, closure
from .probation import Probation
from .renewals import RENEWALS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .reports import Reporter

# With one of these, OpenMP works out as it loads which CPU each of its threads is to run on.
_THREAD_PLACES = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class _Reentered(BaseException):
    """A check has led to the import of a hidden module."""


class Veil:
    """An import finder that answers for the hidden modules."""

    def __init__(self, journal: Journal, plain_steps: int, environ: dict[str, str], cpus: list[int]) -> None:
        """The first `plain_steps` are reached by code that the scan understands. `environ` is from before them all."""
        self.journal, self.plain_steps, self.environ, self.cpus = journal, plain_steps, environ, cpus
        self.hidden = dict(journal.entries)
        self.checks, self.discarder = Checks(journal), Discarder()
        self.is_checking = False
        # What torch and numpy bring is one group with them. The rest of each package can be dropped by itself.
        self.pinned = {name: entry for root in packages.PINNED for name, entry in closure(root, self.hidden).items()}
        for name, entry in self.hidden.items():
            if name not in self.pinned:
                entry.group += ", the rest"
        # LLVM's and Intel's OpenMP read their variables again at a fork, so those must be as torch saw them.
        torch = self.hidden.get("torch")
        _set_environment(environ | ((torch.native_variables or {}) if torch else {}))

    def enter_rank(self, variables: dict[str, str], reporter: Reporter, exec_cold: Callable[[], NoReturn]) -> None:
        self.reporter, self.exec_cold = reporter, exec_cold
        self.probation = Probation(self._on_effect)
        _set_environment(self.environ | variables)
        sys.meta_path.insert(0, self)
        self.checks.enter_rank()
        own_cpus = sorted(os.sched_getaffinity(0))
        if self.cpus and own_cpus != self.cpus:
            if len(own_cpus) != len(self.cpus) or any(name in os.environ for name in _THREAD_PLACES):
                self._start_cold("a rank's CPUs are not like those of the first rank")
        if any(self.hidden[root].step >= self.plain_steps for root in self._pinned_roots()):
            self.probation.begin()
        elif reason := self.checks.at_start(self.pinned, dict(variables.items() - self.environ.items())):
            self._start_cold(reason)  # this is the last moment at which it surely can

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        entry = self.hidden.get(name)
        if not entry or name not in entry.modules:
            return self.discarder.find_spec(name, path)
        if sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":  # somebody only asks where it is
            return None
        if self.is_checking:
            raise _Reentered(name)
        batch = closure(name, self.hidden)
        if reason := self._difference(entry, batch):
            self._drop(entry, reason)
            return self.discarder.find_spec(name, path)
        if all(root in batch for root in self._pinned_roots()):
            self.probation.end()
        self._reveal(name)
        return ModuleSpec(name, _Loader(sys.modules.pop(name)))  # type: ignore[arg-type]

    def _pinned_roots(self) -> list[str]:
        return [root for root in packages.PINNED if root in self.hidden]

    def _difference(self, entry: Entry, batch: dict[str, Entry]) -> str | None:
        self.is_checking = True
        try:
            return self.checks.difference(batch, is_plain=entry.step < self.plain_steps)
        except _Reentered as request:
            return f"an import hook is set for {request}"
        finally:
            self.is_checking = False

    def _reveal(self, name: str) -> None:
        """In the order of a real import."""
        if (entry := self.hidden.get(name)) and entry.parent in self.hidden:
            self._reveal(entry.parent)
        if not (entry := self.hidden.pop(name, None)):
            return
        sys.modules.update(entry.modules)
        for event in entry.events:
            if not isinstance(event, str):
                event()
            elif event in self.hidden:
                self._reveal(event)
        for module, attribute, value in entry.assignments:
            namespace_of(self.checks.modules.get(module))[attribute] = value
            self.checks.patches.expect(module, attribute, value)
        if name in RENEWALS:
            RENEWALS[name](entry.modules[name])
            self.checks.patches.renew(name)

    def _drop(self, entry: Entry, reason: str) -> None:
        """Leave the module's group, and all that stands on it, to the ordinary import system."""
        # These stay hidden. With what they stand on gone, they will fail their check if they are ever asked for.
        fixed = {each.group for each in self.hidden.values() if self.checks.native_difference(each)}
        fixed.update(packages.PINNED)
        if entry.group in fixed:
            self._give_up(entry.package, reason)
        dropped: dict[str, Entry] = {}
        groups = {entry.group}
        while groups:
            dropped |= {name: self.hidden.pop(name) for name, each in list(self.hidden.items()) if each.group in groups}
            groups = {each.group for each in self.hidden.values() if not dropped.keys().isdisjoint(each.imports)}
            groups -= fixed
        for each in dropped.values():
            each.dropped = reason
        self.reporter.send(wire.NotPreloaded(entry.name if entry.package == "torch" else entry.package, reason))
        self.plain_steps = 0
        self.discarder.discard(dropped, self.checks.modules)

    def _on_effect(self, effect: str) -> None:
        self._start_cold(f"the script {effect} before it imports {self._pinned_roots()[-1]}")

    def _start_cold(self, reason: str) -> NoReturn:
        self.reporter.send(wire.NotPreloaded("", reason))
        self.exec_cold()

    def _give_up(self, package: str, reason: str) -> NoReturn:
        if self.probation.end():
            self._start_cold(reason)
        self.reporter.send(wire.Denied(package, reason))
        text = f"{package} was preloaded, but {reason}, and the rank has done too much to start again.\n"
        self.reporter.send(wire.Raised(self.reporter.slot, 1, f"{text}The next run will not preload it.", ""))
        os._exit(1)


class _Loader:
    def __init__(self, module: object) -> None:
        self.module = module

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        sys.modules[placeholder.__name__] = self.module  # type: ignore[assignment]  # Python hands out what stands there


def _set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - dict(os.environ).items())
