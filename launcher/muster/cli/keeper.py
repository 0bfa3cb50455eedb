"""Runs the command of `muster exec`, so that signals reach its jobs and none of them outlives us.

    muster exec          the process that the user knows; passes its signals to the keeper
    └─ keeper            a subreaper; kills all beneath it if the first is killed
       └─ the command

All are in one process group, so the terminal works as ever. Its Ctrl-C, like scancel's TERM, reaches every process
by itself. The keeper gets such a signal too, and so knows not to send it a second time.
"""

import errno
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from muster.errors import MusterError, say
from muster.forkserver import tree
from muster.system.files import read, which
from muster.words import exit_status

_STOPPING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_FRONT_IS_GONE = signal.SIGRTMAX
_WATCHED = {*_STOPPING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD, _FRONT_IS_GONE}
_SWEEP = 0.2  # a scheduler signals one process after another
_ECHO = 2.0


def run_kept(command: Sequence[str], environ: Mapping[str, str], litter: Sequence[str]) -> int:
    """Returns the command's exit code. `litter` is removed if we are killed."""
    if not (program := which(command[0], environ)):
        if os.path.isfile(command[0]):
            raise MusterError(
                f"{command[0]} is not an executable on PATH. Put its interpreter in front, as in "
                f"`muster exec {'python' if command[0].endswith('.py') else 'bash'} {command[0]}`.",
                code=126,
            )
        raise MusterError(f"there is no command {command[0]}. Check its name, and PATH.", code=127)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    watched: set[int] = {number for number in _WATCHED if signal.getsignal(number) != signal.SIG_IGN}  # as under nohup
    mask, front = signal.pthread_sigmask(signal.SIG_BLOCK, watched), os.getpid()
    if not (keeper := os.fork()):
        code = 126
        try:
            tree.die_with(front, _FRONT_IS_GONE)
            tree.adopt_orphans()
            code = _keep(_spawn(program, command, environ, mask), front, watched, litter)
        except OSError as error:
            say(f"cannot run {command[0]}: {error.strerror}. Check its first line, and its permissions.")
        finally:
            os._exit(code)
    while not (ended := os.waitpid(keeper, os.WNOHANG))[0]:
        if (number := signal.sigwait(watched)) != signal.SIGCHLD:
            time.sleep(_SWEEP)
            os.kill(keeper, number)
    return exit_status(os.waitstatus_to_exitcode(ended[1]))


def _spawn(program: str, command: Sequence[str], environ: Mapping[str, str], mask: set[int]) -> int:
    def spawn(path: str, argv: Sequence[str]) -> int:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        return os.posix_spawn(path, list(argv), environ, setsigmask=mask, setsigdef=ignored_by_python)

    try:
        return spawn(program, command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return spawn("/bin/sh", ["sh", program, *command[1:]])  # as a shell runs a script without a #! line


def _keep(child: int, front: int, watched: set[int], litter: Sequence[str]) -> int:
    heard: dict[int, float] = {}
    code, is_stopping = None, False
    while True:
        received = signal.sigtimedwait(watched, 0.1) if code is not None else signal.sigwaitinfo(watched)
        number = received.si_signo if received else signal.SIGCHLD
        if number == _FRONT_IS_GONE:
            tree.kill_descendants()
            tree.remove_litter(litter)
            return 1
        if received and number != signal.SIGCHLD:
            is_stopping |= number in _STOPPING
            if received.si_pid != front:
                heard[number] = time.monotonic()
            elif time.monotonic() - heard.pop(number, -_ECHO) >= _ECHO:
                # A shell passes none on. Left alone, it would end at TERM and leave its job, and sit out an INT.
                tree.send_signal(_in_our_group() if number in _STOPPING or code is not None else [child], number)
        if (status := _reap(child)) is not None:
            code = os.waitstatus_to_exitcode(status)
            if code < 0 and not is_stopping:  # it was killed in the middle of its work
                is_stopping = True
                tree.send_signal(_in_our_group(), signal.SIGTERM)
        if code is not None and not (is_stopping and any(map(_is_muster, _in_our_group()))):
            return exit_status(code)


def _reap(child: int) -> int | None:
    """Reaps orphans too. Returns the child's status, if it has just ended."""
    found = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            found = ended[1] if ended[0] == child else found
    return found


def _in_our_group() -> list[int]:
    """What a terminal would signal. Ranks are not among them: each job stops its own."""
    return [process.pid for process in tree.descendants(os.getpid()) if process.group == os.getpgrp()]


def _is_muster(pid: int) -> bool:
    """A job is waited for, since its ranks may be writing a checkpoint. It ends within its grace."""
    words = read(f"/proc/{pid}/cmdline").split("\0")[:3]
    return any("muster.cli" in word or os.path.basename(word) == "muster" for word in words)
