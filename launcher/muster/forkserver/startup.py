"""What acts on a process before its script does. If that must meet each rank, the ranks are exec'ed."""

from __future__ import annotations

import os
import sys

from .hooks import Hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

# A profiler attaches as a process starts, and follows no bare fork (vllm-project/vllm#23802).
_PROFILERS = {
    "NSYS_PROFILING_SESSION_ID": "nsys",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR": "ncu",
    "NV_NSIGHT_INJECTION_PORT_BASE": "ncu",
    "NV_SANITIZER_INJECTION_PORT_BASE": "compute-sanitizer",
    **dict.fromkeys(("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"), "a CUDA tool"),
    **dict.fromkeys(("HSA_TOOLS_LIB", "ROCP_TOOL_LIBRARIES"), "a ROCm tool"),
    "LD_AUDIT": "an auditor of the linker",
}
# Allocators and runtimes. They know nothing of ranks, and look after themselves at a fork.
_FORK_SAFE = (
    *("libtcmalloc", "libjemalloc", "libmimalloc", "libtbbmalloc"),
    *("libgomp", "libomp.", "libiomp5", "libstdc++", "libgcc_s"),
)


def preloaded_libraries(environ: Mapping[str, str]) -> list[str]:
    return [os.path.basename(path) for path in environ.get("LD_PRELOAD", "").replace(":", " ").split()]


def injected_tool(environ: Mapping[str, str]) -> str | None:
    """Why each rank must be a new process, if a tool has been put into the job's processes."""
    for variable, tool in _PROFILERS.items():
        if environ.get(variable):
            return f"{tool} is attached ({variable})"
    for library in preloaded_libraries(environ):
        if not library.startswith(_FORK_SAFE):
            return f"{library} in LD_PRELOAD is not known to be safe across a fork"
    return None


class Startup:
    """Runs `site`, which `python -S` has left out, and watches what the .pth files and sitecustomize do."""

    def __init__(self) -> None:
        self.environ = dict(os.environ)
        self._reads: set[str] = set()
        self._per_process = ""
        needed_by_site = {name for name in sys.modules if not name.startswith(("_muster", "__future__"))}
        _forget_flag_no_site()
        ours = {name: sys.modules.pop(name) for name in sys.modules.keys() - needed_by_site}
        written, threads = os.fstat(1).st_size, os.listdir("/proc/self/task")
        self._run_site()
        if os.fstat(1).st_size != written:
            self._per_process = "prints"
        if os.listdir("/proc/self/task") != threads:
            self._per_process = "starts a thread"
        self.modules = set(sys.modules)
        sys.modules.update(ours | sys.modules)

    def why_exec(self, late_variables: list[str]) -> str | None:
        """Why a fork of this process would not do for a rank."""
        if reason := injected_tool(self.environ):
            return reason
        read = self._reads.intersection(late_variables)
        deed = f"reads {min(read)}" if read else self._per_process
        return f"sitecustomize or a .pth file {deed}" if deed else None

    def _run_site(self) -> None:
        plain: Any = type(os.environ)
        read, walk, hooks = plain.__getitem__, plain.__iter__, Hooks()

        def getitem(environ: Any, name: str) -> Any:
            self._reads.add(name)
            return read(environ, name)

        def iterate(environ: Any) -> Iterator[str]:
            self._per_process = "reads the whole environment"
            yield from walk(environ)

        hooks.replace(plain, "__getitem__", getitem)
        hooks.replace(plain, "__iter__", iterate)
        hooks.tap(os, "getpid", lambda: setattr(self, "_per_process", "asks for its process id"))
        hooks.tap(os, "urandom", lambda _: setattr(self, "_per_process", "draws random numbers"))
        __import__("site")
        hooks.remove(list(sys.modules.values()))


def _forget_flag_no_site() -> None:
    """multiprocessing passes `sys.flags` on to the interpreters that it spawns."""
    import ctypes

    index = type(sys.flags).__match_args__.index("no_site")
    ctypes.pythonapi.Py_IncRef(zero := ctypes.py_object(0))
    ctypes.pythonapi.PyStructSequence_SetItem(ctypes.py_object(sys.flags), ctypes.c_ssize_t(index), zero)
