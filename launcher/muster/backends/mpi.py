"""One mpirun for all hosts, of whichever flavour is installed."""

from __future__ import annotations

import os
import shlex
import socket
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from muster import schedulers
from muster.backends.base import Backend, from_here, once_for_each_rank, take
from muster.backends.mpi_library import ask_flavour, library_flavour
from muster.errors import MusterError
from muster.job import devices
from muster.job.hosts import Host
from muster.job.launch import Launch
from muster.protocol.transport import LAUNCH_VARIABLE, Transport
from muster.schedulers.mpi import FLAVOURS
from muster.system import address
from muster.system.files import which

if TYPE_CHECKING:
    from muster.frontend.driver import Driver

_PROGRAMS = ("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.hydra", "mpiexec.mpich")


class Mpi(Backend):
    # mpirun mixes what it reads from different tasks, in chunks of 4 KiB or more. Open MPI's stdout is a
    # terminal, which is read in chunks of any size, so the frames take stderr.
    transport = Transport("mpirun", max_line=512, padded=True, stream=2, reaches_all=False)

    @classmethod
    def resolve(cls, launch: Launch, environ: Mapping[str, str]) -> Launch:
        named = launch.spec.resources.hosts
        granted, source = ([], "") if named else schedulers.granted_hosts(environ)
        # A scheduler's slots count cores or tasks, so by default a node has a rank for each GPU.
        hosts = named or [Host(host.name) for host in granted] or [Host(socket.gethostname())]
        hosts = take(launch.spec, hosts, source or "the host list")
        if launch.task_per_rank:
            tasks, gpus = {host.name: host.slots for host in granted}, len(devices.granted(environ)[1])
            hosts = once_for_each_rank(launch, hosts, lambda host: gpus or tasks.get(host.name) or 1)
        return cls.on_hosts(launch, hosts, replace(from_here(environ), agent_per_rank=launch.task_per_rank), environ)

    def __init__(self, launch: Launch, environ: Mapping[str, str]) -> None:
        super().__init__(launch, environ)
        named = self.spec.launcher.mpi_flavour
        wanted = named or (library_flavour(self.spec, environ) if launch.task_per_rank else None)
        self.program, self.flavour = _find_mpirun(wanted, bool(named), environ)

    def describe(self) -> list[str]:
        return [shlex.join(self._mpirun([f"{LAUNCH_VARIABLE}000"]))]

    async def run(self, driver: Driver) -> None:
        pieces = driver.launch_variables()
        # Hydra and PALS send all variables along, and one host's devices are not another's.
        env = {name: value for name, value in self.environ.items() if name not in devices.VARIABLES}
        env |= {"I_MPI_PIN": "0", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0", "MV2_ENABLE_AFFINITY": "0"}
        await driver.run_agents(range(len(self.launch.hosts)), self._mpirun(list(pieces)), env | pieces)

    def _mpirun(self, variables: list[str]) -> list[str]:
        names = [host.name for host in self.launch.hosts]
        counts = {name: len(list(tasks)) for name, tasks in groupby(names)}
        interface = self.spec.rendezvous.interface
        if self.flavour == "openmpi":
            options = ["--allow-run-as-root"] if os.geteuid() == 0 else []
            options += ["--bind-to", "none", "--oversubscribe"]
            # Any other mapping puts rank 0 on mpirun's own host, wherever that stands in the list.
            options += ["--map-by", "seq", "-H", ",".join(names)]
            options += [word for name in variables for word in ("-x", name)]
            if choice := address.open_mpi_interfaces(interface):
                options += ["--mca", f"oob_tcp_{choice[0]}", choice[1]]
        elif self.flavour == "pals":
            if len(set(counts.values())) > 1:
                raise MusterError("PALS needs as many ranks on each node. Give --nproc-per-node.")
            options = ["--hosts", ",".join(counts), "--ppn", str(max(counts.values()))]
            options += ["--cpu-bind", "none", "--envall"]
        else:
            options = ["-hosts", ",".join(f"{name}:{count}" for name, count in counts.items()), "-genvall"]
            if interface:
                options += ["-iface", interface]
        agent = self.agent_command(FLAVOURS[self.flavour].variables.rank)
        return [self.program, *self.spec.launcher.launcher_args, *options, "-n", str(len(names)), *agent]


def _find_mpirun(wanted: str | None, insist: bool, environ: Mapping[str, str]) -> tuple[str, str]:
    """The first that is of the wanted flavour; else, unless the user named the flavour, the first."""
    found = []
    for program in _PROGRAMS:
        if which(program, environ) and (flavour := ask_flavour([program, "--version"], environ)):
            # MVAPICH's mpiexec is Hydra, and says no more than that.
            if wanted in (None, flavour) or (wanted, flavour) == ("mvapich", "mpich"):
                return program, flavour
            found.append((program, flavour))
    if found and not insist:
        return found[0]
    there = f" There is only: {', '.join(f'{name} ({flavour})' for name, flavour in found)}." if found else ""
    raise MusterError(f"no mpirun of {wanted or 'a known flavour'} is on PATH.{there} Load your MPI module.")
