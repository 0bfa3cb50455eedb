"""The server's loop. One thread; EOF from the agent means that it is gone and all must die."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from . import torch_build, tree, wire, workers
from .fork import Fork
from .rank import BOOT, Rank, adapt, clear_modules, first_path_entry
from .startup import Startup, preloaded_libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .scan import Scan
    from .veil import Veil

# A daemon that a rank left has this long between TERM and KILL. The rank's own children have the grace.
DAEMON_GRACE = 0.5
# A signal that the server got this recently was sent to every process, as scancel does.
ECHO = 2.0
# As from a terminal, these go to the rank's whole group. TERM does not: it would end the DataLoader
# workers of a rank that is still writing its checkpoint.
GROUP_SIGNALS = {signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGSTOP, signal.SIGCONT}
# What a second scan finds: the steps of the first; the same with no promise, so that ranks check all; or others.
_SAME, _UNSURE, _OTHER = range(3)


def serve(fd: int, agent: int, startup: Startup) -> Rank:
    """Returns only in a newly forked rank."""
    tree.die_with(agent)
    link = socket.socket(fileno=fd)
    link.set_inheritable(False)
    server = None
    try:
        config, (reports,) = wire.receive(link)
        assert isinstance(config, wire.Configure)
        os.set_inheritable(reports, False)
        server = Server(link, reports, config, startup)
        server.prepare()
        fork = server.loop()
    except (EOFError, ConnectionError):
        tree.kill_descendants()
        tree.remove_litter(server.litter if server else ())
        os._exit(0)  # the exit handlers of what was preloaded are the ranks' to run
    return fork.become_rank(server.veil)


class Server:
    """Holds the preloaded imports, and is the parent of one node's ranks: it forks, signals and reaps them."""

    def __init__(self, link: socket.socket, reports: int, config: wire.Configure, startup: Startup) -> None:
        self.link, self.reports, self.config, self.startup = link, reports, config, startup
        self.veil: Veil | None = None
        self.ranks: dict[int, int] = {}  # slot by pid, until reaped
        self.wrapped: dict[int, str] = {}  # by a wrapper's pid: a word in the command of the rank beneath it
        self.sessions: set[int] = set()  # of this attempt's ranks, living or not
        self.warned: set[int] = set()  # groups that have had the stop signal
        self.litter: list[str] = []
        self.heard: dict[int, float] = {}
        self.stopping = False
        self.swept_at: float | None = None
        self.lease: float | None = None

    def prepare(self) -> None:
        config = self.config
        signal.pthread_sigmask(signal.SIG_SETMASK, config.signals)
        tree.adopt_orphans()
        if config.kind == "program":
            wire.send(self.link, wire.Scanned([], {}, ""))
            wire.send(self.link, wire.Ready([], "", {}))
            return
        path = self.path = first_path_entry(config.kind, config.target) + sys.path
        scan = self.scan()
        config.checks_mpi &= scan.uses_mpi or config.task_per_rank
        if config.cold:
            ready = wire.Ready([], "", {})
        elif reason := self.startup.why_exec(config.late_variables) or torch_build.why_cold(scan.preloads, path):
            config.cold = True
            ready = wire.Ready([], f"ranks start cold: {reason}", {})
        else:
            ready = self.preload(scan, path)
        # The collector would otherwise touch, and so copy, every page in every rank.
        gc.freeze()
        wire.send(self.link, ready)

    def scan(self) -> Scan:
        from .scan import Scan
        from .versions import torch_version

        config = self.config
        scan = Scan(self.path, config.denied).read(config.kind, config.target, config.preload)
        wire.send(self.link, wire.Scanned(sorted(scan.imports), scan.files, torch_version(scan.path)))
        return scan

    def rescan(self) -> bool:
        """Whether the preload still suits the script. A fork reads it, so that we stay as the ranks expect us."""
        if not self.veil:
            return False
        if not (pid := os.fork()):
            code = _OTHER
            try:
                scan = self.scan()
                if scan.steps == self.steps or scan.is_broken:  # then the ranks fail anyway, and a fix is to follow
                    code = _SAME if scan.steps == self.steps and scan.plain_steps >= self.plain_steps else _UNSURE
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self.veil.plain_steps = self.plain_steps if code == _SAME else 0
        return code in (_SAME, _UNSURE)

    def preload(self, scan: Scan, path: list[str]) -> wire.Ready:
        notes = [f"not preloaded: {', '.join(scan.notes)}"] if scan.notes else []
        if not scan.preloads:
            sys.path[:] = path
            return wire.Ready([], "; ".join(notes), {})
        from .preload import PreloadRejected, preload

        sys.path[:] = path
        ours = clear_modules(self.startup.modules)  # those that a library imports too get an entry like any other
        adapt()
        try:
            self.veil = preload(scan, self.config)
        except PreloadRejected as rejection:
            wire.send(self.link, wire.Rejected(*rejection.args))
            raise EOFError from None
        self.steps, self.plain_steps = scan.steps, self.veil.plain_steps
        sys.modules.update(ours)  # os.wait4, for one, looks its module up
        if libraries := preloaded_libraries(self.startup.environ):
            notes.append(f"ranks start warm: {', '.join(libraries)} in LD_PRELOAD is safe across a fork")
        return wire.Ready(scan.preloads, "; ".join(notes), self.veil.journal.files())

    def loop(self) -> Fork:
        tree.die_with(0, 0)  # from here on we outlive the agent, to end the ranks
        wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        handlers = {
            number: signal.signal(number, lambda number, _: self.heard.update({number: time.monotonic()}))
            for number in {signal.SIGCHLD, *self.config.signals}
        }
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        poller = select.poll()
        poller.register(self.link, select.POLLIN)
        poller.register(wakeups, select.POLLIN)
        while True:
            ready = dict(poller.poll(self.milliseconds_to_sleep()))
            if self.lease is not None and time.monotonic() > self.lease:
                self.end_lease()
            if wakeups in ready:
                os.read(wakeups, 4096)
            if self.link.fileno() in ready and (fork := self.obey(*wire.receive(self.link))):
                signal.set_wakeup_fd(-1)
                for number, handler in handlers.items():
                    signal.signal(number, handler or signal.SIG_DFL)
                for fd in (wakeups, waker, self.link.detach()):
                    os.close(fd)
                return fork
            self.reap()

    def milliseconds_to_sleep(self) -> float | None:
        if self.swept_at is not None:
            return 50
        return None if self.lease is None else max(0, self.lease - time.monotonic()) * 1000

    def obey(self, order: wire.Message, fds: list[int]) -> Fork | None:
        """Returns None, except in a new fork."""
        match order:
            case wire.Spawn():
                return self.spawn(order, fds)
            case wire.Rescan(denied):
                self.config.denied = denied
                wire.send(self.link, wire.Rescanned(self.rescan()))
            case wire.Signal(number, from_outside):
                self.signal(number, from_outside, spared=[])
            case wire.Stop(number, from_outside, spared):
                self.stopping = True
                # A program is most often a shell script, and the process that matters is its child.
                self.signal(number, from_outside, spared, to_groups=self.config.kind == "program")
            case wire.Kill():
                self.kill()
            case wire.Lease(until):
                self.lease = until
        return None

    def end_lease(self) -> None:
        """The agent is cut off or stalled, and other nodes are about to take over the numbers of our ranks."""
        self.lease = None
        if self.sessions:
            self.kill()
            wire.send(self.link, wire.LeaseExpired())

    def spawn(self, order: wire.Spawn, fds: list[int]) -> Fork | None:
        server = os.getpid()
        self.litter += order.litter
        # The rank unblocks signals once it has its own handlers.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        try:
            pid = os.fork()
        except OSError as error:
            wire.send(self.link, wire.NotStarted(order.slot, 1, f"it could not be forked: {error.strerror}"))
        else:
            if pid == 0:
                os.setsid()
                tree.die_with(server)
                return Fork(self.config, order, fds, self.reports, self.startup)
            self.ranks[pid] = order.slot
            self.sessions.add(pid)
            if order.wrapper:
                self.wrapped[pid] = order.argv[0] if self.config.kind == "program" else BOOT
            wire.send(self.link, wire.Started(order.slot, pid))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for fd in fds:
            os.close(fd)
        return None

    def signal(self, number: int, from_outside: bool, spared: list[int], to_groups: bool = False) -> None:
        if from_outside and time.monotonic() - self.heard.pop(number, -ECHO) < ECHO:
            if self.stopping:
                self.warned |= self.sessions
            return
        for pid in [pid for pid, slot in self.ranks.items() if slot not in spared]:
            if to_groups or number in GROUP_SIGNALS:
                with suppress(ProcessLookupError):  # else it is so new that it has no group yet
                    os.killpg(pid, number)
                    if to_groups:
                        self.warned.add(pid)
                    continue
            # A profiler writes its report when the rank ends, and may not if it is signalled itself.
            tree.send_signal([tree.beneath_wrapper(pid, self.wrapped[pid]) if pid in self.wrapped else pid], number)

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
                    wire.send(self.link, wire.Exited(self.ranks.pop(pid), code, cpu, peak))
        except ChildProcessError:
            if self.stopping:
                tree.remove_litter(self.litter)
                self.stopping, self.swept_at = False, None
                self.sessions, self.warned, self.wrapped, self.litter = set(), set(), {}, []
                wire.send(self.link, wire.Empty())
        else:
            if self.stopping and not self.ranks:
                self.sweep()

    def sweep(self) -> None:
        """End what the ranks left behind."""
        left = tree.descendants(os.getpid())
        for each in left:
            if each.parent == os.getpid():  # no rank is saving above it any more
                workers.end(each.pid)
        if self.swept_at is None:
            self.swept_at = time.monotonic()
            tree.send_signal((each.pid for each in left if each.group not in self.warned), signal.SIGTERM)
        elif time.monotonic() - self.swept_at > DAEMON_GRACE:
            if not any(each.session in self.sessions for each in left):
                self.kill()
