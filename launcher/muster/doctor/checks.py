"""What `muster doctor` checks on each node."""

import asyncio
import collections
import ipaddress
import os
import resource
import shlex
import shutil
import socket
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from muster.doctor import probes
from muster.extensions import checks, folders, machine, mpi, tasks
from muster.extensions.checks import Finding, first_error, first_line, pip_install
from muster.extensions.child import Interpreter, TaskFailed
from muster.extensions.cuda import Cuda, cuda_major, header_version
from muster.job.devices import has_slice_for_each
from muster.schedulers.mpi import flavour_of
from muster.system.files import listing
from muster.system.waiting import together
from muster.words import counted

GIB = 1 << 30


class Checks:
    """The checks of this node. Each is a method that returns a Finding."""

    def __init__(self, interpreter: Interpreter, mpi_flavour: str | None, timeout: float) -> None:
        self._interpreter, self._mpi_flavour, self._timeout = interpreter, mpi_flavour, timeout
        self._environ, self._python = interpreter.environ, interpreter.python
        self._described = asyncio.ensure_future(interpreter.call(tasks.describe))

    def by_name(self) -> dict[str, Callable[[], Any]]:
        of_node: list[Callable[[], Any]] = [
            self.python,
            self.torch,
            self.deepspeed,
            self.devices,
            self.shm,
            self.limits,
            self.space,
            self.addresses,
            self.all_reduce,
        ]
        of_toolchain: list[Callable[[], Any]] = [
            self.ninja,
            self.compiler,
            self.python_h,
            self.nvcc,
            self.cudnn,
            self.nccl,
            self.mpi4py,
        ]
        return {check.__name__: check for check in of_node + of_toolchain}

    async def python(self) -> Finding:
        try:
            version = (await self._facts())["python"]["version"].split()[0]
        except TaskFailed as error:
            return Finding("python", "fault", str(error), "muster doctor --python PATH  # one that every node has")
        return Finding("python", "ok", f"{version} ({self._python})")

    async def torch(self) -> Finding:
        if torch := (await self._facts())["torch"]:
            return Finding("torch", "ok", torch.get("__version__", "of unknown version"))
        return Finding("torch", "fault", "not installed", pip_install(self._python, "torch"))

    async def deepspeed(self) -> Finding:
        if not (deepspeed := (await self._facts())["deepspeed"]):
            return Finding("deepspeed", "ok", "not installed")
        try:
            accelerator = await self._interpreter.call(probes.import_deepspeed)
        except TaskFailed as error:
            cure = pip_install(self._python, "--upgrade deepspeed")
            return Finding("deepspeed", "fault", f"does not import: {first_line(str(error))}", cure)
        return Finding("deepspeed", "ok", f"{deepspeed.get('version', 'a source tree')} on {accelerator}")

    async def devices(self) -> Finding:
        reinstall = pip_install(self._python, "--force-reinstall torch")
        try:
            seen = await self._interpreter.call(probes.devices)
        except TaskFailed as error:
            return Finding("devices", "fault", f"torch fails: {first_line(str(error))}", reinstall)
        if seen["names"]:
            counts = collections.Counter(seen["names"])
            return Finding("devices", "ok", ", ".join(f"{count} x {name}" for name, count in counts.items()))
        if await asyncio.to_thread(machine.gpu_architectures, self._environ):
            why = "its CUDA may be newer than the driver" if seen["gpu_build"] else "it is a CPU build"
            return Finding("devices", "fault", f"the node has GPUs and torch sees none: {why}", reinstall)
        return Finding("devices", "ok", f"no GPU; {machine.cpu_type().get('model name', os.uname().machine)}")

    def shm(self) -> Finding:
        usage = shutil.disk_usage("/dev/shm")
        if usage.free >= GIB:
            return Finding("shm", "ok", f"/dev/shm holds {usage.total / GIB:.0f} GiB")
        text = f"/dev/shm has {usage.free >> 20} MiB free; data loaders and NCCL will die of bus errors"
        cure = "sudo mount -o remount,size=16G /dev/shm  # in Docker: --shm-size=16g"
        return Finding("shm", "fault" if usage.free < GIB // 4 else "warning", text, cure)

    def limits(self) -> Finding:
        files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if 0 <= locked < GIB and listing("/sys/class/infiniband"):
            text = f"only {locked >> 10} KiB may be locked, too little for InfiniBand"
            return Finding("limits", "fault", text, "ulimit -l unlimited  # in Docker: --ulimit memlock=-1")
        if files < 4096:
            text = f"only {files} files may be open, and data loaders pass tensors as files"
            return Finding("limits", "warning", text, f"ulimit -n {max(most_files, 4096)}")
        return Finding("limits", "ok", f"{files} open files")

    def space(self) -> Finding:
        places = {
            folders.local_root(self._environ): "muster clean --all  # or set TMPDIR to a larger disk",
            folders.cache_root(self._environ): "muster clean --all  # or set XDG_CACHE_HOME to a larger disk",
            os.getcwd(): f"du -xh --max-depth=1 {shlex.quote(os.getcwd())}  # then remove what can go",
        }
        for folder, cure in places.items():
            if (free := shutil.disk_usage(folder).free) < GIB:
                level: Any = "fault" if free < GIB // 10 else "warning"
                return Finding("space", level, f"{folder} has {free >> 20} MiB free", cure)
        return Finding("space", "ok", "over 1 GiB free for builds, for their cache and in the working folder")

    def addresses(self) -> Finding:
        # Networks, unlike addresses, are equal on nodes that are wired alike.
        up = {name for name, status in psutil.net_if_stats().items() if status.isup}
        networks = [
            f"{name} {ipaddress.ip_network(f'{address.address}/{address.netmask}', strict=False)}"
            for name, addresses in sorted(psutil.net_if_addrs().items())
            for address in addresses
            if name in up and address.family == socket.AF_INET and not address.address.startswith("127.")
        ]
        text = ", ".join(networks) or "no IPv4 network but loopback"
        try:
            if socket.gethostbyname(socket.gethostname()).startswith("127."):
                text += "; the node's name resolves to loopback"
        except OSError:
            text += "; the node's name does not resolve"
        return Finding("addresses", "ok", text)

    async def all_reduce(self) -> Finding:
        try:
            backends, gpus = await self._interpreter.call(probes.all_reduce)
        except TaskFailed as error:
            return Finding("all_reduce", "fault", first_line(str(error)), CURES["all_reduce"])
        nodes = counted(int(self._environ["WORLD_SIZE"]), "node")
        found = Finding("all_reduce", "ok", f"{' and '.join(backends)}, {nodes}")
        if gpus < 2 or has_slice_for_each(gpus, self._environ):  # NCCL does not join slices
            return found
        try:  # in less than the check's time, so that a hang here is not taken for the network's
            bandwidth = await asyncio.wait_for(self._bandwidth(gpus), self._timeout / 2)
        except (TaskFailed, asyncio.TimeoutError) as error:
            why = first_line(str(error)) or f"no answer in {self._timeout / 2:g} s"
            cure = "muster doctor --only all_reduce --env NCCL_P2P_DISABLE=1  # if that works, turn off PCIe ACS"
            return Finding("all_reduce", "fault", f"nccl fails among the node's {gpus} GPUs: {why}", cure)
        return found._replace(text=f"{found.text}; nccl among a node's {gpus} GPUs", bandwidth=bandwidth / 1e9)

    async def _bandwidth(self, gpus: int) -> float:
        measured: list[float] = []

        async def measure(gpu: int) -> None:
            measured.append(await self._interpreter.call(probes.all_reduce_within_node, gpu, gpus, f"{folder}/store"))

        with tempfile.TemporaryDirectory() as folder:
            await together(*map(measure, range(gpus)))
        return min(measured)

    async def ninja(self) -> Finding:
        return checks.ninja(await self._facts(), self._python)

    async def compiler(self) -> Finding:
        found = checks.compiler(await self._facts())
        return await self._compiling(found, self._cxx(), "#include <optional>\n", checks.INSTALL_COMPILER)

    async def python_h(self) -> Finding:
        facts = await self._facts()
        compiler = [*self._cxx(), "-I", os.path.dirname(facts["python"]["header"])]
        found = checks.python_header(facts)
        if checks.compiler(facts).level != "ok":
            return found
        return await self._compiling(found, compiler, "#include <Python.h>\n", checks.install_headers(facts))

    async def nvcc(self) -> Finding:
        facts = await self._facts()
        found = checks.nvcc(facts, self._python)
        if not (facts["torch"] or {}).get("cuda"):
            return found
        compiler = [facts["nvcc"]["path"], *(["-ccbin", self._environ["CC"]] if "CC" in self._environ else [])]
        cure = "export CC=gcc-12 CXX=g++-12  # or any other version that this nvcc supports"
        return await self._compiling(found, compiler, "__global__ void kernel() {}\n", cure, ".cu")

    async def cudnn(self) -> Finding:
        cuda = Cuda(self._python, self._environ)
        gaps = "; ".join(f"the one in {root} lacks {gap}" for root, gap in cuda.cudnn_gaps.items() if gap)
        version = ("cudnn_version.h", "CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL")
        return await self._headers("cudnn", cuda, cuda.cudnn, version, gaps)

    async def nccl(self) -> Finding:
        cuda = Cuda(self._python, self._environ)
        return await self._headers("nccl", cuda, cuda.nccl, ("nccl.h", "NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"))

    async def mpi4py(self) -> Finding:
        mpirun = self._mpi_flavour or flavour_of((await self._interpreter.call(tasks.version_of, ["mpiexec"]))["says"])
        return await mpi.check_mpi4py(self._interpreter, mpirun)

    async def _headers(
        self, name: str, cuda: Cuda, root: str | None, version: tuple[str, ...], gaps: str = ""
    ) -> Finding:
        torch_cuda = ((await self._facts())["torch"] or {}).get("cuda")
        major = (torch_cuda or "").partition(".")[0] or (cuda.toolkit and cuda_major(cuda.toolkit)) or "12"
        # Without --upgrade, pip keeps the version that torch pins.
        cure = pip_install(self._python, f"nvidia-{name}-cu{major}")
        if not root:
            if gaps:
                return Finding(name, "fault", f"no complete set of headers: {gaps}", cure)
            return Finding(name, "warning", "no headers", cure) if torch_cuda else Finding(name, "ok", "none")
        found = Finding(name, "ok", "; ".join(filter(None, [f"{header_version(root, *version)} ({root})", gaps])))
        if not cuda.toolkit:
            return found  # its headers include the toolkit's, whose absence the nvcc check reports
        compiler = [*self._cxx(), "-I", f"{cuda.toolkit}/include"]  # first, as in torch's own builds
        return await self._compiling(found, compiler, f"#include <{name}.h>\n", cure)

    async def _compiling(
        self, found: Finding, compiler: list[str], source: str, cure: str, suffix: str = ".cpp"
    ) -> Finding:
        """`found`, unless a real compile proves it wrong."""
        if found.level == "ok" and (
            error := await self._interpreter.call(probes.compile_error, compiler, suffix, source)
        ):
            text = f"{source.strip()} does not compile: {first_error(error) or first_line(error)}"
            return Finding(found.check, "fault", text, cure)
        return found

    def _cxx(self) -> list[str]:
        return shlex.split(self._environ.get("CXX") or "c++")

    def _facts(self) -> Awaitable[dict[str, Any]]:
        return asyncio.shield(self._described)  # one check's timeout must not cancel it for the others


CURES = {"all_reduce": "muster doctor --interface IFACE  # a network of all nodes, with no firewall between them"}


async def run(name: str, check: Callable[[], Any], timeout: float) -> Finding:
    """A check's finding, even if it crashes or hangs."""
    try:
        pending = check() if asyncio.iscoroutinefunction(check) else asyncio.to_thread(check)
        found: Finding = await asyncio.wait_for(pending, timeout)
        return found._replace(check=name)
    except asyncio.TimeoutError:
        cure = CURES.get(name, f"muster doctor --only {name} --timeout {max(timeout * 5, 120):g}  # if it is only slow")
        return Finding(name, "fault", f"no answer in {timeout:g} s", cure)
    except Exception as error:
        text = f"the check failed: {first_line(str(error)) or repr(error)}"
        return Finding(name, "fault", text, f"muster doctor --only {name}  # after curing the other faults")
