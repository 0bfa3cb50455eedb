"""A Gloo all_reduce on 2 nodes x 2 ranks under Ray Train: the baseline for muster's Ray backend.

python examples/ray_train_all_reduce.py          # on a node of a running Ray cluster
"""

import tempfile

import ray
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

NODES, RANKS_PER_NODE = 2, 2


def train() -> None:
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == NODES * RANKS_PER_NODE
    print(f"rank {dist.get_rank()} on {ray.util.get_node_ip_address()}: {total.item():g}")


if __name__ == "__main__":
    ray.init(address="auto")
    # Ray Train cannot be told how many workers a node gets, so give each that share of a node's CPUs.
    cpus = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]) // RANKS_PER_NODE
    with tempfile.TemporaryDirectory() as storage:
        TorchTrainer(
            train,
            torch_config=TorchConfig(backend="gloo"),
            scaling_config=ScalingConfig(num_workers=NODES * RANKS_PER_NODE, resources_per_worker={"CPU": cpus}),
            run_config=RunConfig(storage_path=storage),
        ).fit()
