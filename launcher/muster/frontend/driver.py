"""The driver: has a backend start the agents, and relays between them and the frontend. Nothing dials back to it."""

import asyncio
import collections
import os
import signal
import sys
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Any

from muster.control.coordinator import HEARTBEAT
from muster.frontend import process
from muster.frontend.frontend import Frontend
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.transport import LAUNCH_VARIABLE, Decoder, Transport, pack_launch
from muster.system.waiting import cancel
from muster.words import beneath, fate, fold_texts

_TIMEOUT = 35  # longer than the coordinator's, whose account of a silent node comes first
_FOLD = 0.2  # hosts that fail alike mostly do so together
_LOST = 1.0
_LINGER = 5.0  # for a transport to end by itself, so that Slurm's accounts get the agents' own codes
_MAX_VARIABLE = 100_000


class Connection:
    """The driver's end of one way to agents: an ssh to one, or an srun to all."""

    def __init__(self, driver: "Driver", nodes: range, send: Callable[[bytes], object], hang_up: Callable[[], object]):
        self.driver, self.nodes, self._send, self._hang_up = driver, nodes, send, hang_up
        self.words: collections.deque[str] = collections.deque(maxlen=12)  # the transport's own
        self.decoders = {stream: Decoder(driver.hear, driver.output, self._on_noise) for stream in (1, 2)}
        self.open, self.hung_up = True, False
        self.on_word: Callable[[Connection, str], None] | None = None

    def send(self, data: bytes) -> None:
        if self.open and not self.hung_up:
            self._send(data)

    def hang_up(self) -> None:
        self.hung_up = True
        self._hang_up()

    def end(self, how: str) -> None:
        """The transport is gone; `how` reads like "ssh exited with code 255"."""
        self.open = False
        self.driver.lose(self, self.nodes, how)

    def _on_noise(self, word: str) -> None:
        if word.strip("-="):  # Open MPI rules off its messages
            self.words.append(word[:500])
        if self.on_word:
            self.on_word(self, word)


