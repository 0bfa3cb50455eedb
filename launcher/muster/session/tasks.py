"""A joined job: srun or mpirun has started muster on each node, or for each rank."""

import os
import re
import socket
import subprocess
from contextlib import suppress

from muster.errors import MusterError
from muster.job.allocation import granted_hosts
from muster.job.hosts import expand
from muster.job.launch import Rendezvous
from muster.job.spec import JobSpec, make_id
from muster.job.task import Task
from muster.system import address

_MAX_GUESSES = 4  # of hosts where rank 0 may be
_BINDING_ASKED = ("OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list", "OMPI_MCA_orte_rankfile")
_BROADCAST = "from mpi4py import MPI; world = MPI.COMM_WORLD; print(world.size, world.bcast(input()))"


def belongs(spec: JobSpec, task: Task) -> bool:
    """Whether the tasks make up the job. If the user has laid it out otherwise, their word wins."""
    if spec.nnodes == (1, 1) and not (task.crowded and task.local_size == task.size and spec.dialect == "run"):
        return False
    if spec.node_rank is None and not spec.endpoint:
        return True
    nodes = len(task.nodes) or (task.size or 0) // task.local_size
    return spec.node_rank is None and spec.nnodes == (nodes, nodes)


def unpin() -> None:
    """Unless told otherwise, Open MPI binds a task to one core, which all the node's ranks would then share."""
    environ = os.environ
    by_default = "OMPI_MCA_orte_bound_at_launch" in environ and not any(map(environ.get, _BINDING_ASKED))
    if by_default and environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1":
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def find_rendezvous(spec: JobSpec, task: Task) -> Rendezvous:
    size = task.size or task.local_size * _count_nodes(spec)
    if task.nodes and spec.nnodes and not spec.nnodes[0] <= len(task.nodes) <= spec.nnodes[1]:
        raise MusterError(f"--nnodes is {spec.nnodes[1]}, but srun has started {len(task.nodes)}. Make them agree.")
    per_rank = task.crowded or (spec.task_per_rank and spec.nproc in (None, 1))
    if spec.task_per_rank and not per_rank:
        raise MusterError(
            "the script uses MPI, where a task can be one rank only. Start a task for each rank, "
            "or leave out srun or mpirun and let muster start them."
        )
    key = f"{os.environ.get('MUSTER_TOKEN', '')} {task.key}"
    if task.local_size == size and (task.key.strip() or task.launcher != "mpich"):
        addresses = [address.loopback()]
    else:
        key, addresses = _find_rank_0(spec, task, key, size)
    spec.id = make_id(os.fsencode(key))  # the same in every task
    rendezvous = Rendezvous(key, (size, size), task.rank, task.rank == 0, addresses)
    port = spec.master_port or (spec.endpoint[1] if spec.endpoint else None)
    rendezvous.ports = [port] if port else address.ports_for(key)
    rendezvous.names = task.nodes if len(task.nodes) == size else []
    if per_rank:
        rendezvous.slots, rendezvous.local = 1, (task.local_rank, task.local_size)
    return rendezvous


def _count_nodes(spec: JobSpec) -> int:
    if count := spec.nnodes[1] if spec.nnodes else len(granted_hosts(os.environ)[0]):
        return count
    raise MusterError("this launcher does not say how many tasks it has started. Give --nnodes.")


def _find_rank_0(spec: JobSpec, task: Task, key: str, size: int) -> tuple[str, list[str]]:
    """The job's key, and where rank 0 may be, best first."""

    def announcement() -> str:
        own = address.candidates(address.resolve(socket.gethostname()), spec.interface) if not task.rank else []
        return ",".join([os.urandom(16).hex(), *own[:8]])

    asked = [spec.master_addr] if spec.master_addr else []
    if task.launcher == "mpich" and "PMI_FD" in os.environ:
        with suppress(OSError, KeyError):
            secret, *found = _by_pmi(int(os.environ["PMI_FD"]), task.rank, announcement()).split(",")
            return key + secret, asked or found
    if known := asked or _known_hosts(spec, task):
        return key, known
    # This spends the task's one MPI_Init.
    if not spec.task_per_rank and (heard := _by_mpi4py(spec.python, size, announcement())):
        secret, *found = heard.split(",")
        return key + secret, found
    if beside_mpirun := re.match(r"\w+-(.+)-\d+@\d+$", os.environ.get("PMIX_NAMESPACE", "")):  # Open MPI 5
        return key, [beside_mpirun[1]]
    raise MusterError("this mpirun does not say where rank 0 runs, nor can mpi4py. Give --master-addr.")


def _known_hosts(spec: JobSpec, task: Task) -> list[str]:
    environ, hinted = os.environ, [spec.endpoint[0]] if spec.endpoint else []
    if task.nodes:
        anywhere = "arbitrary" in environ.get("SLURM_DISTRIBUTION", "") or "SLURM_HOSTFILE" in environ
        # A node's name in Slurm need not resolve; srun mostly runs on the first node.
        last_resort = [] if address.resolve(task.nodes[0]) else [environ.get("SLURM_LAUNCH_NODE_IPADDR", "")]
        return hinted + (task.nodes if anywhere else task.nodes[:1]) + last_resort
    # Open MPI 4 lists mpirun's host and then the others, as in node[2:1,3-4]@0(3), where 2 is the width.
    daemons = re.sub(
        r"\[(\d+):([\d,-]+)\]",
        lambda group: "[" + re.sub(r"\d+", lambda number: number[0].zfill(int(group[1])), group[2]) + "]",
        environ.get("OMPI_MCA_orte_node_regex", "").partition("@")[0],
    )
    listed = expand(daemons) or [host.name for host in spec.hosts or granted_hosts(environ)[0]]
    # A task beside mpirun gets no such list, but that host is where Open MPI puts rank 0 if it can.
    beside_mpirun = "OMPI_MCA_orte_hnp_uri" in environ and not daemons
    return hinted + [socket.gethostname()] * beside_mpirun + listed[:_MAX_GUESSES]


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
        return ask(f"get kvsname={table} key=muster")["value"]


def _by_mpi4py(python: str, size: int, value: str) -> str | None:
    """In a throwaway child, since a broken mpi4py may well crash. The value goes by stdin, unseen in `ps`."""
    with suppress(OSError, subprocess.SubprocessError):
        command = [python, "-c", _BROADCAST]
        said = subprocess.run(command, input=value, capture_output=True, text=True, close_fds=False, timeout=60)
        if said.stdout.split()[-2:-1] == [str(size)]:
            return said.stdout.split()[-1]
    return None
