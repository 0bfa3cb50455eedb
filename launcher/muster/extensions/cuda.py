"""The build environment: one CUDA toolkit and one cuDNN, out of what the system, conda and pip hold.

This runs before every launch, so it reads a few folders and starts no process.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping

from muster.errors import MusterError
from muster.extensions.folders import cache_root
from muster.system.files import listing, read, which

_SYSTEM = ("/usr", "/")  # compilers search these anyway, and naming them breaks #include_next
_MACHINE = os.uname().machine
_TARGET = "sbsa-linux" if _MACHINE == "aarch64" else f"{_MACHINE}-linux"


class Cuda:
    """What the interpreter `python` can build against."""

    def __init__(self, python: str, environ: Mapping[str, str]) -> None:
        self._environ = environ
        prefix = os.path.dirname(os.path.dirname(which(python, environ) or python))
        self._sites = sites = list(_site_folders(prefix, environ))
        self._torch_cuda = _torch_cuda(self.torch_source("version.py"))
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
        """The start of one of torch's files."""
        return next(filter(None, (read(f"{site}/torch/{name}") for site in self._sites)), "")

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
        # Only what torch loads anyway: the toolkit's libraries would shadow those that it was built with.
        paths["LD_LIBRARY_PATH"] = wheel_libraries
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


def _site_folders(prefix: str, environ: Mapping[str, str]) -> Iterator[str]:
    yield from filter(os.path.isabs, environ.get("PYTHONPATH", "").split(os.pathsep))
    lines = (line.partition("=") for line in read(f"{prefix}/pyvenv.cfg").splitlines())
    venv = {key.strip(): value.strip() for key, _, value in lines}
    versions = [os.path.basename(path) for path in listing(f"{prefix}/lib") if "/lib/python3." in path]
    prefixes = [prefix]
    if venv.get("include-system-site-packages", "true") == "true":
        base = os.path.dirname(venv.get("home", f"{prefix}/bin"))
        prefixes += [f"{environ.get('HOME')}/.local", f"{base}/local", base]
    folders = (
        f"{root}/lib/{version}/{kind}-packages"
        for root in prefixes
        for version in versions
        for kind in ("site", "dist")
    )
    yield from dict.fromkeys(map(os.path.realpath, filter(os.path.isdir, folders)))


def _torch_cuda(text: str) -> str | None:
    """The major version of the CUDA that torch was built with."""
    values = [line.partition("=")[2].strip(" '\"") for line in text.splitlines() if line.startswith("cuda")]
    return values[0].partition(".")[0] if values and values[0] != "None" else None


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
