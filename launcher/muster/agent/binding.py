"""Which CPUs each rank runs on. Only those that the agent itself may use are shared out."""

import glob
import os
from collections.abc import Callable, Iterable
from dataclasses import field

from muster.errors import MusterError
from muster.job import devices
from muster.job.spec import JobSpec
from muster.system import nvidia
from muster.system.dataclass import dataclass
from muster.system.files import read
from muster.words import fold_numbers

SYS = "/sys"
_MAX_CPUS = 1 << 16


@dataclass
class Binding:
    cpus: list[int] = field(default_factory=list)  # none leaves the rank where the agent is
    variables: dict[str, str] = field(default_factory=dict)


def bind(spec: JobSpec, local_world_size: int, environ: dict[str, str]) -> list[Binding]:
    """One for each local rank. `spec.ranks.bind` is a mode, or `cores:LIST`."""
    if not spec.ranks.bind:
        return [Binding() for _ in range(local_world_size)]
    mode, _, listed = spec.ranks.bind.partition(":")
    allowed = sorted(os.sched_getaffinity(0))
    if mode != "cores":
        homes = _homes(local_world_size, environ)
        return [
            Binding(_near(mode, home, homes[:rank].count(home), homes.count(home), allowed))
            for rank, home in enumerate(homes)
        ]
    if outside := set(cpu_list(listed)) - set(allowed):
        raise MusterError(f"CPUs {fold_numbers(outside)} are not ours to use. Choose among {fold_numbers(allowed)}.")
    cores = [[cpu] for cpu in cpu_list(listed)] or _grouped(allowed, _core)
    share = _share(cores, local_world_size)
    is_users = "OMP_NUM_THREADS" in environ and not spec.dialect.overrides_omp_threads
    threads = {} if is_users else {"OMP_NUM_THREADS": str(share)}
    return [Binding(_flat(cores[rank * share :][:share]), threads) for rank in range(local_world_size)]


def cpu_list(text: str) -> list[int]:
    """`0-3,8`, as the kernel and users write it. Raises ValueError."""
    cpus: set[int] = set()
    for item in text.split(",") if text else ():
        first, dash, last = item.partition("-")
        if not 0 <= int(first) <= int(last if dash else first) < _MAX_CPUS:
            raise ValueError(item)
        cpus.update(range(int(first), int(last if dash else first) + 1))
    return sorted(cpus)


def numa_nodes() -> dict[int, list[int]]:
    """The CPUs of each that has any that we may use."""
    allowed = os.sched_getaffinity(0)
    folder = f"{SYS}/devices/system/node"
    nodes = {
        number: sorted(allowed.intersection(cpu_list(read(f"{folder}/node{number}/cpulist"))))
        for number in cpu_list(read(f"{folder}/online"))
    }
    return {number: cpus for number, cpus in nodes.items() if cpus} or {0: sorted(allowed)}


def _homes(local_world_size: int, environ: dict[str, str]) -> list[list[int]]:
    """The CPUs of each rank's NUMA node: its GPU's, or without one, the next in an even spread."""
    nodes = numa_nodes()
    gpus = nvidia.pci_addresses(devices.granted(environ)[1])
    of_gpus = {rank: int(read(f"{SYS}/bus/pci/devices/{gpu}/numa_node") or -1) for rank, gpu in enumerate(gpus)}
    spread = list(nodes.values())
    return [
        nodes.get(of_gpus.get(rank, -1)) or spread[rank * len(spread) // local_world_size]
        for rank in range(local_world_size)
    ]


def _near(mode: str, home: list[int], place: int, sharers: int, allowed: list[int]) -> list[int]:
    """For the rank that is number `place` of the `sharers` on its NUMA node."""
    if mode == "socket":
        return next(cpus for cpus in _grouped(allowed, _socket) if home[0] in cpus)
    if mode == "core-complex":
        complexes = sorted(_grouped(home, _last_cache), key=len, reverse=True)
        return complexes[place % len(complexes)]
    if mode == "exclusive":
        cores = _grouped(home, _core)
        share, spare = _share(cores, sharers), len(cores) % sharers
        return _flat(cores[place * share + min(place, spare) :][: share + 1 if place < spare else share])
    return home


def _share(cores: list[list[int]], ranks: int) -> int:
    if len(cores) < ranks:
        raise MusterError(
            f"{ranks} ranks cannot each have a core of their own among CPUs {fold_numbers(_flat(cores))}. "
            "Start fewer ranks, ask for more cores, or do not bind."
        )
    return len(cores) // ranks


def _core(cpu: str) -> str:
    return read(f"{cpu}/topology/thread_siblings_list") or cpu


def _socket(cpu: str) -> str:
    return read(f"{cpu}/topology/physical_package_id")


def _last_cache(cpu: str) -> str:
    caches = sorted(glob.glob(f"{cpu}/cache/index*"), key=lambda cache: read(f"{cache}/level"))
    return read(f"{caches[-1]}/shared_cpu_list") if caches else ""


def _grouped(cpus: list[int], part: Callable[[str], str]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for cpu in cpus:
        groups.setdefault(part(f"{SYS}/devices/system/cpu/cpu{cpu}"), []).append(cpu)
    return list(groups.values())


def _flat(groups: Iterable[list[int]]) -> list[int]:
    return sorted(cpu for group in groups for cpu in group)
