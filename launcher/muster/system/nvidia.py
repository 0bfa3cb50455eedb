"""Asks NVML about the GPUs. Unlike CUDA, it leaves a process fit to fork."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


class Use(NamedTuple):
    percent: int | None
    memory: int
    held: dict[int, int]  # bytes, by pid


def is_present() -> bool:
    return any(map(os.path.exists, DRIVERS))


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
        pci = nvml.nvmlDeviceGetPciInfo(_handle(nvml, entry))
        return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"

    return _ask(lambda nvml: [of_one(nvml, entry) for entry in entries]) or []


def use(entries: list[str]) -> dict[str, Use]:
    """Of those GPUs that say."""

    def of_all(nvml: Any) -> dict[str, Use]:
        found = {}
        for entry in entries:
            with suppress(nvml.NVMLError):  # so that what it has said so far stands
                gpu = _handle(nvml, entry)
                found[entry] = each = Use(None, nvml.nvmlDeviceGetMemoryInfo(gpu).used, {})
                each.held.update(
                    (it.pid, it.usedGpuMemory or 0) for it in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
                )
                found[entry] = each._replace(percent=nvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
        return found

    return _ask(of_all) or {}


def faults(entries: list[str]) -> list[str]:
    """Only what keeps a GPU from working. An ECC error that it has contained does not."""

    def of_one(nvml: Any, entry: str) -> str | None:
        try:
            gpu = _handle(nvml, entry)
            nvml.nvmlDeviceGetMemoryInfo(gpu)
            if nvml.nvmlDeviceGetRemappedRows(gpu)[3]:
                return f"GPU {entry} has memory that it cannot repair (a row could not be remapped)"
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                return f"GPU {entry} is lost: it has fallen off the bus"
            if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                return f"GPU {entry} needs a reset"
        return None

    return _ask(lambda nvml: [fault for entry in entries if (fault := of_one(nvml, entry))]) or []


def _handle(nvml: Any, entry: str) -> Any:
    return nvml.nvmlDeviceGetHandleByIndex(int(entry)) if entry.isdecimal() else nvml.nvmlDeviceGetHandleByUUID(entry)


def _ask(question: Callable[[Any], T]) -> T | None:
    if not is_present():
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
