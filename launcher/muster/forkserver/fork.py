"""Turns a fork of the server into a rank: by repairing what a fork gets wrong, or by exec."""

from __future__ import annotations

import os
import resource
import signal
import sys
from contextlib import suppress

from . import wire
from .rank import Rank, clear_modules, exec_command
from .reports import Reporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .startup import Startup
    from .veil import Veil


class Fork:
    """A new child of the server, with the orders for the rank that it is to be."""

    def __init__(
        self, config: wire.Configure, order: wire.Spawn, fds: list[int], reports: int, startup: Startup
    ) -> None:
        self.config, self.order, self.startup = config, order, startup
        *self.streams, self.stacks = fds
        self.reporter = Reporter(reports, order.slot)

    def become_rank(self, veil: Veil | None) -> Rank:
        config, order = self.config, self.order
        for number, fd in enumerate(self.streams):
            os.dup2(fd, number)
            os.close(fd)
        os.set_inheritable(self.stacks, False)
        resource.setrlimit(resource.RLIMIT_NOFILE, order.open_files)
        for number in config.ignored:
            signal.signal(number, signal.SIG_IGN)
        if order.cpus:
            os.sched_setaffinity(0, order.cpus)
        if config.kind == "program":
            self._exec(order.argv)
        if config.cold or order.wrapper:
            self.exec_cold()
        for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__):
            _reopen(stream)
        clear_modules(self.startup.modules)
        rank = Rank(config.kind, order.argv, self.reporter, self.stacks, config.checks_mpi)
        if veil:
            veil.enter_rank(order.variables, self.reporter, self.exec_cold)
            rank.at_end = veil.probation.end
        else:
            os.environ.update(order.variables)
        if threading := sys.modules.get("threading"):  # a .pth file has imported it
            threading.main_thread()._native_id = threading.get_native_id()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        return rank

    def exec_cold(self) -> NoReturn:
        """Become a new interpreter, which runs the script from its first line."""
        config, reports = self.config, self.reporter.fd
        for fd in (reports, self.stacks):
            os.set_inheritable(fd, True)
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):  # they outlive exec
            signal.setitimer(timer, 0)
        self._exec(exec_command(config.kind, self.order.argv, self.reporter, self.stacks, config.checks_mpi))

    def _exec(self, command: list[str]) -> NoReturn:
        argv = [*self.order.wrapper, *command]
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            os.execvpe(argv[0], argv, self.startup.environ | self.order.variables)
        except OSError as error:
            self.reporter.send(wire.NotStarted(self.order.slot, 126, f"cannot run {argv[0]}: {error.strerror}"))
            os._exit(126)


def _reopen(stream: Any) -> None:
    """A stream remembers whether its file can seek. The object stays, since preloaded log handlers hold it."""
    with suppress(AttributeError, ValueError):  # sitecustomize has taken it apart
        fd = stream.fileno()
        buffer = open(fd, stream.mode + "b", buffering=0 if fd else -1, closefd=False)  # noqa: SIM115
        getattr(buffer, "raw", buffer).name = stream.name
        stream.__init__(buffer, stream.encoding, stream.errors, "\n", stream.line_buffering, stream.write_through)
