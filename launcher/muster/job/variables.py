"""The variables and arguments that tell each rank who it is."""

import signal
import string
from collections.abc import Mapping

from muster.job.plan import Placement
from muster.job.spec import JobSpec


def node_variables(spec: JobSpec, local_size: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Those that are known before the plan, and so can be in place when torch is preloaded."""
    if spec.dialect == "deepspeed":
        return {}
    values = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")}
    if local_size > 1 and not (spec.bind or "").startswith("cores"):  # that gives a thread for each core
        values["OMP_NUM_THREADS"] = environ.get("OMP_NUM_THREADS", "1")
    if spec.dialect == "torchrun":
        names = (signal.Signals(number).name for number in spec.stop_signals)
        values["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(names)
    return values | {
        "ROLE_NAME": spec.role,
        # Without this one, Lightning under srun gives every rank of a node the rank of the task.
        "TORCHELASTIC_RUN_ID": spec.run_id or spec.id,
        "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def rank_variables(spec: JobSpec, placement: Placement, slot: int) -> dict[str, str]:
    values: dict[str, object] = {
        "RANK": placement.first_rank + slot,
        "LOCAL_RANK": 0 if spec.virtual_local_rank else placement.first_local_rank + slot,
        "WORLD_SIZE": placement.world_size,
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": placement.master_port,
    }
    if spec.dialect != "deepspeed":
        values |= {
            "LOCAL_WORLD_SIZE": placement.local_size,
            "GROUP_RANK": placement.node_rank,
            "GROUP_WORLD_SIZE": placement.nodes,
            "ROLE_RANK": placement.first_role_rank + slot,
            "ROLE_WORLD_SIZE": placement.role_size,
            "TORCHELASTIC_RESTART_COUNT": placement.restarts,
        }
    if spec.dialect != "torchrun":
        values |= {"LOCAL_SIZE": placement.local_size, "CROSS_RANK": placement.node_rank, "CROSS_SIZE": placement.nodes}
    return {name: str(value) for name, value in values.items()}


def late_names(spec: JobSpec) -> list[str]:
    """The variables that a rank gets only when it starts. A preloaded import must not read them."""
    return list(rank_variables(spec, Placement(1, 0, 1, 0, 1, 0, 1, 0, 1), 0))


def rank_command(spec: JobSpec, local_rank: int) -> list[str]:
    target, *arguments = spec.command
    if spec.dialect == "torchrun":
        arguments = [fill_in(argument, local_rank) for argument in arguments]
    return [target, *[f"--local_rank={local_rank}"] * spec.local_rank_flag, *arguments]


def fill_in(argument: str, local_rank: int) -> str:
    """torchrun's one macro."""
    return string.Template(argument).safe_substitute(local_rank=local_rank)
