"""--watch: notices when the job's source is saved.

It polls, since inotify hears nothing of what another host writes to a network file system.
"""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from muster.frozen.command import Freeze
from muster.job.frozen import Frozen
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.system.waiting import cancel, in_thread

_INTERVAL = 0.03
_MAX_SHARE = 0.1  # of the time goes to looking, however many files there are
_MAX_NAMED = 1000
_SETTLE = 0.02  # an editor may empty a file, or move it aside, before it writes the new text

Stamps = dict[str, tuple[int, int, int] | None]


class Watcher:
    """Asks for the next run at each save, with the code frozen anew."""

    def __init__(self, launch: Launch, request: Callable[[m.Message], None]) -> None:
        self._launch, self._request, self._environ = launch, request, dict(os.environ)
        self.is_idle = False  # no rank runs, so whatever happens to the files is the user's doing
        self._texts: Mapping[str, bytes] = {}
        self._folders: dict[str, tuple[int, list[str]]] = {}  # each with its time of change, and its sources
        self._runs = itertools.count(1)
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        await cancel(self._watching)

    async def _watch(self) -> None:
        frozen, stamps = await in_thread(self._freeze)
        if self._launch.frozen and self._launch.frozen.digest != frozen.digest:
            self._run_again(frozen, [])
        was_idle = False
        while True:
            began, now = time.monotonic(), await in_thread(self._stamps)
            if now == stamps:
                was_idle = self.is_idle
                await asyncio.sleep(max(_INTERVAL, (time.monotonic() - began) / _MAX_SHARE))
                continue
            while now != (now := await self._after_a_moment()):
                pass
            touched, before = [path for path in now if now[path] != stamps.get(path)], self._texts
            frozen, stamps = await in_thread(self._freeze)
            # A running job may copy its source, or generate the same text anew, and must not start itself by that.
            changed = [path for path, text in before.items() if self._texts.get(path) != text]
            if saved := changed or (touched if was_idle else []):
                self._run_again(frozen, saved)

    def _run_again(self, frozen: Frozen, saved: list[str]) -> None:
        if self._launch.frozen:
            self._launch.frozen.become(frozen)
        self._request(m.NextRun(next(self._runs), saved=saved[:_MAX_NAMED]))

    async def _after_a_moment(self) -> Stamps:
        await asyncio.sleep(_SETTLE)
        return await in_thread(self._stamps)

    def _freeze(self) -> tuple[Frozen, Stamps]:
        """And the stamps from just before, so that no save in between goes unseen."""
        stamps = self._stamps()
        freeze = Freeze(self._launch.spec, self._environ)
        folders = freeze.folders
        self._texts = {f"{folder}/{name}": text for folder, texts in folders.items() for name, text in texts.items()}
        self._folders = {folder: self._folders.get(folder, (0, [])) for folder in folders}
        return freeze.frozen, {path: stamps.get(path, stamp) for path, stamp in self._stamps().items()}

    def _stamps(self) -> Stamps:
        return {path: _stamp(path) for path in {*self._texts, *self._sources_in_folders()}}

    def _sources_in_folders(self) -> Iterable[str]:
        for folder, (changed_at, sources) in self._folders.items():
            with suppress(OSError):
                if changed_at != (now := os.stat(folder).st_ctime_ns):
                    names = [name for name in os.listdir(folder) if name.endswith(".py") and name[0] != "."]
                    self._folders[folder] = now, (sources := [f"{folder}/{name}" for name in names])
                yield from sources


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
