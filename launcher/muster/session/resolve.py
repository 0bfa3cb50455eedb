"""Chooses how a job's agents come to run. docs/reference.md gives the order."""

from __future__ import annotations

import importlib
import os
import shutil
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING

from muster.backends import mpi_use
from muster.errors import MusterError, say
from muster.job.allocation import RAY_JOB, granted_hosts, slurm_groups
from muster.job.launch import Launch, Rendezvous
from muster.job.spec import JobSpec
from muster.job.task import Task, this_task
from muster.session import by_hand, tasks

if TYPE_CHECKING:
    from muster.backends.base import Backend


@dataclass
class Way:
    """Either this process takes a rendezvous in the job, or it drives a backend."""

    name: str
    reason: str = ""  # given where muster chose by itself
    rendezvous: Rendezvous | None = None
    backend: Backend | None = None

    def make_launch(self, spec: JobSpec) -> Launch:
        if self.backend:
            return self.backend.make_launch()
        assert self.rendezvous
        return Launch(spec, self.rendezvous, signals_everyone="SLURM_JOB_ID" in os.environ)


def choose(spec: JobSpec) -> Way:
    """Starts nothing, but fills in those parts of the spec that follow from the way."""
    allows_tasks = spec.backend in ("auto", "slurm", "mpi")
    if spec.task_per_rank and not allows_tasks:
        raise MusterError(f"the {spec.backend} backend cannot make MPI tasks. Use --backend mpi or slurm.")
    task = this_task(os.environ) if allows_tasks else None
    # One task alone may still drive: it is how a container or a wrapper gets started.
    if task and task.size != 1 and (way := _among_tasks(spec, task)):
        return way
    if spec.backend not in ("auto", "local"):
        return _driven(spec, spec.backend)
    if spec.backend == "auto" and (way := _find_backend(spec, in_task=bool(task))):
        return way
    return _on_this_host(spec)


def _among_tasks(spec: JobSpec, task: Task) -> Way | None:
    if not tasks.belongs(spec, task):
        if task.rank == 0 and spec.nnodes == (1, 1):
            say("--nnodes is 1, so each task runs a job of its own. For one job, give the number of nodes.")
        return None
    mpi_use.detect(spec)
    rendezvous = tasks.find_rendezvous(spec, task)
    name = "srun" if task.launcher == "srun" else "mpirun"
    return Way(name, f"it has started {rendezvous.size[1]} tasks" * (task.rank == 0), rendezvous)


def _find_backend(spec: JobSpec, in_task: bool) -> Way | None:
    environ, is_own_dialect = os.environ, spec.dialect == "run"
    most = spec.nnodes[1] if spec.nnodes else 1
    # A peer's command for one node stays on it. So does a command that a rank of ours has started.
    spreads, in_rank = is_own_dialect or most > 1, "MUSTER_JOB_ID" in environ
    slurm_nodes = {name for group in slurm_groups(environ) for name in group}
    may_srun = bool(slurm_nodes) and spreads and not in_task and not in_rank
    if spec.node_rank is not None:
        if may_srun and spec.node_rank == 0 and most > 1:
            spec.join_timeout = spec.join_timeout or 60
            say(
                f"this starts node 0 of {most} only. Unless something else starts the others, "
                "leave out the node rank, and muster starts them all; or put srun in front."
            )
        return None
    if may_srun and not (spec.endpoint and is_own_dialect) and not spec.ray.address:
        if slurm_nodes.issuperset(host.name for host in spec.hosts) and shutil.which("srun"):
            spec.endpoint = None
            return _driven(spec, "slurm", f"this is Slurm job {environ.get('SLURM_JOB_ID')}")
    if spec.endpoint:
        return None
    if spreads and not spec.hosts and (spec.ray.address or RAY_JOB in environ):
        return _driven(spec, "ray", "--ray-address was given" if spec.ray.address else "this is a Ray job")
    if is_own_dialect and not in_task:
        mpi_use.detect(spec, thorough=False)
        if spec.task_per_rank and (shutil.which("mpirun") or "task-per-rank" in spec.sources):
            return _driven(spec, "mpi", "each rank is to be an MPI task")
        hosts, source = ([], "") if spec.hosts or slurm_nodes else granted_hosts(environ)
        if len(hosts) > 1 and not in_rank:
            return _driven(spec, "mpi", f"{source} has several nodes")
    if spec.hosts and (spec.ssh_args or not _is_here(spec)):
        return _driven(spec, "ssh", "hosts were named")
    return None


def _on_this_host(spec: JobSpec) -> Way:
    several = spec.nnodes and spec.nnodes[0] > 1
    is_node_0 = several and spec.dialect == "torchrun" and spec.backend == "auto"  # by torchrun's defaults
    if spec.node_rank is not None or spec.endpoint or is_node_0:
        return Way("joined", rendezvous=by_hand.find_rendezvous(spec))
    if spec.hosts and not _is_here(spec):
        raise MusterError("the local backend runs on this host only. Leave out the hosts, or the backend.")
    if spec.nnodes and several:
        raise MusterError(
            f"--nnodes is {spec.nnodes[0]}, but only this host is known. Give --hosts or --hostfile, "
            "or start muster on each node with --node-rank and --master-addr."
        )
    return Way("local", "no other host was named or granted" * (spec.backend == "auto"), Rendezvous())


def _driven(spec: JobSpec, name: str, reason: str = "") -> Way:
    """A backend is the class of that name in the module of that name."""
    backend = getattr(importlib.import_module(f"muster.backends.{name}"), name.capitalize())
    return Way(name, reason, backend=backend(spec))


def _is_here(spec: JobSpec) -> bool:
    return len(spec.hosts) == 1 and spec.hosts[0].target in ("localhost", "127.0.0.1", socket.gethostname())
