"""The agent: prepares its node, joins the job, and does what the coordinator says."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from muster.agent.membership import Membership
from muster.agent.node import Node
from muster.agent.node_setup import prepare_node
from muster.agent.ranks import Ranks, Uplink
from muster.caches import before_restart
from muster.control import diagnosis
from muster.errors import MusterError
from muster.forkserver import wire
from muster.frozen.node import NodeCode
from muster.job import devices
from muster.job.launch import Launch
from muster.job.plan import Assignment
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, Outcome
from muster.protocol.timeouts import Timeouts
from muster.system import debug
from muster.system.waiting import cancel, in_thread, together
from muster.words import printable

T = TypeVar("T")
# A scheduler signals one process after another. Wait for it to finish, to see whether the ranks had theirs.
_SCHEDULER_SWEEP, _PLAIN_SWEEP = 0.3, 0.03


class Agent:
    """Looks after the ranks of one node, or one rank where each is a task. It decides nothing about the job.

    It hears from three sides: the frontend (`request`), the coordinator (`_hear`) and the fork server (`_on_event`).
    """

    def __init__(self, launch: Launch, uplink: Uplink) -> None:
        self.launch, self.uplink = launch, uplink
        self.host, self.born = socket.gethostname(), time.monotonic()
        self.membership = Membership(launch, uplink.post, self._hear, self._heartbeat, self._crash)
        self.code = NodeCode(launch, uplink.post)
        self.node: Node | None = None
        self.ranks: Ranks | None = None  # of the latest attempt
        self.orders: asyncio.Queue[m.Message] = asyncio.Queue()
        self.spans: dict[str, list[float]] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self.signals_due: set[int] = set()  # signals about to be passed on
        self.heard_at = self.born  # when we sent the latest heartbeat that the coordinator has answered
        self.getting_code = asyncio.Lock()
        self.code_run = launch.run  # under --watch, the run whose code is in use
        self.is_paused = self.is_leaving = False
        self.ending: asyncio.Future[m.Ending] = asyncio.get_running_loop().create_future()

    async def run(self) -> m.Ending:
        """Returns when no process of the job is left on this node."""
        arriving = self._spawn(self._arrive())
        self._spawn(self._obey())
        try:
            ending = await self.ending
            arriving.cancel()
            if self.ranks:  # they are gone already, unless we leave or have lost the coordinator
                await self._end_ranks(self.ranks, ending)
            return ending
        finally:
            await cancel(*self.tasks)
            if self.node:
                self.node.fork_server.close()
            if self.is_leaving:
                self.membership.disconnect()
            if self.node:
                await self.node.kernels.close()

    def request(self, message: m.Message) -> None:
        """From the frontend."""
        match message:
            case m.Code() | m.CodePiece():
                self.code.hear(message)
            case m.CoordinatorAddress():
                self.membership.announce(message)
            case m.StopJob() if self._can_leave_alone() or self.ending.done() or not self.membership.joined:
                self.leave(message)
            case m.Signal(number, True) if not self.uplink.is_remote:  # each node of a joined job gets its own
                self.pass_on(number)
            case m.NextRun() if (
                self.membership.channel or self.launch.rendezvous.node_rank
            ):  # node 0's frontend speaks for all
                pass
            case m.NextRun() if self.launch.spec.runs.watch:
                self._spawn(self._pass_on_save(message))
            case m.Heartbeat():  # the driver's
                if self.membership.is_host:
                    self._hear(m.Heartbeat(time.monotonic()))
            case m.Suspend() if self.ranks and not self.uplink.is_remote:  # we may be stopped before the answer comes
                self._freeze(self.ranks)
                self._send(message)
            case _:
                self._send(message)

    def leave(self, request: m.StopJob) -> None:
        """End this node's part, whatever the others do. They are to hear of a lost node, and not of failed ranks."""
        debug.log("leaving the job", request)
        if self.ranks:
            self.ranks.stop(m.StopRanks(request.signal, request.from_outside))
        if not self.membership.is_host:
            why = "muster there was stopped" if request.outcome.was_stopped else "muster there has given up"
            grace = self.launch.spec.supervision.grace
            self._send(
                m.Leaving(Failure(FailureKind.NODE_LOST, self.host, summary=why), grace, request.outcome.was_stopped)
            )
        self.is_leaving = True
        self._end(m.NodeEnded(request.outcome))

    def pass_on(self, number: int) -> None:
        """Give the ranks a signal, once, even if it reaches us by several ways."""

        async def deliver() -> None:
            await self._let_signals_arrive()
            self.signals_due.remove(number)
            if self.ranks:
                self.ranks.signal(number, from_outside=True)

        if number not in self.signals_due:
            self.signals_due.add(number)
            self._spawn(deliver())

    async def _pass_on_save(self, request: m.NextRun) -> None:
        """The other nodes get the new code from this one, so it must be here before they hear of it."""
        if request.saved and all(map(self.code.has_written, request.saved)):
            return
        async with self.getting_code:
            if self.launch.driven:
                await self.code.learn_of_save(self.uplink.post)
            names = ", ".join(os.path.relpath(path) for path in request.saved[:3])
            self.uplink.post(m.Notice(printable(f"running again, for {names or 'an edit'}")))
            self._send(request)

    def _can_leave_alone(self) -> bool:
        rendezvous = self.launch.rendezvous
        is_dispensable = rendezvous.nnodes.is_elastic or not self.ranks
        return rendezvous.by_hand and not self.membership.is_host and is_dispensable

    # Preparing.

    async def _arrive(self) -> None:
        """The fork server starts first, so that its import overlaps the join and the builds."""
        launch, problem, preparing, checking = self.launch, None, None, None
        try:
            async with self.getting_code:
                await self.code.fetch(can_ask_driver=getattr(self.uplink, "has_stdin", False))
            setup = await in_thread(prepare_node, launch) if launch.spec.environment.setup else prepare_node(launch)
            debug.log(f"prepared for {setup.nproc_per_node} ranks, in", setup.python)
            self.node = Node(launch, setup, self.host, self.uplink.post, self._on_event, self.code)
            preparing = self._spawn(self._import_and_build(self.node))
            if self.node.health.has_checks:
                checking = self._spawn(self.node.health.before_attempt())
        except MusterError as error:
            problem = error
        gpus = len(devices.granted(os.environ)[1]) if launch.driven and launch.driven.total_gpus else 0
        with self._span("join"):
            await self.membership.join(self.node.setup.nproc_per_node if self.node else 1, gpus)
        if preparing:
            problem = await preparing
        if self.node and not (problem or self.membership.is_host):
            try:
                self.node.fork_server.stale |= await self.code.agree(self._send)
            except MusterError as error:
                problem = error
        if problem:
            self._send(m.NotPrepared(Failure(FailureKind.NODE_NOT_READY, self.host, None, problem.code, str(problem))))
        elif checking and (fault := await checking):
            self._send(m.NotPrepared(fault))
        else:
            torch = self.node.fork_server.torch if self.node else ""
            self._send(m.Prepared(self.spans, has_checks=bool(checking), torch=torch))

    async def _import_and_build(self, node: Node) -> MusterError | None:
        async def preload() -> None:
            with self._span("import"):
                await node.fork_server.warm()

        async def build() -> None:
            imports = await node.fork_server.imports
            with self._span("build"):
                node.late_variables |= await node.builds.prepare(imports)

        try:
            await together(preload(), build(), node.kernels.restore())
        except MusterError as error:
            return error
        return None

    @contextmanager
    def _span(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.spans[stage] = [round(moment - self.born, 3) for moment in (start, time.monotonic())]

    # Doing what the coordinator says.

    def _hear(self, message: m.Message) -> None:
        """What starts, stops or pauses ranks waits its turn; nothing else does."""
        match message:
            case m.StopRanks(signal.SIGKILL) if self.ranks and self.ranks.is_stopping:
                self.ranks.stop(message)
            case m.StartRanks() | m.StopRanks() | m.Suspend() | m.Resume() | m.WantStore():
                self.orders.put_nowait(message)
            case m.JobEnded() | m.NodeEnded():
                self._end(message)
            case m.Heartbeat(sent_at):
                self.heard_at = max(self.heard_at, sent_at)
                self._renew_lease()
            case m.Signal(number, True):
                self.pass_on(number)
            case m.Signal(number):
                if self.ranks:
                    self.ranks.signal(number)
            case m.Typed():
                if self.ranks:
                    self.ranks.type_into(message)
            case m.Input():
                if self.ranks and self.ranks.stdin:
                    self.ranks.stdin.feed(message)
            case m.Code() | m.CodePiece():
                self.code.hear(message)
            case m.AskStacks():
                self._spawn(self._tell_stacks(message))
            case m.AskSamples():
                self._spawn(self._tell_samples(message))
            case m.Check(may_go_on):
                self._spawn(self._check(may_go_on))
            case _:
                self.uplink.post(message)

    async def _obey(self) -> None:
        while True:
            match await self.orders.get():
                case m.StartRanks(assignment) if not self.ending.done():
                    await self._start(assignment)
                case m.StopRanks() as order if self.ranks:
                    await self._stop(self.ranks, order)
                case m.WantStore() if self.ranks:
                    self.ranks.store.serve()
                case m.Suspend():
                    self.is_paused = True
                    if self.ranks and not self.ranks.is_stopping:
                        self._freeze(self.ranks)
                case m.Resume():
                    self.is_paused = False
                    if self.ranks:
                        self._wake(self.ranks)

    async def _start(self, assignment: Assignment) -> None:
        node = self.node
        assert node  # a node with a problem is never started
        run = self.launch.for_run(assignment.run)
        ranks = Ranks(run, assignment, node, self.uplink, self._send)
        if self.launch.spec.runs.each:
            node.name_run(run)
        try:
            known = {*node.fork_server.environ, *node.late_variables}
            if assignment.placement.nnodes > 1 and "GLOO_SOCKET_IFNAME" not in known:
                node.late_variables |= await self.membership.gloo_variables(assignment.master_addr)
            if self.launch.spec.runs.watch and assignment.run != self.code_run:
                self.code_run = assignment.run
                node.fork_server.stale |= await self.code.use_saved(self._send, self.membership.is_host)
            if self.ranks:
                before_restart()
            if assignment.placement.first_rank == 0:
                await self.code.begin_attempt()
            await node.fork_server.warm()
            if not self.ending.done():
                self.ranks = ranks
                self._renew_lease()  # in place of the last attempt's
                ranks.start()
                self._renew_lease()  # one that had run out already was dropped, for want of ranks
        except MusterError as error:
            self.ranks = ranks
            failure = Failure(FailureKind.NODE_NOT_READY, self.host, None, error.code, str(error))
            self._send(m.StopJob(diagnosis.of_problems([failure]), int(signal.SIGTERM)))

    async def _stop(self, ranks: Ranks, order: m.StopRanks) -> None:
        async def tell_when_empty() -> None:
            await ranks.empty.wait()
            self.code.report()
            await ranks.node.builds.between_attempts()
            self._send(m.Stopped(ranks.assignment.attempt, ranks.usage, ranks.progress.step, ranks.collectives))

        if order.from_outside:
            await self._let_signals_arrive()
        ranks.stop(order)
        self._wake(ranks)
        if not ranks.is_awaited:
            ranks.is_awaited = True
            self._spawn(tell_when_empty())

    async def _check(self, may_go_on: bool) -> None:
        assert self.node
        health = self.node.health
        self._send(m.Checked(await (health.before_attempt() if may_go_on else health.fault())))

    async def _tell_stacks(self, request: m.AskStacks) -> None:
        stacks = await self.ranks.stacks(request) if self.ranks else []
        for page in m.Stacks.pages(stacks, building=bool(request.native and self.node and self.node.builds.building())):
            self._send(page)

    async def _tell_samples(self, request: m.AskSamples) -> None:
        from muster.agent import samples

        if ranks := self.ranks:
            offset = self.membership.clock.offset
            taken = await samples.take(self.host, ranks.processes, ranks.progress, request.with_calls, offset)
            for page in m.Samples.pages(request, ranks.placement.world_size, taken):
                self._send(page)

    async def _let_signals_arrive(self) -> None:
        await asyncio.sleep(_SCHEDULER_SWEEP if self.launch.signals_everyone else _PLAIN_SWEEP)

    def _heartbeat(self) -> m.Heartbeat:
        heartbeat = m.Heartbeat(time.monotonic())
        if self.node and (server := self.node.fork_server.process):  # stopped, it would keep every rank's end from us
            server.send_signal(signal.SIGCONT)
        if self.node and self.ranks and not self.ranks.empty.is_set():
            # Ranks that wait for a stuck terminal are not hung.
            heartbeat.progress = any([self.node.was_touched(), self.ranks.has_progressed(), self.uplink.valve.behind])
            heartbeat.step = self.ranks.progress.step
        return heartbeat

    # Two attempts never run at once. Where the job may go on without this node, its ranks run on a lease that only
    # the coordinator's answers renew; on the coordinator's own node, the driver's heartbeats do. The fork server ends
    # it, so it ends even if this process is stalled.

    def _renew_lease(self) -> None:
        is_host, timeouts = self.membership.is_host, Timeouts.of(self.launch)
        if self.ranks and self.launch.outlives_nodes and (self.launch.driven or not is_host):
            until = self.heard_at + (timeouts.driver if is_host else timeouts.coordinator)
            self.ranks.lease(None if self.ranks.is_frozen else until)

    def _freeze(self, ranks: Ranks) -> None:
        ranks.freeze()
        self._renew_lease()

    def _wake(self, ranks: Ranks) -> None:
        """Only on the coordinator's word, which shows that it has not gone on without us."""
        if ranks.is_frozen:
            ranks.wake()
            self.heard_at = time.monotonic()
            self._renew_lease()

    def _on_event(self, event: wire.Event) -> None:
        if isinstance(event, wire.LeaseExpired):
            self.membership.lose_by_silence()
        elif self.ranks:
            self.ranks.on_event(event)

    # Ending.

    async def _end_ranks(self, ranks: Ranks, ending: m.Ending) -> None:
        may_be_replaced = self.launch.outlives_nodes and isinstance(ending, m.NodeEnded)
        if not may_be_replaced:
            ranks.stop(m.StopRanks(signal.SIGTERM))
            ranks.wake()
        elif not self.is_leaving:  # the coordinator waits for a node that leaves, but not for one that it has lost
            ranks.stop(m.StopRanks(signal.SIGKILL))
        await ranks.gone()

    def _send(self, message: m.Message) -> None:
        """Once we leave, or the job is over, nothing that our ranks do is news."""
        if not self.ending.done():
            self.membership.send(message)

    def _end(self, ending: m.Ending) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)

    def _crash(self, error: BaseException) -> None:
        if isinstance(error, MusterError):
            kind = FailureKind.ERROR if self.membership.joined else FailureKind.RENDEZVOUS
            self._end(m.NodeEnded(Outcome.of_error(error, self.host, kind)))
        elif not self.ending.done():
            self.ending.set_exception(error)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        def on_done(task: "asyncio.Task[T]") -> None:
            self.tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crash(error)

        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task
