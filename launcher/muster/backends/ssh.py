"""One ssh for each host."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from muster.backends.base import Backend, from_here, take
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.protocol.transport import Transport

if TYPE_CHECKING:
    from muster.frontend.driver import Driver

_OPTIONS = [
    *("-T", "-oBatchMode=yes"),  # there is no terminal to prompt on
    *("-oConnectTimeout=15", "-oServerAliveInterval=10", "-oServerAliveCountMax=5"),
    # Other jobs would share a master of ours, and die with it. One that the user has opened is still used.
    "-oControlMaster=no",
]
# An sshd that has more than MaxStartups connections waiting drops new ones before it says a word...
_DROPPED = r"(?:kex|ssh)_exchange_identification|Exceeded MaxStartups"
# ...and through a jump host, so seems to do one that cannot be reached or will not have us.
_REFUSED = r"open failed|forwarding failed|Permission denied|Could not resolve|Host key verification|connect to host"


class Ssh(Backend):
    transport = Transport("ssh")
    ssh_options: Sequence[str] = ()  # between the user's and ours

    @classmethod
    def resolve(cls, launch: Launch, environ: Mapping[str, str]) -> Launch:
        if not (hosts := launch.spec.resources.hosts):
            raise MusterError(f"the {launch.backend} backend needs hosts. Give --hosts or --hostfile.")
        return cls.on_hosts(launch, take(launch.spec, hosts, "the host list"), from_here(environ), environ)

    def describe(self) -> list[str]:
        return [shlex.join(self._command(node)) for node in range(len(self.launch.hosts))]

    async def run(self, driver: Driver) -> None:
        from muster.system.waiting import together

        await together(*(self.run_on(node, driver) for node in range(len(self.launch.hosts))))

    async def run_on(self, node: int, driver: Driver) -> None:
        await driver.run_agents(range(node, node + 1), self._command(node), is_worth_retrying=was_dropped)

    def ssh(self) -> list[str]:
        # ssh keeps the first value, so the user's go first.
        return ["ssh", *self.spec.launcher.ssh_args, *self.ssh_options, *_OPTIONS, "--"]

    def remote_command(self) -> str:
        """For the login shell, whichever it is. The node rank is to follow."""
        # An interpreter from an environment module may not even start without its libraries.
        libraries = [f"LD_LIBRARY_PATH={path}" for path in [self.environ.get("LD_LIBRARY_PATH")] if path]
        return "exec " + shlex.join(["env", *libraries, *self.agent_command(0)[:-1]])

    def _command(self, node: int) -> list[str]:
        return [*self.ssh(), self.launch.hosts[node].target, f"{self.remote_command()} {node}"]


def was_dropped(stderr_tail: str) -> bool:
    """ssh exits with 255 whatever the error, so only its words tell."""
    return bool(re.search(_DROPPED, stderr_tail)) and not re.search(_REFUSED, stderr_tail)
