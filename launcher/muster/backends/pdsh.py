"""One pdsh for all hosts.

pdsh forwards no stdin and reports no single host's end. So it runs, for each host, a shell that gives ssh
a private pipe of the driver's to read, and that says how ssh ended.
"""

from __future__ import annotations

import getopt
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from muster.backends.ssh import Ssh, was_dropped
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.words import fate

if TYPE_CHECKING:
    from muster.frontend.driver import Connection, Driver

_FOR_SSH = {"-t": "ConnectTimeout", "-l": "User"}
_STDERR_LAG = 0.05  # ssh's last lines are on the other stream, and may be a moment behind
_ENDED = b"@muster-ended:"


class Pdsh(Ssh):
    def __init__(self, launch: Launch, environ: Mapping[str, str]) -> None:
        super().__init__(launch, environ)
        try:
            pairs, self.options = getopt.getopt([*self.spec.launcher.launcher_args], "t:l:R:u:f:w:x:M:g:X:F:NKSbkdaAiv")
        except getopt.GetoptError as error:
            raise MusterError(f"the arguments for pdsh: {error}. Check --launcher-args.") from None
        for flag, value in pairs:
            if flag in _FOR_SSH:  # pdsh passes these on only to an ssh that it starts itself
                self.ssh_options = [*self.ssh_options, f"-o{_FOR_SSH[flag]}={value}"]
            elif flag != "-N":  # we need the labels, and users never see them
                self.options += filter(None, [flag, value])

    def describe(self) -> list[str]:
        return [shlex.join(self._pdsh(first_pipe=100))]

    async def run(self, driver: Driver) -> None:
        import asyncio

        from muster.frontend.process import open_pipe
        from muster.system.waiting import cancel

        # The shells find their pipes by number, so those must stand in a row.
        first_pipe = max(map(int, os.listdir("/proc/self/fd"))) + len(self.launch.hosts) + 64
        connections: dict[bytes, Connection] = {}
        for node, host in enumerate(self.launch.hosts):
            theirs, ours = os.pipe()
            os.dup2(theirs, first_pipe + node, inheritable=False)
            os.close(theirs)
            pipe = await open_pipe(ours)
            pipe.write(f"{host.target}\n".encode())
            connections[self._label(node).encode()] = driver.connect(range(node, node + 1), pipe.write, pipe.close)
        env = {name: value for name, value in self.environ.items() if name not in ("WCOLL", "FANOUT")}
        endings: list[asyncio.Task[None]] = []

        async def end(connection: Connection, code: int) -> None:
            if connection.is_mute or code:
                await asyncio.sleep(_STDERR_LAG)
            if connection.is_mute and was_dropped(connection.stderr_tail):
                driver.discard(connection)
                await self.run_on(connection.nodes[0], driver)  # by itself, since pdsh cannot be given one more host
            else:
                connection.end(f"ssh {fate(code)}", code)

        sorter = _Sorter(connections, lambda *ended: endings.append(asyncio.create_task(end(*ended))))
        try:
            stdin = os.open(os.devnull, os.O_RDONLY)
            code = await driver.processes.run(self._pdsh(first_pipe), stdin, sorter.feed, env)
            for connection in set(connections.values()) - sorter.ended:
                connection.end(f"pdsh {fate(code)}", code)
            await asyncio.gather(*endings)
        finally:
            await cancel(*endings)
            for connection in connections.values():
                connection.hang_up()
            os.closerange(first_pipe, first_pipe + len(self.launch.hosts))

    def _label(self, node: int) -> str:
        return re.sub(r"[:%]", "_", self.launch.hosts[node].name)  # pdsh would take an IPv6 address apart

    def _pdsh(self, first_pipe: int) -> list[str]:
        script = (
            f"exec </proc/{os.getpid()}/fd/$(({first_pipe} + $1)); read -r target; "
            f'{shlex.join(self.ssh())} "$target" {shlex.quote(self.remote_command())} "$1"; '
            f"echo {_ENDED.decode()}$?"
        )
        count = len(self.launch.hosts)
        # Its fan-out counts running commands, and ours all run to the end.
        options = ["-R", "exec", "-K", "-f", str(count), "-w", ",".join(map(self._label, range(count)))]
        return ["pdsh", *self.options, *options, "sh", "-c", script.replace("%", "%%"), "sh", "%n"]


class _Sorter:
    """Hands each line of pdsh's output to the host that it came from, and pdsh's own lines to all."""

    def __init__(self, connections: dict[bytes, Connection], on_end: Callable[[Connection, int], None]) -> None:
        self.connections, self.on_end = connections, on_end  # by label
        self.ended: set[Connection] = set()
        self.unfinished = {1: b"", 2: b""}

    def feed(self, stream: int, data: bytes) -> None:
        *lines, self.unfinished[stream] = (self.unfinished[stream] + (data or b"\n")).split(b"\n")
        for line in filter(None, lines):
            label, _, said = line.partition(b": ")
            if not (connection := self.connections.get(label)):
                for each in self.connections.values():
                    each.feed(stream, line + b"\n")
                continue
            said, ended, code = said.partition(_ENDED)
            connection.feed(stream, said + b"\n")
            if ended:
                self.ended.add(connection)
                self.on_end(connection, int(code))
