"""The agent: prepares its node, joins the job, and does what the coordinator says."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from muster.agent.forkserver_client import ForkServerClient
from muster.agent.logs import Logs
from muster.agent.membership import Membership
from muster.agent.node_setup import NodeSetup, prepare_node
from muster.agent.preload_denylist import PreloadDenylist
from muster.agent.ranks import Ranks, Uplink
from muster.control.state import heartbeat_interval
from muster.errors import MusterError
from muster.extensions.builds import Builds
from muster.forkserver import wire
from muster.forkserver.scratch import memory_file
from muster.job import devices, variables
from muster.job.launch import Launch
from muster.job.plan import Placement
from muster.protocol import messages as m
from muster.protocol.signals import PASSED_ON
from muster.system.pipes import path_of, write_all
from muster.system.waiting import cancel, in_thread, together

T = TypeVar("T")
# A scheduler signals one process after another. Wait for it to finish, to see whether the ranks had theirs.
_SCHEDULER_SWEEP, _PLAIN_SWEEP = 0.3, 0.03


class Agent:
    def __init__(self, launch: Launch, uplink: Uplink) -> None:
        self.launch, self.spec, self.uplink = launch, launch.spec, uplink
        self.host, self.born = socket.gethostname(), time.monotonic()
        self.inbox: asyncio.Queue[m.Message] = asyncio.Queue()
        self.membership = Membership(launch, uplink.post, self._hear)
        self.send = self.membership.send
        self.fork_server: ForkServerClient | None = None
        self.ranks: Ranks | None = None
        self.late: dict[str, str] = {}
        self.spans: dict[str, list[float]] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self.signals_due: set[int] = set()  # signals about to be passed on
        self.suspended = False
        self.heartbeat = memory_file("heartbeat")
        self.end: asyncio.Future[m.Finished] = asyncio.get_running_loop().create_future()

    async def run(self) -> m.Finished:
        arriving = self._spawn(self._arrive())
        self._spawn(self._obey())
        self._spawn(self._beat())
        try:
            finished = await self.end
            arriving.cancel()
            if self.ranks:  # they are gone already, unless we have lost the coordinator
                self.ranks.stop(m.Stop(signal.SIGTERM))
                await self.ranks.gone()
            return finished
        finally:
            await cancel(*self.tasks)
            if self.fork_server:
                self.fork_server.close()

    def request(self, message: m.Message) -> None:
        """From the frontend."""
        leaves_alone = (
            self.launch.rendezvous.by_hand and not self.membership.leads and (self.spec.elastic or not self.ranks)
        )
        match message:
            case m.CoordinatorAddress():
                self.membership.meet(message)
            case m.Halt() if leaves_alone or self.end.done() or not self.membership.joined:
                self.leave(message)
            case _:
                self.send(message)

    def leave(self, halt: m.Halt) -> None:
        """End this node's part, whatever the others do."""
        if self.ranks:
            self.membership.mute()
            self.ranks.stop(m.Stop(halt.signal, halt.from_outside))
        self._finish(m.Finished(halt.code, halt.text, halted_by=halt.signal, host=self.host))

    def pass_on(self, number: int) -> None:
        """Give the ranks a signal, once, even if it reaches us by several ways."""

        async def deliver() -> None:
            await self._let_signals_settle()
            self.signals_due.remove(number)
            if self.ranks and not self.ranks.empty.is_set():
                self.ranks.deliver(number, from_outside=True)

        if number in (signal.SIGSTOP, signal.SIGCONT):
            self.suspended = number == signal.SIGSTOP
            if self.ranks:
                self.ranks.deliver(number)
        elif number not in self.signals_due:
            self.signals_due.add(number)
            self._spawn(deliver())

    async def _arrive(self) -> None:
        """The fork server starts first, so that its import overlaps the join and the builds."""
        problem, slots = None, 1
        try:
            self.setting = await in_thread(prepare_node, self.launch) if self.spec.setup else prepare_node(self.launch)
            self._start_fork_server(self.setting)
            slots = self.setting.slots
        except MusterError as error:
            problem = error
        preparing = None if problem else self._spawn(self._prepare())
        with self._span("join"):
            await self.membership.join(slots)
        if preparing:
            problem = await preparing
        self.send(m.Prepared(self.spans, str(problem or ""), problem.code if problem else 0))

    def _start_fork_server(self, setting: NodeSetup) -> None:
        spec, environ = self.spec, setting.environ
        self.logs = _reporting("write the logs", lambda: Logs(spec, environ))
        self.builds = Builds(spec, environ, self._say)
        environ |= self.builds.environment()
        environ["MUSTER_HEARTBEAT"] = path_of(self.heartbeat)
        if spec.call:
            write_all(call := memory_file("call"), spec.call)
            environ["MUSTER_CALL"] = path_of(call)
        late = [*variables.late_names(spec), *self.logs.late_names]
        for name in late:  # they may be those of a job that we run inside
            environ.pop(name, None)
        late += [devices.granted(environ)[0]] if spec.virtual_local_rank else []
        signals = {*spec.stop_signals, *PASSED_ON, signal.SIGTERM, spec.requeue_on or signal.SIGTERM}
        config = wire.Configure(
            kind=spec.kind,
            target=spec.command[0],
            cold=spec.cold,
            preload=spec.preload,
            denied={},
            late_variables=late,
            checks_mpi=spec.dialect == "run" or bool(spec.task_per_rank),
            task_per_rank=bool(spec.task_per_rank),
            signals=list(map(int, signals)),
            cpus=setting.bindings[0].cpus,
        )
        denylist = PreloadDenylist(spec.python, spec.dialect, os.path.join(spec.cwd, spec.command[0]))
        self.fork_server = ForkServerClient(
            setting.python, spec.command, environ, config, denylist, self._on_event, self._say
        )

    async def _prepare(self) -> MusterError | None:
        assert self.fork_server
        fork_server = self.fork_server

        async def preload() -> None:
            with self._span("import"):
                await fork_server.warm()

        async def build() -> None:
            imports = await fork_server.imports
            with self._span("build"):
                self.late |= await self.builds.prepare(imports)

        try:
            await together(preload(), build())
        except MusterError as error:
            return error
        return None

    def _hear(self, message: m.Message) -> None:
        """From the coordinator. Starts and stops wait their turn; nothing else does."""
        match message:
            case m.Stop(signal.SIGKILL) if self.ranks and self.ranks.sent and not self.ranks.empty.is_set():
                self.ranks.stop(message)
            case m.Start() | m.Stop():
                self.inbox.put_nowait(message)
            case m.Finished():
                self._finish(message)
            case m.Pass(number):
                self.pass_on(number)
            case m.Input() if self.ranks and self.ranks.keyboard:
                self.ranks.keyboard.type(message)
            case m.AskStacks(native):
                self._spawn(self._tell_stacks(native))
            case m.Notice() if not (self.membership.leads or self.launch.rendezvous.by_hand):
                pass  # the user sees the output of all nodes in one place, and once is enough
            case m.Notice() | m.Planned() | m.Ended() | m.Stacks() | m.WantInput():
                self.uplink.post(message)

    async def _obey(self) -> None:
        while True:
            match await self.inbox.get():
                case m.Start(placement) if not self.end.done():
                    await self._start(placement)
                case m.Stop() as stop if self.ranks and not self.ranks.empty.is_set():
                    if stop.from_outside:
                        await self._let_signals_settle()
                    self.ranks.stop(stop)
                    self._spawn(self._tell_stopped(self.ranks))

    async def _start(self, placement: Placement) -> None:
        assert self.fork_server
        ranks = Ranks(self.launch, placement, self.fork_server, self.uplink, self.send)
        try:
            if placement.nodes > 1 and "GLOO_SOCKET_IFNAME" not in {*self.fork_server.environ, *self.late}:
                self.late |= await self.membership.gloo_variables(placement.master_addr)
            await self.fork_server.warm()
            self.ranks = ranks
            _reporting("start the ranks", lambda: ranks.start(self.setting, self.logs, self.late))
        except MusterError as error:
            self.ranks = ranks
            self.send(m.Halt(signal.SIGTERM, error.code, f"{self.host}: {error}"))

    async def _tell_stopped(self, ranks: Ranks) -> None:
        await ranks.empty.wait()
        await self.builds.between_attempts()
        self.send(m.Stopped(ranks.placement.attempt, ranks.usage))

    async def _tell_stacks(self, native: bool) -> None:
        stacks = await self.ranks.stacks(native) if self.ranks else []
        self.send(m.Stacks(stacks, native and self.builds.building()))

    async def _beat(self) -> None:
        touched = os.fstat(self.heartbeat).st_mtime_ns
        while True:
            await asyncio.sleep(heartbeat_interval(self.spec.hang_timeout))
            touched, before = os.fstat(self.heartbeat).st_mtime_ns, touched
            # Ranks that wait for a stuck terminal, or that the user has suspended, are not hung.
            progress = touched != before or bool(self.uplink.valve.behind) or self.suspended
            if self.ranks:
                progress, self.ranks.spoke = progress or self.ranks.spoke, False
            self.send(m.Heartbeat(progress))
            if self.fork_server and self.fork_server.process:  # stopped, it would keep every rank's end from us
                self.fork_server.process.send_signal(signal.SIGCONT)

    async def _let_signals_settle(self) -> None:
        await asyncio.sleep(_SCHEDULER_SWEEP if self.launch.signals_everyone else _PLAIN_SWEEP)

    def _on_event(self, event: wire.Event) -> None:
        if self.ranks:
            self.ranks.on_event(event)

    def _say(self, text: str) -> None:
        self.uplink.post(m.Notice(text, self.host))

    def _finish(self, finished: m.Finished) -> None:
        if not self.end.done():
            self.end.set_result(finished)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        def on_done(task: "asyncio.Task[T]") -> None:
            self.tasks.discard(task)
            if isinstance(error := None if task.cancelled() else task.exception(), MusterError):
                self._finish(m.Finished(error.code, str(error), host=self.host))
            elif error and not self.end.done():
                self.end.set_exception(error)

        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task

    @contextmanager
    def _span(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.spans[stage] = [round(moment - self.born, 3) for moment in (start, time.monotonic())]


def _reporting(doing: str, work: Callable[[], T]) -> T:
    try:
        return work()
    except OSError as error:
        raise MusterError(f"cannot {doing}: {error}.", code=1) from None
