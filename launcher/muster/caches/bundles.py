"""The compiled kernels of one script on one kind of node, as zip files that appear whole and never change."""

import glob
import json
import os
import platform
import shutil
import struct
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress

from muster.caches import store
from muster.extensions import machine
from muster.extensions.cuda import Cuda
from muster.extensions.folders import is_shared, others_can_write
from muster.system import files

_MAX_SIZE = 1 << 30  # of the bundles that a node unpacks; older ones are dropped
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError)
_QUIET_NS = 1_000_000_000
# `dynamo` holds shapes that earlier runs have met, which would change what is compiled. The headers go by themselves.
_NOT_CARRIED = ("locks", "dynamo", "precompiled_headers")
# Triton's list of a kernel's files, by their full paths. A kernel is there once this is.
_GROUP = "__grp__"
_HERE = b"{the cache}"
# Each rank that compiles a graph adds a file of its own name to the graph's folder, and any one of them serves.
_GRAPHS = ("inductor/fxgraph/", "inductor/aotautograd/")


def machine_key(python: str, environ: Mapping[str, str]) -> str:
    """The tools have keys of their own, but those leave out what cannot differ on one node."""
    cuda, compiler = Cuda(python, environ), files.which(environ.get("CXX", "g++"), environ)
    models = {files.read(path).partition("\n")[0] for path in glob.glob("/proc/driver/nvidia/gpus/*/information")}
    facts = {
        "python": [os.path.dirname(python), os.path.realpath(python)],
        "torch": cuda.torch_source("version.py"),
        "triton": cuda.torch_source("../triton/__init__.py"),
        "compiler": compiler and [os.path.realpath(compiler), os.path.getsize(compiler)],
        "libc": platform.libc_ver(),
        "gpus": [sorted(models), files.read("/sys/module/nvidia/version")],  # kernels are tuned to the model
        # A kernel for the CPU is written for a width of vectors and a number of threads, which shape its sums.
        "vectors": environ.get("ATEN_CPU_CAPABILITY"),
        "threads": environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)),
    }
    return machine.build_key(facts, machine.gpu_architectures(environ), environ)


