"""Who this process is, if srun or mpirun started it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from muster.errors import MusterError
from muster.job.allocation import slurm_counts
from muster.job.hosts import expand


class Variables(NamedTuple):
    flavour: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...] = ()  # these tell one launch from another


def _world(flavour: str, prefix: str, *job: str) -> Variables:
    stem = f"{prefix}_COMM_WORLD"
    return Variables(flavour, f"{stem}_RANK", f"{stem}_SIZE", f"{stem}_LOCAL_RANK", f"{stem}_LOCAL_SIZE", job)


_MPI_LAUNCHERS = [
    _world("openmpi", "OMPI", "OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE"),
    Variables("pals", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", ("PALS_APID",)),
    # MPICH's, Intel MPI's, and MVAPICH's mpiexec. srun --mpi=pmi2 sets the first two as well, but not the others.
    Variables("mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ("PMI_KVSNAME",)),
    _world("mvapich", "MV2", "MPIRUN_ID"),
    _world("mvapich", "MVP", "MPIRUN_ID"),
]
# A requeued job keeps its id, and steps run side by side.
_SLURM_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")
_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell


@dataclass
class Task:
    launcher: str  # srun, or a flavour of MPI
    rank: int
    size: int | None  # PALS may not say
    local_rank: int
    local_size: int
    key: str
    nodes: list[str] = field(default_factory=list)  # only srun says
    crowded: bool = False  # some node is known to have several tasks


def this_task(environ: Mapping[str, str]) -> Task | None:
    try:
        # mpirun starts its daemons with srun, so its tasks carry Slurm's variables too, with the wrong values.
        return of_mpirun(environ) or _of_srun(environ)
    except (KeyError, ValueError, IndexError) as error:
        raise MusterError(
            f"the variables of srun or mpirun are incomplete here ({error}). Pass all of them on, "
            "or give --backend local to run on this host alone."
        ) from None


def of_mpirun(environ: Mapping[str, str]) -> Task | None:
    for names in _MPI_LAUNCHERS:
        if names.rank in environ and names.local_rank in environ:
            rank, local_rank = int(environ[names.rank]), int(environ[names.local_rank])
            size = None if names.flavour == "pals" and names.size not in environ else int(environ[names.size])
            local_size = int(environ[names.local_size])
            key = " ".join(environ.get(name, "") for name in (*names.job, "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))
            return Task(names.flavour, rank, size, local_rank, local_size, key, crowded=local_size > 1)
    return None


def _of_srun(environ: Mapping[str, str]) -> Task | None:
    step = environ.get("SLURM_STEP_ID", "")
    # What is typed in the shell of `srun --pty bash` is no task, though it has a task's variables.
    is_typed = "SLURM_PTY_PORT" in environ and environ.get("SLURM_TASK_PID") != str(os.getpid())
    if "SLURM_STEP_NUM_TASKS" not in environ or is_typed:
        return None
    if not re.fullmatch(r"\d+", step) or int(step) >= _SPECIAL_STEPS:
        return None
    counts, nodes = slurm_counts(environ["SLURM_STEP_TASKS_PER_NODE"]), expand(environ["SLURM_STEP_NODELIST"])
    return Task(
        "srun",
        int(environ["SLURM_PROCID"]),
        int(environ["SLURM_STEP_NUM_TASKS"]),
        int(environ["SLURM_LOCALID"]),
        counts[int(environ["SLURM_NODEID"])],
        " ".join(environ.get(name, "") for name in _SLURM_STEP),
        nodes,
        crowded=max(counts) > 1,
    )
