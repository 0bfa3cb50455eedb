"""The rendezvous of a joined job for which srun or mpirun has started muster on each node, or for each rank."""

import atexit
import os
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from muster import schedulers
from muster.errors import MusterError
from muster.job.launch import LONG_JOIN_TIMEOUT, Launch, LocalTask, Rendezvous, make_id
from muster.job.spec import ONE_NODE, JobSpec, NodeRange
from muster.schedulers import mpi, slurm
from muster.schedulers.base import Task
from muster.system import address

_MAX_GUESSES = 4  # of hosts where rank 0 may be
_BROADCAST = "from mpi4py import MPI; world = MPI.COMM_WORLD; print(world.size, world.bcast(input()))"
# Through mpirun's daemons, since Open MPI's own messages hang on hosts that all have a docker0 with one address.
_PUBLISH = """
import time
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 0:
    MPI.Publish_name("muster", input())
for _ in range(600):
    try:
        print(MPI.COMM_WORLD.size, MPI.Lookup_name("muster"))
        break
    except MPI.Exception:
        time.sleep(0.05)
"""


def make_up_the_job(spec: JobSpec, task: Task) -> bool:
    """Whether the tasks are one job. If the user has laid it out otherwise, their word wins."""
    asked, nnodes = spec.rendezvous, spec.resources.all_nodes
    are_ranks_of_one_node = task.shares_node and task.local_world_size == task.world_size
    if nnodes == ONE_NODE and not (are_ranks_of_one_node and spec.dialect.takes_every_node):
        return False
    if asked.node_rank is None and not asked.rdzv_endpoint:
        return True
    count = len(task.nodes) or (task.world_size or 0) // task.local_world_size
    return asked.node_rank is None and nnodes == (count, count)


def resolve(launch: Launch, task: Task, environ: Mapping[str, str]) -> Launch:
    """Under Hydra, or where only mpi4py can find rank 0, this talks to the other tasks."""
    spec, asked, nnodes = launch.spec, launch.spec.rendezvous, launch.spec.resources.all_nodes
    size = task.world_size or task.local_world_size * _count_nodes(spec, environ)
    if task.nodes and nnodes and not nnodes.min <= len(task.nodes) <= nnodes.max:
        raise MusterError(
            f"{spec.resources.size_options} is {nnodes.max}, but srun has started {len(task.nodes)}. Make them agree."
        )
    is_rank = task.shares_node or (launch.task_per_rank and spec.resources.nproc_per_node in (None, 1))
    if launch.task_per_rank and not is_rank:
        raise MusterError(
            "the script uses MPI, where a task can be one rank only. Start a task for each rank, "
            "or leave out srun or mpirun and let muster start them."
        )
    check_gpus(spec, task, environ)
    if is_rank and task.local_rank == 0 and task.local_world_size < (gpus := slurm.gpus_on_node(environ) or 0):
        launch = launch.with_warning(
            f"{socket.gethostname()} has {gpus} GPUs, but only {task.local_world_size} tasks, each of which is a rank. "
            "To use all, start one task on each node, or one for each GPU."
        )
    key = f"{environ.get('MUSTER_TOKEN', '')} {task.key}"
    if task.local_world_size == size and (task.key.strip() or task.launcher != "mpich"):
        addresses = [address.loopback()]
    else:
        secret, addresses = _find_rank_0(launch, task, size, environ)
        key = f"{environ.get('MUSTER_TOKEN', '')} {secret}" if secret else key
    port = asked.master_port or (asked.rdzv_endpoint[1] if asked.rdzv_endpoint else None)
    rendezvous = Rendezvous(
        key=key,
        nnodes=NodeRange(size, size),
        node_rank=task.rank,
        is_host=task.rank == 0,
        addresses=addresses,
        ports=[port] if port else address.ports_for(key),
        names=task.nodes if len(task.nodes) == size else (),
        master_port=asked.master_port,
        join_timeout=asked.join_timeout or LONG_JOIN_TIMEOUT,
    )
    return replace(
        launch,
        job_id=make_id(os.fsencode(key)),  # the same in every task
        backend="srun" if task.launcher == "srun" else "mpirun",
        reason=f"it has started {size} tasks" if task.rank == 0 else None,
        rendezvous=rendezvous,
        nproc_per_node=1 if is_rank else launch.nproc_per_node,
        local_task=LocalTask(task.local_rank, task.local_world_size) if is_rank else None,
    )