class Bundles:
    """A member's name is a tool's, and then the path within that tool's folder in `local`."""

    def __init__(self, name: str, local: Mapping[str, str], environ: Mapping[str, str]) -> None:
        root = store.root(store.KERNELS, environ)
        self._folder, self._environ = f"{root}/{name}", environ
        # A cache that is on the network is shared already, maybe with nodes of another kind.
        self._local = {tool: folder for tool, folder in local.items() if not is_shared(folder)}
        if not store.is_usable(root):
            self._local = {}
        self._seen: set[str] = set()  # bundles
        self._published: set[str] = set()  # members, and the folders of graphs that other nodes have compiled meanwhile

    def restore(self) -> None:
        if not self._local:
            return
        bundles, size = [], 0
        for path in reversed(self._unseen()):
            with suppress(FileNotFoundError):
                if (size := size + os.path.getsize(path)) <= _MAX_SIZE:
                    bundles.append(path)
                else:
                    os.unlink(path)
        store.mark_used(self._folder)
        for path in bundles:
            try:
                with zipfile.ZipFile(path) as bundle:
                    for name in bundle.namelist():
                        self._unpack(bundle, name)
                    self._published.update(bundle.namelist())
            except _DAMAGE:
                with suppress(OSError):
                    os.unlink(path)
            except OSError:  # it has been pruned, or the disk is full
                continue

    def publish(self, since: int, quiet: bool) -> bool:
        """What has been written since then; with `quiet`, if it has rested for a moment. False if there is none."""
        until = time.time_ns() - (_QUIET_NS if quiet else -_QUIET_NS)
        if not (batches := [*self._new_files(since, until)]):
            return False
        for path in self._unseen():
            with suppress(OSError, *_DAMAGE), zipfile.ZipFile(path) as bundle:
                self._published.update(names := bundle.namelist())
                self._published.update(os.path.dirname(name) for name in names if name.startswith(_GRAPHS))
        if not (members := [name for batch in batches if self._is_new(batch[-1]) for name in batch]):
            return False
        name = f"{time.time_ns():020}.zip"
        with store.turn(self._folder) as draft:
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as bundle:
                for member in members:
                    self._add(bundle, member)
            store.put_in_place(draft, name)
        self._seen.add(f"{self._folder}/{name}")
        self._published.update(members)
        store.prune(environ=self._environ)
        return True

    def _unseen(self) -> list[str]:
        """The oldest first."""
        if not os.path.isdir(self._folder) or others_can_write(self._folder):
            return []
        found = [path for path in files.listing(self._folder) if path.endswith(".zip") and path not in self._seen]
        self._seen.update(found)
        return found

    def _is_new(self, member: str) -> bool:
        return member not in self._published and os.path.dirname(member) not in self._published

    def _path(self, member: str) -> str:
        tool, _, path = member.partition("/")
        return f"{self._local[tool]}/{path}"

    def _in_json(self, member: str) -> bytes:
        return json.dumps(self._local[member.partition("/")[0]])[1:-1].encode()

    def _is_ours(self, tool: str) -> bool:
        """Anyone can make /tmp/torchinductor_USER before that user does."""
        folder = self._local[tool]
        folders = [os.path.dirname(folder), folder] if tool == "headers" else [folder]
        return not any(os.path.exists(each) and others_can_write(each) for each in folders)

    def _add(self, bundle: zipfile.ZipFile, member: str) -> None:
        if _GROUP in member:
            with open(self._path(member), "rb") as group:
                bundle.writestr(member, group.read().replace(self._in_json(member), _HERE))
        else:
            bundle.write(self._path(member), member)

    def _unpack(self, bundle: zipfile.ZipFile, member: str) -> None:
        tool, *parts = member.split("/")
        if tool not in self._local or ".." in parts or os.path.exists(path := self._path(member)):
            return
        _make_folders(self._local[tool])
        if not self._is_ours(tool):
            return
        _make_folders(folder := os.path.dirname(path))
        draft = f"{folder}/.{os.urandom(4).hex()}.tmp"  # another job may be looking for this very file
        try:
            with bundle.open(member) as source, open(draft, "wb") as target:
                if _GROUP in member:
                    target.write(source.read().replace(_HERE, self._in_json(member)))
                else:
                    shutil.copyfileobj(source, target, 1 << 20)
            os.replace(draft, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def _new_files(self, since: int, until: int) -> Iterator[list[str]]:
        """In batches that are of no use in part. Older files may be from other hardware, as in a container's image."""
        for tool, top in self._local.items():
            for folder, below, names in os.walk(top) if self._is_ours(tool) else ():
                below[:] = [name for name in below if name not in _NOT_CARRIED and not name.startswith("tmp")]
                place = tool + folder.removeprefix(top)
                names = [name for name in names if not (name.startswith((".", "tmp")) or name.endswith(".tmp"))]
                for batch in _batches(place, names):
                    with suppress(FileNotFoundError):
                        last = f"{folder}/{batch[-1]}"
                        if self._is_new(f"{place}/{batch[-1]}") and since <= os.stat(last).st_mtime_ns <= until:
                            if _is_whole(last):
                                yield [f"{place}/{name}" for name in batch]


def _batches(place: str, names: list[str]) -> list[list[str]]:
    if place == "headers":  # clang's are bound to the times of their sources, and one that is not fails the build
        return [[name] for name in names if name.endswith(".gch")]
    if any(name.startswith(_GROUP) for name in names):
        return [sorted(names, key=lambda name: name.startswith(_GROUP))]
    if place.startswith(("triton/", "inductor/triton/")):  # all else there is a kernel still in the making
        return [[name] for name in names if name.endswith((".so", ".autotune.json"))]
    return [[name] for name in names if not name.endswith(".lock")]


def _is_whole(path: str) -> bool:
    """Python's files appear by a rename. Compilers write in place, may be killed, and finish the header last."""
    with open(path, "rb") as file:
        header, size = file.read(64), os.fstat(file.fileno()).st_size
    if path.endswith(".gch"):
        return header.startswith(b"gpch")
    if path.endswith((".so", ".o")):
        if len(header) < 64 or not header.startswith(b"\x7fELF"):
            return False
        sections, each, count = struct.unpack_from("=Q10xHH", header, 40)
        return bool(0 < sections + each * count <= size)
    return size > 0


def _make_folders(path: str) -> None:
    """Private at every level, which os.makedirs does not offer."""
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
