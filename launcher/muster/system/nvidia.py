"""Asks NVML about the GPUs. Unlike CUDA, it leaves a process fit to fork."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


def count() -> int:
    return _ask(lambda nvml: int(nvml.nvmlDeviceGetCount())) or 0


def architectures() -> set[str]:
    def of_all(nvml: Any) -> set[str]:
        gpus = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return {"{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(gpu)) for gpu in gpus}

    return _ask(of_all) or set()


def pci_addresses(entries: list[str]) -> list[str]:
    """Of the GPUs with these indices or UUIDs, as /sys writes them."""

    def of_one(nvml: Any, entry: str) -> str:
        by_index = entry.isdecimal()
        gpu = nvml.nvmlDeviceGetHandleByIndex(int(entry)) if by_index else nvml.nvmlDeviceGetHandleByUUID(entry)
        pci = nvml.nvmlDeviceGetPciInfo(gpu)
        return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"

    return _ask(lambda nvml: [of_one(nvml, entry) for entry in entries]) or []


def _ask(question: Callable[[Any], T]) -> T | None:
    if not any(map(os.path.exists, DRIVERS)):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
