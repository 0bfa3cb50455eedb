"""One agent on this host, inside the profile's wrapper, for a caller that cannot start itself again in there."""

from __future__ import annotations

import shlex
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

from muster.backends.base import Backend, from_here
from muster.job.hosts import Host
from muster.job.launch import Launch
from muster.protocol.transport import Transport

if TYPE_CHECKING:
    from muster.frontend.driver import Driver


class Wrapped(Backend):
    transport = Transport("the wrapper")

    @classmethod
    def resolve(cls, launch: Launch, environ: Mapping[str, str]) -> Launch:
        return cls.on_hosts(launch, launch.hosts or [Host(socket.gethostname())], from_here(environ), environ)

    def describe(self) -> list[str]:
        return [shlex.join(self.agent_command(0))]

    async def run(self, driver: Driver) -> None:
        await driver.run_agents(range(1), self.agent_command(0))
