"""The limits and counts of this process's control group, under cgroups v1 and v2."""

import os
import re

from muster.system import files

ROOT, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def memory_limit() -> int | None:
    """The tightest, since Slurm and Kubernetes set it on a parent."""
    limits = (_numbers(folder, "memory.max", "memory.limit_in_bytes") for folder in _folders("memory"))
    return min((limit[0] for limit in limits if limit), default=None)


def cpu_limit() -> int | None:
    quotas = (_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _folders("cpu"))
    return min((quota[0] // quota[1] for quota in quotas if len(quota) == 2), default=None)


def memory_peak() -> int:
    return sum(_numbers(_folders("memory")[0], "memory.peak", "memory.max_usage_in_bytes"))


def kills_for_memory() -> int:
    """A running total: the group's own, or failing that the host's."""
    own = _folders("memory")[0]
    for path in (f"{own}/memory.events", f"{own}/memory.oom_control", "/proc/vmstat"):
        if count := re.search(r"^oom_kill (\d+)", files.read(path), re.MULTILINE):
            return int(count[1])
    return 0


def _folders(controller: str) -> list[str]:
    """Ours, then those above it. A container sees its own as the root."""
    paths = dict(line.split(":", 2)[1:] for line in files.read(MEMBERSHIP).splitlines())
    tree = next((names for names in paths if controller in names.split(",")), "")
    parts = paths.get(tree, "").split("/")
    folders = (os.path.join(ROOT, tree, *parts[:depth]) for depth in range(len(parts), 0, -1))
    return list(filter(os.path.isdir, folders)) or [ROOT]


def _numbers(folder: str, *names: str) -> list[int]:
    """No limit reads as "max" or -1, and gives no number."""
    return [int(word) for name in names for word in files.read(f"{folder}/{name}").split() if word.isdigit()]
