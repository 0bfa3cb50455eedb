"""Keeps DataLoader workers alive under a rank that is saving.

A scheduler signals every process of a job. A worker dies of any TERM but its parent's, and the rank then raises,
in the middle of its checkpoint. So a worker takes no notice of such signals. torch's handler of TERM moves to a
signal of ours, which goes along with each TERM that the rank sends.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum in each Python that a program starts
import os

from .hooks import Tap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_END = _signal.SIGRTMIN + 12  # next to the one that asks for a stack
_SPARED = (_signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2)
# Runs first in multiprocessing's own fork server. Its children start with the handlers that they would have had.
_PROLOGUE = f"""import os, signal
old = {{number: signal.signal(number, lambda *_: None) for number in {_SPARED}}}
old[{_END}] = signal.signal({_END}, lambda *_: os._exit(0))
os.register_at_fork(after_in_child=lambda: [signal.signal(*old.popitem()) for _ in range(len(old))])"""


def adapt(signal_handling: Any) -> None:
    if not (plain := getattr(signal_handling, "_set_worker_signal_handlers", None)):
        return

    def _set_worker_signal_handlers() -> None:
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _SPARED)
        plain()
        _move_handler()
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    signal_handling._set_worker_signal_handlers = _set_worker_signal_handlers
    os.kill = Tap(os.kill, _before_kill)


def adapt_forkserver(util: Any) -> None:
    """From Python 3.14, workers come from multiprocessing's fork server, and end when that does."""
    plain = util.spawnv_passfds

    def spawnv_passfds(path: Any, args: list[Any], passfds: Any) -> Any:
        main = "from multiprocessing.forkserver import main"
        args = [f"exec({_PROLOGUE!r}, {{}}); {word}" if main in str(word) else word for word in args]
        return plain(path, args, passfds)

    util.spawnv_passfds = spawnv_passfds


def end(pid: int) -> None:
    """Do what TERM would have done, if this is a worker."""
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            caught = next(int(line.split()[1], 16) for line in status if line.startswith(b"SigCgt:"))
        if caught >> (_END - 1) & 1:
            os.kill(pid, _END)
    except (OSError, StopIteration):
        pass


def _before_kill(pid: int, number: int) -> None:
    if number == _signal.SIGTERM:
        end(pid)


def _move_handler() -> None:
    ctypes = __import__("ctypes")
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)  # room for any platform's
    if sigaction(_signal.SIGTERM, None, action) or sigaction(_END, action, None):
        return
    # With a handler that does nothing. To ignore them would be passed on to the programs that the worker runs.
    spared = [number for number in _SPARED if number == _signal.SIGTERM or _signal.getsignal(number) != _signal.SIG_IGN]
    for number in spared:
        _signal.signal(number, _do_nothing)
        _signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=_restore_term)


def _do_nothing(number: int, frame: object) -> None:
    pass


def _restore_term() -> None:
    """A worker's own child is no worker."""
    if _signal.getsignal(_signal.SIGTERM) is _do_nothing:
        _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
