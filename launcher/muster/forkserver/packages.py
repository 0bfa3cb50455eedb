"""What warm start knows about packages."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ENVIRON: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")

ON_TORCH = (
    "torch",
    "torchvision",
    "accelerate",
    "transformers",
    "peft",
    "trl",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
)
LISTED = ("numpy", "datasets", *ON_TORCH)
# Their native libraries cannot be loaded a second time, so a rank that finds one stale has to exec.
PINNED = ("numpy", "torch")

# torch imports this when the first optimizer is made, which takes as long again as `import torch`.
LAZY = "torch._dynamo"
LAZY_USERS = (b"optim", b"torch.compile", b"DistributedDataParallel", b"fsdp", b"Trainer", b"deepspeed")

# Without it, torch.cuda.is_available() starts the driver, which no fork can then use.
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"

# By package: the prefixes of the variables that its native libraries read as they load, where no hook sees it.
_THREADING = ("OMP_", "GOMP_", "KMP_", "MKL", "OPENBLAS_", "GOTO_", "BLIS_")
READ_NATIVELY = {
    "numpy": (*_THREADING, "NPY_"),
    "torch": (*_THREADING, "TORCH_", "PYTORCH_", "KINETO_", "ATEN_", "C10_", "GLOG_", "DNNL_", "ONEDNN_", "CUDNN_"),
    "pyarrow": ("ARROW_DEFAULT_MEMORY_POOL", "ARROW_DEBUG_MEMORY_POOL", "ARROW_USER_SIMD_LEVEL", "JE_ARROW_"),
}
# These have such a prefix, but are read when a process group is made, an extension is built, or devices are counted.
_READ_LATER = ("TORCH_NCCL_", "TORCH_EXTENSIONS_DIR", "TORCH_CUDA_ARCH_LIST", "TORCH_HOME", NVML_CHECK)

# These go through the whole environment for the variables with one prefix. cpuinfo only hands it to `uname`.
WALKS_FOR = {"tqdm": "TQDM_", "fsspec": "FSSPEC_", "cpuinfo": "PATH"}
# These ask for the process id again whenever it matters.
FORK_AWARE = {"logging", "tempfile", "filelock", "fsspec", "psutil", "dill"}
# jemalloc does without its background thread in a forked child (jemalloc/jemalloc#2125). pyarrow starts one.
FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
# A patch whose new function does not show where it comes from.
PATCHED_BY = {"torch.manual_seed": LAZY}


def is_read_natively(package: str, variable: str) -> bool:
    return variable.startswith(READ_NATIVELY[package]) and not variable.startswith(_READ_LATER)


def native_variables(package: str) -> dict[str, str]:
    """From the C library, which also has those that `os.putenv` has set."""
    found = {}
    for line in _ENVIRON:
        if line is None:
            break
        name, _, value = os.fsdecode(line).partition("=")
        if is_read_natively(package, name):
            found[name] = value
    return found


def is_installed(path: str) -> bool:
    """Whether this is a library's place, and not that of the user's own code."""
    parts = path.split(os.sep)
    return "site-packages" in parts or "dist-packages" in parts or path.startswith(os.path.dirname(os.__file__))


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
