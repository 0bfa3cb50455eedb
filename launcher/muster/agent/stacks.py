"""Takes the stack of a living rank, by the handler that the fork server gave it, and by py-spy."""

import asyncio
import os
import re
import shutil
import subprocess
from contextlib import suppress

from muster import forkserver
from muster.forkserver.rank import STACK_SIGNAL
from muster.protocol.endings import RankState, Stack
from muster.system.waiting import in_thread

_TIMEOUT = 2.0
_OURS = os.path.dirname(forkserver.__file__)


async def take(host: str, rank: int, pid: int, file: int) -> Stack:
    """`file` is where the rank's handler writes."""
    try:
        with open(f"/proc/{pid}/status") as status_file:
            status = dict(line.split(":", 1) for line in status_file)
    except OSError:
        return Stack(host, rank, RankState.EXITING)
    if status["State"].split()[0] in "Tt":
        return Stack(host, rank, RankState.STOPPED)
    # A program, or a rank that has exec'd, has no handler, and the signal would kill it.
    if not int(status["SigCgt"], 16) >> (STACK_SIGNAL - 1) & 1:
        return Stack(host, rank, RankState.NO_HANDLER, program=status["Name"].strip())
    os.ftruncate(file, os.lseek(file, 0, os.SEEK_SET))
    with suppress(ProcessLookupError):
        os.kill(pid, STACK_SIGNAL)
    text = ""
    for _ in range(int(_TIMEOUT / 0.02)):
        await asyncio.sleep(0.02)
        text, before = read(file), text
        # The outermost frame is the server's, so it marks the end; a very deep stack is cut short of it.
        if "boot.py" in text or (text and text == before and text.endswith("...\n")):
            break
    found = re.findall(r'File "(.*)", line (\S+) in (.*)', text)
    frames = [f"{path}:{line} in {name}" for path, line, name in found if not path.startswith((_OURS, "<frozen run"))]
    return Stack(host, rank, RankState.RUNNING if frames else RankState.UNRESPONSIVE, frames[::-1])


def read(file: int) -> str:
    return os.pread(file, 1 << 16, 0).decode(errors="replace")


def at_crash(file: int) -> str:
    """What faulthandler wrote as the rank died, if it did."""
    _, found, dump = read(file).partition("Fatal Python error")
    lines = (found + dump).partition("\nExtension modules")[0].splitlines()
    return "\n".join(line for line in lines if line and _OURS not in line)[:8000]


async def native(pid: int, path: str | None) -> str:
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
