"""Process trees. Everything is ended by descent, never by name."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PF_EXITING = 0x4

# Children of this process that are none of the job's ranks, such as an extension's builder.
bystanders: set[int] = set()


@cache
def _prctl() -> Callable[[int, int], int]:
    """The commands that only read the tree need not load ctypes."""
    import ctypes

    function = ctypes.CDLL(None).prctl
    function.argtypes = [ctypes.c_int, ctypes.c_ulong]
    return function


def adopt_orphans() -> None:
    """Orphaned descendants become our children, so that even a daemon stays in our tree."""
    _prctl()(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    """Have the kernel send a signal when the parent ends; 0 takes that back."""
    _prctl()(_PR_SET_PDEATHSIG, number)
    if number and os.getppid() != parent:
        os._exit(1)


class Process:
    """What the kernel says of a process. Raises OSError if there is none."""

    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/stat", "rb") as file:
            if not (fields := file.read().rpartition(b")")[2].split()):
                raise ProcessLookupError(pid)
        self.pid = pid
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.started = int(fields[19])  # in ticks since boot
        # A main thread that has ended reads as a zombie while the other threads run on.
        self.ended = fields[0] == b"Z" and fields[17] == b"1"
        self.is_stuck = fields[0] == b"D"  # in a driver or on a disk, where no signal reaches it
        # Known as soon as it begins to exit. With a CUDA context, it may be seconds more until it can be reaped.
        self.exit_status = int(fields[49]) if int(fields[6]) & _PF_EXITING else None


def processes() -> list[Process]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has just ended
            found.append(Process(int(name)))
    return found


def descendants(root: int, spare: Callable[[Process], bool] = lambda _: False) -> list[Process]:
    """The living processes under `root`, without those spared and all under them."""
    children: dict[int, list[Process]] = {}
    for process in processes():
        children.setdefault(process.parent, []).append(process)
    found, parents = [], [root]
    while parents:
        for process in children.pop(parents.pop(), ()):
            if not spare(process):
                found.append(process)
                parents.append(process.pid)
    return [process for process in found if not process.ended]


def beneath_wrapper(pid: int, word: str) -> int:
    """The process that a wrapper runs, known by a word of its command, which the wrapper's longer one has too."""
    lengths = {}
    for each in [pid, *(process.pid for process in descendants(pid))]:
        with suppress(OSError), open(f"/proc/{each}/cmdline", "rb") as file:
            if os.fsencode(word) in (command := file.read().split(b"\0")):
                lengths[each] = len(command)
    return min(lengths, key=lengths.__getitem__, default=pid)


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_all(find: Callable[[], Iterable[int]], timeout: float = 10) -> list[int]:
    """Go round until `find` finds none, since they may be forking. Returns those that outlast the timeout."""
    deadline = time.monotonic() + timeout
    while (left := list(find())) and time.monotonic() < deadline:
        send_signal(left, signal.SIGKILL)
        time.sleep(0.005)
    return left


def kill_descendants(spare: Callable[[Process], bool] = lambda _: False) -> None:
    kill_all(lambda: (process.pid for process in descendants(os.getpid(), spare)))


def kill_session(session: int) -> None:
    """All of it but ourselves. ninja, for one, gives each compiler a process group of its own."""

    def members() -> list[int]:
        found = [each for each in processes() if each.session == session and each.pid != os.getpid()]
        send_signal((each.pid for each in found if each.is_stuck), signal.SIGKILL)  # they die if they ever wake
        return [each.pid for each in found if not (each.ended or each.is_stuck)]

    kill_all(members)


def remove_litter(paths: Iterable[str]) -> None:
    """A path that ends in a slash is a folder, and goes only if it is empty."""
    for path in paths:
        with suppress(OSError):
            (os.rmdir if path.endswith("/") else os.unlink)(path)
