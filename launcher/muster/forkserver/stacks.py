"""The handler by which a rank, and each process that multiprocessing starts for it, writes its stack for the agent."""

from __future__ import annotations

import faulthandler
import os
import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Real-time signals queue, and no training script uses them. MPI and profilers take the lowest ones.
STACK_SIGNAL = signal.SIGRTMIN + 11
_IN_CHILD = """import contextlib, faulthandler, os
with contextlib.suppress(OSError):
    faulthandler.register(number, os.open(path, os.O_WRONLY | os.O_APPEND), all_threads=False)"""


def write_stacks_to(fd: int) -> None:
    # Only the interrupted thread: reading the frames of a running one can crash.
    faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(fd)
    _Handler.path = f"/proc/{os.getpid()}/fd/{fd}"


def adapt_spawn(spawn: Any) -> None:
    """A forked child inherits the handler. A spawned one gets it with the first thing that it unpickles."""
    plain = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: plain(name) | {"muster's stacks": _Handler()}


class _Handler:
    path = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_CHILD, {"number": int(STACK_SIGNAL), "path": self.path})
