"""Carries what torch.compile and Triton have compiled from node to node, and from job to job.

The tools keep their caches where they always do, so the ranks get no other settings. Before the ranks start, those
folders are filled from the shared cache; while they run, what is new there is published.

Every launch imports this file, so what only a job that compiles needs is in bundles.py.
"""

import asyncio
import os
import pwd
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from muster.caches import store
from muster.errors import MusterError
from muster.forkserver.search_path import changed_at
from muster.job.spec import Program
from muster.system.files import listing
from muster.system.folders import answers, cache_home, home
from muster.system.waiting import in_thread, within

if TYPE_CHECKING:
    from muster.caches.bundles import Bundles

_INTERVAL, _MAX_INTERVAL = 2.0, 60.0
_RESTORE_TIMEOUT = 60.0  # after which the ranks start, and use what has come by then
_EXIT_TIMEOUT, _EXIT_TRIES = 15.0, 10
_TROUBLE = (OSError, ValueError, MusterError)
_SWITCHES = ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES")


def local_folders(environ: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """By tool, the caches of ranks that get `environ`. `inherited` is what the user has set, which is left alone."""
    default = _inductors_default(environ)
    folders = {}
    # torch sets the variable to its default, in a program that goes on to call muster.launch.
    if inherited.get("TORCHINDUCTOR_CACHE_DIR", default) == default and "1" not in map(environ.get, _SWITCHES):
        folders["inductor"] = environ.get("TORCHINDUCTOR_CACHE_DIR", default)
        folders["headers"] = f"{default}/precompiled_headers"  # these never follow the variable
    if not any(map(inherited.get, ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_CACHE_MANAGER"))):
        folders["triton"] = environ.get("TRITON_CACHE_DIR") or f"{home(environ)}/.triton/cache"
    return {tool: os.path.abspath(folder) for tool, folder in folders.items()}


def _inductors_default(environ: Mapping[str, str]) -> str:
    user = next(filter(None, map(environ.get, ("LOGNAME", "USER", "LNAME", "USERNAME"))), None)
    try:
        user = user or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = f"uid_{os.getuid()}"
    bases = filter(None, map(environ.get, ("TMPDIR", "TEMP", "TMP")))
    base = next((base for base in bases if os.access(base, os.W_OK)), "/tmp")
    return os.path.join(os.path.abspath(base), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))


class Kernels:
    """A node's part in that, for one job. No trouble with a cache is the job's: at worst it compiles."""

    def __init__(self, program: Program, python: str, environ: Mapping[str, str], inherited: Mapping[str, str]) -> None:
        self._python, self._environ, self._inherited = python, environ, inherited
        # By the script's name alone, since many run each job from a new copy of their code.
        self._name = re.sub(r"[^A-Za-z0-9_.]", "_", os.path.basename(program.call_name or program.target))[-100:]
        self._began = time.time_ns() - 20_000_000  # the clock of files runs behind by up to a tick
        self._is_ending = threading.Event()
        self._watching: asyncio.Future[None] | None = None
        self._folders: dict[str, str] = {}
        self._bundles: Bundles | None = None

    async def restore(self) -> None:
        """Returns when the ranks may start. From then on, what they compile is published."""
        if await within(_RESTORE_TIMEOUT, in_thread(self._restore), True):
            self._watching = in_thread(self._watch)

    async def close(self) -> None:
        """Once the ranks are gone."""
        self._is_ending.set()
        if self._watching:
            await within(_EXIT_TIMEOUT, self._watching, None)

    def _restore(self) -> bool:
        """False if there is nothing to carry, or nowhere to carry it."""
        root = store.root(store.KERNELS, self._environ)
        if not answers(cache_home(self._environ)):
            return False
        self._folders = local_folders(self._environ, self._inherited)
        if self._folders and any(folder.startswith(f"{root}/{self._name}-") for folder in listing(root)):
            with suppress(*_TROUBLE):
                self._open().restore()
        return bool(self._folders)

    def _watch(self) -> None:
        interval = _INTERVAL
        while not self._is_ending.wait(interval):
            start, has_published = time.thread_time(), False
            with suppress(*_TROUBLE):
                has_published = self._publish(quiet=True)
            # To look through a large cache in vain is to take a very small share of one core.
            interval = (
                _INTERVAL if has_published else min(_MAX_INTERVAL, _INTERVAL + (time.thread_time() - start) * 200)
            )
        with suppress(*_TROUBLE):
            for _ in range(_EXIT_TRIES):
                try:
                    self._publish(quiet=False)
                    return
                except FileExistsError:  # another node is publishing, most likely the same
                    time.sleep(0.3)

    def _publish(self, quiet: bool) -> bool:
        return self._has_compiled() and self._open().publish(self._began, quiet)

    def _has_compiled(self) -> bool:
        """Inductor puts each graph's code into one of its top folders, and Triton makes a folder for each kernel."""
        if self._bundles:
            return True
        signs = [self._folders["triton"]] if "triton" in self._folders else []
        signs += listing(self._folders["inductor"]) if "inductor" in self._folders else []
        return any(changed_at(path) >= self._began for path in signs)

    def _open(self) -> "Bundles":
        from muster.caches.bundles import Bundles, machine_key

        if not self._bundles:
            name = f"{self._name}-{machine_key(self._python, self._environ)}"
            self._bundles = Bundles(name, self._folders, self._environ)
        return self._bundles
