"""Hides every preloaded module from a rank until the rank imports it.

At that moment the module's entry in the journal is checked against the rank, with those of all that it would
bring along. If they hold, their effects are replayed and the modules appear. If not, the rank imports for itself.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec

from . import packages, wire
from .batch import Batch
from .checks import Checks
from .discard import Discarder
from .journal import Entry, Journal
from .probation import Probation
from .renewals import LOGGER, RENEWALS, TEMPORARY_FOLDER, VARIABLES
from .search_path import forget_listings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .reports import Reporter

# With one of these, OpenMP works out as it loads which CPU each of its threads is to run on.
_THREAD_PLACES = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# Code that the scan vouches for changes these only by edits that the server makes too.
_FORESEEN = (TEMPORARY_FOLDER, VARIABLES, LOGGER)


class _Reentered(BaseException):
    """A check has led to the import of a hidden module."""


class Veil:
    """An import finder that answers for the hidden modules."""

    def __init__(self, journal: Journal, plain_steps: int, environ: dict[str, str], cpus: list[int]) -> None:
        """The first `plain_steps` are reached by code that the scan understands. `environ` is from before them all."""
        self.journal, self.plain_steps, self.environ, self.cpus = journal, plain_steps, environ, cpus
        self.hidden = set(journal.entries)
        self.checks = Checks(journal)
        self.discarder = Discarder(journal, self.checks.modules)
        self.is_checking = False
        self.spared: dict[str, Any] = {}
        for name, entry in journal.entries.items():
            entry.events += [partial(self.checks.patches.assign, *each) for each in entry.assignments]
            if name in RENEWALS:
                self._add_renewal(entry)
        self.batches = self._plan()
        # What torch and numpy bring is one group with them. The rest of each package can be dropped by itself.
        self.pinned = [Batch(root, journal.entries, self.hidden) for root in self._pinned_roots()]
        answers = {what for batch in self.pinned for entry in batch.readers for what in entry.answers}
        if any(not what.startswith(_FORESEEN) for what in answers):
            self.plain_steps = 0
        for name in self.hidden.difference(*(batch.entries for batch in self.pinned)):
            journal.entries[name].group += ", the rest"
        # LLVM's and Intel's OpenMP read their variables again at a fork, so those must be as torch saw them.
        torch = journal.entries.get("torch")
        _set_environment(environ | ((torch.native_variables or {}) if torch else {}))

    def enter_rank(self, variables: dict[str, str], reporter: Reporter, exec_cold: Callable[[], NoReturn]) -> None:
        self.reporter, self.exec_cold = reporter, exec_cold
        self.probation = Probation(self._on_effect)
        _set_environment(self.environ | variables)
        sys.meta_path.insert(0, self)
        self.checks.enter_rank()
        atexit.register(self._at_exit)  # the first to be registered runs last
        own_cpus = sorted(os.sched_getaffinity(0))
        if self.cpus and own_cpus != self.cpus:
            if len(own_cpus) != len(self.cpus) or any(name in os.environ for name in _THREAD_PLACES):
                self._start_cold("a rank's CPUs are not like those of the first rank")
        if any(self.journal.entries[root].step >= self.plain_steps for root in self._pinned_roots()):
            self.probation.begin()
            return
        for batch in self.pinned:  # this is the last moment at which the rank can surely exec
            if reason := self.checks.at_start(batch, {name for name, _ in variables.items() - self.environ.items()}):
                self._start_cold(reason)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.spared:
            return ModuleSpec(name, _Loader(self.spared[name]))  # type: ignore[arg-type]
        if name not in self.hidden or name not in (entry := self.journal.entries[name]).modules:
            return self.discarder.find_spec(name, path)
        if sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":  # somebody only asks where it is
            return None
        if self.is_checking:
            raise _Reentered(name)
        batch = self.batches.get(name)
        if not batch or not batch.needs.isdisjoint(self.hidden):
            batch = Batch(name, self.journal.entries, self.hidden)
        if reason := self._difference(entry, batch):
            self._drop(entry, reason)
            return self.discarder.find_spec(name, path)
        if all(root in batch.entries for root in self._pinned_roots()):
            self.probation.end()
        effects = [effect for module, effect in batch.effects if module in self.hidden]
        self.hidden.difference_update(batch.entries)
        sys.modules.update(batch.modules)
        for effect in effects:
            effect()
        return ModuleSpec(name, _Loader(sys.modules.pop(name)))  # type: ignore[arg-type]

    def invalidate_caches(self) -> None:
        forget_listings()

    def _at_exit(self) -> None:
        """What the server made is never freed, so a file that only a library holds would not be flushed.

        For the same reason, to clear the modules that the rank has not touched would only copy their pages.
        """
        for file in [each for each in gc.get_objects() if issubclass(type(each), _BUFFERED)]:
            with suppress(OSError, ValueError):
                file.flush()
        for name in self.checks.patches.untouched():
            if sys.modules.get(name, self) is self.checks.modules[name]:
                self.spared[name] = sys.modules.pop(name)

    def _add_renewal(self, entry: Entry) -> None:
        renew = partial(RENEWALS[entry.name], entry.modules.get(entry.name))
        try:
            renew()
        except Exception:  # this version of the module is another than the renewal knows, so it never passes its check
            entry.answers["its process"] = object, None
        else:
            entry.events.append(renew)

    def _plan(self) -> dict[str, Batch]:
        """The batches of a rank that imports as the scan expects."""
        batches, hidden = {}, set(self.hidden)
        for name in self.journal.roots:
            if name in hidden and name.partition(".")[0] not in sys.stdlib_module_names:
                batches[name] = Batch(name, self.journal.entries, hidden)
                hidden.difference_update(batches[name].entries)
        return batches

    def _pinned_roots(self) -> list[str]:
        return [root for root in packages.PINNED if root in self.hidden]

    def _difference(self, entry: Entry, batch: Batch) -> str | None:
        self.is_checking = True
        try:
            return self.checks.difference(batch, is_plain=entry.step < self.plain_steps)
        except _Reentered as request:
            return f"an import hook is set for {request}"
        finally:
            self.is_checking = False

    def _drop(self, entry: Entry, reason: str) -> None:
        """Leave the module's group, and all that stands on it, to the ordinary import system."""
        hidden = [each for name, each in self.journal.entries.items() if name in self.hidden]
        # These stay hidden. With what they stand on gone, they will fail their check if they are ever asked for.
        fixed = {*packages.PINNED, *(each.group for each in hidden if self.checks.native_difference(each, self.hidden))}
        if entry.group in fixed:
            self._give_up(entry.package, reason)
        dropped: dict[str, Entry] = {}
        groups = {entry.group}
        while groups:
            dropped |= {each.name: each for each in hidden if each.group in groups}
            hidden = [each for each in hidden if each.name not in dropped]
            groups = {each.group for each in hidden if not dropped.keys().isdisjoint(each.imports)} - fixed
        self.reporter.send(wire.NotPreloaded(entry.name if entry.package == "torch" else entry.package, reason))
        self.hidden.difference_update(dropped)
        self.checks.dropped.update(dict.fromkeys(dropped, reason))
        self.plain_steps, self.batches = 0, {}
        self.discarder.discard(dropped)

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
