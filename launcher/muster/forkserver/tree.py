"""Process trees. Everything is ended by descent, never by name."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Orphaned descendants become our children, so that even a daemon stays in our tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    """Have the kernel send a signal when the parent ends; 0 takes that back."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if number and os.getppid() != parent:
        os._exit(1)


class Process:
    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        self.pid = pid
        # A main thread that has ended reads as a zombie while the other threads run on.
        self.ended = fields[0] == b"Z" and fields[17] == b"1"
        self.parent, self.group, self.session = map(int, fields[1:4])


def descendants(root: int, spare: Callable[[Process], bool] = lambda _: False) -> list[Process]:
    """The living processes under `root`, without those spared and all under them."""
    children: dict[int, list[Process]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # it has just ended
            process = Process(int(name))
            children.setdefault(process.parent, []).append(process)
    found, parents = [], [root]
    while parents:
        for process in children.pop(parents.pop(), ()):
            if not spare(process):
                found.append(process)
                parents.append(process.pid)
    return [process for process in found if not process.ended]


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(spare: Callable[[Process], bool] = lambda _: False, timeout: float = 10) -> None:
    """Go round until none is left, since they may be forking. One stuck in a driver is given up on."""
    deadline = time.monotonic() + timeout
    while (left := descendants(os.getpid(), spare)) and time.monotonic() < deadline:
        send_signal((process.pid for process in left), signal.SIGKILL)
        time.sleep(0.005)


def remove_litter(paths: Iterable[str]) -> None:
    """A path that ends in a slash is a folder, and goes only if it is empty."""
    for path in paths:
        with suppress(OSError):
            (os.rmdir if path.endswith("/") else os.unlink)(path)