def check_gpus(spec: JobSpec, task: Task, environ: Mapping[str, str]) -> None:
    goes_by_gpus = spec.resources.nproc_per_node is None and spec.dialect.takes_every_node
    if goes_by_gpus and task.launcher == "srun" and slurm.step_lacks_gpus(environ):
        raise MusterError(
            "the Slurm job has GPUs, but srun has given this step none. Leave out srun, or give it --gpus-per-node; "
            "for a step without GPUs, give muster --nproc-per-node."
        )


def _count_nodes(spec: JobSpec, environ: Mapping[str, str]) -> int:
    nnodes = spec.resources.all_nodes
    if count := nnodes.max if nnodes else len(schedulers.granted_hosts(environ)[0]):
        return count
    raise MusterError("this launcher does not say how many tasks it has started. Give --nnodes.")


def _find_rank_0(launch: Launch, task: Task, size: int, environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """A secret of rank 0's, where it can hand one out; and where it may be, best first."""
    spec, asked = launch.spec, launch.spec.rendezvous

    def announcement() -> str:
        own = address.candidates(address.resolve(socket.gethostname()), asked.interface) if not task.rank else []
        return ",".join([os.urandom(16).hex(), *own[:8]])

    named = [asked.master_addr] if asked.master_addr else []
    if task.launcher == "mpich" and "PMI_FD" in environ:
        with suppress(OSError, KeyError):
            secret, *found = _by_pmi(int(environ["PMI_FD"]), task.rank, announcement()).split(",")
            return secret, named or found
    if known := named or _known_hosts(spec, task, environ):
        return "", known
    # This spends the task's one MPI_Init.
    if not launch.task_per_rank and (heard := _by_mpi4py(spec, task, size, announcement())):
        secret, *found = heard.split(",")
        return secret, found
    if host := mpi.mpirun_host(environ):
        return "", [host]
    raise MusterError("this mpirun does not say where rank 0 runs, nor can mpi4py. Give --master-addr.")


def _known_hosts(spec: JobSpec, task: Task, environ: Mapping[str, str]) -> list[str]:
    known = [spec.rendezvous.rdzv_endpoint[0]] if spec.rendezvous.rdzv_endpoint else []
    if task.nodes:
        known += task.nodes if slurm.is_laid_out_by_hand(environ) else task.nodes[:1]
        if not address.resolve(task.nodes[0]):  # a node's name in Slurm need not; srun mostly runs on the first node
            known.append(slurm.srun_address(environ))
        return known
    if mpi.is_beside_mpirun(environ):
        known.append(socket.gethostname())
    listed = mpi.daemon_hosts(environ) or [
        host.name for host in spec.resources.hosts or schedulers.granted_hosts(environ)[0]
    ]
    return known + listed[:_MAX_GUESSES]


def _by_pmi(fd: int, rank: int, value: str) -> str:
    """Hydra's own table of keys, in the plain text of PMI-1. It takes no MPI_Init, so that is left for the script."""
    with socket.socket(fileno=os.dup(fd)) as link, link.makefile("rw") as stream:

        def ask(request: str) -> dict[str, str]:
            print(f"cmd={request}", file=stream, flush=True)
            return dict(word.partition("=")[::2] for word in stream.readline().split())

        table = ask("get_my_kvsname")["kvsname"]
        if rank == 0:
            ask(f"put kvsname={table} key=muster value={value}")
        ask("barrier_in")
        atexit.register(_leave_pmi, fd)
        return ask(f"get kvsname={table} key=muster")["value"]


def _leave_pmi(fd: int) -> None:
    """Intel's Hydra takes a task that has spoken, and then ends without this, for one that has crashed."""
    with suppress(OSError), socket.socket(fileno=fd) as link:  # it is closed already if the script has used MPI
        link.settimeout(1)
        link.sendall(b"cmd=finalize\n")
        link.recv(1024)


def _by_mpi4py(spec: JobSpec, task: Task, size: int, value: str) -> str | None:
    """In a throwaway child, since a broken mpi4py may well crash. The value goes by stdin, unseen in `ps`."""
    with suppress(OSError, subprocess.SubprocessError):
        command = [spec.program.python, "-c", _PUBLISH if task.launcher == "openmpi" else _BROADCAST]
        timeout = spec.rendezvous.join_timeout or LONG_JOIN_TIMEOUT  # MPI_Init waits for the last node
        said = subprocess.run(command, input=value, capture_output=True, text=True, close_fds=False, timeout=timeout)
        if said.stdout.split()[-2:-1] == [str(size)]:
            return said.stdout.split()[-1]
    return None