class Driver:
    def __init__(self, launch: Launch, transport: Transport, frontend: Frontend) -> None:
        self.launch, self.transport, self.frontend = launch, transport, frontend
        self.loop = asyncio.get_running_loop()
        self.valve = frontend.valve
        self.names = launch.rendezvous.names
        self.packed = pack_launch(launch, transport)
        self.lines: list[Connection] = []
        self.missed = dict.fromkeys(range(len(self.names)), 0)  # beats, for each node that has not ended
        self.greeted: set[int] = set()
        self.meet: m.CoordinatorAddress | None = None
        self.started = False
        self.verdict: m.Finished | None = None  # the coordinator's
        self.troubles: dict[int, m.Finished] = {}  # of nodes that ended by themselves, or were lost
        self.over = asyncio.Event()
        self.born = self.heard_at = time.monotonic()
        frontend.connected = [0.0] * len(self.names)
        frontend.request = self.request

    async def run(self, start_agents: Callable[["Driver"], Coroutine[Any, Any, None]]) -> m.Finished:
        transports = asyncio.create_task(start_agents(self))
        transports.add_done_callback(lambda _: self.over.set())
        beating = asyncio.create_task(self._beat())
        try:
            await self.over.wait()
            if self.verdict and self.started:
                # mpirun drops the output that it still holds when its last task ends, so node 0 stays
                # until we hang up. If a node was lost, it is among those that we wait for.
                is_abrupt = self.verdict.node_lost or self.verdict.halted_by == signal.SIGKILL
                timeout = _LOST if is_abrupt else _TIMEOUT
                await self._linger(timeout, transports, lambda: any(map(self._is_sound, self.missed)))
                for line in self.lines:
                    self.lose(line, line.nodes, "its last output did not arrive")
            for line in self.lines:
                line.hang_up()  # this ends an agent that never joined
            await self._linger(_LINGER, transports, lambda: any(map(self._may_speak, self.lines)))
        finally:
            await cancel(beating, transports)
        if not transports.cancelled():
            transports.result()
        return self._outcome()

    def connect(self, nodes: range, send: Callable[[bytes], object], hang_up: Callable[[], object]) -> Connection:
        self.lines.append(line := Connection(self, nodes, send, hang_up))
        if self.transport.reaches_all:
            send(self.packed + (m.encode(self.meet) if self.meet else b""))
        return line

    async def run_agents(
        self,
        nodes: range,
        command: list[str],
        env: Mapping[str, str] | None = None,
        on_word: Callable[[Connection, str], None] | None = None,
    ) -> None:
        """Run a command whose stdin and stdout lead to those agents."""
        theirs, ours = os.pipe()
        pipe = await process.open_pipe(ours)
        line = self.connect(nodes, pipe.write, pipe.close)
        line.on_word = on_word
        try:
            code = await process.run(command, theirs, line.decoders[1].feed, line.decoders[2].feed, self.valve, env)
        finally:
            pipe.close()
        line.end(f"{os.path.basename(command[0])} {fate(code)}")

    def launch_variables(self) -> dict[str, str]:
        """The Launch, for a transport on which only node 0 has stdin."""
        text = self.packed.decode().strip()
        starts = range(0, len(text), _MAX_VARIABLE)
        return {f"{LAUNCH_VARIABLE}{n:03}": text[at : at + _MAX_VARIABLE] for n, at in enumerate(starts)}

    def request(self, message: m.Message) -> None:
        if isinstance(message, m.Halt) and (not self.started or 0 not in self.missed):
            if not self.started or message.signal == signal.SIGKILL:  # no rank is there to be gentle with
                self.verdict = self.verdict or m.Finished(message.code, message.text, halted_by=message.signal)
                self.over.set()
        elif 0 in self.missed:
            self._send(message, [line for line in self.lines if 0 in line.nodes])

    def hear(self, node: int, message: m.Message) -> None:
        if node not in self.missed:
            return
        self.missed[node] = 0
        if node not in self.greeted:
            self.greeted.add(node)
            self.frontend.connected[node] = time.monotonic() - self.born
        match message:
            case m.CoordinatorAddress():
                self.meet = message
                self._send(message, self.lines)
            case m.Finished() if message.host and not self.over.is_set():
                self._on_trouble(node, message)
            case m.Finished() if message.host:  # because we have hung up
                del self.missed[node]
            case m.Finished():
                del self.missed[node]
                self.verdict = self.verdict or message
                self.over.set()
            case _:
                self.started |= isinstance(message, m.Planned)
                self.frontend.post(message)

    def output(self, rank: int, stream: int, data: bytes) -> None:
        self.heard_at, self.started = time.monotonic(), True
        self.frontend.output(rank, stream, data)

    def lose(self, line: Connection, nodes: range, how: str) -> None:
        for node in nodes:
            if node in self.missed and not line.hung_up and (node in self.greeted or not self.over.is_set()):
                words = beneath(line.words)
                started = node in self.greeted
                text = f"{how}." if started else f"muster did not start there: {how}."
                cure = "" if started else f"\n{_cure(how + words)}"
                self._on_trouble(node, m.Finished(1, text + words + cure, node_lost=started))

    def _on_trouble(self, node: int, finished: m.Finished) -> None:
        del self.missed[node]
        self.troubles[node] = finished
        if self.over.is_set():
            return
        if 0 in self.missed and len(self.missed) >= self.launch.rendezvous.size[0]:  # an elastic job goes on
            self.frontend.post(m.Notice(f"{self.names[node]}: {self.troubles.pop(node).text}"))
        elif not self.missed:
            self.over.set()
        elif len(self.troubles) == 1:
            self.loop.call_later(_FOLD, self._give_up)

    def _give_up(self) -> None:
        if not self.started:
            self.over.set()
        elif not self.verdict:  # without node 0, the others stop by themselves
            self.request(m.Halt(int(signal.SIGTERM), 1))

    def _outcome(self) -> m.Finished:
        # That the others then lost node 0 is no news, if we know what became of it.
        troubles = {
            node: trouble
            for node, trouble in self.troubles.items()
            if not (trouble.host and trouble.node_lost and 0 in self.troubles)
        }
        outcome = self.verdict or next(iter(troubles.values()), m.Finished(1, "the agents ended without a word."))
        if not troubles:
            return outcome
        told = fold_texts([(self.names[node], trouble.text) for node, trouble in sorted(troubles.items())])
        text = "\n".join(filter(None, [self.verdict.text if self.verdict else "", told]))
        lost = any(trouble.node_lost for trouble in troubles.values())
        restarts = max(outcome.restarts, self.launch.restarts)
        return replace(outcome, text=text, restarts=restarts, node_lost=lost and outcome.code != 0)

    async def _linger(
        self, silence: float, transports: "asyncio.Task[None]", more_may_come: Callable[[], bool]
    ) -> None:
        """Take the last output, for as long as it flows."""
        self.heard_at = time.monotonic()
        while not transports.done() and more_may_come() and time.monotonic() - self.heard_at < silence:
            await asyncio.sleep(0.005)
            if self.valve.behind:
                self.heard_at = time.monotonic()

    def _may_speak(self, line: Connection) -> bool:
        return line.open and any(map(self._is_sound, line.nodes))

    def _is_sound(self, node: int) -> bool:
        return node in self.greeted and node not in self.troubles

    def _send(self, message: m.Message, lines: list[Connection]) -> None:
        data = m.encode(message)
        for line in lines:
            line.send(data)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            self._send(m.Heartbeat(), self.lines)
            if self.valve.behind:  # we are not reading, so they cannot be heard
                continue
            for line in self.lines:
                for node in filter(self.missed.__contains__, line.nodes):
                    self.missed[node] += 1
                    # For a node that never came, we speak a beat before the coordinator: we know more.
                    limit, lead = (_TIMEOUT, 0) if node in self.greeted else (self.launch.join_timeout, 1)
                    if (self.missed[node] + lead) * HEARTBEAT >= limit:
                        self.lose(line, range(node, node + 1), f"no answer within {limit:g} s")


def _cure(words: str) -> str:
    if "No module named" in words:
        return f"Install muster there, for {sys.executable}."
    if "code 127" in words or "No such file" in words:
        return f"Every node needs {sys.executable}, with muster installed: use a shared folder, or the same path."
    if words.startswith("ssh") or "no answer" in words:
        return "Check that `ssh HOST true` works without a prompt; --join-timeout allows a slow host more time."
    return "The lines above are its own words."
