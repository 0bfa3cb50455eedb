"""The driver: has a backend start the agents, and relays between them and the frontend. Nothing dials back to it."""

import asyncio
import collections
import itertools
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from muster.errors import MusterError
from muster.frontend import driver_state as d
from muster.frontend import process
from muster.frontend.frontend import Frontend
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.endings import Outcome
from muster.protocol.transport import LAUNCH_VARIABLE, Decoder, Transport, pack_launch
from muster.system import debug
from muster.system.timers import Alarm
from muster.system.waiting import cancel
from muster.words import fate

_MAX_VARIABLE = 100_000
_MAX_PAUSE = 4.0


class Starter(Protocol):
    """What the driver needs of a backend."""

    transport: Transport

    def run(self, driver: "Driver") -> Coroutine[Any, Any, None]: ...

    def keep_only(self, nodes: Sequence[int], launch: Launch) -> Launch: ...


class Connection:
    """The driver's end of one transport: an ssh to one agent, or an srun to all. Its backend feeds it and ends it."""

    def __init__(
        self, driver: "Driver", nodes: range, write: Callable[[bytes], object], close: Callable[[], object]
    ) -> None:
        self._driver, self.nodes, self._write, self._close = driver, nodes, write, close
        self._stderr_tail: collections.deque[str] = collections.deque(maxlen=12)
        self._decoders = {stream: Decoder(driver.hear, driver.output, self._on_own_line) for stream in (1, 2)}
        self._is_open = True
        self.on_own_line: Callable[[Connection, str], None] | None = None  # for what the transport itself prints

    @property
    def stderr_tail(self) -> str:
        return "\n".join(self._stderr_tail)

    @property
    def is_mute(self) -> bool:
        """Whether its agents are still awaited, and none has spoken."""
        state = self._driver.state
        is_awaited = state.phase in (d.Phase.STARTING, d.Phase.RUNNING) and state.alive.issuperset(self.nodes)
        return is_awaited and state.greeted.isdisjoint(self.nodes)

    def feed(self, stream: int, data: bytes) -> None:
        self._decoders[stream].feed(data)

    def send(self, data: bytes) -> None:
        if self._is_open:
            self._write(data)

    def hang_up(self) -> None:
        self._is_open = False
        self._close()

    def end(self, summary: str, code: int | None) -> None:
        """The transport is gone. `code` is that of the process that `summary` speaks of, if one ended."""
        self._is_open = False
        for node in self.nodes:
            self._driver.handle(d.Disconnected(node, summary, code, self.stderr_tail))

    def end_if_mute(self, node: int, summary: str, code: int | None, delay: float) -> None:
        """One node's agent has ended. If it has ever spoken, it or the coordinator will say more than we could."""

        def check() -> None:
            # By now the agents may have been started again, by another connection.
            if self in self._driver.connections and node not in self._driver.state.greeted:
                self._driver.handle(d.Disconnected(node, summary, code, self.stderr_tail))

        self._driver.loop.call_later(delay, check)

    def _on_own_line(self, line: str) -> None:
        if line.strip("-="):  # Open MPI rules off its messages
            self._stderr_tail.append(line[:500])
            debug.log(f"the transport to node {self.nodes[0]} says", line[:500])
        if self.on_own_line:
            self.on_own_line(self, line)


