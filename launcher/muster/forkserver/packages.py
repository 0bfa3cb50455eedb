"""What warm start knows about packages."""

from __future__ import annotations

import os
from contextlib import suppress

# Each of these has a test that compares a warm rank with a cold one. Later ones stand on the first two.
LISTED = ("numpy", "torch", "accelerate", "transformers", "deepspeed")

# These patch what is imported after them, or set variables for it.
MUST_COME_FIRST = {"unsloth", "comet_ml", "gevent", "eventlet", "dotenv", "torch_xla", "mkl", "kernl"}

# torch imports this when the first optimizer is made, which takes as long again as `import torch`.
LAZY = "torch._dynamo"
LAZY_USERS = (b"optim", b"torch.compile", b"DistributedDataParallel", b"fsdp", b"Trainer", b"deepspeed")

# Native libraries read these as they load, where we cannot see it.
_NATIVE_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MKL", "OPENBLAS_", "GOTO_", "BLIS_", "NPY_"),
    *("TORCH_", "PYTORCH_", "KINETO_", "ATEN_", "C10_", "GLOG_"),
)
# These have such a prefix, but are read when a process group is made, an extension is built, or devices are counted.
_READ_LATER = ("TORCH_NCCL_", "TORCH_EXTENSIONS_DIR", "TORCH_CUDA_ARCH_LIST", "TORCH_HOME", "PYTORCH_NVML_")


def is_read_natively(variable: str) -> bool:
    return (variable.startswith(_NATIVE_PREFIXES) or "DNN" in variable) and not variable.startswith(_READ_LATER)


def is_installed(path: str) -> bool:
    """Whether this is a library's place, and not that of the user's own code."""
    parts = path.split(os.sep)
    return "site-packages" in parts or "dist-packages" in parts or path.startswith(os.path.dirname(os.__file__))


def names_in(folder: str) -> set[str]:
    """The top-level modules that a folder on `sys.path` could supply."""
    try:
        entries = os.listdir(folder or ".")
    except OSError:
        return set()
    return {
        entry.partition(".")[0]
        for entry in entries
        if entry.endswith((".py", ".so"))
        or (entry.isidentifier() and os.path.exists(os.path.join(folder, entry, "__init__.py")))
    }


def needs_torch(name: str, site: str) -> bool:
    """Whether the package in the folder `site` requires torch, or torchvision and the like."""
    with suppress(OSError):
        for entry in os.listdir(site):
            # olmo_core comes from ai2_olmo_core, and open_clip from open_clip_torch.
            if entry.endswith(".dist-info") and f"_{name.lower()}_" in f"_{entry.lower().replace('-', '_')}":
                with open(os.path.join(site, entry, "METADATA"), "rb") as file:
                    if any(line.startswith(b"Requires-Dist: torch") and b"extra" not in line for line in file):
                        return True
    return False
