"""One ssh for each host."""

from __future__ import annotations

import os
import shlex
from typing import TYPE_CHECKING

from muster.backends.base import Backend
from muster.errors import MusterError
from muster.job.spec import JobSpec

if TYPE_CHECKING:
    from muster.frontend.driver import Driver

# There is no terminal to prompt on, and a dead peer is to be noticed.
_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=15", "-oServerAliveInterval=10", "-oServerAliveCountMax=5"]


class Ssh(Backend):
    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        if not spec.hosts:
            raise MusterError(f"the {spec.backend} backend needs hosts. Give --hosts or --hostfile.")
        self.hosts = self.take(spec.hosts, "the host list")

    def describe(self) -> list[str]:
        return [shlex.join(self._command(node)) for node in range(len(self.hosts))]

    async def run(self, driver: Driver) -> None:
        from muster.system.waiting import together

        await together(*(driver.run_agents(range(at, at + 1), self._command(at)) for at in range(len(self.hosts))))

    def ssh(self) -> list[str]:
        # ssh keeps the first value, so the user's go first.
        return ["ssh", *self.spec.ssh_args, *_OPTIONS, "--"]

    def remote_command(self) -> str:
        """For the login shell, whichever it is. The node's index is to follow."""
        # An interpreter from an environment module may not even start without its libraries.
        libraries = [f"LD_LIBRARY_PATH={path}" for path in [os.environ.get("LD_LIBRARY_PATH")] if path]
        return "exec " + shlex.join(["env", *libraries, *self.agent_command(0)[:-1]])

    def _command(self, node: int) -> list[str]:
        return [*self.ssh(), self.hosts[node].target, f"{self.remote_command()} {node}"]
