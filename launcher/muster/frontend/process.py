"""Runs ssh, pdsh, srun or mpirun on the driver's machine."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from muster.errors import MusterError
from muster.forkserver import tree
from muster.protocol.signals import PASSED_ON
from muster.system import debug
from muster.system.pipes import Reader, Valve
from muster.system.waiting import in_thread

_WATCHDOG = os.path.join(os.path.dirname(__file__), "watchdog.py")
_TERM_TIMEOUT = 3


async def open_pipe(fd: int) -> asyncio.WriteTransport:
    file = open(fd, "wb", buffering=0)  # noqa: SIM115
    transport, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, file)
    return transport


class Processes:
    """The transports of one driver. None outlives it, even if it is killed: watchdog.py sees to that."""

    def __init__(self, valve: Valve) -> None:
        self._valve = valve
        self._watchdog: subprocess.Popen[bytes] | None = None

    async def run(
        self,
        command: list[str],
        stdin: int,
        receive: Callable[[int, bytes], None],
        env: Mapping[str, str] | None = None,
    ) -> int:
        """Closes `stdin`. `receive` gets a stream's number and its data."""
        debug.log("running", command[0])
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        readers = [Reader(out, partial(receive, 1), self._valve), Reader(err, partial(receive, 2), self._valve)]
        try:
            # In a session of its own, since srun and mpirun answer a signal with KILL.
            with _ignoring_warnings():
                process = subprocess.Popen(
                    command, stdin=stdin, stdout=their_out, stderr=their_err, env=env, start_new_session=True
                )
        except OSError as error:
            raise MusterError(
                f"cannot run {command[0]}: {error.strerror}. Install it, or use another --backend."
            ) from None
        finally:
            for fd in (stdin, their_out, their_err):
                os.close(fd)
        ended = in_thread(process.wait)
        try:
            self._tell_watchdog(process.pid)
            return await asyncio.shield(ended)
        finally:
            if not ended.done():
                family = [each.pid for each in tree.descendants(process.pid)]
                tree.send_signal([process.pid], signal.SIGTERM)
                tree.send_signal([process.pid], signal.SIGCONT)
                await asyncio.wait([ended], timeout=_TERM_TIMEOUT)
                process.kill()
                tree.send_signal(family, signal.SIGKILL)
            self._tell_watchdog(-process.pid)
            for reader in readers:
                reader.close()

    def close(self) -> None:
        if watchdog := self._watchdog:
            with watchdog:
                watchdog.kill()

    def _tell_watchdog(self, signed_pid: int) -> None:
        if not self._watchdog:
            command, nowhere = [sys.executable, "-I", "-S", _WATCHDOG], subprocess.DEVNULL
            with _ignoring_warnings():
                self._watchdog = subprocess.Popen(
                    command, bufsize=0, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
                )
            assert self._watchdog.stdin
            os.set_blocking(self._watchdog.stdin.fileno(), False)
        assert self._watchdog.stdin
        with suppress(OSError):  # without it, a transport still ends when its agents miss us
            self._watchdog.stdin.write(b"%d\n" % signed_pid)


@contextmanager
def _ignoring_warnings() -> Iterator[None]:
    """A child keeps ignoring these. Slurm's warning of the time limit is for the ranks, and ssh would die of it."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in PASSED_ON}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
            signal.siginterrupt(number, False)  # as asyncio had it
