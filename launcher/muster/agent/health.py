"""Checks a node before each attempt: its GPUs by NVML, its InfiniBand ports, and whatever the site's own check does."""

import asyncio
import glob
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from muster.forkserver import tree
from muster.forkserver.scratch import memory_file
from muster.job.spec import Supervision
from muster.protocol.endings import Failure, FailureKind
from muster.system import files, nvidia
from muster.system.waiting import in_thread, within
from muster.words import beneath, fate, size_text

INFINIBAND = "/sys/class/infiniband"
_NVML_TIMEOUT = 30.0  # a call hangs in the driver when a GPU does
_MEMORY_TIMEOUT, _MEMORY_SLACK = 60.0, 64 << 20
# Runs $1. If we are killed meanwhile, the end of our pipe has the check killed too.
_GUARDED = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) & exec /bin/sh -c "$1" </dev/null 3<&-'


class Health:
    def __init__(
        self,
        host: str,
        gpus: Sequence[str],
        uses_network: bool,
        supervision: Supervision,
        environ: Mapping[str, str],
        warn: Callable[[str], None],
    ) -> None:
        """`gpus` are the entries of those that the ranks get."""
        self.host, self.supervision, self.environ, self.warn = host, supervision, environ, warn
        self.gpus = list(gpus) if nvidia.is_present() else []
        # Many a port has no cable. The job needs those that were up when it began, and those that NCCL is told to use.
        named = environ.get("NCCL_IB_HCA", "")
        ports = _ports() if uses_network else {}
        self.ports = [port for port, state in ports.items() if state == "ACTIVE" or _is_named(port, named)]
        self.unclaimed: dict[str, int] = {}  # bytes on each GPU that no process accounts for, before the ranks began

    @property
    def has_checks(self) -> bool:
        return bool(self.gpus or self.ports or self.supervision.health_check)

    async def before_attempt(self) -> Failure | None:
        if fault := await self.fault():
            return fault
        if self.gpus:
            await self._wait_for_memory()
        if command := self.supervision.health_check:
            return await self._run(command)
        return None

    async def fault(self) -> Failure | None:
        states = _ports() if self.ports else {}
        faults = [
            f"InfiniBand port {port} is {state}"
            for port in self.ports
            if (state := states.get(port, "gone")) != "ACTIVE"
        ]
        if self.gpus:
            faults += await within(_NVML_TIMEOUT, in_thread(nvidia.faults, self.gpus), ["NVML does not answer"])
        return Failure(FailureKind.NODE_UNHEALTHY, self.host, summary="; ".join(faults)) if faults else None

    async def _wait_for_memory(self) -> None:
        """The driver frees a dead process's memory seconds later. What living processes hold is another job's."""
        start, has_warned = time.monotonic(), False
        while True:
            use = await within(_NVML_TIMEOUT, in_thread(nvidia.use, self.gpus), {})
            unclaimed = {
                gpu: each.memory - sum(size for pid, size in each.held.items() if os.path.exists(f"/proc/{pid}"))
                for gpu, each in use.items()
            }
            excess = max((unclaimed[gpu] - self.unclaimed[gpu] for gpu in unclaimed.keys() & self.unclaimed), default=0)
            waited = time.monotonic() - start
            if excess <= _MEMORY_SLACK or waited > _MEMORY_TIMEOUT:
                self.unclaimed = unclaimed
                return
            if waited > 2 and not has_warned:
                has_warned = True
                self.warn(f"waiting up to {_MEMORY_TIMEOUT:g} s for {size_text(excess)} of GPU memory to come free")
            await asyncio.sleep(0.05 + waited / 20)

    async def _run(self, command: str) -> Failure | None:
        limit = self.supervision.health_timeout
        with open(memory_file("health-check"), errors="replace") as output:
            check = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDED, "sh", command],
                env=self.environ,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            tree.bystanders.add(check.pid)
            try:
                await asyncio.wait([in_thread(check.wait)], timeout=limit)
                code = check.returncode
            finally:
                tree.send_signal([each.pid for each in tree.descendants(check.pid)], signal.SIGKILL)
                tree.kill_session(check.pid)
                tree.bystanders.discard(check.pid)
                assert check.stdin
                check.stdin.close()
            if code == 0:
                return None
            output.seek(max(0, os.fstat(output.fileno()).st_size - 2000))
            words = beneath(output.read().strip().splitlines()[-8:])
        ending = f"did not end in {limit:g} s" if code is None else fate(code)
        return Failure(FailureKind.HEALTH_CHECK, self.host, summary=f"the health check {ending}{words and ':'}{words}")


def _ports() -> dict[str, str]:
    """Their states, by names such as mlx5_0:1."""
    paths = glob.glob(f"{INFINIBAND}/*/ports/*/state")
    return {":".join(path.split("/")[-4:-1:2]): files.read(path).rpartition(" ")[2] for path in paths}


def _is_named(port: str, choice: str) -> bool:
    """In full: `mlx5` alone stands for whichever of those ports are up, and a list after ^ is to be left out."""
    return not choice.startswith("^") and port in re.findall(r"[^=,]+", choice)
