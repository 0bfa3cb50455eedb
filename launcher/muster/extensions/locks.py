"""torch's `lock` files. Before 2.14 they are batons: waiters poll for ever, so a killed builder hangs later runs."""

import contextlib
import fcntl
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Mapping

from muster.extensions.folders import is_shared, walk
from muster.system.files import listing
from muster.system.folders import answers, user_cache


def torch_roots(environ: Mapping[str, str], cwd: str) -> list[str]:
    """The folders in which torch builds when left to itself."""
    if own := environ.get("TORCH_EXTENSIONS_DIR"):
        return [os.path.abspath(os.path.join(cwd, own))]
    cache = user_cache(environ)
    return listing(f"{cache}/torch_extensions") if answers(cache) else []


def builds_in_tree(roots: list[str]) -> list[str]:
    """Build folders among a project's sources, as Megatron's fused_kernels/build."""
    paths = walk(roots, skip=("__pycache__", "site-packages", "node_modules"), limit=5000)
    return [os.path.dirname(path) for path in paths if path.endswith("/build.ninja")]


def locked(folders: list[str]) -> list[str]:
    return [folder for folder in folders if os.path.isfile(f"{folder}/lock")]


def is_live(folder: str) -> bool:
    try:
        with open(f"{folder}/lock", "rb") as file:
            return not is_shared(folder) and _open_elsewhere(file.fileno())
    except OSError:
        return False


def is_busy(folder: str) -> bool:
    """A baton is executable, and counts while it is there. A kernel lock's file counts while it is open."""
    return os.access(f"{folder}/lock", os.X_OK) or is_live(folder)


def clear_stale(folders: list[str], say: Callable[[str], None], warn: Callable[[str], None] | None = None) -> None:
    """`warn` is told of the locks that may be stale, but cannot be shown to be."""
    for folder in locked(folders):
        with take_over(folder) as taken:
            if taken:
                say(f"cleared the lock that a killed build of {os.path.basename(folder)} left")
        if warn and not is_live(folder) and locked([folder]):
            why = "is on a shared file system" if is_shared(folder) else "cannot be examined"
            warn(
                f"{folder}/lock {why}, so it may or may not be held. Ranks that load this extension will "
                f"wait for it.\n  If no job is building it, run: rm {shlex.quote(folder)}/lock"
            )


@contextlib.contextmanager
def take_over(folder: str) -> Iterator[bool]:
    """Holds a folder's lock if its owner is dead, and removes it if the block ends well."""
    lock = f"{folder}/lock"
    with contextlib.ExitStack() as stack:
        try:
            taken = not is_shared(folder) and _abandoned(lock, stack)
            if taken and os.access(lock, os.X_OK):  # torch's mode; any other file says nothing of a build
                _remove_unfinished(folder, since=os.stat(lock).st_mtime_ns)
        except OSError:  # it is gone, someone else's, or being taken over by another agent
            taken = False
        yield taken
        if taken:
            with contextlib.suppress(OSError):  # the user was quicker, or the folder is read-only
                os.unlink(lock)


def _abandoned(lock: str, stack: contextlib.ExitStack) -> bool:
    guard = os.open(os.path.dirname(lock), os.O_RDONLY)
    stack.callback(os.close, guard)
    fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
    file = os.open(lock, os.O_RDONLY)
    stack.callback(os.close, file)
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # later torch holds a kernel lock instead
    if os.fstat(file).st_size or _open_elsewhere(file):
        return False
    time.sleep(0.05)  # an owner closes its lock an instant before it removes it
    return os.fstat(file).st_nlink > 0 and not _open_elsewhere(file)


def _open_elsewhere(file: int) -> bool:
    """An owner keeps its lock open, and the kernel grants a write lease only if no one else has.

    Unlike a search of /proc, this sees owners in other containers too.
    """
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease would otherwise kill us with SIGIO
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return True
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _remove_unfinished(folder: str, since: int) -> None:
    """What the dead builder wrote may be cut short, and ninja would take it for done."""
    for path in listing(folder):
        if path.endswith((".o", ".so")) and os.stat(path).st_mtime_ns > since:
            os.unlink(path)
