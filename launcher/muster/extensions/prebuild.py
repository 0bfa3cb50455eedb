"""Restores or builds one job's extensions on this node."""

import asyncio
import contextlib
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

from muster.errors import MusterError
from muster.extensions import cache, checks, folders, locks, machine, tasks
from muster.extensions.child import Interpreter, TaskDied, TaskFailed
from muster.extensions.ops import Extension
from muster.system.waiting import cancel, together

FIRST_PROGRESS = 10.0  # seconds; later lines come more rarely


class Prebuilder:
    """Restores each extension from the cache or builds it, once on this node, and keeps what is new."""

    def __init__(
        self,
        interpreter: Interpreter,
        facts: Mapping[str, Any],
        gpus: list[str],
        has_batons: bool,
        say: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        environ = interpreter.environ
        self._interpreter, self._facts, self._say, self._warn = interpreter, facts, say, warn
        self._has_batons = has_batons
        self._faults = checks.host_faults(facts, interpreter.python)
        self._key = machine.build_key(facts, gpus, environ)
        cache.size_bound(environ)  # a mistake shows now, and not when the job ends
        self._local = f"{folders.local_root(environ)}/{self._key}"
        self._store = f"{folders.cache_root(environ)}/{self._key}"
        # The user's own folder may hold builds for any key, so nothing is copied into it or out of it.
        self._managed = not environ.get("TORCH_EXTENSIONS_DIR")
        self.root = self._local if self._managed else locks.torch_roots(environ, interpreter.cwd)[0]
        self._held = folders.hold(self._local)
        if not self._store.startswith(in_home := folders.home_cache(environ)):
            say(f"builds stay on this node: {in_home} is read-only or stalled, or others can write to it")
        for folder in (self._local, self._store):
            with contextlib.suppress(OSError):
                os.utime(folder)

    async def run(self, asked: list[Extension], guessed: list[Extension], granted_cpus: int | None) -> None:
        if self._managed:
            await self._restore([extension["name"] for extension in asked + guessed])
        elif os.path.isdir(self.root) and folders.others_can_write(self.root):
            raise MusterError(
                "others can write to TORCH_EXTENSIONS_DIR, so muster loads nothing from it. "
                f"Unset it, or run: chmod go-w {self.root}"
            )
        if not (asked or guessed) and any((self._facts["deepspeed"] or {}).get("installed_ops", {}).values()):
            return  # DeepSpeed came with its ops built, as in images that hold no compiler
        if self._faults:  # torch runs these tools even to load a finished build
            raise MusterError("cannot build extensions: " + "\n".join(map(str, self._faults)))
        missing = [extension for extension in asked + guessed if not self._is_ready(extension)]
        missing = [extension for extension in missing if extension in asked or self._worth_trying(extension)]
        if not missing:
            return
        if (nvcc := checks.nvcc(self._facts, self._interpreter.python)).level != "ok":
            self._warn(f"CUDA sources will not build: {nvcc}")
        slots = machine.compiler_slots(self._interpreter.environ, granted_cpus)
        side_by_side = min(slots, len(missing))
        turn = asyncio.Semaphore(side_by_side)

        async def provide(extension: Extension) -> None:
            async with turn:
                await self._provide(extension, slots // side_by_side, extension in asked)

        await together(*map(provide, missing))

    async def publish(self) -> None:
        if self._managed and not self._faults:
            try:
                if await asyncio.to_thread(cache.publish, self.root, self._store, self._facts["ninja"]["path"]):
                    await asyncio.to_thread(cache.prune, environ=self._interpreter.environ)
            except OSError as error:
                self._warn(f"could not keep the builds in {self._store}: {error.strerror}")

    def has_company(self) -> bool:
        """Whether another job or task of this node uses these builds."""
        try:
            fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        except BlockingIOError:
            return True
        finally:
            fcntl.flock(self._held, fcntl.LOCK_SH)

    async def _restore(self, wanted: list[str]) -> None:
        if cache.restorable(self.root, self._store, wanted):
            async with self._exclusive("restoring"):
                for folder, entry in cache.restorable(self.root, self._store, wanted).items():
                    with contextlib.suppress(OSError):  # then it is built instead
                        await asyncio.to_thread(cache.restore, entry, folder)

    def _is_ready(self, extension: Extension) -> bool:
        receipt = self._receipt(extension)
        if receipt:
            if not self._matches(receipt, extension):
                return False
        elif not self._managed or len(extension) > 1:
            return False  # only an op in muster's own folder can be trusted without one: a rank built it
        built = receipt.get("folders", [extension["name"]])
        return all(cache.is_finished(os.path.join(self.root, name), self._facts["ninja"]["path"]) for name in built)

    def _receipt(self, extension: Extension) -> dict[str, Any]:
        try:
            return dict(json.loads(Path(self.root, extension["name"], cache.RECEIPT).read_text()))
        except (OSError, ValueError):
            return {}

    def _matches(self, receipt: Mapping[str, Any], extension: Extension) -> bool:
        was = [receipt["key"], receipt["extension"], receipt["inputs"]]
        return was == [self._key, extension, _digests(list(receipt["inputs"]))]

    def _worth_trying(self, guess: Extension) -> bool:
        name = guess["name"]
        with contextlib.suppress(OSError):
            failure = Path(self._store, f"{name}.failed").read_text()
            self._warn(f"{failure}\n  That was in an earlier run. `muster prebuild {name}` tries again.")
            return False
        # The job may not need it, so it must not wait for a lock that may never go.
        return not (self._has_baton(name) and folders.is_shared(self.root))

    def _has_baton(self, name: str) -> bool:
        return self._has_batons and bool(locks.locked([f"{self.root}/{name}"]))

    async def _provide(self, extension: Extension, jobs: int, asked: bool) -> None:
        name = extension["name"]
        async with self._exclusive(name):
            while self._has_baton(name):
                locks.clear_stale([f"{self.root}/{name}"], self._say)
                await asyncio.sleep(0.2)
            # Another task or job of this node may have built it, or tried to, while we waited.
            if self._is_ready(extension) or not (asked or self._worth_trying(extension)):
                return
            log = Path(self._local, f"{name}.log")
            try:
                await self._build(extension, jobs, log)
            except (TaskFailed, OSError) as error:
                failure = self._explain(name, error, log, remember=not asked)
                if asked:
                    raise MusterError(failure) from None
                self._warn(f"{failure}\n  The job may not need it, and goes on.")
            await self.publish()

    async def _build(self, extension: Extension, jobs: int, log: Path) -> None:
        name, started = extension["name"], time.monotonic()
        receipt = self._receipt(extension)
        if receipt and not self._matches(receipt, extension):
            # ninja sees neither a new CPU nor a new source with an old date.
            for folder in receipt["folders"]:
                Path(self.root, folder, ".ninja_log").unlink(missing_ok=True)
        self._say(f"building {name}")
        with open(log, "wb") as output:
            variables = {"TORCH_EXTENSIONS_DIR": self.root, "MAX_JOBS": str(jobs)}
            build = asyncio.create_task(self._interpreter.call(tasks.build, extension, log=output, **variables))
            try:
                pause = FIRST_PROGRESS
                while not (await asyncio.wait([build], timeout=pause))[0]:
                    pause = min(pause * 1.5, 120)
                    steps = re.findall(r"^\[(\d+)/(\d+)\] ", log.read_text(errors="replace"), re.MULTILINE)
                    done = ", {} of {} steps done".format(*steps[-1]) if steps else ""
                    self._say(f"still building {name} after {time.monotonic() - started:.0f} s{done}")
            finally:
                await cancel(build)
        built = build.result()
        names = [folder.removeprefix(f"{self.root}/") for folder in built["folders"]]
        receipt = {"key": self._key, "extension": extension, "inputs": _digests(built["inputs"]), "folders": names}
        os.makedirs(f"{self.root}/{name}", exist_ok=True)
        Path(self.root, name, cache.RECEIPT).write_text(json.dumps(receipt))
        Path(self._store, f"{name}.failed").unlink(missing_ok=True)
        self._say(f"built {name} in {time.monotonic() - started:.0f} s")

    def _explain(self, name: str, error: Exception, log: Path, remember: bool) -> str:
        """The same text on every node, with the log where a login node can read it."""
        output = log.read_text(errors="replace")
        reason = checks.first_error(output.partition("FAILED: ")[2]) or checks.first_line(str(error))
        killed = isinstance(error, TaskDied) or re.search("Killed|interrupted|No space left", output)
        failure = f"could not build {name}: {reason}\n  The full log is "
        with contextlib.suppress(OSError):
            os.makedirs(self._store, 0o700, exist_ok=True)
            log = Path(shutil.copy(log, self._store))
            if remember and not killed:  # or every launch would spend the time again
                Path(self._store, f"{name}.failed").write_text(f"{failure}{log}")
        return f"{failure}{log}"

    @contextlib.asynccontextmanager
    async def _exclusive(self, name: str) -> AsyncIterator[None]:
        """One process of this node at a time. The kernel frees the lock when its holder dies."""
        import filelock

        lock = filelock.FileLock(f"{self._local}/.{name}.filelock", blocking=False)
        waited = 0
        while not lock.is_locked:
            try:
                lock.acquire()
            except filelock.Timeout:
                if (waited := waited + 1) == 40:
                    self._say(f"waiting for another process of this node, which is building {name}")
                await asyncio.sleep(0.05)
        try:
            yield
        finally:
            lock.release()


def _digests(paths: list[str]) -> dict[str, str | None]:
    return {path: machine.digest(Path(path).read_bytes()) if os.path.isfile(path) else None for path in paths}
