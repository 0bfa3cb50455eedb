"""One srun for all nodes of the allocation that muster was started in."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from muster.backends.base import Backend, from_here, once_for_each_rank, take
from muster.backends.mpi_library import library_flavour
from muster.errors import MusterError
from muster.job import devices
from muster.job.hosts import Host, expand
from muster.job.launch import Launch
from muster.protocol.transport import Transport
from muster.schedulers import slurm
from muster.schedulers.mpi import FLAVOURS
from muster.words import fold

if TYPE_CHECKING:
    from muster.frontend.driver import Connection, Driver

_FIRST_WORD = 0.5  # what an agent wrote before it ended may come this long after srun's news of that


class Slurm(Backend):
    transport = Transport("srun", max_line=1000, reaches_all=False)  # srun keeps lines whole up to 1 KiB

    @classmethod
    def resolve(cls, launch: Launch, environ: Mapping[str, str]) -> Launch:
        spec, allocation = launch.spec, slurm.hosts(environ)
        if not (allocation or spec.resources.hosts):
            raise MusterError(
                "the slurm backend runs inside an allocation, and this is none. "
                "Use it under sbatch or salloc, or queue the job with `muster submit`."
            )
        granted = {host.name: host for host in allocation or spec.resources.hosts}
        if outside := [host.name for host in spec.resources.hosts if host.name not in granted]:
            raise MusterError(f"{fold(outside)} is not in this Slurm job, which has {fold(granted)}. Name those.")
        # Slurm numbers the tasks in the order of its own list.
        named = {host.name: host for host in spec.resources.hosts} or {name: Host(name) for name in granted}
        hosts = take(spec, [named[name] for name in granted if name in named], "the Slurm job")
        gpus = slurm.gpus_on_node(environ)
        if launch.task_per_rank:
            hosts = once_for_each_rank(launch, hosts, lambda host: gpus or granted[host.name].slots or 1)
            if len(set(Counter(host.name for host in hosts).values())) > 1:
                raise MusterError("a task for each rank needs equal nodes here. Give --nproc-per-node.")
        # srun passes on the whole environment.
        driven = replace(from_here(environ), environ={}, exits_with_code=True, agent_per_rank=launch.task_per_rank)
        # Slurm tells each node its devices. Ours count only if the user has narrowed them.
        if gpus is not None and len(devices.granted(driven.devices)[1]) >= gpus:
            driven = replace(driven, devices={})
        launch = replace(cls.on_hosts(launch, hosts, driven, environ), signals_everyone=True)
        if allocation or spec.rendezvous.join_timeout:
            return launch
        # srun itself waits in the queue, as deepspeed's does.
        return replace(launch, rendezvous=replace(launch.rendezvous, join_timeout=math.inf))

    def __init__(self, launch: Launch, environ: Mapping[str, str]) -> None:
        super().__init__(launch, environ)
        self.mpi_plugin: str | None = "none"
        if launch.task_per_rank:
            self.mpi_plugin = slurm.mpi_plugin(environ)
            if not self.mpi_plugin and (library := library_flavour(self.spec, environ)):
                self.mpi_plugin = FLAVOURS[library].srun_plugin

    def describe(self) -> list[str]:
        return [shlex.join(self._srun())]

    async def run(self, driver: Driver) -> None:
        env = slurm.for_srun(self.environ) | driver.launch_variables()
        await driver.run_agents(range(len(self.launch.hosts)), self._srun(), env, _notice_ended_tasks)

    def _srun(self) -> list[str]:
        # muster ends the step itself, after the grace. An overlapping step need not wait for the shell's.
        common = ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--overlap", "--whole", "--cpu-bind=none"]
        common.append(f"--job-name={self.spec.name}")
        if self.mpi_plugin:
            common.append(f"--mpi={self.mpi_plugin}")
        common += [*self.spec.launcher.launcher_args, *self.agent_command(slurm.RANK_VARIABLE)]
        names, components = [host.name for host in self.launch.hosts], slurm.components(self.environ)
        if not components:
            return ["srun", *self._shape_to_allocate(names), "--input=0", *common]
        parts: list[str] = []
        for index, component in enumerate(components):
            members = set(component)
            if tasks := [name for name in names if name in members]:
                shape = self._shape(tasks, component, index if len(components) > 1 else None)
                parts += [":", *shape, "--input=none" if parts else "--input=0", *common]
        return ["srun", *parts[1:]]

    def _shape_to_allocate(self, tasks: list[str]) -> list[str]:
        """Only an arbitrary distribution keeps the hosts in our order."""
        is_one_to_a_node = len(set(tasks)) == len(tasks)
        cpus = self.spec.resources.cpus_per_node or (self.launch.hosts[0].slots if is_one_to_a_node else 1) or 1
        shape = [f"--cpus-per-task={cpus}", f"--ntasks={len(tasks)}"]
        shape += ["--distribution=arbitrary", f"--nodelist={','.join(tasks)}"]
        return shape if is_one_to_a_node else [*shape, "--overcommit"]

    def _shape(self, tasks: list[str], component: list[str], het_group: int | None) -> list[str]:
        nodes = list(dict.fromkeys(tasks))
        shape = [f"--nodes={len(nodes)}", f"--ntasks={len(tasks)}"]
        shape += [f"--ntasks-per-node={len(tasks) // len(nodes)}", "--distribution=block"]
        if nodes != component:
            shape.append(f"--nodelist={','.join(nodes)}")
        # A step inherits --gpus-per-task, and a node's one task would get the GPUs of one task only.
        if gpus := slurm.gpus_of_all_tasks(self.environ, het_group):
            shape += [f"--gpus-per-node={gpus}", "--gpu-bind=none"]
        if tasks != nodes:
            shape.append("--overcommit")
        if het_group is not None:
            shape.append(f"--het-group={het_group}")
        return shape


def _notice_ended_tasks(connection: Connection, line: str) -> None:
    """srun outlives a task that fails to start, and the others would wait for that one."""
    if ended := re.match(r"srun: error: \S+ tasks? ([\d,-]+): (.*?(\d*))$", line):
        for node in map(int, expand(f"[{ended[1]}]")):
            connection.end_if_mute(node, f"srun says: {ended[2]}", int(ended[3] or 1), _FIRST_WORD)
