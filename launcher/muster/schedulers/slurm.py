"""Slurm. No other file names one of its variables."""

import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from muster.job.hosts import Host, expand, merge
from muster.schedulers.base import Environ, Scheduler, Task, Ticket, environ_of
from muster.system import files

if TYPE_CHECKING:
    from muster.job.plan import Assignment

RANK_VARIABLE = "SLURM_PROCID"
ARRAY_TASK_VARIABLE = "SLURM_ARRAY_TASK_ID"
EXPORT_VARIABLE = "SBATCH_EXPORT"  # the default of sbatch --export
# A requeued job keeps its id, and steps run side by side.
_STEP_KEY = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell
# srun takes a default for nearly every option from a SLURM_ or SRUN_ variable, and each release adds some. So it
# gets only these: what names the job and the cluster, and what the site or the user means for every step.
_FOR_SRUN = (
    r"SLURM_(?:JOB_?ID|JOB_(?!NUM_NODES|GPUS|NAME).*|NODELIST|HET_SIZE|CONF.*|CLUSTER_NAME|WORKING_CLUSTER|JWT|SACK.*"
    r"|SUBMIT_.*|ARRAY_.*|RESTART_COUNT|MPI_TYPE|PMI.*|NETWORK|CONTAINER.*|SPANK.*|PRIO_PROCESS|UMASK|RLIMIT.*)"
    r"(?:_HET_GROUP_\d+)?|SRUN_CONTAINER.*"
)
# And these, where srun itself is to ask for the nodes.
_FOR_ALLOCATING = (
    r"SLURM_(?:ACCOUNT|PARTITION|QOS|TIMELIMIT|RESERVATION|CONSTRAINT|CLUSTERS|GRES|GPUS_PER_NODE|MEM_PER_.*|WCKEY)"
)
# What describes another step, or tasks of another shape. The ranks must not see it either.
_OF_A_STEP = (
    r"SLURM_(?:NTASKS.*|NPROCS|NNODES|(?:CPUS|GPUS|TRES)_PER_TASK|(?:CPU|MEM|GPU|TRES)_BIND.*|HINT|DISTRIBUTION|HOSTFILE"
    r"|LABELIO|STD...?MODE|UNBUFFEREDIO|EXACT|EXCLUSIVE|EXPORT_ENV|PTY_.*|STEP_?.*|GPUS_ON_NODE|JOB_GPUS)"
    r"(?:_HET_GROUP_\d+)?|SRUN_CPUS_PER_TASK|SLURMD_TRES_BIND"
)
# A user's own settings for Slurm's commands, as opposed to what a job has put there.
_OF_THE_USER = r"SLURM_(?:CONF.*|CLUSTERS|JWT|SACK.*|MPI_TYPE|TIME_FORMAT|ACCOUNT|PARTITION|QOS|RESERVATION)"
_SCONTROL_TIMEOUT = 20


# The allocation.


def job_id(environ: Environ) -> str | None:
    return environ.get("SLURM_JOB_ID")


def requeue_count(environ: Environ) -> int:
    return int(environ.get("SLURM_RESTART_COUNT", 0))


def started_at(environ: Environ) -> int | None:
    """Of this start of the job. Only from 23.02 is it among the variables."""
    if "SLURM_JOB_START_TIME" in environ:
        return int(environ["SLURM_JOB_START_TIME"])
    found = re.search(r"\bStartTime=(\d+)\s", _own_details({**environ, "SLURM_TIME_FORMAT": "%s"}))
    return int(found[1]) if found else None


def is_batch_job(environ: Environ) -> bool:
    return environ.get("ENVIRONMENT") == "BATCH"


def ticket(environ: Environ) -> Ticket | None:
    if not ((job := job_id(environ)) and (cluster := environ.get("SLURM_CLUSTER_NAME"))):
        return None
    if "SLURM_ARRAY_JOB_ID" in environ and "SLURM_ARRAY_TASK_ID" in environ:
        job = f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    name = None if step_id(environ) else environ.get("SLURM_JOB_NAME")  # a step may have a name of its own
    return Ticket(SCHEDULER.name, job, cluster, name, requeue_count(environ))


