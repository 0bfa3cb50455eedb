"""What the doctor runs in the job's interpreter, through extensions/tasks.py. It cannot import muster."""

import os
import shlex
import subprocess
import tempfile
import time
from typing import Any

_BUFFER, _ROUNDS = 128 << 20, 5  # enough bytes to fill NVLink


def devices() -> dict[str, Any]:
    import torch

    count = torch.cuda.device_count()
    for index in range(count):  # a GPU may be listed, and still be unusable or too new for this torch
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    return {
        "names": [torch.cuda.get_device_name(index) for index in range(count)],
        "gpu_build": bool(torch.version.cuda or torch.version.hip),
    }


def import_deepspeed() -> str:
    from deepspeed.accelerator import get_accelerator

    return str(get_accelerator().device_name())


def all_reduce() -> tuple[list[str], int]:
    """Sums the nodes' numbers over Gloo, and over NCCL if every node has a GPU. Returns those, and our GPUs."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    nodes = dist.get_world_size()
    with_gpu = torch.tensor([int(torch.cuda.is_available())])
    dist.all_reduce(with_gpu)
    backends = {"gloo": "cpu", "nccl": "cuda"} if with_gpu.item() == nodes else {"gloo": "cpu"}
    for backend, device in backends.items():
        # Several packets, so that a wrong MTU shows.
        numbers = torch.full([1 << 16], dist.get_rank() + 1, device=device)
        dist.all_reduce(numbers, group=dist.new_group(backend=backend))
        if not (numbers.cpu() == nodes * (nodes + 1) // 2).all():
            raise ArithmeticError(f"{backend} returned a wrong sum")
    dist.barrier()
    return list(backends), torch.cuda.device_count() if torch.cuda.is_available() else 0


def all_reduce_within_node(gpu: int, gpus: int, file: str) -> float:
    """The part of one GPU, in a process of its own as in a job. Returns the bus bandwidth, in bytes a second."""
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", store=dist.FileStore(file, gpus), rank=gpu, world_size=gpus)
    numbers = torch.full([_BUFFER // 4], gpu + 1.0, device="cuda")
    dist.all_reduce(numbers)  # the first makes the connections
    if not (numbers.cpu() == gpus * (gpus + 1) // 2).all():
        raise ArithmeticError("nccl returned a wrong sum")
    dist.all_reduce(numbers)  # so that all start together
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(numbers)
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / _ROUNDS
    dist.destroy_process_group()
    return _BUFFER / seconds * 2 * (gpus - 1) / gpus  # as nccl-tests reckons it: what each link carries


def compile_error(compiler: list[str], suffix: str, source: str) -> str:
    """What the compiler says if it fails, without the path of the scratch folder."""
    with tempfile.TemporaryDirectory() as scratch:
        with open(os.path.join(scratch, f"check{suffix}"), "w") as file:
            file.write(source)
        done = subprocess.run(
            [*compiler, "-std=c++17", "-c", f"check{suffix}"], cwd=scratch, capture_output=True, text=True
        )
    return (done.stdout + done.stderr or f"{shlex.join(compiler)} failed") if done.returncode else ""
