"""The accelerators that a node was granted. Entries are opaque: indices, UUIDs or MIG slices, in any order."""

import glob
import os
from collections.abc import Mapping, Sequence
from functools import partial

from muster.errors import MusterError
from muster.system import files, nvidia

VARIABLES = _CUDA, _HIP, _ROCR, _ZE = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


def granted(environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """The variable that selects devices here, and the entries that it holds or could hold."""
    # A ROCm build of torch goes by the first of its three that is set. HIP's list and CUDA's count within ROCr's.
    for variable in (_HIP, _ROCR, _CUDA, _ZE) if _goes_by_rocm(environ) else (_CUDA, _ZE):
        if variable in environ:
            entries = [entry.strip() for entry in environ[variable].split(",")] + [""]
            # CUDA reads up to the first entry that is no device.
            end = next(i for i, entry in enumerate(entries) if entry in ("", "NoDevFiles") or entry[0] == "-")
            return variable, entries[:end]
    for variable, count in ((_CUDA, nvidia.count), (_HIP, _amd), (_ZE, partial(_intel, environ))):
        if found := count():
            return variable, [str(index) for index in range(found)]
    return _CUDA, []


def narrow(positions: Sequence[int], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that leave only those of the granted devices in sight."""
    variable, entries = granted(environ)
    if not entries and variable not in environ:  # no accelerator: the slots are only numbers
        return {variable: ",".join(map(str, positions))}
    if max(positions) >= len(entries) > 0:
        raise MusterError(
            f"slot {max(positions)} was asked for, but only {len(entries)} GPUs are granted "
            f"({variable}={','.join(entries)}). Ask for fewer, or for slots below {len(entries)}."
        )
    narrowed = {variable: ",".join(entries[position] for position in positions) if entries else environ[variable]}
    if entries and _CUDA in environ and variable != _CUDA:  # HIP's runtime reads it too, and vLLM compares them
        narrowed[_CUDA] = narrowed[_HIP] if variable == _HIP else ",".join(map(str, range(len(positions))))
    return narrowed


def has_slice_for_each(ranks: int, environ: Mapping[str, str]) -> bool:
    """Whether there are MIG slices to deal out. Of several, a process can use only the first."""
    entries = environ.get(_CUDA, "").split(",")
    return 1 < ranks <= len(entries) and all(entry.strip().startswith("MIG-") for entry in entries)


def count_ranks(nproc_per_node: int | str | None, environ: Mapping[str, str]) -> int:
    """What gpu, xpu, cpu, auto, or no word at all, comes to on this node."""
    cpus = len(os.sched_getaffinity(0))
    if nproc_per_node == "cpu":
        return cpus
    gpus = len(granted(environ)[1])
    if not gpus and nproc_per_node in ("gpu", "xpu"):
        raise MusterError(f"--nproc-per-node is {nproc_per_node}, but no GPU is visible. Give a number, or cpu.")
    return gpus or (cpus if nproc_per_node == "auto" else 1)


def _goes_by_rocm(environ: Mapping[str, str]) -> bool:
    """Whether ROCm's variables are set, and count. Slurm sets ROCr's on NVIDIA's nodes too."""
    if _HIP not in environ and _ROCR not in environ:
        return False
    from muster.forkserver import torch_build
    from muster.system import sites

    # The job's own interpreter is the first on its ranks' PATH.
    folders = list(sites.site_folders(sites.prefix_of("python3", environ), environ))
    if built_for := torch_build.versions(sites.torch_source(folders, "version.py")):
        return "hip" in built_for
    if os.path.exists("/dev/kfd") != (has_nvidia := any(map(os.path.exists, nvidia.DRIVERS))):
        return not has_nvidia
    return _HIP in environ or environ[_ROCR] != environ.get(_CUDA)


def _amd() -> int:
    return len(_render_nodes("0x1002")) if os.path.exists("/dev/kfd") else 0


def _intel(environ: Mapping[str, str]) -> int:
    """To torch, each tile of a card is a device, unless Level Zero is told to keep the cards whole."""
    # The graphics inside a CPU, always at this address, are not for training.
    cards = [device for device in _render_nodes("0x8086") if not device.endswith("0000:00:02.0")]
    if environ.get("ZE_FLAT_DEVICE_HIERARCHY", "").upper() == "COMPOSITE":
        return len(cards)
    # The xe driver lists them in the first way, and i915 in the second.
    return sum(
        len(glob.glob(f"{card}/tile[0-9]*") or glob.glob(f"{card}/drm/card*/gt/gt[0-9]*")) or 1 for card in cards
    )


def _render_nodes(vendor: str) -> list[str]:
    usable = (os.path.basename(node) for node in glob.glob("/dev/dri/renderD*") if os.access(node, os.W_OK))
    found = (os.path.realpath(f"/sys/class/drm/{name}/device") for name in usable)
    return [device for device in found if files.read(f"{device}/vendor") == vendor]
