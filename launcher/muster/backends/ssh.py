"""One ssh for each host."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from muster.backends.base import Backend, from_here, take
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol.transport import Transport

if TYPE_CHECKING:
    from muster.frontend.driver import Driver

# There is no terminal to prompt on, and a dead host is to be noticed.
_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=10", "-oServerAliveCountMax=5"]


class Ssh(Backend):
    transport = Transport("ssh")

    @classmethod
    def resolve(cls, launch: Launch, environ: Mapping[str, str]) -> Launch:
        if not (hosts := launch.spec.resources.hosts):
            raise MusterError(f"the {launch.backend} backend needs hosts. Give --hosts or --hostfile.")
        return cls.on_hosts(launch, take(launch.spec, hosts, "the host list"), from_here(environ), environ)

    def describe(self) -> list[str]:
        return [shlex.join(self._command(node)) for node in range(len(self.launch.hosts))]

    async def run(self, driver: Driver) -> None:
        from muster.system.waiting import together

        nodes = range(len(self.launch.hosts))
        await together(*(driver.run_agents(range(node, node + 1), self._command(node)) for node in nodes))

    def ssh(self, more_options: Sequence[str] = ()) -> list[str]:
        # ssh keeps the first value, so the user's go first.
        return ["ssh", *self.spec.launcher.ssh_args, *more_options, *_OPTIONS, "--"]

    def remote_command(self) -> str:
        """For the login shell, whichever it is. The node rank is to follow."""
        # An interpreter from an environment module may not even start without its libraries.
        libraries = [f"LD_LIBRARY_PATH={path}" for path in [self.environ.get("LD_LIBRARY_PATH")] if path]
        return "exec " + shlex.join(["env", *libraries, *self.agent_command(0)[:-1]])

    def _command(self, node: int) -> list[str]:
        return [*self.ssh(), self.launch.hosts[node].target, f"{self.remote_command()} {node}"]
