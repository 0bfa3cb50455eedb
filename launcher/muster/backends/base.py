"""What every backend is: it says which hosts there are, and runs an agent on each. It never sees a rank."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from muster.errors import MusterError
from muster.job import devices, environment
from muster.job.hosts import Host
from muster.job.launch import Launch, Rendezvous
from muster.job.spec import JobSpec
from muster.protocol.transport import Transport
from muster.system import address
from muster.system.bootstrap import python_calling
from muster.words import fold

if TYPE_CHECKING:
    from muster.frontend.driver import Driver


class Backend:
    transport = Transport()
    replaces_lost_nodes = False

    def __init__(self, spec: JobSpec) -> None:
        """Starts nothing, since --dry-run comes here too."""
        self.spec = spec
        self.hosts: list[Host] = []

    @contextmanager
    def allocate(self) -> Iterator[None]:
        """Hold `self.hosts` until the block ends."""
        yield

    def make_launch(self) -> Launch:
        """A backend adds to this what it alone knows."""
        spec, count = self.spec, len(self.hosts)
        spec.hosts = self.hosts
        rendezvous = Rendezvous(size=(min(spec.nnodes[0], count) if spec.nnodes else count, count))
        rendezvous.names = [host.name for host in self.hosts]
        rendezvous.ports = [spec.master_port] if spec.master_port else []
        if not self.transport.reaches_all:  # the others cannot be told where node 0 listens
            rendezvous.addresses = [spec.master_addr] if spec.master_addr else address.ways_to(rendezvous.names[0])
            rendezvous.ports = rendezvous.ports or address.ports_for(rendezvous.key)
        rendezvous.slots = 1 if spec.task_per_rank else None
        granted = {name: os.environ[name] for name in devices.VARIABLES if name in os.environ}
        return Launch(spec, rendezvous, environment.for_other_hosts(os.environ), socket.gethostname(), granted)

    def describe(self) -> list[str]:
        """What `run` would do, for --dry-run."""
        raise NotImplementedError

    async def run(self, driver: Driver) -> None:
        """Start the agents, `driver.connect` each way to them, and return when all have ended.

        Cancelling ends whatever was started.
        """
        raise NotImplementedError

    def agent_command(self, node: int | str) -> list[str]:
        """`node` is the agent's index, or the variable in which it will find that."""
        python = self.spec.python if self.spec.wrapper else sys.executable
        return [*self.spec.wrapper, *python_calling(python, "muster.agent.remote"), str(node)]

    def spread(self, default: Callable[[Host], int]) -> None:
        """Make each rank a task, with an agent of its own."""
        counts = [self.spec.slots_on(host) or default(host) for host in self.hosts]
        self.hosts = [host for host, count in zip(self.hosts, counts, strict=True) for _ in range(count)]
        self.spec.nproc, self.spec.nnodes = 1, None

    def take(self, hosts: list[Host], source: str) -> list[Host]:
        """As many of the hosts as --nnodes asks for."""
        least, most = self.spec.nnodes or (len(hosts), len(hosts))
        if least > len(hosts):
            names = fold(host.name for host in hosts)
            raise MusterError(
                f"--nnodes asks for {least} nodes, but {source} has {len(hosts)}: {names}. Ask for fewer."
            )
        return hosts[:most]
