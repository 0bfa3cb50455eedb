"""What every backend is: it says which hosts there are, and runs an agent on each. It never sees a rank."""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from muster.errors import MusterError
from muster.job import devices, environment
from muster.job.hosts import Host
from muster.job.launch import JOIN_TIMEOUT, Driven, Launch, Rendezvous
from muster.job.spec import JobSpec, NodeRange
from muster.protocol.transport import Transport
from muster.schedulers import slurm
from muster.system import address
from muster.system.bootstrap import python_calling
from muster.words import fold

if TYPE_CHECKING:
    from muster.frontend.driver import Driver


class Backend:
    """The class decides where a job runs (`resolve`), and an instance starts its agents there (`run`)."""

    transport: Transport

    @classmethod
    def resolve(cls, launch: Launch, environ: Mapping[str, str]) -> Launch:
        """The Launch with its hosts, and all else that only the backend knows. It starts nothing."""
        raise NotImplementedError

    def __init__(self, launch: Launch, environ: Mapping[str, str]) -> None:
        """Starts nothing, since --dry-run comes here too."""
        self.launch, self.spec, self.environ = launch, launch.spec, environ

    @contextmanager
    def allocate(self) -> Iterator[Launch]:
        """Hold the hosts until the block ends. A backend that gets them only now gives a Launch that names them."""
        yield self.launch

    def describe(self) -> list[str]:
        """What `run` would do, for --dry-run."""
        raise NotImplementedError

    async def run(self, driver: Driver) -> None:
        """Start the agents, `driver.connect` each transport, and return when all have ended.

        Cancelling ends whatever was started.
        """
        raise NotImplementedError

    def keep_only(self, nodes: Sequence[int], launch: Launch) -> Launch:
        """From now on `run` starts agents on these hosts alone. The first takes over from node 0."""
        assert launch.driven
        rendezvous, spec = launch.rendezvous, launch.spec
        size = NodeRange(rendezvous.nnodes.min, min(len(nodes), rendezvous.nnodes.max - rendezvous.spares))
        resources = replace(spec.resources, nnodes=size, spares=len(nodes) - size.max)
        spec = replace(spec, resources=resources, rendezvous=replace(spec.rendezvous, master_addr=None))
        hosts = [launch.hosts[node] for node in nodes]
        self.launch = self.on_hosts(replace(launch, spec=spec), hosts, launch.driven, self.environ)
        return self.launch

    def is_in_container(self) -> bool:
        """Whether the launcher itself starts the agents in one, which lacks our interpreter."""
        return False

    def agent_command(self, node: int | str) -> list[str]:
        """`node` is the agent's node rank, or the variable in which it will find that."""
        wrapper = self.spec.environment.wrapper
        python = self.spec.program.python if wrapper or self.is_in_container() else sys.executable
        return [*wrapper, *python_calling(python, "muster.agent.remote"), str(node)]

    @classmethod
    def on_hosts(cls, launch: Launch, hosts: Sequence[Host], driven: Driven, environ: Mapping[str, str]) -> Launch:
        """With an agent for each of `hosts`."""
        asked, nnodes, count = launch.spec.rendezvous, launch.spec.resources.nnodes, len(hosts)
        least = min(nnodes.min, count) if nnodes and not driven.agent_per_rank else count
        rendezvous = Rendezvous(
            nnodes=NodeRange(least, count),
            ports=[asked.master_port] if asked.master_port else [],
            names=[host.name for host in hosts],
            master_port=asked.master_port,
            join_timeout=asked.join_timeout or JOIN_TIMEOUT,
        ).with_spares(launch.spec.resources.spares)
        if not cls.transport.reaches_all:  # the others cannot be told where node 0 listens
            addresses = [asked.master_addr] if asked.master_addr else _ways_to(hosts[0].name, environ)
            ports = rendezvous.ports or address.ports_for(rendezvous.key)
            rendezvous = replace(rendezvous, addresses=addresses, ports=ports)
        nproc_per_node = 1 if driven.agent_per_rank else launch.nproc_per_node
        return replace(launch, hosts=hosts, rendezvous=rendezvous, driven=driven, nproc_per_node=nproc_per_node)


def from_here(environ: Mapping[str, str]) -> Driven:
    """What agents need of a driver with this environment, unless their backend knows better."""
    granted = {name: environ[name] for name in devices.VARIABLES if name in environ}
    return Driven(
        socket.gethostname(),
        environment.for_other_hosts(environ),
        granted,
        environment.defaults_for_other_hosts(environ),
    )


def take(spec: JobSpec, hosts: Sequence[Host], source: str) -> Sequence[Host]:
    """As many of the hosts as --nnodes asks for."""
    least, most = spec.resources.all_nodes or (len(hosts), len(hosts))
    if least > len(hosts):
        names = fold(host.name for host in hosts)
        raise MusterError(
            f"{spec.resources.size_options} asks for {least} nodes, "
            f"but {source} has {len(hosts)}: {names}. Ask for fewer."
        )
    return hosts[:most]


def once_for_each_rank(launch: Launch, hosts: Sequence[Host], default: Callable[[Host], int]) -> list[Host]:
    """Where each rank is to be a task, with an agent of its own."""
    return [host for host in hosts for _ in range(launch.nproc_on(host) or default(host))]


def _ways_to(host: str, environ: Mapping[str, str]) -> list[str]:
    """Its name; and if it is this host and the name leads nowhere, as Slurm allows, our addresses."""
    is_us = address.is_own_name(host) or host == slurm.node_name(environ)
    return [host, *address.candidates([])] if is_us and not address.resolve(host) else [host]
