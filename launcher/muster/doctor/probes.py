"""What the doctor runs in the job's interpreter, through extensions/tasks.py. It cannot import muster."""

import os
import shlex
import subprocess
import tempfile
from typing import Any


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


def all_reduce() -> list[str]:
    """Sums the nodes' numbers over Gloo, and over NCCL if every node has a GPU. Returns the backends."""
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
        if not (numbers == nodes * (nodes + 1) // 2).all():
            raise ArithmeticError(f"{backend} returned a wrong sum")
    dist.barrier()
    return list(backends)


def compile_error(compiler: list[str], suffix: str, source: str) -> str:
    """What the compiler says if it fails, without the path of the scratch folder."""
    with tempfile.TemporaryDirectory() as scratch:
        with open(os.path.join(scratch, f"check{suffix}"), "w") as file:
            file.write(source)
        done = subprocess.run(
            [*compiler, "-std=c++17", "-c", f"check{suffix}"], cwd=scratch, capture_output=True, text=True
        )
    return (done.stdout + done.stderr or f"{shlex.join(compiler)} failed") if done.returncode else ""
