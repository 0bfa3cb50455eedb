"""What a dead worker left on its node. Ray itself keeps neither its signal nor the kernel's part in it."""

import glob
import os
import sys
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from muster.system import cgroup, files


class WorkerLogs(NamedTuple):
    last_words: str = ""
    killed_for_memory: bool = False
    kills_for_memory: int = 0  # of any process in its cgroup, or on its host


def examine(node: str, worker: str, pid: int) -> WorkerLogs:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    for module in (sys.modules[__name__], cgroup, files):  # the node may lack muster
        ray.cloudpickle.register_pickle_by_value(module)
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    look = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(_look)
    try:
        return WorkerLogs(*ray.get(look.remote(worker, pid), timeout=30))
    except ray.exceptions.RayError:  # the node is gone, or still out of memory
        return WorkerLogs()


def _look(worker: str, pid: int) -> tuple[str, bool, int]:
    from ray._private.worker import global_worker

    lines = []
    for path in glob.glob(f"{global_worker.node.get_logs_dir_path()}/worker-{worker}-*.err"):
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - 50_000))
            lines = file.read().decode(errors="replace").splitlines()
    lines = [line[:200] for line in lines if line.strip() and not line.startswith(":")]  # Ray's own marks
    if crashes := [at for at, line in enumerate(lines) if line.startswith("Fatal Python error")]:
        return "\n".join(takewhile(_is_the_users, lines[crashes[-1] :][:8])), False, 0
    is_killed = b"Killed process %d (ray" % pid in _kernel_log()
    return "\n".join(lines[-6:]), is_killed, cgroup.kills_for_memory()


def _is_the_users(line: str) -> bool:
    return " in main_loop" not in line and not line.startswith("Extension modules")


def _kernel_log() -> bytes:
    records = []
    with suppress(OSError), open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as log:
        while record := log.read(8192):  # many sites let only root read it
            records.append(record)
    return b"".join(records)
