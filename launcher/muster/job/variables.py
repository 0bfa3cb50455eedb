"""The variables and arguments that tell each rank who it is. The dialect chooses among them."""

import signal
import string
from collections.abc import Mapping

from muster.job.launch import Launch
from muster.job.plan import ANY_ASSIGNMENT, Assignment
from muster.job.spec import JobSpec


def node_variables(launch: Launch, local_world_size: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Those that are known before the ranks are placed, and so can be set when torch is preloaded."""
    spec = launch.spec
    values = {
        "ROLE_NAME": spec.ranks.role,
        # Without this one, Lightning under srun gives every rank of a node the rank of the task.
        "TORCHELASTIC_RUN_ID": spec.rendezvous.rdzv_id or launch.job_id,
        "TORCHELASTIC_MAX_RESTARTS": str(spec.supervision.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(signal.Signals(each).name for each in spec.supervision.stop_signals),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if local_world_size > 1 and not (spec.ranks.bind or "").startswith("cores"):  # that gives a thread for each core
        values["OMP_NUM_THREADS"] = environ.get("OMP_NUM_THREADS", "1")
    return _of_dialect(spec, values)


def rank_variables(spec: JobSpec, assignment: Assignment, slot: int) -> dict[str, str]:
    """`slot` is the rank's index among those of its agent."""
    placement = assignment.placement
    values = {
        "RANK": placement.first_rank + slot,
        "LOCAL_RANK": placement.first_local_rank + slot,
        "WORLD_SIZE": placement.world_size,
        "MASTER_ADDR": assignment.master_addr,
        "MASTER_PORT": assignment.master_port,
        "LOCAL_WORLD_SIZE": placement.local_world_size,
        "GROUP_RANK": placement.node_rank,
        "GROUP_WORLD_SIZE": placement.nnodes,
        "ROLE_RANK": placement.first_role_rank + slot,
        "ROLE_WORLD_SIZE": placement.role_world_size,
        "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
        "LOCAL_SIZE": placement.local_world_size,
        "CROSS_RANK": placement.node_rank,
        "CROSS_SIZE": placement.nnodes,
    }
    return _of_dialect(spec, values)


def late_names(spec: JobSpec) -> list[str]:
    """The variables that a rank gets only when it starts. A preloaded import must not read them."""
    return list(rank_variables(spec, ANY_ASSIGNMENT, 0))


def rank_command(spec: JobSpec, local_rank: int, one_device_each: bool = False) -> list[str]:
    target, *arguments = spec.program.command
    if spec.dialect.fills_in_macros:
        arguments = [fill_in(argument, local_rank) for argument in arguments]
    if spec.dialect.local_rank_flag:
        # Scripts take it for their device. torchrun leaves it alone under its own option, though.
        device = 0 if one_device_each and not spec.ranks.virtual_local_rank else local_rank
        arguments.insert(0, f"{spec.dialect.local_rank_flag}={device}")
    return [target, *arguments]


def fill_in(argument: str, local_rank: int) -> str:
    """torchrun's one macro."""
    return string.Template(argument).safe_substitute(local_rank=local_rank)


def _of_dialect(spec: JobSpec, values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if name in spec.dialect.variables}
