"""The nodes that are there for `accelerate launch`, which by itself knows only the host that it runs on."""

from collections.abc import Mapping
from typing import NamedTuple

from muster import schedulers
from muster.job.spec import JobSpec
from muster.schedulers import platforms, slurm


class Room(NamedTuple):
    nodes: int
    gpus: int  # on each; or the slots, or the tasks. 0 is none, or not known
    is_fixed: bool = True  # all the nodes must be used
    is_joined: bool = False  # others start muster on each node
    first_host: str | None = None
    needs_srun: bool = False  # this host is none of the nodes


def find_room(spec: JobSpec, environ: Mapping[str, str], gpus_here: int) -> Room | None:
    """Without the spares. None where nothing tells muster of other nodes."""
    room = _all_nodes(spec, environ, gpus_here)
    return room and room._replace(nodes=max(1, room.nodes - spec.resources.spares))


def _all_nodes(spec: JobSpec, environ: Mapping[str, str], gpus_here: int) -> Room | None:
    if hosts := spec.resources.hosts:
        return Room(len(hosts), hosts[0].slots or gpus_here)
    if spec.resources.backend == "local" or schedulers.enclosing_job(environ):
        return None
    if task := schedulers.this_task(environ):
        if (nodes := len(task.nodes) or (task.world_size or 0) // task.local_world_size) > 1:
            ranks = task.local_world_size if task.shares_node else gpus_here
            return Room(nodes, ranks, is_joined=True, first_host=next(iter(task.nodes), None))
    elif granted := slurm.hosts(environ):
        gpus = max((slurm.granted_gpus(environ) or {"": gpus_here}).values())
        return Room(len(granted), gpus, is_fixed=False, needs_srun=not slurm.node_name(environ))
    if (platform := platforms.find(environ, only_certain=bool(task))) and (nnodes := platform[1].nnodes):
        if nnodes.max > 1:
            return Room(nnodes.max, platform[1].nproc_per_node or gpus_here, is_joined=True)
    if spec.names_other_nodes:  # a backend is to find them
        return Room(len(schedulers.granted_hosts(environ)[0]) or 1, gpus_here)
    return None
