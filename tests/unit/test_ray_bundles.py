"""What a job asks of a Ray cluster of a given shape."""

import pytest

from muster.backends.ray import bundles
from muster.errors import MusterError
from muster.job.spec import Environment, JobSpec, NodeRange, Program, Resources

HEAD, CPU, SMALL, LARGE = {"memory": 1}, {"CPU": 16}, {"CPU": 16, "GPU": 4}, {"CPU": 64, "GPU": 8}


def ask(present, free=None, to_come=(), nproc=None, nnodes=None, cpus_per_node=None, env=None):
    """CPUs, GPUs and ranks, for each node."""
    spec = JobSpec(
        Program(["a.py"]),
        environment=Environment(env or {}),
        resources=Resources("ray", (), nnodes and NodeRange(*nnodes), nproc, cpus_per_node),
    )
    planned = bundles.plan(spec, present, present if free is None else free, list(to_come))
    return [(each["CPU"], each.get("GPU", 0), bundles.ranks(spec, each)) for each in planned]


def test_by_default_a_job_takes_every_gpu_of_every_gpu_node():
    assert ask([HEAD, SMALL, CPU, LARGE]) == [(8, 8, 8), (4, 4, 4)]


def test_without_gpus_a_job_takes_a_cpu_for_each_rank_but_no_more_than_a_node_has():
    assert ask([HEAD, CPU, CPU]) == [(1, 0, 1)] * 2
    assert ask([CPU], nproc=32) == [(16, 0, 32)]
    assert ask([SMALL], nproc="cpu", cpus_per_node=6) == [(6, 0, 6)]


def test_nodes_that_are_too_small_are_passed_over():
    assert ask([SMALL, LARGE, LARGE], nproc=8, cpus_per_node=32) == [(32, 8, 8)] * 2


def test_hiding_the_gpus_asks_for_none():
    assert ask([SMALL], nproc=6, env={"CUDA_VISIBLE_DEVICES": ""}) == [(6, 0, 6)]


def test_an_elastic_job_takes_what_is_free_but_never_less_than_its_least():
    assert len(ask([SMALL] * 5, free=[SMALL] * 3, nnodes=(2, 4))) == 3
    assert len(ask([SMALL] * 5, free=[], nnodes=(2, 4))) == 2


def test_a_cluster_that_grows_from_no_gpu_node_is_asked_for_gpus():
    assert ask([CPU], to_come=[LARGE] * 2, nnodes=(2, 2)) == [(8, 8, 8)] * 2


def test_asking_for_gpus_where_there_are_none_is_refused():
    with pytest.raises(MusterError, match="Ray has no GPU"):
        ask([CPU], nproc="gpu")


def test_bundles_fit_only_with_a_node_for_each():
    assert bundles.fit([SMALL, LARGE], [LARGE, SMALL])
    assert not bundles.fit([SMALL, SMALL], [LARGE, CPU])
