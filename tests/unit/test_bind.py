"""Ranks on CPUs of their own."""

import os
import sys
import types

import pynvml
import pytest

from muster.agent import binding
from muster.errors import MusterError
from muster.job.spec import JobSpec, Program, RankOptions
from muster.system import nvidia
from muster.words import fold_numbers


@pytest.fixture
def bind(tmp_path, monkeypatch):
    """A server of 2 sockets, 4 NUMA nodes, 8 caches and 16 cores, where CPU N+16 is the twin of CPU N."""

    def put(path, value):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{value}\n")

    def cpus(cpu, cores):
        return fold_numbers(each for each in range(32) if each % 16 // cores == cpu % 16 // cores)

    put("devices/system/node/online", "0-3")
    for cpu in range(32):
        put(f"devices/system/node/node{cpu % 16 // 4}/cpulist", cpus(cpu, 4))
        put(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", cpus(cpu, 1))
        put(f"devices/system/cpu/cpu{cpu}/topology/physical_package_id", cpu % 16 // 8)
        for index, level, cores in ((0, 1, 1), (3, 3, 2)):
            put(f"devices/system/cpu/cpu{cpu}/cache/index{index}/level", level)
            put(f"devices/system/cpu/cpu{cpu}/cache/index{index}/shared_cpu_list", cpus(cpu, cores))
    for gpu, node in enumerate((3, 3, 1)):
        put(f"bus/pci/devices/0000:{gpu:02x}:00.0/numa_node", node)
    monkeypatch.setattr(binding, "SYS", str(tmp_path))
    nvml = types.SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetPciInfo=lambda gpu: types.SimpleNamespace(domain=0, bus=gpu, device=0),
    )
    monkeypatch.setattr(nvidia, "DRIVERS", [tmp_path])
    monkeypatch.setitem(sys.modules, "pynvml", nvml)

    def bind(mode, ranks, gpus="", allowed=range(32), **environ):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        return binding.bind(
            JobSpec(Program(["x.py"]), ranks=RankOptions(bind=mode)), ranks, {"CUDA_VISIBLE_DEVICES": gpus, **environ}
        )

    return bind


@pytest.mark.parametrize(
    ("mode", "gpus", "expected"),
    [
        ("node", "2,0,1", ["4-7,20-23", "12-15,28-31", "12-15,28-31"]),
        ("socket", "2,0", ["0-7,16-23", "8-15,24-31"]),
        ("exclusive", "0,1,2", ["12-13,28-29", "14-15,30-31", "4-7,20-23"]),
        ("core-complex", "0,1,2", ["12-13,28-29", "14-15,30-31", "4-5,20-21"]),
        ("node", "", ["0-3,16-19", "8-11,24-27"]),
        ("cores", "", ["0-4,16-20", "5-9,21-25", "10-14,26-30"]),
        ("cores:1,3-5,7", "", ["1,3", "4-5"]),
    ],
)
def test_each_rank_gets_whole_cores_near_its_gpu(bind, mode, gpus, expected):
    assert [fold_numbers(each.cpus) for each in bind(mode, len(expected), gpus)] == expected


def test_only_granted_cpus_are_shared_out(bind):
    assert [each.cpus for each in bind("exclusive", 2, "0,1", allowed=[0, 1, 2])] == [[0, 1], [2]]
    with pytest.raises(MusterError, match="3 ranks cannot each have a core"):
        bind("cores", 3, allowed=[0, 1, 16, 17])
    with pytest.raises(MusterError, match="CPUs 2-3 are not ours"):
        bind("cores:0-3", 1, allowed=[0, 1])


def test_a_bound_rank_gets_a_thread_for_each_core_unless_the_user_chose(bind):
    assert bind("cores", 2)[1].variables == {"OMP_NUM_THREADS": "8"}
    assert bind("cores", 2, OMP_NUM_THREADS="3")[1].variables == {}
