"""Platforms that start one process on each node, and tell it its place: Kubeflow, SkyPilot and their like."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from muster.errors import MusterError
from muster.job.spec import NodeRange
from muster.schedulers.base import Environ

# Where a platform looks for the reason why a process failed, and how many bytes of it are kept.
_FAILURE_FILES = {"/dev/termination-log": 4096, "/opt/ml/output/failure": 1024}


class Place(NamedTuple):
    """What a platform says. The user's options win over each field."""

    nnodes: NodeRange | None  # None: it gives only the node rank
    node_rank: int | None
    master_addr: str | None = None
    master_port: int | None = None
    nproc_per_node: int | None = None
    rdzv_endpoint: str | None = None


class Platform(NamedTuple):
    name: str
    place: Callable[[Environ], Place | None]  # None where this is not the platform
    is_certain: bool = True  # else its variables are also what people export in a batch script


def _kubeflow(environ: Environ) -> Place | None:
    """Trainer v2 and PyTorchJob set torchrun's own variables, or some of them."""
    if not environ.get("PET_NNODES"):
        return None
    least, _, most = environ["PET_NNODES"].partition(":")
    nproc = environ.get("PET_NPROC_PER_NODE", "")
    return Place(
        NodeRange(int(least), int(most or least)),
        _number(environ, "PET_NODE_RANK", "RANK"),
        environ.get("PET_MASTER_ADDR") or environ.get("MASTER_ADDR"),
        _number(environ, "PET_MASTER_PORT", "MASTER_PORT"),
        int(nproc) if nproc.isdigit() else None,
        environ.get("PET_RDZV_ENDPOINT"),
    )


def _skypilot(environ: Environ) -> Place | None:
    if not (count := _number(environ, "SKYPILOT_NUM_NODES")):
        return None
    first = next(iter(environ.get("SKYPILOT_NODE_IPS", "").split()), None)
    return Place(NodeRange(count, count), _number(environ, "SKYPILOT_NODE_RANK"), first)


def _sagemaker(environ: Environ) -> Place | None:
    if not environ.get("SM_HOSTS"):
        return None
    hosts = json.loads(environ["SM_HOSTS"])
    return Place(NodeRange(len(hosts), len(hosts)), hosts.index(environ["SM_CURRENT_HOST"]), hosts[0])


def _flux(environ: Environ) -> Place | None:
    if not (count := _number(environ, "FLUX_JOB_NNODES")) or "FLUX_TASK_RANK" not in environ:
        return None
    if (_number(environ, "FLUX_JOB_SIZE") or count) > count:
        raise _several_on_a_node("Flux")
    return Place(NodeRange(count, count), _number(environ, "FLUX_TASK_RANK"))


def _azure_ml(environ: Environ) -> Place | None:
    """It gives each process a LOCAL_RANK too, also where that is the only one of its node."""
    if "AZUREML_RUN_ID" not in environ or "TORCHELASTIC_RUN_ID" in environ or not (place := _by_rank(environ)):
        return None
    if _number(environ, "LOCAL_RANK"):
        raise _several_on_a_node("Azure ML")
    return place


def _by_rank(environ: Environ) -> Place | None:
    count, node_rank = _number(environ, "WORLD_SIZE"), _number(environ, "NODE_RANK", "RANK")
    if not count or node_rank is None:
        return None
    return Place(NodeRange(count, count), node_rank, environ.get("MASTER_ADDR"), _number(environ, "MASTER_PORT"))


def _indexed_job(environ: Environ) -> Place | None:
    """Kubernetes does not say how many pods there are, and they may well be runs of their own."""
    index = _number(environ, "JOB_COMPLETION_INDEX")
    return None if index is None else Place(None, index)


PLATFORMS = (
    Platform("Kubeflow (PET_*)", _kubeflow, is_certain=False),
    Platform("SkyPilot", _skypilot),
    Platform("SageMaker", _sagemaker),
    Platform("Flux", _flux),
    Platform("Azure ML", _azure_ml),
    # PyTorchJob, Volcano, Vertex and PAI. WORLD_SIZE counts pods there.
    Platform("WORLD_SIZE (taken to count nodes)", _by_rank, is_certain=False),
    Platform("a Kubernetes Indexed Job", _indexed_job, is_certain=False),
)


def find(environ: Environ, only_certain: bool) -> tuple[str, Place] | None:
    """The platform's name, and our place on it. What a rank starts has none, though it has the variables."""
    for platform in PLATFORMS:
        is_rank = "LOCAL_RANK" in environ and platform.place is not _azure_ml
        try:
            if not is_rank and (platform.is_certain or not only_certain) and (place := platform.place(environ)):
                return platform.name, place
        except (ValueError, KeyError, IndexError, AttributeError) as error:
            raise MusterError(
                f"cannot read the variables of {platform.name}: {error}. "
                "Correct them, or give --backend local to run on this host alone."
            ) from None
    return None


def report_failure(text: str) -> None:
    """Leave the cause where a platform shows it. Of a long one, the first line and the end say most."""
    for path, limit in _FAILURE_FILES.items():
        data = text.encode(errors="backslashreplace")
        if len(data) > limit:
            head = data.partition(b"\n")[0][: limit // 4] + b"\n...\n"
            data = head + data[len(head) - limit :]
        # Kubernetes makes the file, and SageMaker only its folder.
        if os.path.exists(path if path.startswith("/dev/") else os.path.dirname(path)):
            with suppress(OSError), open(path, "w", encoding="utf-8") as file:
                file.write(data.decode(errors="ignore"))


def _number(environ: Environ, *names: str) -> int | None:
    return next((int(environ[name]) for name in names if environ.get(name)), None)


def _several_on_a_node(platform: str) -> MusterError:
    return MusterError(
        f"{platform} has started several processes on a node. Start one on each; muster starts the ranks."
    )
