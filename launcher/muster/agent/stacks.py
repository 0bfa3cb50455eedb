"""Finds out where ranks are: by the handler that the fork server gave them, by their inspectors, and by py-spy."""

import asyncio
import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from muster.agent.inspection import calls_in, oldest_wait
from muster.agent.rank_process import RankProcess
from muster.control.frames import OURS, frames_in
from muster.forkserver import tree, wire
from muster.forkserver.stacks import STACK_SIGNAL
from muster.protocol.endings import RankState, Stack
from muster.system.waiting import in_thread

_TIMEOUT = 2.0
_LONG_WAIT = 1.0  # a collective that is younger may only be under way, while the rank does something else
_MAX_NATIVE_STACKS = 8
_MAX_WORKER_STACKS = 2


async def of_rank(host: str, process: RankProcess, for_diagnosis: bool) -> Stack:
    inspection = process.inspection
    stack, answer = await asyncio.gather(
        _of_process(host, process), inspection.ask(wire.DIAGNOSIS if for_diagnosis else wire.CALLS)
    )
    if for_diagnosis:
        stack.exception = answer.exception if answer else ""
        stack.calls = calls_in(answer or (inspection.last_word if process.failure else None))
    name, seconds = oldest_wait(calls_in(answer))
    if stack.state is RankState.RUNNING and seconds > _LONG_WAIT:
        stack.waits_in = name
    return stack


async def add_native(stacks: Sequence[Stack], processes: Sequence[RankProcess], path: str | None) -> None:
    async def add(stack: Stack, pid: int) -> None:
        stack.native = await _native(pid, path)

    examples: dict[tuple[str, ...], tuple[Stack, int]] = {}
    for stack, process in zip(stacks, processes, strict=True):
        if stack.frames and (pid := process.own_pid()):
            examples.setdefault(tuple(stack.frames), (stack, pid))
    await asyncio.gather(*(add(*pair) for pair in [*examples.values()][:_MAX_NATIVE_STACKS]))


async def _of_process(host: str, process: RankProcess) -> Stack:
    stack = Stack(host, process.rank, RankState.NOT_STARTED)
    if process.code is not None:
        stack.state, stack.code = RankState.EXITED, process.code
    elif process.in_mpi_finalize:
        stack.state = RankState.IN_MPI_FINALIZE
    elif process.outputs and (pid := process.own_pid()):
        file = os.dup(process.stack_file)  # the attempt may end meanwhile
        try:
            stack.state, stack.program = _state(pid)
            if stack.state is RankState.RUNNING:
                stack.frames = await _frames(pid, file)
                stack.state = RankState.RUNNING if stack.frames else RankState.UNRESPONSIVE
            if any("/dataloader.py:" in frame and frame.endswith("_get_data") for frame in stack.frames):
                stack.workers = await _busy_workers(pid, file)
        finally:
            os.close(file)
    return stack


def _state(pid: int) -> tuple[RankState, str]:
    """And the program's name, if it cannot be asked."""
    try:
        with open(f"/proc/{pid}/status") as status_file:
            status = dict(line.split(":", 1) for line in status_file)
    except OSError:
        return RankState.EXITING, ""
    if (letter := status["State"].split()[0]) in "TtZ":
        return RankState.EXITING if letter == "Z" else RankState.STOPPED, ""
    # A program, or a rank that has exec'd, has no handler, and the signal would kill it.
    if not int(status["SigCgt"], 16) >> (STACK_SIGNAL - 1) & 1:
        return RankState.NO_HANDLER, status["Name"].strip()
    return RankState.RUNNING, ""


async def _frames(pid: int, file: int, timeout: float = _TIMEOUT) -> list[str]:
    """`file` is where the process's handler writes."""
    os.ftruncate(file, os.lseek(file, 0, os.SEEK_SET))
    tree.send_signal([pid], STACK_SIGNAL)
    text = ""
    for _ in range(int(timeout / 0.02)):
        await asyncio.sleep(0.02)
        text, before = read(file), text
        # The outermost frame is the server's, so it marks the end; a very deep stack is cut short of it.
        if "boot.py" in text or (text and text == before and text.endswith(("...\n", "<module>\n"))):
            break
    return frames_in(text)[::-1]


async def _busy_workers(rank: int, file: int) -> list[list[str]]:
    """They have the rank's handler and its file, so they are asked one by one."""
    busy: list[list[str]] = []
    deadline = time.monotonic() + _TIMEOUT / 2
    for child in tree.descendants(rank):
        if len(busy) < _MAX_WORKER_STACKS and time.monotonic() < deadline and _state(child.pid)[0] is RankState.RUNNING:
            frames = await _frames(child.pid, file, _TIMEOUT / 4)
            own = frames[
                next((at for at, frame in enumerate(frames) if frame.endswith(" _worker_loop")), len(frames)) :
            ]
            if own and not any("multiprocessing/queues.py" in frame for frame in own[1:2]) and own not in busy:
                busy.append(own)
    return busy


def read(file: int) -> str:
    return os.pread(file, 1 << 17, 0).decode(errors="replace")


def at_crash(file: int) -> str:
    """What faulthandler wrote as the rank died, if it did."""
    _, found, dump = read(file).partition("Fatal Python error")
    lines = (found + dump).partition("\nExtension modules")[0].splitlines()
    return "\n".join(line for line in lines if line and OURS not in line)[:8000]


async def _native(pid: int, path: str | None) -> str:
    """The frames beneath the innermost Python one. py-spy needs ptrace, so this may well be empty."""
    if not (spy := shutil.which("py-spy", path=path)):
        return ""

    def dump() -> str:
        with suppress(OSError, subprocess.SubprocessError):
            command = [spy, "dump", "--native", "--pid", str(pid)]
            return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=8).stdout
        return ""

    main_thread = (await in_thread(dump)).partition("\nThread ")[2].partition("\nThread ")[0]
    beneath = re.split(r"^.*\.py:\d+\)$", main_thread.partition("\n")[2], maxsplit=1, flags=re.MULTILINE)[0]
    return "\n".join(line.strip()[:200] for line in reversed(beneath.splitlines()[:30]) if line.strip())
