"""One mpirun for all hosts, of whichever flavour is installed."""

from __future__ import annotations

import os
import re
import shlex
import socket
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from muster import schedulers
from muster.backends.base import Backend, from_here, once_for_each_rank, take
from muster.backends.mpi_library import ask_version, library_flavour
from muster.errors import MusterError
from muster.job import devices
from muster.job.environment import defaults_for_other_hosts
from muster.job.hosts import Host
from muster.job.launch import Launch
from muster.protocol.transport import LAUNCH_VARIABLE, Transport
from muster.schedulers.mpi import FLAVOURS, flavour_of, has_chosen_interfaces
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
        # Containers may all have one host name.
        driven = replace(
            from_here(environ), agent_per_rank=launch.task_per_rank, checks_hosts=not launch.spec.environment.wrapper
        )
        launch = replace(launch, warnings=[*launch.warnings, *([] if named else schedulers.remarks(environ))])
        return cls.on_hosts(launch, hosts, driven, environ)

    def __init__(self, launch: Launch, environ: Mapping[str, str]) -> None:
        super().__init__(launch, environ)
        named = self.spec.launcher.mpi_flavour
        wanted = named or (library_flavour(self.spec, environ) if launch.task_per_rank else None)
        self.program, self.flavour, self.version = _find_mpirun(wanted, bool(named), environ)

    def describe(self) -> list[str]:
        return [shlex.join(self._mpirun([f"{LAUNCH_VARIABLE}000"]))]

    async def run(self, driver: Driver) -> None:
        pieces = driver.launch_variables()
        # Hydra and PALS send all variables along, and one host's devices are not another's.
        host_bound = {*devices.VARIABLES, *defaults_for_other_hosts(self.environ)}
        env = {name: value for name, value in self.environ.items() if name not in host_bound}
        env |= {"I_MPI_PIN": "0", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0", "MV2_ENABLE_AFFINITY": "0"}
        await driver.run_agents(range(len(self.launch.hosts)), self._mpirun(list(pieces)), env | pieces)

    def _mpirun(self, variables: list[str]) -> list[str]:
        names = [host.name for host in self.launch.hosts]
        counts = {name: len(list(tasks)) for name, tasks in groupby(names)}
        agent = self.agent_command(FLAVOURS[self.flavour].variables.rank)
        start, interface = [self.program, *self.spec.launcher.launcher_args], self.spec.rendezvous.interface
        is_even, per_host = len(set(counts.values())) == 1, str(max(counts.values()))
        if self.flavour == "openmpi":
            options = self._for_open_mpi(names, variables)
        elif self.flavour == "pals":
            if not is_even:
                raise MusterError("PALS needs as many ranks on each node. Give --nproc-per-node.")
            options = ["--hosts", ",".join(counts), "--ppn", per_host, "--cpu-bind", "none", "--envall"]
            options.append("--no-transfer")  # or it copies the interpreter to each node, away from its venv
        else:
            options = ["-genvall", "-iface", interface] if interface else ["-genvall"]
            if self.flavour != "impi":
                options = ["-hosts", ",".join(f"{name}:{count}" for name, count in counts.items()), *options]
            elif is_even:  # Intel's ignores the count in host:1
                options = ["-hosts", ",".join(counts), "-ppn", per_host, *options]
            else:
                programs = [
                    word for name, count in counts.items() for word in (":", "-host", name, "-n", str(count), *agent)
                ]
                return [*start, *options, *programs[1:]]
        return [*start, *options, "-n", str(len(names)), *agent]

    def _for_open_mpi(self, names: list[str], variables: list[str]) -> list[str]:
        is_before_5 = bool(re.search(r"\) [1-4]\.", self.version))
        options = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        options += ["--bind-to", "none", "--oversubscribe"]
        # Any other mapping puts rank 0 on mpirun's own host, wherever that stands in the list.
        options += ["--map-by", "seq", "-H", ",".join(names)]
        if is_before_5 and any("." in name for name in names):  # it would cut the names, and then miss them in the list
            options += ["--mca", "orte_keep_fqdn_hostnames", "1"]
        options += [word for name in variables for word in ("-x", name)]
        if not has_chosen_interfaces("oob_tcp|prte", self.environ, self.spec.launcher.launcher_args):
            # Version 5 leaves loopback out by itself, and 5.0.11 crashes if it is told to.
            if choice := address.open_mpi_interfaces(self.spec.rendezvous.interface, ["lo"] if is_before_5 else []):
                options += ["--mca", f"oob_tcp_{choice[0]}", choice[1]]
        return options


def _find_mpirun(wanted: str | None, insist: bool, environ: Mapping[str, str]) -> tuple[str, str, str]:
    """Its name, flavour and version: the first of the wanted flavour; else, unless the user named that, the first."""
    found = []
    for program in _PROGRAMS:
        version = ask_version([program, "--version"], environ) if which(program, environ) else ""
        if flavour := flavour_of(version):
            # MVAPICH's mpiexec is Hydra, and says no more than that.
            if wanted in (None, flavour) or (wanted, flavour) == ("mvapich", "mpich"):
                return program, flavour, version
            found.append((program, flavour, version))
    if found and not insist:
        return found[0]
    there = f" There is only: {', '.join(f'{name} ({flavour})' for name, flavour, _ in found)}." if found else ""
    raise MusterError(f"no mpirun of {wanted or 'a known flavour'} is on PATH.{there} Load your MPI module.")
