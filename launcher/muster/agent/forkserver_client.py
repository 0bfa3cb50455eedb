"""The agent's end of the fork server: starts it, starts it again when it must, and cleans up if it dies."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from muster import forkserver
from muster.agent.preload_denylist import PreloadDenylist
from muster.errors import MusterError
from muster.forkserver import tree, wire
from muster.forkserver.scratch import memory_file
from muster.forkserver.search_path import changed_at
from muster.system import debug
from muster.system.waiting import in_thread
from muster.words import beneath, fate

BOOT = os.path.join(os.path.dirname(forkserver.__file__), "boot.py")


class ForkServerClient:
    """Gives orders to this node's fork server, and passes on what the server and its ranks report."""

    def __init__(
        self,
        python: str,
        command: Sequence[str],
        environ: dict[str, str],
        config: wire.Configure,
        denylist: PreloadDenylist,
        on_event: Callable[[wire.Event], None],
        say: Callable[[str], None],
        flags: Sequence[str] = (),
    ) -> None:
        self.interpreter = [python, *flags, "-S", "-u"]
        self.torch = ""  # its version
        self.python, self.command, self.environ, self.config = python, command, environ, config
        self.denylist, self.on_event, self.say = denylist, on_event, say
        self.loop = asyncio.get_running_loop()
        self.imports: asyncio.Future[frozenset[str]] = self.loop.create_future()
        self.sources: dict[str, int] = {}  # the user's files that the server has read, with the stamps of their texts
        self.loaded: dict[str, int] = {}  # the libraries' files, with their times of change
        self.said: set[str] = set()
        self.stale = False
        self.rescanned: asyncio.Future[bool] | None = None
        self.process: subprocess.Popen[bytes] | None = None
        # Children that we had before, such as the `tee` of `muster run ... > >(tee log)`, are not the job's.
        tree.bystanders.update(_children_so_far())
        tree.adopt_orphans()
        self.reports, self.reports_for_ranks = socket.socketpair(type=socket.SOCK_DGRAM)
        self.reports.setblocking(False)
        self.loop.add_reader(self.reports, self._read_reports)
        self._start()

    async def warm(self) -> list[str]:
        """Wait until ranks can be forked from the files as they are now. Returns what is preloaded."""
        if self.ready.done() and not self.ready.exception():
            if self.stale or not await self._are_unchanged(self.loaded) or not await self._suits_the_script():
                self._start()
        while (preloaded := await asyncio.shield(self.ready)) is None:
            self._start()
        return preloaded

    async def _are_unchanged(self, stamps: dict[str, int]) -> bool:
        # On a network file system, each file may be a request.
        files, shares = list(stamps.items()), 16 if "MUSTER_PACK" in self.environ else 1
        checks = (in_thread(self.denylist.unchanged, dict(files[share::shares])) for share in range(shares))
        return all(await asyncio.gather(*checks))

    async def _suits_the_script(self) -> bool:
        if await self._are_unchanged(self.sources):
            return not self.stale  # the server may have died meanwhile
        if self.stale:
            return False
        self.rescanned = self.loop.create_future()
        self.send(wire.Rescan(self.denylist.reasons))
        return await self.rescanned

    def send(self, order: wire.Order, fds: Sequence[int] = ()) -> None:
        debug.log("to the fork server", order)
        with suppress(OSError):  # we shall read its EOF
            wire.send(self.link, order, fds)
        while self.process and self._has_news():  # or, with many ranks, each would wait for the other to read
            self._read()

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
            tree.kill_descendants(lambda each: each.session == session or each.pid in tree.bystanders)

    def _start(self) -> None:
        self.close()
        self.ready: asyncio.Future[list[str] | None] = self.loop.create_future()
        self.stale = False
        self.link, theirs = socket.socketpair()
        self.output = open(memory_file("fork-server"), errors="replace")  # noqa: SIM115
        task_fd = [int(self.environ["PMI_FD"])] if self.environ.get("PMI_FD", "").isdigit() else []
        # A mask outlives exec, so no signal for the job can end the server before it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.config.signals)
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [*self.interpreter, BOOT, "server", str(theirs.fileno()), str(os.getpid()), *self.command],
                    env=self.environ,
                    stdin=subprocess.DEVNULL,
                    stdout=self.output,
                    stderr=self.output,
                    pass_fds=[theirs.fileno(), *task_fd],
                    start_new_session=True,
                )
        except OSError as error:
            raise MusterError(f"cannot start {self.python}: {error.strerror}. Check --python.") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.loop.add_reader(self.link, self._read)
        self.config.denied = self.denylist.reasons
        self.send(self.config, fds=[self.reports_for_ranks.fileno()])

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
            message, _ = wire.receive(self.link)
        except EOFError:
            return self._on_death()
        self._read_reports()  # a rank's last report comes before the news of its exit
        self._on_message(message)

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            while True:
                data, fds, _, _ = socket.recv_fds(self.reports, wire.MAX_REPORT, 1)
                if isinstance(report := wire.unpack(data), wire.Listening) and fds:
                    report.fd = fds[0]
                self._on_message(report)

    def _on_message(self, message: wire.Message) -> None:
        if not isinstance(message, wire.Inspected):
            debug.log("from the fork server", message)
        match message:
            case wire.Scanned(imports, sources, torch):
                self.sources, self.torch = sources, torch
                if not self.imports.done():
                    self.imports.set_result(frozenset(imports))
            case wire.Rescanned(holds):
                self._end_rescan(holds)
            case wire.Ready(preloaded, note, files):
                self.loaded = files
                self._say_once(note, note)
                self.ready.set_result(preloaded)
            case wire.Rejected(module, reason, files):
                self.denylist.add(module, reason, self.sources | {path: changed_at(path) for path in files})
                if files:
                    self.denylist.save(module)
                self.close()
                self.ready.set_result(None)
            case wire.Denied(package, reason):
                self.denylist.add(package, reason, self.sources)
                self.denylist.save(package)
                self.stale = True
            case wire.NotPreloaded("", reason):
                self._say_once(reason, f"ranks start cold: {reason}")
            case wire.NotPreloaded(package, reason):
                self._say_once(reason, f"not preloaded: {package} ({reason})")
            case _:
                self.on_event(cast(wire.Event, message))

    def _end_rescan(self, holds: bool) -> None:
        if self.rescanned and not self.rescanned.done():
            self.rescanned.set_result(holds)

    def _say_once(self, reason: str, text: str) -> None:
        if reason and reason not in self.said:
            self.said.add(reason)
            self.say(text)

    def _on_death(self) -> None:
        assert self.process
        process = self.process
        self.close()
        self.output.seek(0)
        output = beneath(self.output.read().splitlines()[-10:])
        code = process.returncode
        self._end_rescan(False)
        if not self.imports.done():
            self.imports.set_result(frozenset())
        if self.ready.done():
            self.stale = True
            self._on_message(wire.ServerDied(code, output))
        elif code < 0 and code != -signal.SIGKILL and self.sources and not self.config.cold:
            self.config.cold = True  # let the ranks meet it, and show its stack
            self.say(f"ranks start cold: the fork server {fate(code)} during an import")
            self.ready.set_result(None)
        else:
            text = f"{self.python} {fate(code)} before any rank had started.{output}"
            self.ready.set_exception(MusterError(f"{text}\nCheck that interpreter and --python.", code=1))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _children_so_far() -> set[int]:
    return {process.pid for process in tree.descendants(os.getpid())} if _has_children() else set()
