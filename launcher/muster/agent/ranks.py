"""The ranks of one node in one attempt: starts them, hears how they end, and stops them."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from muster.agent import stacks
from muster.agent.failures import NCCL_TIMEOUT, Deaths, classify, last_match
from muster.agent.node import Node
from muster.agent.output import Output
from muster.agent.progress import Progress
from muster.agent.rank_process import RankProcess
from muster.agent.remote_stdin import RemoteStdin
from muster.agent.store import Store
from muster.errors import MusterError
from muster.forkserver import tree, wire
from muster.forkserver.rank import BOOT
from muster.forkserver.scratch import memory_file
from muster.job import variables
from muster.job.launch import Launch
from muster.job.plan import Assignment
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, Stack
from muster.protocol.results import RESULT, result_frame
from muster.protocol.timeouts import UNKILLABLE
from muster.schedulers import slurm
from muster.system.limits import open_files
from muster.system.pipes import Valve, path_of
from muster.words import exit_status, fate

_RARE_COUNT = 30.0  # seconds between counts of the collectives, where no --hang-timeout needs them sooner


class Uplink(Protocol):
    """The way from an agent to the user: the frontend itself, or the transport to it."""

    valve: Valve
    is_remote: bool

    def post(self, message: m.Message) -> None: ...

    def output(self, rank: int, stream: int, data: bytes) -> None: ...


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
        self.store = Store(assignment.placement, assignment.master_port, partial(send, m.WantStore()))
        self.empty = asyncio.Event()
        self.is_frozen = False
        self.is_awaited = False  # the coordinator is to hear when they are gone
        self._deaths = Deaths()
        self.progress = Progress(launch.spec.supervision.progress)
        self._counted_at, self._has_counted_more = time.monotonic(), False
        self._stopped_with: set[int] = set()  # signals
        self._told: set[type] = set()
        self._taking_stacks = asyncio.Lock()
        self._killer: asyncio.TimerHandle | None = None
        self._litter: list[str] = []  # the fork server removes it, even if we are killed; and we do, if it is

    @property
    def is_stopping(self) -> bool:
        return bool(self._stopped_with) and not self.empty.is_set()

    @property
    def collectives(self) -> int:
        return max((process.inspection.collectives for process in self.processes), default=0)

    def has_progressed(self) -> bool:
        """Since this was last asked. Collectives are counted now, and `_on_inspected` tells if they have moved."""
        supervision, inspections = self.launch.spec.supervision, [process.inspection for process in self.processes]
        has_written = self.progress.has_moved()
        if supervision.progress is None:
            if supervision.hang_timeout or time.monotonic() - self._counted_at > _RARE_COUNT:
                self._counted_at, self._has_counted_more = time.monotonic(), False
                for inspection in filter(lambda each: each.link, inspections):
                    inspection.request(wire.COUNT)
            # A thread may well go on logging beside a collective that hangs.
            has_written &= not any(each.runs_collectives for each in inspections)
        return has_written or any(process.in_debugger for process in self.processes)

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
        self._stopped_with.add(order.signal)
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

    async def stacks(self, request: m.AskStacks) -> list[Stack]:
        if request.for_diagnosis:
            self._notice_the_dying()
        async with self._taking_stacks:
            taken = await asyncio.gather(
                *(stacks.of_rank(self.host, process, request.for_diagnosis) for process in self.processes)
            )
        if request.native:
            await stacks.add_native(taken, self.processes, self.fork_server.environ.get("PATH"))
        return taken

    def type_into(self, typed: m.Typed) -> None:
        if 0 <= (slot := typed.rank - self.placement.first_rank) < len(self.processes):
            has_stdin = typed.rank == self.launch.spec.console.stdin_rank
            self.processes[slot].inspection.send(wire.Typed(None if has_stdin else typed.line))

    def _order(self, order: wire.Order) -> None:
        if not self.empty.is_set():
            self.fork_server.send(order)

    def _spawn(self, slot: int, rank: int) -> None:
        spec, assignment, setup = self.launch.spec, self.assignment, self.node.setup
        local_rank = self.placement.first_local_rank + slot
        log, binding = self.node.logs.open(assignment, slot), setup.bindings[local_rank]
        outputs = [
            Output(
                partial(self._show, slot, stream),
                self.uplink.valve,
                None if stream in log.redirected else self.launch.terminals.get(stream),
            )
            for stream in (1, 2)
        ]
        self.processes.append(process := RankProcess(rank, log, outputs, memory_file("stack")))
        process.gpu = self.node.gpus[local_rank] if local_rank < len(self.node.gpus) else None
        # A program that drives Ray is no rank: given RANK, transformers would start a process group in it.
        own = {} if spec.ray.driver else variables.rank_variables(spec, assignment, slot)
        if setup.slurm_cpus:
            own |= slurm.task_variables(assignment, slot, setup.slurm_cpus)
        own |= log.variables | binding.variables | self.store.variables
        own |= setup.device_variables(local_rank)
        if spec.program.call:
            process.result_file = memory_file("result")
            own["MUSTER_RESULT"] = path_of(process.result_file)
        # DeepSpeed makes one of these for each CPU rank, and never removes it.
        shm = f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{assignment.master_addr}_{assignment.master_port}"
        self._litter += (litter := [f"{shm}_{rank}", *log.litter])
        argv = variables.rank_command(spec, local_rank, setup.one_device_each)
        if wrapper := spec.ranks.wrapper_of(rank):
            process.wrapped = argv[0] if spec.program.kind == "program" else BOOT
        order = wire.Spawn(slot, argv, self.node.late_variables | own, binding.cpus, open_files(), litter, wrapper)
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

    def _show(self, slot: int, stream: int, data: bytes) -> None:
        process = self.processes[slot]
        self.progress.see(process.rank, data)
        if shown := process.log.write(stream, data):
            self.uplink.output(process.rank, stream, shown)
        # NCCL's watchdog says this at once, but aborts the rank only a minute later. Any rank could print those words.
        if stream == 2 and process.inspection.link and NCCL_TIMEOUT in data:
            process.inspection.request(wire.CALLS)

    def _kill_after_grace(self) -> None:
        text = f"killing what still runs after the grace of {self.grace:g} s"
        self.uplink.post(m.Notice(text, self.host, is_warning=True))
        self.stop(m.StopRanks(signal.SIGKILL))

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
            case wire.Meeting(slot, world_size):
                self.processes[slot].has_met = True
                if world_size == str(self.placement.world_size):
                    self._tell_once(m.Meeting(self.assignment.attempt))
            case wire.Listening(slot, fd):
                self.processes[slot].inspection.open(fd)
            case wire.Inspected():
                self._on_inspected(event)
            case wire.Prompt(slot, wanted):
                self._on_prompt(self.processes[slot], wanted)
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
        failure = Failure(kind, self.host, process.rank, code, summary, traceback, evidence=evidence)
        failure.local_world_size, failure.nnodes = self.placement.local_world_size, self.placement.nnodes
        process.failure = classify(failure, process.outputs[1].tail(), process.gpu)
        if exit_status(code) not in {exit_status(-number) for number in self._stopped_with}:  # else it is our doing
            self.send(m.Failed(self.assignment.attempt, process.failure))

    def _on_inspected(self, answer: wire.Inspected) -> None:
        process, supervision = self.processes[answer.slot], self.launch.spec.supervision
        has_moved = answer.done != process.inspection.collectives
        process.inspection.hear(answer)
        if has_moved and supervision.progress is None and not self._has_counted_more:
            self._has_counted_more = True
            self.send(m.Heartbeat(progress=True))
        if answer.is_doomed and (said := last_match(f"({NCCL_TIMEOUT.decode()}.*)", process.outputs[1].tail())):
            self._fail(answer.slot, FailureKind.PEER_TIMEOUT, 1, said)

    def _on_prompt(self, process: RankProcess, wanted: str) -> None:
        process.in_debugger = wanted != wire.NOTHING
        for output in process.outputs:
            output.flush()
        self.uplink.post(m.Prompt(process.rank, wanted))

    def _notice_the_dying(self) -> None:
        for slot, process in enumerate(self.processes):
            with suppress(OSError):
                if process.pid and process.code is None and (status := tree.Process(process.pid).exit_status):
                    self._on_death(slot, os.waitstatus_to_exitcode(status), peak_bytes=0)

    def _on_exit(self, exited: wire.Exited) -> None:
        process = self.processes[exited.slot]
        process.code = exited.code
        process.inspection.close()
        self.usage.append(m.Usage(process.rank, exited.code, round(exited.cpu_seconds, 3), exited.peak_bytes))
        if process.in_debugger:
            self._on_prompt(process, wire.NOTHING)
        if exited.code:
            self._on_death(exited.slot, exited.code, exited.peak_bytes)
        else:
            if not process.has_met:
                self._tell_once(m.LeftEarly(self.assignment.attempt, process.rank))
            self._tell_if_finished()

    def _tell_once(self, message: m.Message) -> None:
        if type(message) not in self._told:
            self._told.add(type(message))
            self.send(message)

    def _on_death(self, slot: int, code: int, peak_bytes: int) -> None:
        kind, evidence = self._deaths.examine(code, peak_bytes)
        self._fail(slot, kind, code, "", stacks.at_crash(self.processes[slot].stack_file), evidence)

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
        self.store.close()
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
            process.inspection.close()
            process.log.close(process.failure)
            os.close(process.stack_file)
            if process.result_file is not None:
                with open(process.result_file, "rb") as result:
                    self.uplink.output(process.rank, RESULT, result_frame(self.assignment.attempt, result.read()))
