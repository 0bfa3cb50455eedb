"""Slurm. No other file names one of its variables."""

import os
import re

from muster.errors import MusterError, say
from muster.job.hosts import Host, expand, merge
from muster.schedulers.base import Environ, Scheduler, Task

RANK_VARIABLE = "SLURM_PROCID"
EXPORT_VARIABLE = "SBATCH_EXPORT"  # the default of sbatch --export
# A requeued job keeps its id, and steps run side by side.
_STEP_KEY = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell
# srun takes defaults from these. sbatch, or an outer step, set them for tasks of another shape.
_SHAPING = (
    r"SLURM_(?:NTASKS.*|NPROCS|NNODES|(?:CPUS|GPUS|TRES)_PER_TASK|CPUS_PER_GPU|(?:CPU|MEM|GPU|TRES)_BIND.*|HINT"
    r"|DISTRIBUTION|HOSTFILE|LABELIO|STD...?MODE|UNBUFFEREDIO|EXACT|EXCLUSIVE|EXPORT_ENV|PTY_.*|STEP_?.*|GPUS)"
    r"(?:_HET_GROUP_\d+)?|SRUN_CPUS_PER_TASK|SLURMD_TRES_BIND"
)


# The allocation.


def job_id(environ: Environ) -> str | None:
    return environ.get("SLURM_JOB_ID")


def components(environ: Environ) -> list[list[str]]:
    """The nodes of each component of the job; only a heterogeneous job has several."""
    count = int(environ.get("SLURM_HET_SIZE", 0))
    lists = [environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{index}") for index in range(count)]
    if not lists or not all(lists):
        lists = [environ.get("SLURM_JOB_NODELIST")]
    return [expand(text) for text in lists if text]


def hosts(environ: Environ) -> list[Host]:
    names = [name for component in components(environ) for name in component]
    tasks = expand_counts(environ.get("SLURM_TASKS_PER_NODE", "")) if "SLURM_NTASKS" in environ else []
    return merge(map(Host, names, tasks if len(tasks) == len(names) else [1] * len(names)))


def expand_counts(text: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def gpus_of_all_tasks(environ: Environ, component: int | None) -> str | None:
    """Under --gpus-per-task, the GPUs of a node's tasks together, as --gpus-per-node takes them."""
    suffix = "" if component is None else f"_HET_GROUP_{component}"
    model, colon, each = environ.get(f"SLURM_GPUS_PER_TASK{suffix}", "").rpartition(":")
    tasks = min(expand_counts(environ.get(f"SLURM_TASKS_PER_NODE{suffix}", "")), default=1)
    return f"{model}{colon}{int(each) * tasks}" if each.isdigit() else None


def mpi_plugin(environ: Environ) -> str | None:
    """The site's or the user's choice for srun --mpi."""
    return environ.get("SLURM_MPI_TYPE")


def for_srun(environ: Environ) -> dict[str, str]:
    """Without what would give muster's step another shape than it asks for."""
    return {name: value for name, value in environ.items() if not re.fullmatch(_SHAPING, name)}


def requeue(environ: Environ) -> None:
    import subprocess

    say("requeueing the job")  # Slurm ends us before we could say more
    try:
        subprocess.run(["scontrol", "requeue", environ["SLURM_JOB_ID"]], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise MusterError(f"cannot requeue the job: {error}. Was it submitted with --requeue?", code=1) from None


# This node.


def node_name(environ: Environ) -> str | None:
    """It need not be the host's name, nor resolve."""
    return environ.get("SLURMD_NODENAME")


def cpus_on_node(environ: Environ) -> int | None:
    return int(environ.get("SLURM_CPUS_ON_NODE", 0)) or None


def gpus_on_node(environ: Environ) -> int | None:
    return int(environ["SLURM_GPUS_ON_NODE"]) if "SLURM_GPUS_ON_NODE" in environ else None


# This task.


def task(environ: Environ) -> Task | None:
    step = environ.get("SLURM_STEP_ID", "")
    # What is typed in the shell of `srun --pty bash` is no task, though it has a task's variables.
    is_typed = "SLURM_PTY_PORT" in environ and environ.get("SLURM_TASK_PID") != str(os.getpid())
    if "SLURM_STEP_NUM_TASKS" not in environ or is_typed:
        return None
    if not re.fullmatch(r"\d+", step) or int(step) >= _SPECIAL_STEPS:
        return None
    tasks = expand_counts(environ["SLURM_STEP_TASKS_PER_NODE"])
    return Task(
        launcher="srun",
        rank=int(environ[RANK_VARIABLE]),
        world_size=int(environ["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(environ["SLURM_LOCALID"]),
        local_world_size=tasks[int(environ["SLURM_NODEID"])],
        key=" ".join(environ.get(name, "") for name in _STEP_KEY),
        shares_node=max(tasks) > 1,
        nodes=expand(environ["SLURM_STEP_NODELIST"]),
    )


def is_laid_out_by_hand(environ: Environ) -> bool:
    """Then task 0 may be on any node."""
    return "arbitrary" in environ.get("SLURM_DISTRIBUTION", "") or "SLURM_HOSTFILE" in environ


def srun_address(environ: Environ) -> str:
    return environ.get("SLURM_LAUNCH_NODE_IPADDR", "")


def binds_gpus(environ: Environ) -> bool:
    """Whether each task may be shown its own GPUs only."""
    binding = " ".join(environ.get(name, "") for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND"))
    return "SLURM_GPUS_PER_TASK" in environ or (bool(binding.strip()) and "none" not in binding)


SCHEDULER = Scheduler(name="Slurm", job_id=job_id, hosts=hosts, signals_everyone=True, requeue=requeue)
