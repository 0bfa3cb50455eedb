"""Makes a node ready for a job, or says what it lacks, before any rank starts."""

import os
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from muster.agent.binding import Binding, bind
from muster.errors import MusterError
from muster.job import devices, environment, variables
from muster.job.launch import Launch
from muster.job.spec import MAX_RANKS_PER_NODE, JobSpec
from muster.system import address
from muster.system.files import read, which


@dataclass
class NodeSetup:
    python: str
    environ: dict[str, str]
    slots: int
    bindings: list[Binding]  # by local rank


def prepare_node(launch: Launch) -> NodeSetup:
    spec, rendezvous = launch.spec, launch.rendezvous
    try:
        os.chdir(spec.cwd)
    except OSError as error:
        raise MusterError(
            f"cannot enter the working folder {spec.cwd}: {error.strerror}. Start from a folder that all nodes have."
        ) from None
    inherited = {**os.environ, **launch.environ}
    if launch.origin == socket.gethostname():  # logging in afresh must not widen what was granted here
        inherited |= launch.origin_devices
    environ = environment.for_node(spec, inherited if rendezvous.local else environment.without_task(inherited))
    python = sys.executable if spec.kind == "program" else _find(spec.python, environ, "interpreter", "--python")
    if spec.kind == "program":
        _find(spec.command[0], environ, "program", "its path, and that it is executable")
    elif spec.kind == "script":
        check_script(spec, environ)
    host = spec.hosts[rendezvous.index] if rendezvous.index is not None and rendezvous.index < len(spec.hosts) else None
    if host and host.devices:
        environ |= devices.narrow(host.devices, environ)
    slots = rendezvous.slots or devices.count_slots(spec, host, environ)
    if slots > MAX_RANKS_PER_NODE:
        raise MusterError(f"{slots} ranks on one node is past the limit of {MAX_RANKS_PER_NODE}. Ask for fewer.")
    local_size = rendezvous.local[1] if rendezvous.local else slots
    if rendezvous.local:
        _check_tasks(rendezvous.local[1], spec.nproc, environ)
    if spec.virtual_local_rank:
        devices.narrow([local_size - 1], environ)
    if not spec.ray.driver:
        environ |= variables.node_variables(spec, local_size, environ)
    environ |= _network_variables(spec, environ)
    return NodeSetup(python, environ, slots, bind(spec, local_size, environ))


def _network_variables(spec: JobSpec, environ: dict[str, str]) -> dict[str, str]:
    chosen = {}
    if spec.interface:
        if spec.interface != "lo":
            address.candidates([], spec.interface)  # for its account of one that this node lacks
        chosen = {"GLOO_SOCKET_IFNAME": spec.interface, "NCCL_SOCKET_IFNAME": f"={spec.interface}"}
    if spec.task_per_rank and not any(name.startswith("OMPI_MCA_btl_tcp_if") for name in environ):
        if choice := address.open_mpi_interfaces(spec.interface):
            chosen[f"OMPI_MCA_btl_tcp_{choice[0]}"] = choice[1]
    return chosen


def _check_tasks(tasks: int, nproc: int | str | None, environ: dict[str, str]) -> None:
    if isinstance(nproc, int) and nproc not in (1, tasks):
        raise MusterError(
            f"there are {tasks} tasks on the node, but --nproc-per-node is {nproc}. "
            "Start one task on each node, or one for each rank."
        )
    # Slurm may show each task its own GPUs only, and then LOCAL_RANK is no device's index.
    binding = " ".join(environ.get(f"SLURM{name}", "") for name in ("D_TRES_BIND", "_TRES_BIND", "_GPU_BIND"))
    is_bound = "SLURM_GPUS_PER_TASK" in environ or (binding.strip() and "none" not in binding)
    if is_bound and 0 < (seen := len(devices.granted(environ)[1])) < tasks:
        raise MusterError(
            f"each of a node's {tasks} tasks sees only {seen} of its GPUs, so cuda:LOCAL_RANK would not exist. "
            "Ask for --gpus-per-node instead of --gpus-per-task, or give srun --gpu-bind=none."
        )


def check_script(spec: JobSpec, environ: Mapping[str, str]) -> None:
    script = spec.command[0]
    if os.access(script, os.R_OK):
        # pip writes Python scripts that begin as shell scripts, and then exec.
        if os.path.isfile(script) and re.match(r"#!\S*[/ ](?:env )?(?:ba|z|da|k)?sh\b.*\n(?!.{3}exec')", read(script)):
            raise MusterError(f"{script} is a shell script. Give --no-python to run it as a program.")
        return
    if os.path.exists(script):
        raise MusterError(f"the script {script} cannot be read. Check its permissions.")
    advice = "Check the path, or give -m for a module."
    if which(script, environ):
        advice = f"Leave out `{script}`." if script.startswith("python") else "Give --no-python for a program."
    raise MusterError(f"there is no script {script} in {spec.cwd}. {advice}")


def _find(program: str, environ: dict[str, str], what: str, check: str) -> str:
    if found := which(program, environ):
        return found
    raise MusterError(f"there is no {what} {program}. Check {check}.")
