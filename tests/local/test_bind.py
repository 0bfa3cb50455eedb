"""Ranks on CPUs of their own."""

import os

import pytest
from harness import need
from peers import PROBE, seen


@pytest.mark.parametrize(
    "line",
    [
        "run --nproc-per-node 2 --bind cores",
        "torchrun --nproc-per-node 2 --numa-binding exclusive",
        "deepspeed --num_gpus 2 --bind_cores_to_rank",
    ],
)
def test_two_bound_ranks_share_no_cpu(desk, line):
    import psutil

    need(psutil.cpu_count(logical=False) > 1 and len(os.sched_getaffinity(0)) > 1, "it takes two cores")
    desk.write("probe.py", PROBE)
    desk.run(*line.split(), "probe.py")
    first, second = (set(rank["cpus"]) for rank in seen(desk))
    assert not first & second and first | second <= os.sched_getaffinity(0)
