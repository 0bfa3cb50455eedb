"""What a build takes from the machine: the key of its result, and room for compilers."""

import glob
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from muster.schedulers import slurm
from muster.system import cgroup, files, nvidia

CPUINFO = "/proc/cpuinfo"
MEMORY_PER_COMPILER = 2 << 30  # a file that includes torch/extension.h takes about this
_CPU_FIELDS = ("model name", "flags", "Features", "CPU implementer", "CPU part", "cpu", "isa")
# What changes a build, mostly without showing in the commands that ninja compares.
_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "PE_ENV", "CRAY_CPU_TARGET", "DS_ACCELERATOR"),
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "TORCH_NO_COMPILER_WRAPPER"),
    *("CUDA_HOME", "CUDNN_HOME", "CUDNN_PATH", "ROCM_HOME", "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH"),
    *("PYTORCH_NVCC", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)


def build_key(facts: Mapping[str, Any], gpus: list[str], environ: Mapping[str, str]) -> str:
    """Equal on two nodes only if one's builds are right for the other."""
    variables = {name: environ[name] for name in _VARIABLES if name in environ}
    return digest(json.dumps([facts, cpu_type(), gpus, variables], sort_keys=True).encode())


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def cpu_type() -> dict[str, str]:
    """Host ops are built with -march=native, which reads the same on every CPU."""
    with open(CPUINFO) as file:
        first = (line.partition(":") for line in iter(lambda: file.readline().strip(), ""))
        return {name.strip(): value.strip() for name, _, value in first if name.strip() in _CPU_FIELDS}


def gpu_architectures(environ: Mapping[str, str]) -> list[str]:
    """Of the GPUs that ranks see, without starting a driver."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return []
    found = nvidia.architectures()
    for properties in glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties"):  # AMD
        lines = files.read(properties).splitlines()
        found |= {line for line in lines if line.startswith("gfx_target_version") and line[-2:] != " 0"}
    return sorted(found) + ([visible] if visible and len(found) > 1 else [])


def compiler_slots(environ: Mapping[str, str], granted_cpus: int | None) -> int:
    """How many compilers may run at once."""
    import psutil

    memory = min(psutil.virtual_memory().available, cgroup.memory_limit() or sys.maxsize)
    asked = (granted_cpus, environ.get("MAX_JOBS"), slurm.cpus_on_node(environ))
    limits = [len(os.sched_getaffinity(0)), memory // MEMORY_PER_COMPILER, cgroup.cpu_limit()]
    limits += [int(limit) for limit in map(str, asked) if limit.isdecimal() and int(limit)]
    return max(1, min(limit for limit in limits if limit is not None))
