"""Where muster keeps things between jobs, and whether such a folder answers."""

import os
from collections.abc import Mapping
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Thread

_STALL_TIMEOUT = 3.0
_probes: dict[str, "Thread"] = {}  # by folder; one that is alive is stuck


def home(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("HOME") or os.path.expanduser("~")


def user_cache(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("XDG_CACHE_HOME") or os.path.join(home(environ), ".cache")


def cache_home(environ: Mapping[str, str] = os.environ) -> str:
    """For what can be made again: builds, and the imports that cannot be preloaded."""
    return os.path.join(user_cache(environ), "muster")


def state_home() -> str:
    """For the records of jobs."""
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.join(home(), ".local/state"), "muster")


def answers(path: str) -> bool:
    """False if the path is on a stalled mount, where any other call would block for good.

    The first call for such a path takes a few seconds; later ones, and those for paths in or above it, none.
    """
    from threading import Thread

    for other, probe in _probes.items():
        if probe.is_alive() and (f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/")):
            return False
    probe = _probes[path] = Thread(target=_ask_the_server, args=(path,), daemon=True)
    probe.start()
    probe.join(_STALL_TIMEOUT)
    return not probe.is_alive()


def _ask_the_server(path: str) -> None:
    """A stat may be answered from the kernel's cache, but a statvfs is not."""
    while True:
        with suppress(OSError):
            os.statvfs(path)
            return
        if path == (path := os.path.dirname(path)):
            return
