"""Runs ssh, pdsh, srun or mpirun on the driver's machine."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Mapping

from muster.errors import MusterError
from muster.forkserver import tree
from muster.system.pipes import Reader, Valve
from muster.system.waiting import in_thread


async def open_pipe(fd: int) -> asyncio.WriteTransport:
    file = open(fd, "wb", buffering=0)  # noqa: SIM115
    transport, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, file)
    return transport


async def run(
    command: list[str],
    stdin: int,
    on_stdout: Callable[[bytes], None],
    on_stderr: Callable[[bytes], None],
    valve: Valve,
    env: Mapping[str, str] | None = None,
) -> int:
    """Closes `stdin`. The command gets a session of its own, since srun and mpirun answer a signal with KILL."""
    (out, their_out), (err, their_err), driver = os.pipe(), os.pipe(), os.getpid()
    readers = [Reader(out, on_stdout, valve), Reader(err, on_stderr, valve)]
    try:
        process = subprocess.Popen(
            command,
            stdin=stdin,
            stdout=their_out,
            stderr=their_err,
            env=env,
            start_new_session=True,
            preexec_fn=lambda: _tie_to(driver),
        )
    except OSError as error:
        raise MusterError(f"cannot run {command[0]}: {error.strerror}. Install it, or use another --backend.") from None
    finally:
        for fd in (stdin, their_out, their_err):
            os.close(fd)
    ended = in_thread(process.wait)
    try:
        return await asyncio.shield(ended)
    finally:
        if not ended.done():
            family = [each.pid for each in tree.descendants(process.pid)]
            tree.send_signal([process.pid], signal.SIGTERM)
            tree.send_signal([process.pid], signal.SIGCONT)
            await asyncio.wait([ended], timeout=3)
            process.kill()
            tree.send_signal(family, signal.SIGKILL)
        for reader in readers:
            reader.close()


def _tie_to(driver: int) -> None:
    tree.die_with(driver, signal.SIGTERM)
    # Slurm's warning of the time limit is for the ranks. ssh would die of it, and srun would repeat it.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
