"""What a job asks of each Ray node, and whether the cluster could ever grant that."""

from collections import Counter
from collections.abc import Iterable

from muster.errors import MusterError
from muster.job.devices import VARIABLES
from muster.job.spec import JobSpec
from muster.words import counted

Resources = dict[str, float]


def plan(spec: JobSpec, present: list[Resources], free: list[Resources], to_come: list[Resources]) -> list[Resources]:
    """One bundle for each node. Whether they fit is for `fit` to say."""
    nproc = spec.resources.nproc_per_node
    nodes = [node for node in present + to_come if node.get("CPU")] or [{"CPU": 1}]
    hidden = nproc == "cpu" or any(spec.environment.env.get(name) == "" for name in VARIABLES)
    with_gpus = [] if hidden else [node for node in nodes if node.get("GPU")]
    if nproc in ("gpu", "xpu") and not with_gpus:
        raise MusterError(f"--nproc-per-node is {nproc}, but Ray has no GPU. Give a number, or cpu.")

    def bundle(node: Resources) -> Resources:
        count = nproc if isinstance(nproc, int) else None
        gpus = (count or int(node["GPU"])) if with_gpus else 0
        ranks = count or gpus or (node["CPU"] if nproc else 1)
        cpus = spec.resources.cpus_per_node or min(ranks, node["CPU"])
        return {"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}

    nodes = with_gpus or nodes
    # Nodes that are up come before those to come, and the large before the small.
    nodes.sort(key=lambda node: (node not in present, -node.get("GPU", 0), -node["CPU"]))
    suitable = [node for node in nodes if _holds(node, bundle(node))]
    least, most = spec.resources.all_nodes or (sum(node in present for node in suitable) or 1,) * 2
    bundles = [bundle(node) for node in suitable[:most]] or [bundle(nodes[0])]
    bundles += bundles[-1:] * (least - len(bundles))
    while len(bundles) > least and not fit(bundles, free):  # an elastic job takes what there is now
        bundles.pop()
    return bundles


def ranks(spec: JobSpec, bundle: Resources) -> int:
    if isinstance(nproc := spec.resources.nproc_per_node, int):
        return nproc
    return int(bundle.get("GPU") or (bundle["CPU"] if nproc else 1)) or 1


def fit(bundles: Iterable[Resources], nodes: Iterable[Resources]) -> bool:
    """Whether each can have a node to itself."""
    left = sorted(nodes, key=lambda node: _size(node)[::-1])
    for bundle in sorted(bundles, key=_size, reverse=True):
        if (node := next((node for node in left if _holds(node, bundle)), None)) is None:
            return False
        left.remove(node)
    return True


def describe(nodes: Iterable[Resources]) -> str:
    """As in "2 nodes with 4 CPUs and 2 GPUs, 1 node with 4 CPUs"."""
    kinds = [
        f"{counted(number, 'node')} with {counted(cpus, 'CPU')}" + (f" and {counted(gpus, 'GPU')}" if gpus else "")
        for (gpus, cpus), number in sorted(Counter(map(_size, nodes)).items(), reverse=True)
    ]
    return ", ".join(kinds) or "no node"


def _size(resources: Resources) -> tuple[float, float]:
    return resources.get("GPU", 0), resources.get("CPU", 0)


def _holds(node: Resources, bundle: Resources) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in bundle.items())
