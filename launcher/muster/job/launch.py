"""The Launch: what muster has decided for a JobSpec. Agents get it by the transport, never by the channel."""

import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import NamedTuple

from muster.errors import MusterError
from muster.job.frozen import Frozen
from muster.job.hosts import Host
from muster.job.spec import ONE_NODE, JobSpec, NodeRange
from muster.system.address import is_loopback
from muster.system.dataclass import dataclass
from muster.system.limits import ShellSettings
from muster.words import counted

JOIN_TIMEOUT = 60.0  # where muster starts the nodes
LONG_JOIN_TIMEOUT = 600.0  # where others do, and a node may unpack its data first


def make_id(seed: bytes | None = None) -> str:
    """It begins with a letter, so that a scheduler's job number is never taken for the start of one."""
    return f"{zlib.crc32(seed or os.urandom(8)) | 0xC0000000:08x}"


@dataclass(frozen=True)
class Rendezvous:
    """One agent's place in the job, and how it finds the coordinator. The defaults make a job of one node."""

    key: str = field(default_factory=lambda: os.urandom(16).hex())
    nnodes: NodeRange = ONE_NODE  # it counts agents: one for each node, or for each rank where a task is a rank
    node_rank: int | None = 0  # None takes the next place
    node_order: int | None = None  # where nodes take places as they come, the one that this node would like
    is_host: bool | None = True  # whether it holds the coordinator. None: if it owns the address, and gets the port
    addresses: Sequence[str] = ()  # the coordinator's; with none, the driver will say
    ports: Sequence[int] = ()  # the first free one is used; with none, any
    names: Sequence[str] = ()  # the agents' hosts, where they are known
    by_hand: bool = False  # the user starts each node, and reads each node's output apart
    master_port: int | None = None  # of the store; None is a free one
    join_timeout: float = JOIN_TIMEOUT
    spares: int = 0  # how many of `nnodes.max` stand by
    order: Sequence[int] = ()  # the node ranks, where the ranks are to go to them in another order

    def with_spares(self, spares: int) -> "Rendezvous":
        """The last so many of its nodes stand by."""
        least, most = self.nnodes
        if spares >= most:
            raise MusterError(
                f"--spares is {spares}, but the job has {counted(most, 'node')}, so none would train. Name more."
            )
        return replace(self, nnodes=NodeRange(min(least, most - spares), most), spares=spares)

    @property
    def takes_newcomers(self) -> bool:
        """Whether a node may join a job that has begun."""
        return self.node_rank is None or self.nnodes.is_elastic

    @property
    def loopback_hint(self) -> str:
        """Several nodes on one host may well meet on loopback, so this is said and not refused."""
        if not (self.by_hand and self.addresses and is_loopback(self.addresses[0])):
            return ""
        return (
            f"\n  {self.addresses[0]} is a loopback address, so only nodes on this host can meet there."
            "\n  If the nodes are on several hosts, give them all node 0's name or address."
        )


class LocalTask(NamedTuple):
    """Where each rank is a task with an agent of its own: this one's place among those of its node."""

    local_rank: int
    local_world_size: int


@dataclass(frozen=True)
class Driven:
    """What the agents of a driven job must know of their driver."""

    host: str
    environ: Mapping[str, str]  # goes on top of each node's own
    devices: Mapping[str, str]  # the variables that say what was granted on the driver's host
    defaults: Mapping[str, str] = field(default_factory=dict)  # for a node that sets none of its own
    gpus: Mapping[str, int] | None = None  # what the scheduler has granted on each host, where it says
    total_gpus: int | None = None  # which the agents must find between them
    checks_hosts: bool = False  # the launcher may start an agent elsewhere than it was told to
    agent_per_rank: bool = False
    folder: str | None = None  # where each node has its own copy: the working folder, from the agent's
    own_python: bool = False  # the agent's interpreter is the job's, wherever it is on that node
    exits_with_code: bool = False  # for the scheduler's accounts; ssh and mpirun would only complain
    replaces_nodes: bool = False  # after the loss of a node, the backend can start all agents again
    shell: ShellSettings | None = None  # the driver's limits and umask, where the launcher does not carry them


@dataclass(frozen=True)
class Launch:
    """Made by `session.resolve`. Where the spec has a field of the same name, this one holds what was decided."""

    spec: JobSpec
    job_id: str = field(default_factory=make_id)
    backend: str = "local"  # one of BACKENDS; or joined, srun or mpirun, where others start the agents
    reason: str | None = None  # for the backend, where muster chose by itself
    warnings: Sequence[str] = ()
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    driven: Driven | None = None  # None: this process is itself an agent
    hosts: Sequence[Host] = ()  # one for each agent, where they are known
    nproc_per_node: int | str | None = None  # for each agent; None goes by its host's slots, or its GPUs
    task_per_rank: bool = False  # the script uses MPI
    local_task: LocalTask | None = None
    signals_everyone: bool = False  # the scheduler signals every process of a job, ranks included
    terminals: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # columns and lines, by stream
    # Where the driver starts the agents again, what has been before.
    run: int = 0
    attempts: int = 0
    restarts: int = 0
    blamed: Sequence[str] = ()
    debug: bool = False
    frozen: Frozen | None = None  # None under --live-code

    @property
    def cold(self) -> bool:
        return self.spec.warm_start.cold or self.task_per_rank  # one rank to a fork server gains nothing

    @property
    def outlives_nodes(self) -> bool:
        """Whether the job may start again after losing a node, whose ranks must then be dead for certain."""
        can_replace = self.rendezvous.node_rank is None or bool(self.driven and self.driven.replaces_nodes)
        return self.rendezvous.nnodes.is_elastic or (can_replace and self.spec.supervision.max_restarts > 0)

    @property
    def own_host(self) -> Host | None:
        node_rank = self.rendezvous.node_rank
        return self.hosts[node_rank] if node_rank is not None and node_rank < len(self.hosts) else None

    def with_warning(self, text: str) -> "Launch":
        return replace(self, warnings=[*self.warnings, text])

    def nproc_on(self, host: Host | None) -> int | None:
        """How many ranks the host's agent gets, where that takes no counting of its devices."""
        if isinstance(self.nproc_per_node, int):
            return self.nproc_per_node
        if self.nproc_per_node or not host:
            return None
        return len(host.devices) if host.devices else host.slots

    def for_run(self, index: int) -> "Launch":
        """Each run of a sweep is a job of its own, to its ranks and in the records."""
        if not self.spec.runs.each:
            return self
        from muster.job import sweep

        job_id = make_id(f"{self.job_id} {index}".encode()) if index else self.job_id
        return replace(self, spec=sweep.run_of(self.spec, index), job_id=job_id)

    def for_agent(self, node_rank: int) -> "Launch":
        """A driver sends all agents the same Launch. Each calls this, on its own host."""
        assert self.driven
        program, names, local_task = self.spec.program, self.rendezvous.names, None
        if self.driven.folder:
            program = replace(program, cwd=os.path.abspath(self.driven.folder))
        if self.driven.own_python:
            program = replace(program, python=sys.executable)
        if self.driven.agent_per_rank:
            local_task = LocalTask(names[:node_rank].count(names[node_rank]), names.count(names[node_rank]))
        rendezvous = replace(self.rendezvous, node_rank=node_rank, is_host=node_rank == 0)
        return replace(self, spec=replace(self.spec, program=program), rendezvous=rendezvous, local_task=local_task)
