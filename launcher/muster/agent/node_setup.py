"""Makes a node ready for a job, or says what it lacks, before any rank starts."""

import os
import re
import socket
import sys
from collections.abc import Mapping

from muster import forkserver, schedulers
from muster.agent.binding import Binding, bind
from muster.errors import MusterError
from muster.job import devices, environment, variables
from muster.job.launch import Launch
from muster.job.spec import MAX_RANKS_PER_NODE, Program
from muster.schedulers import mpi, slurm
from muster.system import address
from muster.system.dataclass import dataclass
from muster.system.files import read, which

# It holds a sitecustomize.py, which gives a Python that a program starts what any other rank has.
_WAY_INTO_PYTHON = os.path.join(os.path.dirname(forkserver.__file__), "path")


@dataclass(frozen=True)
class NodeSetup:
    """What only the node itself can find out."""

    python: str
    environ: Mapping[str, str]
    nproc_per_node: int
    bindings: list[Binding]  # by local rank
    slurm_cpus: int | None  # the node's, where each rank is to see itself as a task of Slurm's
    one_device_each: bool  # a rank sees only its own, which is then its device 0

    def device_variables(self, local_rank: int) -> dict[str, str]:
        return devices.narrow([local_rank], self.environ) | {"LOCAL_RANK": "0"} if self.one_device_each else {}


def prepare_node(launch: Launch) -> NodeSetup:
    """It also enters the working folder."""
    spec, program, task = launch.spec, launch.spec.program, launch.local_task
    try:
        os.chdir(program.cwd)
    except OSError as error:
        raise MusterError(
            f"cannot enter the working folder {program.cwd}: {error.strerror}. Start from a folder that all nodes have."
        ) from None
    environ = environment.for_node(spec, _inherited(launch))
    environ |= schedulers.job_marks(launch.job_id, environ)
    python = _find_interpreter(program, environ, bool(launch.frozen and launch.frozen.has_script))
    if (host := launch.own_host) and host.devices:
        environ |= devices.narrow(host.devices, environ)
    nproc = launch.nproc_on(host) or devices.count_ranks(launch.nproc_per_node, environ)
    if nproc > MAX_RANKS_PER_NODE:
        raise MusterError(f"{nproc} ranks on one node is past the limit of {MAX_RANKS_PER_NODE}. Ask for fewer.")
    local_world_size = task.local_world_size if task else nproc
    if task:
        _check_tasks(local_world_size, spec.resources.nproc_per_node, environ)
    if spec.ranks.virtual_local_rank:
        devices.narrow([local_world_size - 1], environ)
    if not spec.ray.driver:
        environ |= variables.node_variables(launch, local_world_size, environ)
    environ |= _network_variables(launch, environ)
    if program.kind == "program":
        environ["PYTHONPATH"] = ":".join(filter(None, [_WAY_INTO_PYTHON, environ.get("PYTHONPATH")]))
    slurm_cpus = None
    is_task_of_the_users = task and not launch.driven  # then it has true ones already
    if slurm.job_id(environ) and spec.dialect.ranks_are_tasks and not (is_task_of_the_users or spec.ray.driver):
        slurm_cpus = slurm.cpus_on_node(environ) or len(os.sched_getaffinity(0))
        environ = slurm.without_task_shape(environ)
    one_device_each = spec.ranks.virtual_local_rank
    if not spec.ray.driver:
        one_device_each |= devices.has_slice_for_each(local_world_size, environ)
    return NodeSetup(python, environ, nproc, bind(spec, local_world_size, environ), slurm_cpus, one_device_each)


def _inherited(launch: Launch) -> dict[str, str]:
    inherited = dict(os.environ)
    if driven := launch.driven:
        inherited = {**driven.defaults, **inherited, **driven.environ}
        if driven.host == socket.gethostname():  # logging in afresh must not widen what was granted here
            inherited |= driven.devices
    return inherited if launch.local_task else environment.without_task(inherited)


def _find_interpreter(program: Program, environ: Mapping[str, str], is_frozen: bool) -> str:
    """That of the fork server. It checks what the ranks are to run, too."""
    if program.kind == "program":
        _find(program.target, environ, "program", "its path, and that it is executable")
        return sys.executable
    python = _find(program.python, environ, "interpreter", "--python")
    if program.kind == "script" and (not is_frozen or os.access(program.target, os.R_OK)):
        check_script(program, environ)
    return python


def _network_variables(launch: Launch, environ: Mapping[str, str]) -> dict[str, str]:
    chosen = {}
    if interface := launch.spec.rendezvous.interface:
        if interface != "lo":
            address.candidates([], interface)  # for its account of one that this node lacks
        chosen = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if launch.task_per_rank and not mpi.has_chosen_interfaces("btl_tcp", environ, launch.spec.launcher.launcher_args):
        if choice := address.open_mpi_interfaces(interface):
            chosen[f"OMPI_MCA_btl_tcp_{choice[0]}"] = choice[1]
    return chosen


def _check_tasks(tasks: int, nproc_per_node: int | str | None, environ: Mapping[str, str]) -> None:
    if isinstance(nproc_per_node, int) and nproc_per_node not in (1, tasks):
        raise MusterError(
            f"there are {tasks} tasks on the node, but --nproc-per-node is {nproc_per_node}. "
            "Start one task on each node, or one for each rank."
        )
    if slurm.binds_gpus(environ) and 0 < (seen := len(devices.granted(environ)[1])) < tasks:
        raise MusterError(
            f"each of a node's {tasks} tasks sees only {seen} of its GPUs, so cuda:LOCAL_RANK would not exist. "
            "Ask for --gpus-per-node instead of --gpus-per-task, or give srun --gpu-bind=none."
        )


def check_script(program: Program, environ: Mapping[str, str]) -> None:
    script = program.target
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
    raise MusterError(f"there is no script {script} in {program.cwd}. {advice}")


def _find(program: str, environ: Mapping[str, str], what: str, check: str) -> str:
    if found := which(program, environ):
        return found
    raise MusterError(f"there is no {what} {program}. Check {check}.")
