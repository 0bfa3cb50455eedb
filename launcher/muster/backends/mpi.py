"""One mpirun for all hosts, of whichever flavour is installed."""

from __future__ import annotations

import os
import shlex
import shutil
import socket
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from muster.backends import mpi_use
from muster.backends.base import Backend
from muster.errors import MusterError
from muster.job import devices
from muster.job.allocation import granted_hosts
from muster.job.hosts import Host
from muster.job.launch import Launch
from muster.job.mpi import FLAVOURS
from muster.job.spec import JobSpec
from muster.protocol.transport import LAUNCH_VARIABLE, Transport
from muster.system import address

if TYPE_CHECKING:
    from muster.frontend.driver import Driver

_PROGRAMS = ("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.hydra", "mpiexec.mpich")


class Mpi(Backend):
    # mpirun mixes what it reads from different tasks, in chunks of 4 KiB or more. Open MPI's stdout is a
    # terminal, which is read in chunks of any size, so the frames take stderr.
    transport = Transport(max_line=512, padded=True, stream=2, reaches_all=False)

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        granted, source = ([], "") if spec.hosts else granted_hosts(os.environ)
        # A scheduler's slots count cores or tasks, so by default a node has a rank for each GPU.
        hosts = spec.hosts or [Host(host.name) for host in granted] or [Host(socket.gethostname())]
        self.hosts = self.take(hosts, source or "the host list")
        wanted = spec.mpi_flavour
        mpi_use.detect(spec)
        if spec.task_per_rank:
            tasks, gpus = {host.name: host.slots for host in granted}, len(devices.granted(os.environ)[1])
            self.spread(lambda host: gpus or tasks.get(host.name) or 1)
            wanted = wanted or mpi_use.library_flavour(spec)
        self.program, self.flavour = _find_mpirun(wanted, insist=bool(spec.mpi_flavour))

    def make_launch(self) -> Launch:
        return replace(super().make_launch(), signals_everyone="SLURM_JOB_ID" in os.environ)

    def describe(self) -> list[str]:
        return [shlex.join(self._mpirun([f"{LAUNCH_VARIABLE}000"]))]

    async def run(self, driver: Driver) -> None:
        pieces = driver.launch_variables()
        # Hydra and PALS send all variables along, and one host's devices are not another's.
        env = {name: value for name, value in os.environ.items() if name not in devices.VARIABLES}
        env |= {"I_MPI_PIN": "0", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0", "MV2_ENABLE_AFFINITY": "0"}
        await driver.run_agents(range(len(self.hosts)), self._mpirun(list(pieces)), env | pieces)

    def _mpirun(self, variables: list[str]) -> list[str]:
        counts = {name: len(list(tasks)) for name, tasks in groupby(host.name for host in self.hosts)}
        with_counts = ",".join(f"{name}:{count}" for name, count in counts.items())
        interface = self.spec.interface
        if self.flavour == "openmpi":
            options = ["--allow-run-as-root"] * (os.geteuid() == 0)
            options += ["--bind-to", "none", "--oversubscribe"]
            # Any other mapping puts rank 0 on mpirun's own host, wherever that stands in the list.
            options += ["--map-by", "seq", "-H", ",".join(host.name for host in self.hosts)]
            options += [word for name in variables for word in ("-x", name)]
            if choice := address.open_mpi_interfaces(interface):
                options += ["--mca", f"oob_tcp_{choice[0]}", choice[1]]
        elif self.flavour == "pals":
            if len(set(counts.values())) > 1:
                raise MusterError("PALS needs as many ranks on each node. Give --nproc-per-node.")
            options = [
                "--hosts",
                ",".join(counts),
                "--ppn",
                str(max(counts.values())),
                "--cpu-bind",
                "none",
                "--envall",
            ]
        else:
            options = ["-hosts", with_counts, "-genvall", *(["-iface", interface] if interface else [])]
        agent = self.agent_command(FLAVOURS[self.flavour].rank_variable)
        return [self.program, *self.spec.launcher_args, *options, "-n", str(len(self.hosts)), *agent]


def _find_mpirun(wanted: str | None, insist: bool) -> tuple[str, str]:
    """The first that is of the wanted flavour; else, unless the user named the flavour, the first."""
    found = []
    for program in filter(shutil.which, _PROGRAMS):
        if flavour := mpi_use.ask_flavour([program, "--version"]):
            # MVAPICH's mpiexec is Hydra, and says no more than that.
            if wanted in (None, flavour) or (wanted, flavour) == ("mvapich", "mpich"):
                return program, flavour
            found.append((program, flavour))
    if found and not insist:
        return found[0]
    there = f" There is only: {', '.join(f'{name} ({flavour})' for name, flavour in found)}." * bool(found)
    raise MusterError(f"no mpirun of {wanted or 'a known flavour'} is on PATH.{there} Load your MPI module.")
