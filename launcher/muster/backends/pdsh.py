"""One pdsh for all hosts.

pdsh forwards no stdin and reports no single host's end. So it runs, for each host, a shell that gives ssh
a private pipe of the driver's to read, and that says how ssh ended.
"""

from __future__ import annotations

import getopt
import os
import re
import shlex
from typing import TYPE_CHECKING

from muster.backends.ssh import Ssh
from muster.errors import MusterError
from muster.job.spec import JobSpec
from muster.words import fate

if TYPE_CHECKING:
    from collections.abc import Callable

    from muster.frontend.driver import Connection, Driver

_FOR_SSH = {"-t": "ConnectTimeout", "-l": "User"}
_ENDED = b"@muster-ended:"


class Pdsh(Ssh):
    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        try:
            pairs, self.options = getopt.getopt(spec.launcher_args, "t:l:R:u:f:w:x:M:g:X:F:NKSbkdaAiv")
        except getopt.GetoptError as error:
            raise MusterError(f"the arguments for pdsh: {error}. Check --launcher-args.") from None
        for flag, value in pairs:
            if flag in _FOR_SSH:  # pdsh passes these on only to an ssh that it starts itself
                spec.ssh_args.append(f"-o{_FOR_SSH[flag]}={value}")
            elif flag != "-N":  # we need the labels, and users never see them
                self.options += filter(None, [flag, value])

    def describe(self) -> list[str]:
        return [shlex.join(self._pdsh(first_pipe=100))]

    async def run(self, driver: Driver) -> None:
        from muster.frontend import process

        # The shells find their pipes by number, so those must stand in a row.
        first_pipe = max(map(int, os.listdir("/proc/self/fd"))) + len(self.hosts) + 64
        lines: dict[bytes, Connection] = {}
        endings: dict[Connection, str] = {}
        for node, host in enumerate(self.hosts):
            theirs, ours = os.pipe()
            os.dup2(theirs, first_pipe + node, inheritable=False)
            os.close(theirs)
            pipe = await process.open_pipe(ours)
            pipe.write(f"{host.target}\n".encode())
            lines[self._label(node).encode()] = driver.connect(range(node, node + 1), pipe.write, pipe.close)
        env = {name: value for name, value in os.environ.items() if name not in ("WCOLL", "FANOUT")}
        stdin = os.open(os.devnull, os.O_RDONLY)
        try:
            code = await process.run(
                self._pdsh(first_pipe), stdin, _sort(lines, 1, endings), _sort(lines, 2, endings), driver.valve, env
            )
            for line in lines.values():
                line.end(endings.get(line) or f"pdsh {fate(code)}")
        finally:
            for line in lines.values():
                line.hang_up()
            os.closerange(first_pipe, first_pipe + len(self.hosts))

    def _label(self, node: int) -> str:
        return re.sub(r"[:%]", "_", self.hosts[node].name)  # pdsh would take an IPv6 address apart

    def _pdsh(self, first_pipe: int) -> list[str]:
        script = (
            f"exec </proc/{os.getpid()}/fd/$(({first_pipe} + $1)); read -r target; "
            f'{shlex.join(self.ssh())} "$target" {shlex.quote(self.remote_command())} "$1"; '
            f"echo {_ENDED.decode()}$?"
        )
        count = len(self.hosts)
        # Its fan-out counts running commands, and ours all run to the end.
        options = ["-R", "exec", "-K", "-f", str(count), "-w", ",".join(map(self._label, range(count)))]
        return ["pdsh", *self.options, *options, "sh", "-c", script.replace("%", "%%"), "sh", "%n"]


def _sort(lines: dict[bytes, Connection], stream: int, endings: dict[Connection, str]) -> Callable[[bytes], None]:
    """Hands each line of pdsh's output to the host that it came from, and pdsh's own words to all."""
    rest = b""

    def receive(data: bytes) -> None:
        nonlocal rest
        *texts, rest = (rest + (data or b"\n")).split(b"\n")
        for text in filter(None, texts):
            label, _, said = text.partition(b": ")
            if label not in lines:
                for line in lines.values():
                    line.decoders[stream].feed(text + b"\n")
                continue
            said, ended, code = said.partition(_ENDED)
            lines[label].decoders[stream].feed(said + b"\n")
            if ended:  # ssh's last words are on the other stream, and may be a moment behind
                line = lines[label]
                endings[line] = f"ssh {fate(int(code))}"
                line.driver.loop.call_later(0.05, line.end, endings[line])

    return receive
