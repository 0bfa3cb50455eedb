"""The agent's end of the fork server: starts it, starts it again when it must, and cleans up if it dies."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from muster import forkserver
from muster.agent.preload_denylist import PreloadDenylist, changed_at, unchanged
from muster.errors import MusterError
from muster.forkserver import tree, wire
from muster.forkserver.scratch import memory_file
from muster.job.spec import JobSpec
from muster.protocol.signals import PASSED_ON
from muster.words import beneath, fate

BOOT = os.path.join(os.path.dirname(forkserver.__file__), "boot.py")


class ForkServerClient:
    def __init__(
        self, spec: JobSpec, python: str, environ: dict[str, str], late: list[str], on_event: Callable[..., None]
    ) -> None:
        self.spec, self.python, self.environ, self.late, self.on_event = spec, python, environ, late, on_event
        self.loop = asyncio.get_running_loop()
        self.denylist = PreloadDenylist(spec)
        self.imports: asyncio.Future[frozenset[str]] = self.loop.create_future()
        self.sources: dict[str, int] = {}
        self.stale = False
        self.process: subprocess.Popen[bytes] | None = None
        # Children that we had before, such as the `tee` of `muster run ... > >(tee log)`, are not the job's.
        self.bystanders = _children_so_far()
        tree.adopt_orphans()
        self.reports, self.reports_for_ranks = socket.socketpair(type=socket.SOCK_DGRAM)
        self.reports.setblocking(False)
        self.loop.add_reader(self.reports, self._read_reports)
        self._start()

    async def warm(self) -> list[str]:
        """Wait until ranks can be forked from the sources as they are now. Returns what is preloaded."""
        if self.ready.done() and not self.ready.exception() and (self.stale or not unchanged(self.sources)):
            self._start()
        while (preloaded := await asyncio.shield(self.ready)) is None:
            self._start()
        return preloaded

    def send(self, *message: Any, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):  # we shall read its EOF
            wire.send(self.link, *message, fds=fds)
        while self.process and self._has_news():  # or, with many ranks, each would wait for the other to read
            self._read()

    def unfit(self, modules: list[str], reason: str) -> bool:
        """A rank found these wrong for it. Returns whether that is news."""
        news = not self.denylist.refused.keys() >= set(modules)
        self.denylist.learn(modules, reason, self.sources)
        self.stale = True
        return news

    def close(self) -> None:
        """Nothing of the job is alive on this node afterwards."""
        if not self.process:
            return
        process, self.process = self.process, None
        self.loop.remove_reader(self.link)
        process.kill()
        process.wait()
        self.link.close()
        if _has_children():  # the server's orphans
            session = os.getsid(0)
            tree.kill_descendants(lambda each: each.session == session or each.pid in self.bystanders)

    def _start(self) -> None:
        self.close()
        spec, agent = self.spec, os.getpid()
        self.ready: asyncio.Future[list[str] | None] = self.loop.create_future()
        self.stale = False
        self.link, theirs = socket.socketpair()
        self.words = open(memory_file("fork-server"), errors="replace")  # noqa: SIM115
        task_fd = [int(self.environ["PMI_FD"])] if self.environ.get("PMI_FD", "").isdigit() else []
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [self.python, "-u", BOOT, str(theirs.fileno()), *spec.command],
                    env=self.environ,
                    stdin=subprocess.DEVNULL,
                    stdout=self.words,
                    stderr=self.words,
                    pass_fds=[theirs.fileno(), *task_fd],
                    start_new_session=True,
                    preexec_fn=lambda: _detach(agent, spec),
                )
        except OSError as error:
            raise MusterError(f"cannot start {self.python}: {error.strerror}. Check --python.") from None
        self.loop.add_reader(self.link, self._read)
        settings = {
            "kind": spec.kind,
            "target": spec.command[0],
            "cold": spec.cold or bool(spec.bind),  # libraries count their CPUs as they load
            "preload": spec.preload,
            "refused": self.denylist.refused,
            "late": self.late,
            # Under the peers, a script that makes worlds of one process runs, and so it must go on doing.
            "checks_mpi": spec.dialect == "run" or bool(spec.task_per_rank),
            "task_per_rank": bool(spec.task_per_rank),
            "signals": _watched_signals(spec),
        }
        self.send("configure", settings, fds=[self.reports_for_ranks.fileno()])

    def _has_news(self) -> bool:
        try:
            self.link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _read(self) -> None:
        if not self._has_news():
            return
        try:
            (verb, *details), _ = wire.receive(self.link)
        except EOFError:
            return self._on_death()
        if verb == "scanned":
            imports, self.sources = details
            if not self.imports.done():
                self.imports.set_result(frozenset(imports))
        elif verb == "ready":
            self.ready.set_result(details[0])
        elif verb == "refused":
            module, reason, path = details
            self.denylist.learn([module], reason, {path: changed_at(path)})
            self.close()
            self.ready.set_result(None)
        else:
            self._read_reports()  # a rank's last report comes before the news of its exit
            self.on_event(verb, *details)

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            while True:
                self.on_event(*marshal.loads(self.reports.recv(wire.MAX_REPORT)))

    def _on_death(self) -> None:
        assert self.process
        process = self.process
        self.close()
        self.words.seek(0)
        words = beneath(self.words.read().splitlines()[-10:])
        code = process.returncode
        if not self.imports.done():
            self.imports.set_result(frozenset())
        if self.ready.done():
            self.stale = True
            self.on_event("orphaned", f"muster's fork server {fate(code)}, and took the ranks with it{words}")
        elif code < 0 and code != -signal.SIGKILL and self.sources and not self.spec.cold:
            self.spec.cold = True  # an import crashed; let the ranks meet it, and show its stack
            self.ready.set_result(None)
        else:
            text = f"{self.python} {fate(code)} before any rank had started.{words}"
            self.ready.set_exception(MusterError(f"{text}\nCheck that interpreter and --python.", code=1))


def _watched_signals(spec: JobSpec) -> list[int]:
    numbers = {*spec.stop_signals, *PASSED_ON, signal.SIGTERM, spec.requeue_on or signal.SIGTERM}
    return [int(number) for number in numbers]


def _detach(agent: int, spec: JobSpec) -> None:
    tree.die_with(agent)
    signal.pthread_sigmask(signal.SIG_SETMASK, _watched_signals(spec))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _children_so_far() -> set[int]:
    return {process.pid for process in tree.descendants(os.getpid())} if _has_children() else set()