def checked(ticket: Ticket, environ: Environ) -> Ticket:
    """A job that another has submitted inherits that one's place in an array, and its count of requeues."""
    details = _own_details(environ)
    if not (requeues := re.search(r" Restarts=(\d+)", details)):
        return ticket
    task = re.match(r"JobId=\d+ ArrayJobId=(\d+) ArrayTaskId=(\d+) ", details)
    return ticket._replace(job="_".join(task.groups()) if task else environ["SLURM_JOB_ID"], requeues=int(requeues[1]))


def cluster_name(environ: Environ) -> str | None:
    """Of the one that Slurm's commands speak to from here."""
    return _setting(environ, "ClusterName")


def excluded(environ: Environ) -> list[str]:
    """The nodes that this job is not to get."""
    return [name for nodes in re.findall(r" ExcNodeList=([^\s(]+)", _own_details(environ)) for name in expand(nodes)]


def components(environ: Environ) -> list[list[str]]:
    """The nodes of each component of the job; only a heterogeneous job has several."""
    count = int(environ.get("SLURM_HET_SIZE", 0))
    lists = [environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{index}") for index in range(count)]
    is_ours = job_id(environ) in (environ.get(f"SLURM_JOB_ID_HET_GROUP_{index}") for index in range(count))
    if not (is_ours and all(lists)):  # they may be those of the job that submitted this one
        lists = [environ.get("SLURM_JOB_NODELIST")]
    return [expand(text) for text in lists if text]


def hosts(environ: Environ) -> list[Host]:
    names = [name for component in components(environ) for name in component]
    tasks = expand_counts(environ.get("SLURM_TASKS_PER_NODE", "")) if "SLURM_NTASKS" in environ else []
    return merge(map(Host, names, tasks if len(tasks) == len(names) else [1] * len(names)))


def expand_counts(text: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def granted_gpus(environ: Environ) -> dict[str, int] | None:
    """How many the job has on each of its nodes; None if neither scontrol nor the variables say."""
    gpus = {
        name: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?(?::|\(CNT:)(\d+)", gres)))
        for nodes, gres in re.findall(r"(?m)^ +Nodes=(\S+) .*GRES(?:_IDX)?=(.*)", _own_details(environ))
        for name in expand(nodes)
    }
    return gpus or _gpus_by_variables(environ)


def total_gpus(environ: Environ) -> int | None:
    """Where the job asked for a total, and Slurm spread it as it liked."""
    if "SLURM_GPUS" in environ:
        return _gpu_count(environ["SLURM_GPUS"])
    if "SLURM_NTASKS_PER_GPU" in environ and "SLURM_NTASKS" in environ:
        return -(-int(environ["SLURM_NTASKS"]) // int(environ["SLURM_NTASKS_PER_GPU"]))
    return None


def _own_details(environ: Environ) -> str:
    """Asked for the last task of an array, whose id is the array's, scontrol shows all the others too."""
    records = split_jobs(_scontrol(environ, "--details", "show", "job", job_id(environ) or ""))
    return "".join(each for each in records if each.startswith(f"JobId={job_id(environ)} ") or "HetJobId=" in each)


def split_jobs(text: str) -> list[str]:
    """What `scontrol show job` has printed, job by job."""
    return re.split(r"(?m)^(?=JobId=)", text)


def _gpus_by_variables(environ: Environ) -> dict[str, int] | None:
    gpus: dict[str, int] = {}
    for index, nodes in enumerate(parts := components(environ)):
        suffix = f"_HET_GROUP_{index}" if len(parts) > 1 else ""
        # From 23.11, --gpus-per-task shows only as one of the resources of a task.
        of_task = re.search(r"gres[/:]gpu(?::[^=:,]+)?[=:](\d+)", environ.get(f"SLURM_TRES_PER_TASK{suffix}", ""))
        per_task = _gpu_count(environ.get(f"SLURM_GPUS_PER_TASK{suffix}", of_task[1] if of_task else ""))
        tasks = expand_counts(environ.get(f"SLURM_TASKS_PER_NODE{suffix}", ""))
        per_node = _gpu_count(environ.get(f"SLURM_GPUS_PER_NODE{suffix}", ""))
        if per_task and len(tasks) == len(nodes):
            gpus |= {name: per_task * count for name, count in zip(nodes, tasks, strict=True)}
        elif len(parts) == 1 and (total := total_gpus(environ)):
            gpus |= {nodes[0]: total} if len(nodes) == 1 else {}
        elif each := per_node or (len(parts) == 1 and len(_job_gpus_here(environ))):  # as --gres or --exclusive gives
            gpus |= dict.fromkeys(nodes, each)
    return gpus or None


def _gpu_count(text: str) -> int:
    """`8`, `a100:8` or `a100:4,h100:4`."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", text)))


def mpi_plugin(environ: Environ) -> str | None:
    """The user's or the site's choice for srun --mpi, unless that is none."""
    chosen = environ.get("SLURM_MPI_TYPE") or _setting(environ, "MpiDefault")
    return None if chosen in ("none", "(null)") else chosen


def has_cpu_defaults(environ: Environ) -> bool:
    """Whether the user's own defaults for sbatch say how many CPUs."""
    return any(name.startswith(("SBATCH_CPUS_PER", "SBATCH_EXCLUSIVE")) for name in environ)


def has_gpu_defaults(environ: Environ) -> bool:
    return any(name.startswith("SBATCH_GPUS") for name in environ) or "gpu" in environ.get("SBATCH_GRES", "")


def has_default_cpus_per_gpu(environ: Environ) -> bool:
    return "DefCpuPerGPU" in _scontrol(environ, "show", "config") + _scontrol(environ, "show", "partition")


def _setting(environ: Environ, name: str) -> str | None:
    found = re.search(rf"(?m)^{name} += (\S+)", _scontrol(environ, "show", "config"))
    return found[1] if found else None


def _scontrol(environ: Environ, *arguments: str) -> str:
    """Nothing, where it is missing or fails: containers lack it."""
    import subprocess

    try:
        done = subprocess.run(
            ["scontrol", *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SCONTROL_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)


def for_srun(environ: Environ) -> dict[str, str]:
    """Without what would give muster's step another shape than it asks for, or send its output elsewhere."""
    kept = _FOR_SRUN if components(environ) else f"{_FOR_SRUN}|{_FOR_ALLOCATING}"
    return {
        name: value
        for name, value in environ.items()
        if not name.startswith(("SLURM_", "SLURMD_", "SRUN_")) or re.fullmatch(kept, name)
    }


def kept_from_srun(environ: Environ) -> dict[str, str]:
    """Those that srun does not get, but that a script may read, such as a site's SLURM_TMPDIR."""
    hidden = environ.keys() - for_srun(environ).keys()
    return {name: environ[name] for name in hidden if not re.fullmatch(_OF_A_STEP, name)}


def for_sbatch(environ: Environ) -> dict[str, str]:
    """Without the variables of the job that we run in, which sbatch would pass on as the new job's own."""
    if not job_id(environ):
        return dict(environ)
    return {
        name: value
        for name, value in environ.items()
        if not name.startswith(("SLURM_", "SLURMD_", "SRUN_CPUS_PER_TASK")) or re.fullmatch(_OF_THE_USER, name)
    }


# This node.


def node_name(environ: Environ) -> str | None:
    """It need not be the host's name, nor resolve."""
    return environ.get("SLURMD_NODENAME")


def cpus_on_node(environ: Environ) -> int | None:
    return int(environ.get("SLURM_CPUS_ON_NODE", 0)) or None


def gpus_on_node(environ: Environ) -> int | None:
    return int(environ["SLURM_GPUS_ON_NODE"]) if "SLURM_GPUS_ON_NODE" in environ else None


def _job_gpus_here(environ: Environ) -> list[str]:
    """Only a batch script is told, and its steps inherit that."""
    return re.findall(r"[^,]+", environ.get("SLURM_JOB_GPUS", ""))


def step_lacks_gpus(environ: Environ) -> bool:
    """Whether the job has GPUs, but srun has given this step none, as it does under --exclusive."""
    return bool(_job_gpus_here(environ)) and "SLURM_STEP_GPUS" not in environ


# This task.


def step_id(environ: Environ) -> str | None:
    """None in a batch script and in the shell of salloc, though some releases give those a number too."""
    step = environ.get("SLURM_STEP_ID", "")
    return step if re.fullmatch(r"\d+", step) and int(step) < _SPECIAL_STEPS else None


def script_environ(environ: Environ) -> dict[str, str] | None:
    """If we run in a batch script, and in no step of it: the variables with which the script began.

    sbatch passes on all of its caller's, so those of a step or of mpirun may be there, and be another job's.
    """
    from muster.forkserver import tree

    try:
        script = tree.Process(int(environ["SLURM_TASK_PID"]))
    except (KeyError, ValueError):
        return None
    except OSError:  # a container hides the process
        return {} if "step_batch" in files.read("/proc/self/cgroup") else None
    is_batch = f"[{job_id(environ)}.batch]" in files.read(f"/proc/{script.parent}/cmdline")
    return environ_of(script.pid) if is_batch else None


def _is_typed(environ: Environ) -> bool:
    """What is typed in the shell of `srun --pty bash` is no task, though it has a task's variables.

    The tasks of an srun that is typed there inherit SLURM_PTY_PORT too, but have no terminal.
    """
    task_pid = environ.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in environ or task_pid == str(os.getpid()):
        return False
    for path in ("/dev/tty", f"/proc/{task_pid}/fd/0"):
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK), "rb", 0) as file:
            if file.isatty():
                return True
    return False


def task(environ: Environ) -> Task | None:
    if "SLURM_STEP_NUM_TASKS" not in environ or not step_id(environ):
        return None
    if _is_typed(environ) or script_environ(environ) is not None:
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


def task_variables(assignment: "Assignment", slot: int, cpus: int) -> dict[str, str]:
    """What a rank would see as a task of its own. Scripts and libraries go by these. `cpus` are the node's."""
    placement = assignment.placement
    first = placement.first_rank - placement.first_local_rank
    tasks_per_node = ",".join(f"{size}(x{nodes})" if nodes > 1 else str(size) for size, nodes in assignment.node_sizes)
    values = {
        RANK_VARIABLE: placement.first_rank + slot,
        "SLURM_LOCALID": placement.first_local_rank + slot,
        "SLURM_NODEID": placement.node_rank,
        "SLURM_NTASKS": placement.world_size,
        "SLURM_NPROCS": placement.world_size,
        "SLURM_STEP_NUM_TASKS": placement.world_size,
        "SLURM_NTASKS_PER_NODE": placement.local_world_size,
        "SLURM_TASKS_PER_NODE": tasks_per_node,
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_GTIDS": ",".join(map(str, range(first, first + placement.local_world_size))),
        "SLURM_CPUS_PER_TASK": max(1, cpus // placement.local_world_size),
    }
    return {name: str(value) for name, value in values.items()}


def without_task_shape(environ: Environ) -> dict[str, str]:
    """An srun that a rank starts would abort if this disagreed with the rank's own SLURM_CPUS_PER_TASK."""
    return {name: value for name, value in environ.items() if name not in ("SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK")}


def is_laid_out_by_hand(environ: Environ) -> bool:
    """Then task 0 may be on any node."""
    return "arbitrary" in environ.get("SLURM_DISTRIBUTION", "") or "SLURM_HOSTFILE" in environ


def srun_address(environ: Environ) -> str:
    return environ.get("SLURM_LAUNCH_NODE_IPADDR", "")


def binds_gpus(environ: Environ) -> bool:
    """Whether each task may be shown its own GPUs only."""
    binding = " ".join(environ.get(name, "") for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND"))
    return "none" not in binding and ("SLURM_GPUS_PER_TASK" in environ or bool(binding.strip()))


SCHEDULER = Scheduler(name="Slurm", job_id=job_id, hosts=hosts, signals_everyone=True)
