"""The ranks of one node in one attempt: starts them, hears how they end, and stops them."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from muster.agent import stacks
from muster.agent.failures import Deaths, classify
from muster.agent.logs import RankLog
from muster.agent.node import Node
from muster.agent.output import Output
from muster.agent.remote_stdin import RemoteStdin
from muster.errors import MusterError
from muster.forkserver import tree, wire
from muster.forkserver.scratch import memory_file
from muster.job import devices, variables
from muster.job.launch import Launch
from muster.job.plan import Assignment
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, RankState, Stack
from muster.protocol.results import RESULT, result_frame
from muster.protocol.timeouts import UNKILLABLE
from muster.schedulers import slurm
from muster.system.dataclass import dataclass
from muster.system.limits import OPEN_FILES
from muster.system.pipes import Valve, path_of
from muster.words import exit_status, fate

_MAX_NATIVE_STACKS = 8


class Uplink(Protocol):
    """The way from an agent to the user: the frontend itself, or the transport to it."""

    valve: Valve
    is_remote: bool

    def post(self, message: m.Message) -> None: ...

    def output(self, rank: int, stream: int, data: bytes) -> None: ...


@dataclass
class RankProcess:
    rank: int
    log: RankLog
    outputs: list[Output]  # stdout and stderr, until the attempt is over
    stack_file: int
    result_file: int | None = None
    pid: int | None = None
    code: int | None = None
    failure: Failure | None = None
    in_mpi_finalize: bool = False


class Ranks:
    """Has the fork server start and signal them, relays their output, and tells the coordinator how they end."""

    def __init__(
        self, launch: Launch, assignment: Assignment, node: Node, uplink: Uplink, send: Callable[[m.Message], None]
    ) -> None:
        self.launch, self.assignment, self.node, self.uplink, self.send = launch, assignment, node, uplink, send
        self.fork_server, self.placement = node.fork_server, assignment.placement
        self.host, self.grace = socket.gethostname(), launch.spec.supervision.grace
        self.processes: list[RankProcess] = []  # by slot
        self.usage: list[m.Usage] = []
        self.stdin: RemoteStdin | None = None
        self.empty = asyncio.Event()
        self.is_frozen = False
        self.is_awaited = False  # the coordinator is to hear when they are gone
        self._deaths = Deaths()
        self._has_written = False
        self._stopped_with: set[int] = set()  # signals
        self._taking_stacks = asyncio.Lock()
        self._killer: asyncio.TimerHandle | None = None
        self._litter: list[str] = []  # the fork server removes it, even if we are killed; and we do, if it is

    @property
    def is_stopping(self) -> bool:
        return bool(self._stopped_with) and not self.empty.is_set()

    def has_written(self) -> bool:
        """Since this was last asked."""
        answer, self._has_written = self._has_written, False
        return answer

    # Orders.

    def start(self) -> None:
        try:
            for slot, rank in enumerate(self.placement.ranks):
                self._spawn(slot, rank)
        except OSError as error:
            raise MusterError(f"cannot start the ranks: {error}.", code=1) from None

    def signal(self, number: int, from_outside: bool = False) -> None:
        self._order(wire.Signal(int(number), from_outside))

    def freeze(self) -> None:
        self.is_frozen = True
        self.signal(signal.SIGSTOP)

    def wake(self) -> None:
        if self.is_frozen:
            self.is_frozen = False
            self.signal(signal.SIGCONT)

    def lease(self, until: float | None) -> None:
        self._order(wire.Lease(until))

    def stop(self, order: m.StopRanks) -> None:
        is_first = not self._stopped_with
        self._stopped_with |= {order.signal, signal.SIGKILL}
        if not self.fork_server.process or not self.processes:
            self._on_empty()
        elif order.signal == signal.SIGKILL:
            self._order(wire.Kill())
        elif is_first and not self.empty.is_set():
            self._killer = asyncio.get_running_loop().call_later(self.grace, self._kill_after_grace)
            spared = [rank - self.placement.first_rank for rank in order.spared]
            self._order(wire.Stop(int(order.signal), order.from_outside, spared))

    async def gone(self) -> None:
        """Wait until the node is empty, but not for ever: a process that is stuck in a driver outlasts KILL."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.empty.wait(), self.grace + UNKILLABLE)
        self._on_empty()

    async def stacks(self, native: bool) -> list[Stack]:
        async with self._taking_stacks:
            taken = await asyncio.gather(*map(self._take_stack, self.processes))
        if native:
            examples: dict[tuple[str, ...], tuple[Stack, int]] = {}
            for stack, process in zip(taken, self.processes, strict=True):
                if stack.frames and process.pid and process.code is None:
                    examples.setdefault(tuple(stack.frames), (stack, process.pid))
            await asyncio.gather(*(self._add_native(*pair) for pair in [*examples.values()][:_MAX_NATIVE_STACKS]))
        return taken

    def _order(self, order: wire.Order) -> None:
        if not self.empty.is_set():
            self.fork_server.send(order)

    def _spawn(self, slot: int, rank: int) -> None:
        spec, assignment, setup = self.launch.spec, self.assignment, self.node.setup
        local_rank = self.placement.first_local_rank + slot
        log, binding = self.node.logs.open(assignment, slot), setup.bindings[local_rank]
        outputs = [
            Output(
                partial(self._show, rank, log, stream),
                self.uplink.valve,
                None if stream in log.redirected else self.launch.terminals.get(stream),
            )
            for stream in (1, 2)
        ]
        self.processes.append(process := RankProcess(rank, log, outputs, memory_file("stack")))
        # A program that drives Ray is no rank: given RANK, transformers would start a process group in it.
        own = {} if spec.ray.driver else variables.rank_variables(spec, assignment, slot)
        if setup.slurm_cpus:
            own |= slurm.task_variables(assignment, slot, setup.slurm_cpus)
        own |= log.variables | binding.variables
        if spec.ranks.virtual_local_rank:
            own |= devices.narrow([local_rank], setup.environ)
        if spec.program.call:
            process.result_file = memory_file("result")
            own["MUSTER_RESULT"] = path_of(process.result_file)
        # DeepSpeed makes one of these for each CPU rank, and never removes it.
        shm = f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{assignment.master_addr}_{assignment.master_port}"
        self._litter += (litter := [f"{shm}_{rank}", *log.litter])
        argv = variables.rank_command(spec, local_rank)
        order = wire.Spawn(slot, argv, self.node.late_variables | own, binding.cpus, OPEN_FILES, litter)
        fds = [self._open_stdin(rank), *(output.rank_end for output in outputs)]
        self.fork_server.send(order, fds=[*fds, process.stack_file])
        for fd in fds:
            os.close(fd)

    def _open_stdin(self, rank: int) -> int:
        spec = self.launch.spec
        is_reader = rank == spec.console.stdin_rank
        if is_reader and self.uplink.is_remote:
            self.stdin = RemoteStdin(self.launch.terminals.get(0), self.send)
            return self.stdin.rank_end
        if not self.uplink.is_remote and (is_reader or spec.dialect.shares_stdin):
            return os.dup(0)
        return os.open(os.devnull, os.O_RDONLY)

    def _show(self, rank: int, log: RankLog, stream: int, data: bytes) -> None:
        self._has_written = True
        if shown := log.write(stream, data):
            self.uplink.output(rank, stream, shown)

    def _kill_after_grace(self) -> None:
        text = f"killing what still runs after the grace of {self.grace:g} s"
        self.uplink.post(m.Notice(text, self.host, is_warning=True))
        self._order(wire.Kill())

    async def _take_stack(self, process: RankProcess) -> Stack:
        if process.code is not None:
            return Stack(self.host, process.rank, RankState.EXITED, code=process.code)
        if process.pid is None or self.empty.is_set():
            return Stack(self.host, process.rank, RankState.NOT_STARTED)
        if process.in_mpi_finalize:
            return Stack(self.host, process.rank, RankState.IN_MPI_FINALIZE)
        file = os.dup(process.stack_file)  # the attempt may end meanwhile
        try:
            return await stacks.take(self.host, process.rank, process.pid, file)
        finally:
            os.close(file)

    async def _add_native(self, stack: Stack, pid: int) -> None:
        stack.native = await stacks.native(pid, self.fork_server.environ.get("PATH"))

    # News, from the fork server or from a rank itself.

    def on_event(self, event: wire.Event) -> None:
        if self.empty.is_set():
            return
        match event:
            case wire.Started(slot, pid):
                self.processes[slot].pid = pid
            case wire.NotStarted(slot, code, reason):
                self._fail(slot, FailureKind.NOT_STARTED, code, reason)
            case wire.Raised(slot, code, summary, traceback):
                self._fail(slot, FailureKind.EXCEPTION if traceback else FailureKind.EXIT, code, summary, traceback)
            case wire.Verdict(slot, code, text):
                self._fail(slot, FailureKind.RAY_DRIVER, code, text)
            case wire.InMpiFinalize(slot, inside):
                self.processes[slot].in_mpi_finalize = inside
                self._tell_if_finished()
            case wire.Exited():
                self._on_exit(event)
            case wire.ServerDied(code, output):
                self._on_server_death(code, output)
            case wire.Empty():
                self._on_empty()

    def _fail(
        self, slot: int, kind: FailureKind, code: int, summary: str = "", traceback: str = "", evidence: str = ""
    ) -> None:
        process = self.processes[slot]
        if process.failure:
            return
        stderr_tail = process.outputs[1].tail()
        failure = Failure(kind, self.host, process.rank, code, summary, traceback, stderr_tail, evidence)
        failure.local_world_size, failure.nnodes = self.placement.local_world_size, self.placement.nnodes
        process.failure = classify(failure)
        if exit_status(code) not in {exit_status(-number) for number in self._stopped_with}:  # else it is our doing
            self.send(m.Failed(self.assignment.attempt, process.failure))

    def _on_exit(self, exited: wire.Exited) -> None:
        process = self.processes[exited.slot]
        process.code = exited.code
        self.usage.append(m.Usage(process.rank, exited.code, round(exited.cpu_seconds, 3), exited.peak_bytes))
        if exited.code:
            kind, evidence = self._deaths.examine(exited.code, exited.peak_bytes)
            self._fail(exited.slot, kind, exited.code, "", stacks.at_crash(process.stack_file), evidence)
        else:
            self._tell_if_finished()

    def _tell_if_finished(self) -> None:
        processes = self.processes
        if len(processes) < self.placement.nproc_per_node or any(each.failure for each in processes):
            return
        if len(self.usage) == len(processes):
            self.send(m.Done(self.assignment.attempt))
        elif all(each.in_mpi_finalize or each.code == 0 for each in processes):
            self.send(m.Finalizing(self.assignment.attempt))

    def _on_server_death(self, code: int, output: str) -> None:
        summary = f"muster's fork server {fate(code)}, and took the ranks with it{output}"
        failure = Failure(FailureKind.FORK_SERVER_DIED, self.host, self.placement.first_rank, summary=summary)
        self.send(m.Failed(self.assignment.attempt, failure))
        if self._stopped_with:
            self._on_empty()

    def _on_empty(self) -> None:
        if self.empty.is_set():
            return
        self.empty.set()
        if self._killer:
            self._killer.cancel()
            self._killer = None
        if self.stdin:
            self.stdin.close()
        if not self.fork_server.process:
            tree.remove_litter(self._litter)
        for process in self.processes:
            while process.outputs:  # they hold us, and the attempt is to be freed without the garbage collector
                process.outputs.pop(0).reader.close()
            process.log.close(process.failure)
            os.close(process.stack_file)
            if process.result_file is not None:
                with open(process.result_file, "rb") as result:
                    self.uplink.output(process.rank, RESULT, result_frame(self.assignment.attempt, result.read()))
