"""The ranks of one node in one attempt: starts them, hears how they end, and stops them."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from muster.agent import stacks
from muster.agent.evidence import Evidence
from muster.agent.forkserver_client import ForkServerClient
from muster.agent.logs import Logs, RankLog
from muster.agent.node_setup import NodeSetup
from muster.agent.output import Output
from muster.agent.remote_stdin import RemoteStdin
from muster.forkserver import tree, wire
from muster.forkserver.scratch import memory_file
from muster.job import devices, variables
from muster.job.launch import Launch
from muster.job.plan import Placement
from muster.protocol import messages as m
from muster.protocol.transport import RESULT
from muster.system.limits import OPEN_FILES
from muster.system.pipes import Valve, path_of
from muster.words import fate


class Uplink(Protocol):
    """The way from an agent to the user: the frontend itself, or the transport to it."""

    valve: Valve
    is_remote: bool

    def post(self, message: m.Message) -> None: ...

    def output(self, rank: int, stream: int, data: bytes) -> None: ...


@dataclass
class Rank:
    number: int
    log: RankLog
    outputs: list[Output]
    stack_file: int
    result_file: int | None = None
    pid: int | None = None
    code: int | None = None
    failure: m.Failure | None = None


class Ranks:
    def __init__(
        self,
        launch: Launch,
        placement: Placement,
        fork_server: ForkServerClient,
        uplink: Uplink,
        send: Callable[[m.Message], None],
    ) -> None:
        self.launch, self.placement, self.fork_server = launch, placement, fork_server
        self.uplink, self.send = uplink, send
        self.host = socket.gethostname()
        self.ranks: list[Rank] = []
        self.usage: list[m.Usage] = []
        self.keyboard: RemoteStdin | None = None
        self.evidence = Evidence()
        self.spoke = False  # since the agent last asked
        self.sent: set[int] = set()  # the signals that we have stopped them with
        self.empty = asyncio.Event()
        self.taking_stacks = asyncio.Lock()
        self.killer: asyncio.TimerHandle | None = None
        self.litter: list[str] = []  # the fork server removes it, even if we are killed; and we do, if it is

    def start(self, setting: NodeSetup, logs: Logs, late: dict[str, str]) -> None:
        spec, master = self.launch.spec, f"{self.placement.master_addr}_{self.placement.master_port}"
        # DeepSpeed makes one of these for each CPU rank, and never removes it.
        shm = f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{master}"
        for slot, number in enumerate(self.placement.ranks):
            local = self.placement.first_local_rank + slot
            log, binding = logs.open(self.placement, slot), setting.bindings[local]
            outputs = [
                Output(
                    partial(self._show, number, log, stream),
                    self.uplink.valve,
                    None if stream in log.redirected else self.launch.terminals.get(stream),
                )
                for stream in (1, 2)
            ]
            self.ranks.append(rank := Rank(number, log, outputs, memory_file("stack")))
            # A program that drives Ray is no rank: given RANK, transformers would start a process group in it.
            own = {} if spec.ray.driver else variables.rank_variables(spec, self.placement, slot)
            own |= log.variables | binding.variables
            if spec.virtual_local_rank:
                own |= devices.narrow([local], setting.environ)
            if spec.call:
                rank.result_file = memory_file("result")
                own["MUSTER_RESULT"] = path_of(rank.result_file)
            self.litter += (litter := [f"{shm}_{number}", *log.litter])
            order = wire.Spawn(slot, variables.rank_command(spec, local), late | own, binding.cpus, OPEN_FILES, litter)
            fds = [self._stdin(number), *(output.rank_end for output in outputs)]
            self.fork_server.send(order, fds=[*fds, rank.stack_file])
            for fd in fds:
                os.close(fd)

    def on_event(self, event: wire.Event) -> None:
        """News from the fork server, or from a rank itself."""
        if self.empty.is_set():
            return
        match event:
            case wire.Started(slot, pid):
                self.ranks[slot].pid = pid
            case wire.NotStarted(slot, code, reason):
                self._fail(self.ranks[slot], code, reason)
            case wire.Raised(slot, code, summary, traceback):
                self._fail(self.ranks[slot], code, summary, traceback)
            case wire.Verdict(slot, code, text):
                self._fail(self.ranks[slot], code, text)
            case wire.Exited(slot, code, cpu_seconds, peak_bytes):
                self._on_exited(slot, code, cpu_seconds, peak_bytes)
            case wire.ServerDied(code, output):
                self._on_orphaned(f"muster's fork server {fate(code)}, and took the ranks with it{output}")
            case wire.Empty():
                self._on_empty()

    def deliver(self, number: int, from_outside: bool = False) -> None:
        self.fork_server.send(wire.Signal(int(number), from_outside))

    def stop(self, stop: m.Stop) -> None:
        first, self.sent = not self.sent, self.sent | {stop.signal, signal.SIGKILL}
        if not self.fork_server.process or not self.ranks:
            self._on_empty()
        elif stop.signal == signal.SIGKILL:
            self.fork_server.send(wire.Kill())
        elif first:
            self.killer = asyncio.get_running_loop().call_later(self.launch.spec.grace, self._kill_late)
            spare = [rank - self.placement.first_rank for rank in stop.spare]
            self.fork_server.send(wire.Stop(int(stop.signal), stop.from_outside, spare))

    async def gone(self) -> None:
        """Wait until the node is empty, but not for ever: a process that is stuck in a driver outlasts KILL."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.empty.wait(), self.launch.spec.grace + 5)
        self._on_empty()

    async def stacks(self, native: bool) -> list[m.Stack]:
        async def take(rank: Rank) -> m.Stack:
            if rank.code is not None or rank.pid is None or self.empty.is_set():
                state = "has not started" if rank.code is None else f"exited with code {rank.code}"
                return m.Stack(self.host, rank.number, [], state)
            file = os.dup(rank.stack_file)  # the attempt may end meanwhile
            try:
                return m.Stack(self.host, rank.number, *await stacks.take(rank.pid, file))
            finally:
                os.close(file)

        async with self.taking_stacks:
            taken = await asyncio.gather(*map(take, self.ranks))
        examples = {
            tuple(stack.frames): (stack, rank) for stack, rank in zip(taken[::-1], self.ranks[::-1], strict=True)
        }

        async def deepen(stack: m.Stack, rank: Rank) -> None:
            if native and stack.frames and rank.pid and rank.code is None:
                stack.native = await stacks.native(rank.pid, self.fork_server.environ.get("PATH"))

        await asyncio.gather(*(deepen(*pair) for pair in list(examples.values())[:8]))
        return taken

    def _stdin(self, rank: int) -> int:
        spec = self.launch.spec
        if rank == spec.stdin_rank and self.uplink.is_remote:
            self.keyboard = RemoteStdin(self.launch.terminals.get(0), self.send)
            return self.keyboard.rank_end
        # Under both peers all ranks share stdin, and torch.distributed.breakpoint counts on that.
        if not self.uplink.is_remote and (rank == spec.stdin_rank or spec.dialect != "run"):
            return os.dup(0)
        return os.open(os.devnull, os.O_RDONLY)

    def _show(self, rank: int, log: RankLog, stream: int, data: bytes) -> None:
        self.spoke = True
        if shown := log.write(stream, data):
            self.uplink.output(rank, stream, shown)

    def _kill_late(self) -> None:
        grace = self.launch.spec.grace
        self.uplink.post(m.Notice(f"killing what still runs after the grace of {grace:g} s", self.host))
        self.fork_server.send(wire.Kill())

    def _fail(self, rank: Rank, code: int, summary: str = "", detail: str = "", evidence: str = "") -> None:
        if not rank.failure:
            last_words = rank.outputs[1].last_words()
            rank.failure = m.Failure(self.host, rank.number, code, summary, detail, last_words, evidence)
            if code not in {end for number in self.sent for end in (-number, 128 + number)}:
                self.send(m.Failed(self.placement.attempt, rank.failure))

    def _on_exited(self, slot: int, code: int, cpu: float, peak: int) -> None:
        rank = self.ranks[slot]
        rank.code = code
        self.usage.append(m.Usage(rank.number, code, round(cpu, 3), peak))
        if code:
            self._fail(rank, code, "", stacks.at_crash(rank.stack_file), self.evidence.on(-code, peak))
        elif len(self.usage) == self.placement.slots and not any(rank.failure for rank in self.ranks):
            self.send(m.Done(self.placement.attempt))

    def _on_orphaned(self, text: str) -> None:
        self.send(m.Failed(self.placement.attempt, m.Failure(self.host, self.placement.first_rank, 1, text)))
        if self.sent:
            self._on_empty()

    def _on_empty(self) -> None:
        if self.empty.is_set():
            return
        self.empty.set()
        if self.killer:
            self.killer.cancel()
        if self.keyboard:
            self.keyboard.close()
        if not self.fork_server.process:
            tree.remove_litter(self.litter)
        for rank in self.ranks:
            for output in rank.outputs:
                output.reader.close()
            rank.log.close(rank.failure)
            os.close(rank.stack_file)
            if rank.result_file is not None:
                with open(rank.result_file, "rb") as result:
                    self.uplink.output(rank.number, RESULT, result.read())
