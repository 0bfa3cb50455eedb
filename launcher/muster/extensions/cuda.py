"""The build environment: one CUDA toolkit and one cuDNN, out of what the system, conda and pip hold.

This runs before every launch, so it reads a few folders and starts no process.
"""

import contextlib
import os
import zlib
from collections.abc import Mapping

from muster.errors import MusterError
from muster.extensions.folders import cache_root
from muster.forkserver import torch_build
from muster.system.files import listing, read, which
from muster.system.sites import prefix_of, site_folders, torch_source

_SYSTEM = ("/usr", "/")  # compilers search these anyway, and naming them breaks #include_next
_MACHINE = os.uname().machine
_TARGET = "sbsa-linux" if _MACHINE == "aarch64" else f"{_MACHINE}-linux"


class Cuda:
    """What the interpreter `python` can build against."""

    def __init__(self, python: str, environ: Mapping[str, str]) -> None:
        self._environ = environ
        prefix = prefix_of(python, environ)
        self._sites = sites = list(site_folders(prefix, environ))
        self._torch_cuda = torch_build.versions(self.torch_source("version.py")).get("cuda", "").partition(".")[0]
        self.wheels = [
            wheel
            for site in sites
            for wheel in listing(f"{site}/nvidia")
            if os.path.isdir(f"{wheel}/include") or os.path.isdir(f"{wheel}/lib")
        ]
        condas = unique([prefix, environ.get("CONDA_PREFIX")])
        self._condas = [conda for conda in condas if os.path.isdir(f"{conda}/conda-meta")]
        self.toolkit = self._choose_toolkit()
        self.named_cudnn = environ.get("CUDNN_HOME") or environ.get("CUDNN_PATH")
        # torch loads the wheel's or conda's library, so those headers are the ones that match.
        roots = unique([self.named_cudnn, *self.wheels, *self._condas, self.toolkit, "/usr"])
        self.cudnn_gaps = {root: _cudnn_gap(root) for root in roots if _holding(root, "cudnn.h")}
        self.cudnn = next((root for root, gap in self.cudnn_gaps.items() if not gap), None)
        roots = unique([environ.get("NCCL_HOME"), *self.wheels, *self._condas, self.toolkit, "/usr"])
        self.nccl = next((root for root in roots if _holding(root, "nccl.h")), None)

    def torch_source(self, name: str) -> str:
        return torch_source(self._sites, name)

    def variables(self) -> dict[str, str]:
        chosen = {"CUDA_HOME": self.toolkit, "CUDNN_PATH": self.cudnn, "NCCL_HOME": self.nccl}
        if self._environ.get("CUDNN_HOME"):
            chosen["CUDNN_HOME"] = self.cudnn  # torch reads this one first
        roots = unique([self.cudnn, self.nccl, self.toolkit, *self.wheels])
        roots += [conda for conda in self._condas if os.path.isdir(f"{conda}/targets")]
        roots = [root for root in roots if root not in _SYSTEM]
        includes = [folder for root in roots for folder in _include_folders(root)]
        libraries = [folder for root in roots for folder in _library_folders(root)]
        wheel_libraries = [folder for wheel in self.wheels for folder in _library_folders(wheel)]

        overlay = self._overlay()
        if folder := self._write(overlay | _linker_names(wheel_libraries)):
            libraries.insert(0, f"{folder}/lib")
            if overlay:
                chosen["CUDA_HOME"] = f"{folder}/cuda"
                # nvcc and CMake find the real toolkit by themselves; these two come before it.
                chosen["CPATH"] = os.pathsep.join(unique([f"{folder}/cudnn", *self._entries("CPATH")]))
                flags = self._environ.get("NVCC_PREPEND_FLAGS", "")
                chosen["NVCC_PREPEND_FLAGS"] = f"-I{folder}/cudnn {flags}".strip()

        # Unlike CPATH, these are searched last: a wheel's cuda_runtime.h must not replace nvcc's own.
        paths = {"C_INCLUDE_PATH": includes, "CPLUS_INCLUDE_PATH": includes, "LIBRARY_PATH": libraries}
        # The linker writes these into what it builds. LD_LIBRARY_PATH would change what everything else loads, too:
        # it comes before a library's RUNPATH and the system's folders, by which a site's torch finds the site's NCCL.
        linked = [root for root in roots if root in (self.cudnn, self.nccl, *self.wheels)] if self.wheels else []
        paths["LD_RUN_PATH"] = [folder for root in linked for folder in _library_folders(root)]
        for name, folders in paths.items():
            if folders:
                chosen[name] = os.pathsep.join(unique([*self._entries(name), *folders]))
        return {name: value for name, value in chosen.items() if value}

    def _entries(self, variable: str) -> list[str]:
        return self._environ.get(variable, "").split(os.pathsep)

    def _choose_toolkit(self) -> str | None:
        if named := self._environ.get("CUDA_HOME") or self._environ.get("CUDA_PATH"):
            return named
        nvcc = which("nvcc", self._environ)
        on_path = nvcc and os.path.dirname(os.path.dirname(os.path.realpath(nvcc)))
        installed = [path for path in listing("/usr/local") if path.startswith("/usr/local/cuda")]
        toolkits = [
            root
            for root in unique([on_path, *self._condas, *installed, *self.wheels])
            # The headers tell a toolkit from a folder that only holds a wrapper named nvcc.
            if os.path.exists(f"{root}/bin/nvcc") and _holding(root, "cuda_runtime_api.h")
        ]
        if len(toolkits) > 1 and self._torch_cuda:
            toolkits.sort(key=lambda root: cuda_major(root) != self._torch_cuda)
        return toolkits[0] if toolkits else None

    def _overlay(self) -> dict[str, str]:
        """Links that show the toolkit without its own cuDNN, where another was chosen.

        Builds put -I$CUDA_HOME/include first, so no search path can get ahead of a stray cudnn.h in there.
        """
        if not (self.toolkit and self.cudnn) or self.toolkit in (self.cudnn, *_SYSTEM):
            return {}
        if not _holding(self.toolkit, "cudnn.h"):
            return {}
        links = {f"cuda/{os.path.basename(path)}": path for path in listing(self.toolkit)}
        libraries = _library_folders(self.toolkit)
        merged = {"include": _include_folders(self.toolkit), "lib": libraries, "lib64": libraries, "targets": []}
        for name, sources in merged.items():
            links.pop(f"cuda/{name}", None)
            kept = (path for source in sources for path in listing(source) if not _is_cudnn(path))
            links |= {f"cuda/{name}/{os.path.basename(path)}": path for path in kept}
        headers = filter(_is_cudnn, listing(_holding(self.cudnn, "cudnn.h")))
        return links | {f"cudnn/{os.path.basename(path)}": path for path in headers}

    def _write(self, links: dict[str, str]) -> str | None:
        """A folder of these links. Its path ends up in compile commands, so it is the same on every node."""
        if not links:
            return None
        with contextlib.suppress(OSError, MusterError):  # a full disk must not stop jobs that build nothing
            folder = f"{cache_root(self._environ)}/links/{zlib.crc32(repr(links).encode()):08x}"
            if not os.path.exists(f"{folder}/complete"):
                for name, target in [*links.items(), ("complete", ".")]:
                    os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
                    with contextlib.suppress(FileExistsError):  # another node is writing the same links
                        os.symlink(target, f"{folder}/{name}")
            return folder
        return None


