"""One srun for all nodes of the allocation that muster was started in."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from muster.backends.base import Backend, from_here, once_for_each_rank, take
from muster.backends.mpi_library import library_flavour
from muster.errors import MusterError
from muster.job import devices
from muster.job.hosts import Host, expand
from muster.job.launch import Driven, Launch
from muster.job.spec import JobSpec
from muster.protocol.transport import Transport
from muster.schedulers import slurm
from muster.schedulers.mpi import FLAVOURS
from muster.system.files import which
from muster.words import fold

if TYPE_CHECKING:
    from muster.frontend.driver import Connection, Driver

_ALL_GPUS = "--gpu-bind=none"
_MAX_PARTS = 128  # of a heterogeneous step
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
        if slurm.requeue_count(environ) and any(host.name not in granted for host in spec.resources.hosts):
            launch = _with_stand_ins(launch, list(granted), slurm.excluded(environ))
            spec = launch.spec
        if outside := [host.name for host in spec.resources.hosts if host.name not in granted]:
            raise MusterError(f"{fold(outside)} is not in this Slurm job, which has {fold(granted)}. Name those.")
        # Slurm numbers the tasks in the order of its own list.
        named = {host.name: host for host in spec.resources.hosts} or {name: Host(name) for name in granted}
        hosts = take(spec, [named[name] for name in granted if name in named], "the Slurm job")
        if not which("srun", environ):
            raise MusterError(
                f"this Slurm job has {fold(granted)}, but there is no srun on PATH to reach them. Put srun in front "
                "of the whole command, outside any container; or give --backend local to run on this host alone."
            )
        gpus = slurm.granted_gpus(environ) if allocation and not _has_gpu_options(spec) else None
        if launch.task_per_rank:
            here = slurm.gpus_on_node(environ)
            hosts = once_for_each_rank(
                launch, hosts, lambda host: (gpus or {}).get(host.name, here) or granted[host.name].slots or 1
            )
            if len(set(Counter(host.name for host in hosts).values())) > 1:
                raise MusterError("a task for each rank needs equal nodes here. Give --nproc-per-node.")
        launch = replace(
            cls.on_hosts(launch, hosts, _driven(launch, hosts, gpus, environ), environ), signals_everyone=True
        )
        has_image = _has_image(spec, environ)
        if has_image:
            launch = launch.with_warning("srun may first have to import the container's image; muster waits for that")
        if spec.rendezvous.join_timeout or (allocation and not has_image):
            return launch
        # srun itself waits, in the queue or for the image, and ends if it fails.
        return replace(launch, rendezvous=replace(launch.rendezvous, join_timeout=math.inf))

    def __init__(self, launch: Launch, environ: Mapping[str, str]) -> None:
        super().__init__(launch, environ)
        self.mpi_plugin: str | None = None  # the site's holds, and ours is only a guess
        if launch.task_per_rank and not slurm.mpi_plugin(environ) and (library := library_flavour(self.spec, environ)):
            self.mpi_plugin = FLAVOURS[library].srun_plugin

    def is_in_container(self) -> bool:
        return _has_image(self.spec, self.environ)

    def describe(self) -> list[str]:
        return [shlex.join(self._srun())]

    async def run(self, driver: Driver) -> None:
        env = slurm.for_srun(self.environ) | driver.launch_variables()
        await driver.run_agents(range(len(self.launch.hosts)), self._srun(), env, _notice_ended_tasks)

    def _srun(self) -> list[str]:
        # muster ends the step itself, after the grace.
        common = ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--whole", "--cpu-bind=none"]
        common.append(f"--job-name={self.spec.name}")
        if self.launch.outlives_nodes:  # or Slurm ends all tasks when one node dies
            common.append("--no-kill")
        if self.mpi_plugin:
            common.append(f"--mpi={self.mpi_plugin}")
        common += [*self.spec.launcher.launcher_args, *self.agent_command(slurm.RANK_VARIABLE)]
        names, components = [host.name for host in self.launch.hosts], slurm.components(self.environ)
        shapes = [] if components else [self._shape_to_allocate(names)]
        for index, component in enumerate(components):
            members = set(component)
            tasks = [name for name in names if name in members]
            shapes += self._shapes(tasks, component, index if len(components) > 1 else None) if tasks else []
        parts: list[str] = []
        for shape in shapes:
            parts += [":", *shape, "--input=none" if parts else "--input=0", *common]
        return ["srun", *parts[1:]]

    def _shape_to_allocate(self, tasks: list[str]) -> list[str]:
        """Only an arbitrary distribution keeps the hosts in our order."""
        is_one_to_a_node = len(set(tasks)) == len(tasks)
        cpus = self.spec.resources.cpus_per_node or (self.launch.hosts[0].slots if is_one_to_a_node else 1) or 1
        shape = [f"--cpus-per-task={cpus}", f"--ntasks={len(tasks)}"]
        shape += ["--distribution=arbitrary", f"--nodelist={','.join(tasks)}"]
        return shape if is_one_to_a_node else [*shape, "--overcommit"]

    def _shapes(self, tasks: list[str], component: list[str], het_group: int | None) -> list[list[str]]:
        """The parts of a step in which each of these nodes has all the job's GPUs there.

        Left to itself, a step takes the GPUs of one task, or none. It should overlap, so as not to wait for the shell
        of `srun --pty`; but if it does, Slurm hands out a total of GPUs wrongly, unless that is one node's.
        """
        assert self.launch.driven
        granted, nodes = self.launch.driven.gpus, list(dict.fromkeys(tasks))
        whole = _shape(tasks, component, het_group)
        if granted is None or not granted.keys() >= set(component):
            if (total := self.launch.driven.total_gpus) and het_group is None:
                return [[*whole, f"--gpus={total}", _ALL_GPUS]]
            return [[*whole, "--overlap"]]
        counts = {granted[name] for name in component}
        if counts == {0}:
            return [[*whole, "--overlap"]]
        if len(counts) == 1:
            return [[*whole, "--overlap", f"--gpus-per-node={counts.pop()}", _ALL_GPUS]]
        if het_group is not None or len(nodes) > _MAX_PARTS or tasks != nodes:
            return [[*whole, f"--gpus={sum(granted[name] for name in nodes)}", _ALL_GPUS]]
        return [
            [
                *_shape([name], component, None),
                "--overlap",
                *([f"--gpus={gpus}", _ALL_GPUS] if gpus else ["--gres=none"]),
            ]
            for name, gpus in zip(nodes, map(granted.__getitem__, nodes), strict=True)
        ]


def _with_stand_ins(launch: Launch, granted: list[str], excluded: list[str]) -> Launch:
    """A requeue has given the job other nodes for those of --hosts that it lost."""
    hosts = list(launch.spec.resources.hosts)
    unnamed = [name for name in granted if name not in {host.name for host in hosts}]
    for at, host in enumerate(hosts):
        if host.name in excluded and unnamed:
            hosts[at] = host._replace(name=unnamed.pop(0))
            launch = launch.with_warning(f"{hosts[at].name} takes the place of {host.name}, which this job excludes")
    return replace(launch, spec=replace(launch.spec, resources=replace(launch.spec.resources, hosts=hosts)))


def _shape(tasks: list[str], component: list[str], het_group: int | None) -> list[str]:
    nodes = list(dict.fromkeys(tasks))
    shape = [f"--nodes={len(nodes)}", f"--ntasks={len(tasks)}"]
    shape += [f"--ntasks-per-node={len(tasks) // len(nodes)}", "--distribution=block"]
    if nodes != component:
        shape.append(f"--nodelist={','.join(nodes)}")
    if tasks != nodes:
        shape.append("--overcommit")
    if het_group is not None:
        shape.append(f"--het-group={het_group}")
    return shape


def _driven(launch: Launch, hosts: Sequence[Host], gpus: dict[str, int] | None, environ: Mapping[str, str]) -> Driven:
    names = {host.name for host in hosts}
    if gpus:
        total = sum(gpus.get(name, 0) for name in names)
    else:
        is_whole_job = len(names) == len(slurm.hosts(environ)) and not _has_gpu_options(launch.spec)
        total = (slurm.total_gpus(environ) or 0) if is_whole_job else 0
    driven = replace(
        from_here(environ),
        environ={},  # srun passes on the whole environment
        defaults=slurm.kept_from_srun(environ),
        gpus=gpus,
        total_gpus=total or None,
        exits_with_code=True,
        agent_per_rank=launch.task_per_rank,
    )
    # Slurm tells each node its devices. Ours count only if the user has narrowed them.
    here = slurm.gpus_on_node(environ)
    return (
        replace(driven, devices={}) if here is not None and len(devices.granted(driven.devices)[1]) >= here else driven
    )


def _has_gpu_options(spec: JobSpec) -> bool:
    """Then the user has said what the step is to get."""
    return any(re.match(r"-G|--g(?:res|pus)|--tres-per", word) for word in spec.launcher.launcher_args)


def _has_image(spec: JobSpec, environ: Mapping[str, str]) -> bool:
    """Whether srun starts the tasks in a container, as pyxis makes it."""
    named = any(re.match(r"--container(?:-image|-name)?(?:=|$)", word) for word in spec.launcher.launcher_args)
    return named or "PYXIS_CONTAINER_IMAGE" in environ


def _notice_ended_tasks(connection: Connection, line: str) -> None:
    """srun outlives a task that fails to start, and the others would wait for that one."""
    if ended := re.match(r"srun: error: \S+ tasks? ([\d,-]+): (.*?(\d*))$", line):
        for node in map(int, expand(f"[{ended[1]}]")):
            connection.end_if_mute(node, f"srun says: {ended[2]}", int(ended[3] or 1), _FIRST_WORD)
