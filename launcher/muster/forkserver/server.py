"""The server's loop. One thread; EOF from the agent means that it is gone and all must die.

agent -> server   configure, spawn, signal, stop, kill
server -> agent   scanned, ready or refused, started, exited, empty
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from . import tree, wire
from .rank import Rank, first_path_entry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .veil import Veil

# A daemon that a rank left has this long between TERM and KILL. The rank's own children have the grace.
DAEMON_GRACE = 0.5
# A signal that the server got this recently was sent to every process, as scancel does.
ECHO = 2.0
# As from a terminal, these go to the rank's whole group. TERM does not: it would end the DataLoader
# workers of a rank that is still writing its checkpoint.
GROUP_SIGNALS = {signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGSTOP, signal.SIGCONT}


def serve(fd: int, modules_at_start: set[str]) -> Rank:
    """Returns only in a newly forked rank."""
    link = socket.socket(fileno=fd)
    link.set_inheritable(False)
    server = None
    try:
        (_, settings), (reports,) = wire.receive(link)
        os.set_inheritable(reports, False)
        server = Server(link, reports, settings)
        server.prepare(modules_at_start)
        return server.loop()
    except (EOFError, ConnectionError):
        tree.kill_descendants()
        tree.remove_litter(server.litter if server else ())
        os._exit(0)  # the exit handlers of what was preloaded are the ranks' to run


class Server:
    def __init__(self, link: socket.socket, reports: int, settings: dict[str, Any]) -> None:
        self.link, self.reports, self.settings = link, reports, settings
        self.veil: Veil | None = None
        self.ranks: dict[int, int] = {}  # local rank by pid, until reaped
        self.sessions: set[int] = set()  # of this attempt's ranks, living or not
        self.warned: set[int] = set()  # groups that have had the stop signal
        self.litter: list[str] = []
        self.heard: dict[int, float] = {}
        self.stopping = False
        self.swept_at: float | None = None

    def prepare(self, modules_at_start: set[str]) -> None:
        settings = self.settings
        signal.pthread_sigmask(signal.SIG_SETMASK, settings["signals"])
        tree.adopt_orphans()
        if settings["kind"] == "program":
            wire.send(self.link, "scanned", [], {})
            wire.send(self.link, "ready", [])
            return
        from .scan import Scan

        path = first_path_entry(settings["kind"], settings["target"]) + sys.path
        scan = Scan(path, settings["refused"]).read(settings["kind"], settings["target"], settings["preload"])
        wire.send(self.link, "scanned", sorted(scan.imports), scan.files)
        settings["checks_mpi"] &= scan.uses_mpi or settings["task_per_rank"]
        steps = scan.steps if scan.preloads and not settings["cold"] else []
        if steps:
            from .preload import PreloadRejected, preload
        # What we imported for ourselves must not stand in for a module of the user's with the same name.
        for name in set(sys.modules) - modules_at_start:
            if scan.shadows(name.partition(".")[0]):
                del sys.modules[name]
        sys.path[:] = path
        gc.disable()  # imports make many objects and little garbage; collecting takes a seventh of their time
        if steps:
            try:
                self.veil = preload(steps, scan.places, settings["late"])
            except PreloadRejected as refusal:
                wire.send(self.link, "refused", *refusal.args)
                raise EOFError from None
        # The collector would otherwise touch, and so copy, every page in every rank.
        gc.freeze()
        gc.enable()
        wire.send(self.link, "ready", scan.preloads if steps else [])

    def loop(self) -> Rank:
        tree.die_with(0, 0)  # from here on we outlive the agent, to end the ranks
        wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        handlers = {
            number: signal.signal(number, lambda number, _: self.heard.update({number: time.monotonic()}))
            for number in {signal.SIGCHLD, *self.settings["signals"]}
        }
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        poller = select.poll()
        poller.register(self.link, select.POLLIN)
        poller.register(wakeups, select.POLLIN)
        while True:
            for fd, _ in poller.poll(None if self.swept_at is None else 50):
                if fd == wakeups:
                    os.read(wakeups, 4096)
                    continue
                (verb, *arguments), fds = wire.receive(self.link)
                if verb != "spawn":
                    getattr(self, verb)(*arguments)
                elif rank := self.spawn(arguments[0], fds):
                    signal.set_wakeup_fd(-1)
                    for number, handler in handlers.items():
                        signal.signal(number, handler or signal.SIG_DFL)
                    os.close(wakeups)
                    os.close(waker)
                    self.link.close()
                    return rank
            self.reap()

    def spawn(self, order: dict[str, Any], fds: list[int]) -> Rank | None:
        server = os.getpid()
        self.litter += order["litter"]
        # The rank unblocks signals once it has its own handlers.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        try:
            pid = os.fork()
        except OSError as error:
            wire.send(self.link, "unstarted", order["local"], error.strerror)
        else:
            if pid == 0:
                os.setsid()
                tree.die_with(server)
                return Rank({**self.settings, **order}, fds, self.reports, self.veil)
            self.ranks[pid] = order["local"]
            self.sessions.add(pid)
            wire.send(self.link, "started", order["local"], pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for fd in fds:
            os.close(fd)
        return None

    def signal(self, number: int, from_outside: bool, spare: list[int], to_groups: bool = False) -> None:
        if from_outside and time.monotonic() - self.heard.pop(number, -ECHO) < ECHO:
            self.warned |= self.sessions if self.stopping else set()
            return
        for pid in [pid for pid, local in self.ranks.items() if local not in spare]:
            if to_groups or number in GROUP_SIGNALS:
                with suppress(ProcessLookupError):  # else it is so new that it has no group yet
                    os.killpg(pid, number)
                    self.warned |= {pid} if to_groups else set()
                    continue
            tree.send_signal([pid], number)

    def stop(self, number: int, from_outside: bool, spare: list[int]) -> None:
        self.stopping = True
        # A program is most often a shell script, and the process that matters is its child.
        self.signal(number, from_outside, spare, to_groups=self.settings["kind"] == "program")

    def kill(self) -> None:
        self.stopping = True
        tree.kill_descendants()

    def reap(self) -> None:
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if pid in self.ranks:
                    code = os.waitstatus_to_exitcode(status)
                    cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
                    wire.send(self.link, "exited", self.ranks.pop(pid), code, cpu, peak)
        except ChildProcessError:
            if self.stopping:
                tree.remove_litter(self.litter)
                self.stopping, self.swept_at = False, None
                self.sessions, self.warned, self.litter = set(), set(), []
                wire.send(self.link, "empty")
        else:
            if self.stopping and not self.ranks:
                self.sweep()

    def sweep(self) -> None:
        """End what the ranks left behind."""
        left = tree.descendants(os.getpid())
        if self.swept_at is None:
            self.swept_at = time.monotonic()
            tree.send_signal((each.pid for each in left if each.group not in self.warned), signal.SIGTERM)
        elif time.monotonic() - self.swept_at > DAEMON_GRACE:
            if not any(each.session in self.sessions for each in left):
                self.kill()