class Driver:
    """The shell around a DriverState: its transports and its clock."""

    def __init__(self, launch: Launch, backend: Starter, frontend: Frontend) -> None:
        self.backend, self.frontend, self.valve = backend, frontend, frontend.valve
        self.loop = asyncio.get_running_loop()
        self.alarm = Alarm(self._on_alarm)
        self.processes = process.Processes(self.valve)
        self._begin(launch)

    def _begin(self, launch: Launch, delay: float = 0) -> None:
        """For each time that the agents are started."""
        self.launch, self.born = launch, self.loop.time() + delay
        self.state = d.DriverState(launch, self.backend.transport.name, self.born)
        self.packed = pack_launch(launch, self.backend.transport)
        self.connections: list[Connection] = []
        self.is_over = asyncio.Event()
        self.alarm.set(self.state.deadline)

    async def run(self) -> Outcome:
        delay = 0.0
        try:
            while True:
                await self._run_agents_once(delay)
                outcome, relaunch = self.state.outcome, self.state.relaunch()
                debug.log(f"driver, after the agents have ended: {relaunch}", outcome)
                if not relaunch:
                    return outcome
                self._begin_again(outcome, relaunch)
                delay = relaunch.delay
        except MusterError as error:
            return replace(Outcome.of_error(error, os.uname().nodename), restarts=self.launch.restarts)
        finally:
            self.processes.close()

    def _begin_again(self, outcome: Outcome, relaunch: d.Relaunch) -> None:
        is_free, old = bool(relaunch.nodes), self.state
        outcome = replace(outcome, restarts=outcome.restarts + (not is_free))
        launch = replace(
            self.launch, run=old.run, attempts=old.attempts, restarts=outcome.restarts, blamed=outcome.blamed
        )
        self.frontend.post(m.Restarting(outcome, launch.spec.supervision.max_restarts, is_free))
        if relaunch.nodes:
            launch = self.backend.keep_only(relaunch.nodes, launch)
            launch = replace(launch, rendezvous=replace(launch.rendezvous, order=relaunch.order))
            self.say(f"going on without {old.names[0]}; {launch.rendezvous.names[0]} takes over as node 0")
        if relaunch.delay:
            self.say(f"waiting {relaunch.delay:g} s, in case {old.names[0]} is only cut off and still runs ranks")
        self._begin(launch, relaunch.delay)

    async def _run_agents_once(self, delay: float) -> None:
        async def run_backend() -> None:
            try:
                await asyncio.sleep(delay)
                await self.backend.run(self)
            finally:
                self.handle(d.TransportsEnded())

        transports = asyncio.create_task(run_backend())
        try:
            await self.is_over.wait()
        finally:
            await cancel(transports)
        if not transports.cancelled():
            transports.result()

    def request(self, message: m.Message) -> None:
        """From the frontend."""
        self.handle(d.FromUser(message))

    # For backends.

    def connect(self, nodes: range, write: Callable[[bytes], object], close: Callable[[], object]) -> Connection:
        """`write` and `close` are those of the agents' stdin."""
        self.connections.append(connection := Connection(self, nodes, write, close))
        if self.backend.transport.reaches_all:
            write(self.packed)
        self.handle(d.Connected(nodes))
        return connection

    async def run_agents(
        self,
        nodes: range,
        command: list[str],
        env: Mapping[str, str] | None = None,
        on_own_line: Callable[[Connection, str], None] | None = None,
        is_worth_retrying: Callable[[str], bool] = lambda stderr_tail: False,
    ) -> None:
        """Run a command whose stdin and stdout lead to those agents. It is tried again only before they speak."""
        for tries in itertools.count():
            theirs, ours = os.pipe()
            pipe = await process.open_pipe(ours)
            connection = self.connect(nodes, pipe.write, pipe.close)
            connection.on_own_line = on_own_line
            try:
                code = await self.processes.run(command, theirs, connection.feed, env)
            finally:
                pipe.close()
            if not (connection.is_mute and is_worth_retrying(connection.stderr_tail)):
                return connection.end(f"{os.path.basename(command[0])} {fate(code)}", code)
            self.discard(connection)
            # At random, or all that were turned away together would come back together.
            await asyncio.sleep(min(_MAX_PAUSE, 0.2 * 1.5**tries) * (0.5 + os.urandom(1)[0] / 256))

    def discard(self, connection: Connection) -> None:
        """Another is to take its place."""
        connection.hang_up()
        self.connections.remove(connection)

    def launch_variables(self) -> dict[str, str]:
        """The Launch, for a transport on which only node 0 has stdin."""
        text = self.packed.decode().strip()
        starts = range(0, len(text), _MAX_VARIABLE)
        return {f"{LAUNCH_VARIABLE}{n:03}": text[at : at + _MAX_VARIABLE] for n, at in enumerate(starts)}

    def rename(self, node: int, name: str) -> None:
        """For a backend that learns only now where an agent runs."""
        self.state.names[node] = name

    def say(self, text: str) -> None:
        self.frontend.post(m.Notice(text))

    # For connections.

    def hear(self, node: int, message: m.Message) -> None:
        if isinstance(message, (m.Code, m.WantCode)):
            from muster.frozen.node import answer

            self._act([d.Send(answer(self.launch, message), node)])
        elif node in self.state.silences:  # else it is noise that looks like a frame
            if node not in self.state.greeted:
                self.frontend.agent_delays[node] = self.loop.time() - self.born
            self.handle(d.FromNode(node, message))

    def output(self, rank: int, stream: int, data: bytes) -> None:
        self.handle(d.Output())
        self.frontend.output(rank, stream, data)

    def handle(self, event: d.Event) -> None:
        if not (
            isinstance(event, (d.Output, d.NotListening))
            or (isinstance(event, d.FromNode) and m.is_routine(event.message))
        ):
            debug.log(f"driver, in {self.state.phase.name}", event)
        self._act(self.state.receive(event, self.loop.time()))

    def _on_alarm(self) -> None:
        if self.valve.behind:
            self.handle(d.NotListening())
        self._act(self.state.tick(self.loop.time()))

    def _act(self, actions: list[d.Action]) -> None:
        for action in actions:
            if isinstance(action, d.HangUp) or not m.is_routine(action.message):
                debug.log(f"driver, in {self.state.phase.name}, does", action)
            match action:
                case d.Show(message):
                    self.frontend.post(message)
                case d.Send(message, node):
                    data = m.encode(message)
                    for connection in self.connections:
                        if node is None or node in connection.nodes:
                            connection.send(data)
                case d.HangUp():
                    for connection in self.connections:
                        connection.hang_up()
        self.alarm.set(self.state.deadline)
        if self.state.phase is d.Phase.OVER:
            self.is_over.set()