def unique(items: list[str | None]) -> list[str]:
    return list(dict.fromkeys(item for item in items if item))


def header_version(root: str, header: str, *macros: str) -> str:
    """The values that a header gives these macros, joined by dots."""
    words = read(f"{_holding(root, header)}/{header}").split()
    return ".".join(words[words.index(macro) + 1] for macro in macros if macro in words[:-1])


def cuda_major(root: str) -> str:
    return header_version(root, "cuda_runtime_api.h", "CUDART_VERSION")[:-3]  # 12080 is 12.8


def _cudnn_gap(root: str) -> str:
    """What this cuDNN lacks: a header that cudnn.h includes, or the library of its version."""
    folder = _holding(root, "cudnn.h")
    lines = read(f"{folder}/cudnn.h").splitlines()
    included = [line.split()[-1].strip('"<>') for line in lines if line.startswith("#include")]
    for header in ["cudnn_version.h", *filter(_is_cudnn, included)]:
        if not os.path.exists(f"{folder}/{header}"):
            return header
    library = f"libcudnn.so.{header_version(root, 'cudnn_version.h', 'CUDNN_MAJOR')}"
    return "" if any(os.path.exists(f"{lib}/{library}") for lib in _library_folders(root)) else library


def _linker_names(folders: list[str]) -> dict[str, str]:
    """Wheels hold libcudnn.so.9 but not the libcudnn.so that -lcudnn looks for."""
    paths = (path for folder in reversed(folders) for path in listing(folder))
    return {f"lib/{os.path.basename(path).partition('.so.')[0]}.so": path for path in paths if ".so." in path}


def _include_folders(root: str) -> list[str]:
    return _existing(root, "include", f"targets/{_TARGET}/include", f"include/{_MACHINE}-linux-gnu")


def _library_folders(root: str) -> list[str]:
    return _existing(root, "lib64", "lib", f"targets/{_TARGET}/lib", f"lib/{_MACHINE}-linux-gnu")


def _existing(root: str, *names: str) -> list[str]:
    return [f"{root}/{name}" for name in names if os.path.isdir(f"{root}/{name}")]


def _holding(root: str, header: str) -> str:
    return next((folder for folder in _include_folders(root) if os.path.lexists(f"{folder}/{header}")), "")


def _is_cudnn(path: str) -> bool:
    return os.path.basename(path).startswith(("cudnn", "libcudnn"))
