"""Answers the agent's questions about a rank, from a thread, since the main one may be blocked in a collective.

The thread starts with the rank's first process group or debugger. Unasked, it only waits.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import signal
import socket
import sys
import time
from _queue import SimpleQueue
from contextlib import suppress

from . import flight_recorder, wire
from .flight_recorder import FlightRecorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .reports import Reporter


def adapt_c10d(c10d: Any) -> None:
    """Both functions are called by init_process_group: the one before it meets the other ranks, the other after."""
    if not (hasattr(c10d, "_update_default_pg") and hasattr(c10d, "rendezvous")):
        return
    meet, update = c10d.rendezvous, c10d._update_default_pg

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **named: Any) -> Any:
        if inspector := Inspector.of_rank:
            size = str(world_size) if world_size > 0 else os.environ.get("WORLD_SIZE", "")
            inspector.reporter.send(wire.Meeting(inspector.reporter.slot, size))
        return meet(url, rank, world_size, **named)

    def _update_default_pg(group: Any) -> None:
        update(group)
        if group is not None and (inspector := Inspector.of_rank) and inspector.listen():
            inspector.recorder = FlightRecorder(c10d)

    c10d.rendezvous, c10d._update_default_pg = rendezvous, _update_default_pg


class Inspector:
    of_rank: Inspector | None = None  # this process's, if it is a rank

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.recorder: FlightRecorder | None = None
        self.typed: SimpleQueue[str | None] = SimpleQueue()  # for the debugger
        self._is_listening = False
        self._answering = _thread.allocate_lock()

    def listen(self) -> bool:
        """Whether the agent can reach us."""
        if not self._is_listening and self.reporter.is_connected():
            self._is_listening = True
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.settimeout(None)
            with theirs:
                self.reporter.send(wire.Listening(self.reporter.slot, -1), theirs.fileno())
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # none is for that thread
            _thread.start_new_thread(self._serve, (ours,))  # which `threading` then neither lists nor waits for
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            # Python would end the thread in the middle of torch's code, and that aborts the process.
            atexit.register(self._answering.acquire, timeout=1)
        return self._is_listening and self.reporter.is_connected()

    def hand_over(self) -> None:
        """The rank fails, and may be gone before it is asked."""
        if self.recorder and self.reporter.is_connected():
            self._answer(wire.Inspect(wire.DIAGNOSIS), is_last=True)

    def _serve(self, link: socket.socket) -> None:
        with suppress(OSError), link:
            while data := link.recv(wire.MAX_REPORT):
                match wire.unpack(data):
                    case wire.Typed(line):
                        self.typed.put(line)
                    case wire.Inspect() as question:
                        self._answer(question)

    def _answer(self, question: wire.Inspect, is_last: bool = False) -> None:
        answer = wire.Inspected(self.reporter.slot, question.depth, 0, False, {}, None, False, "", 0.0)
        start = time.thread_time()
        with self._answering, suppress(Exception):  # a recorder of another shape leaves the answer empty
            if question.depth == wire.DIAGNOSIS and not is_last:
                answer.exception = self._exception()
            if recorder := self.recorder:
                answer.done, answer.has_groups = recorder.count(), recorder.has_groups()
                groups = recorder.entries(question.depth == wire.DIAGNOSIS) if question.depth >= wire.CALLS else {}
                answer.calls = flight_recorder.calls(groups)
                answer.is_doomed = flight_recorder.is_overdue(groups) and _aborts_on_timeout()
                if question.depth in (wire.TIMING, wire.PACE):
                    answer.waited = recorder.waited(groups)
        answer.cost = time.thread_time() - start
        self.reporter.send(answer)

    def _exception(self) -> str:
        """One that has not ended the rank: it is passing through a `finally`, or a thread or a future holds it."""
        traceback = sys.modules.get("traceback")
        handled: list[Any] = [each[1] if type(each) is tuple else each for each in sys._current_exceptions().values()]
        kept = (each for each in reversed(gc.get_objects()) if issubclass(type(each), Exception))
        for error in (*handled, *kept):
            if traceback and issubclass(type(error), Exception) and not isinstance(error, ImportError):
                paths = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
                if any("/lib/python" not in path and not path.startswith("<") for path in paths):  # the user's code
                    return "".join(traceback.format_exception(error))[-4000:]
        return ""


def _aborts_on_timeout() -> bool:
    """With 0 or 2, NCCL's watchdog leaves the process to the script."""
    return os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3")
