"""Where muster keeps things between jobs, and whether such a folder answers or is on the network."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Thread

_STALL_TIMEOUT = 3.0
# Network file systems on which a file keeps its inode number, and a folder's times change with its contents.
# A mounted bucket, for one, promises neither.
POSIX_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "dvs", "afs", "gfs2", "ocfs2")
_stuck: dict[str, "Thread"] = {}  # by folder, the probes that have outlasted the timeout


def home(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("HOME") or os.path.expanduser("~")


def user_cache(environ: Mapping[str, str] = os.environ) -> str:
    return environ.get("XDG_CACHE_HOME") or os.path.join(home(environ), ".cache")


def cache_home(environ: Mapping[str, str] = os.environ) -> str:
    """For what can be made again: builds, packs, compiled kernels, and the imports that cannot be preloaded."""
    return os.path.join(user_cache(environ), "muster")


def state_home() -> str:
    """For the records of jobs."""
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.join(home(), ".local/state"), "muster")


def network_devices(paths: Iterable[str]) -> set[int]:
    """The devices of all POSIX_NETWORK mounts, if one of these paths is on one. Else none."""
    devices = set()
    with suppress(OSError), open("/proc/self/mountinfo", errors="surrogateescape") as mounts:
        for line in mounts:
            if line.partition(" - ")[2].removeprefix("fuse.").startswith(POSIX_NETWORK):
                devices.add(os.makedev(*map(int, line.split(" ", 3)[2].split(":"))))
    for path in paths if devices else ():
        with suppress(OSError):
            if os.stat(path).st_dev in devices:
                return devices
    return set()


def answers(path: str) -> bool:
    """False if the path is on a stalled mount, where any other call would block for good.

    The first call for such a path takes a few seconds; later ones, and those for paths in or above it, none.
    """
    from threading import Thread

    for other, probe in list(_stuck.items()):  # several threads may ask at once
        if probe.is_alive() and (f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/")):
            return False
    probe = Thread(target=_ask_the_server, args=(path,), daemon=True)
    try:
        probe.start()
    except RuntimeError:  # from 3.12, Python starts no thread once it has begun to exit
        return True
    probe.join(_STALL_TIMEOUT)
    if probe.is_alive():
        _stuck[path] = probe
    return not probe.is_alive()


def _ask_the_server(path: str) -> None:
    """A stat may be answered from the kernel's cache, but a statvfs is not."""
    while True:
        with suppress(OSError):
            os.statvfs(path)
            return
        if path == (path := os.path.dirname(path)):
            return
