"""Keeps a rank able to start again unnoticed, for as long as it may have to.

torch and numpy cannot be imported twice in one process. If code that the scan does not understand runs ahead of
their import, only an exec could put a wrong setting right. So the rank execs just before its first outside effect.
"""

from __future__ import annotations

import os
import signal
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .hooks import Hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Audit events that leave nothing behind an exec. Any other is an effect.
_HARMLESS = (
    *("import", "exec", "compile", "marshal.", "object.", "code.", "function.", "array.", "builtins.id", "pickle."),
    *("sys._", "sys.addaudithook", "sys.settrace", "sys.setprofile", "sys.monitoring", "gc.", "cpython."),
    *("os.listdir", "os.scandir", "os.walk", "os.fwalk", "os.putenv", "os.unsetenv", "glob.", "pathlib."),
    *("socket.__new__", "socket.gethostname", "setopencodehook"),
)
# These raise no audit event.
_UNAUDITED = (
    *("read", "readv", "write", "writev", "pwrite", "sendfile", "splice", "lseek", "dup2", "pipe", "mkfifo", "mknod"),
    *("umask", "nice", "setpriority", "sched_setaffinity", "setsid", "setpgid", "setuid", "setgid"),
)
# Housekeeping, which may be repeated: cached bytecode, our own reports, and questions about the machine.
_CHORES = {
    ("_frozen_importlib_external", "set_data"),
    ("importlib._bootstrap_external", "set_data"),
    (f"{__package__}.reports", "send"),
    (f"{__package__}.packed_imports", "_tell"),
    (f"{__package__}.attributes", "refresh"),
    ("_muster_frozen.view", "_append"),
    ("tempfile", "_get_default_tempdir"),
    ("ctypes.util", "find_library"),
    ("platform", "_syscmd_file"),
    ("platform", "from_subprocess"),
}
# Work is not to be thrown away either, so after this many CPU seconds the rank waits no longer.
_MAX_WORK = 20


class Probation:
    """Calls `on_effect`, which does not return, before the process does anything that an exec would repeat."""

    def __init__(self, on_effect: Callable[[str], None]) -> None:
        self._on_effect, self._hooks, self._is_on = on_effect, Hooks(), False

    def begin(self) -> None:
        self._writes = _count_writes()
        for name in _UNAUDITED:
            self._hooks.tap(os, name, partial(self._before, f"calls os.{name}"))
        self._hooks.tap(os, "close", self._before_close)
        self._hooks.tap(time, "sleep", partial(self._before, "waits"))
        stdin: Any = sys.__stdin__
        for name in ("read", "readall", "readinto"):
            self._hooks.tap(stdin.buffer.raw, name, partial(self._before, "reads its stdin"))
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            self._hooks.tap(stream.buffer, "write", self._before_print)
        signal.signal(signal.SIGVTALRM, partial(self._before, f"computes for {_MAX_WORK} s"))
        signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_WORK)
        sys.addaudithook(self._audit)
        self._is_on = True

    def end(self) -> bool:
        """Returns whether the process may still exec. Native code can write, or connect, without a word to Python."""
        if not self._is_on:
            return False
        self._is_on = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        with suppress(ValueError):  # a thread of some native library has called us
            signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
        self._hooks.remove(list(sys.modules.values()))
        return _count_writes() <= self._writes

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_on or event.startswith(_HARMLESS):
            return
        if event == "muster.done":
            self.end()
        elif event == "open":
            path, _, flags = arguments
            if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) or not _can_be_read_again(path):
                if path != os.devnull:
                    self._before(f"opens {path}")
        elif event == "socket.bind" and arguments[1][1:2] == (0,):
            pass  # urllib3 tries any free port, to learn whether there is IPv6
        elif not (event == "ctypes.dlopen" and arguments[0] is None):
            self._before(f"calls {event}")

    def _before_print(self, data: bytes) -> None:
        if data:
            self._before("prints")

    def _before_close(self, fd: int) -> None:
        if fd in (0, 1, 2):
            self._before("closes a standard stream")

    def _before(self, effect: str, *_: Any, **__: Any) -> None:
        if not self._is_on:
            return
        if _is_chore():
            if effect in ("calls os.write", "calls os.rename"):  # each goes with one write
                self._writes += 1
        elif self.end():
            self._on_effect(effect)


def _is_chore() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _CHORES:
            return True
        frame = frame.f_back
    return False


def _can_be_read_again(path: Any) -> bool:
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return True
    is_stdin = path == 0 or str(path) in ("/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
    return (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or str(path) == "/dev/urandom") and not is_stdin


def _count_writes() -> int:
    """This thread's calls of write(2), and the files and sockets that the process has open for writing."""
    count = 0
    with suppress(OSError), open("/proc/thread-self/io") as file:
        count += int(dict(line.split(": ") for line in file)["syscw"])
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.lstat(link := f"/proc/self/fd/{fd}").st_mode & stat.S_IWUSR and os.readlink(link) != os.devnull:
                count += 1
    return count
