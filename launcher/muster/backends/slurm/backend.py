"""One srun for all nodes of the allocation that muster was started in."""

from __future__ import annotations

import math
import os
import re
import shlex
import subprocess
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from muster.backends import mpi_use
from muster.backends.base import Backend
from muster.errors import MusterError, say
from muster.job import devices
from muster.job.allocation import granted_hosts, slurm_counts, slurm_groups
from muster.job.hosts import Host, expand
from muster.job.launch import Launch
from muster.job.mpi import FLAVOURS
from muster.job.spec import JobSpec
from muster.protocol.transport import Transport
from muster.words import fold

if TYPE_CHECKING:
    from muster.frontend.driver import Connection, Driver

# srun takes defaults from these. sbatch, or an outer step, set them for tasks of another shape.
_SHAPING = (
    r"SLURM_(?:NTASKS.*|NPROCS|NNODES|(?:CPUS|GPUS|TRES)_PER_TASK|CPUS_PER_GPU|(?:CPU|MEM|GPU|TRES)_BIND.*|HINT"
    r"|DISTRIBUTION|HOSTFILE|LABELIO|STD...?MODE|UNBUFFEREDIO|EXACT|EXCLUSIVE|EXPORT_ENV|PTY_.*|STEP_?.*|GPUS)"
    r"(?:_HET_GROUP_\d+)?|SRUN_CPUS_PER_TASK|SLURMD_TRES_BIND"
)


class Slurm(Backend):
    transport = Transport(max_line=1000, reaches_all=False)  # srun keeps lines whole up to 1 KiB

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        self.groups = slurm_groups(os.environ)
        self.allocates = not self.groups  # then srun itself waits in the queue, as deepspeed's does
        if self.allocates and not spec.hosts:
            raise MusterError(
                "the slurm backend runs inside an allocation, and this is none. "
                "Use it under sbatch or salloc, or queue the job with `muster submit`."
            )
        granted = {host.name: host for host in granted_hosts(os.environ)[0] or spec.hosts}
        if self.allocates:
            self.groups, spec.join_timeout = [list(granted)], spec.join_timeout or math.inf
        if strangers := [host.name for host in spec.hosts if host.name not in granted]:
            raise MusterError(f"{fold(strangers)} is not in this Slurm job, which has {fold(granted)}. Name those.")
        # Slurm numbers the tasks in the order of its own list.
        named = {host.name: host for host in spec.hosts} or {name: Host(name) for name in granted}
        self.hosts = self.take([named[name] for name in granted if name in named], "the Slurm job")
        self.mpi = "none"
        mpi_use.detect(spec)
        if spec.task_per_rank:
            gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
            self.spread(lambda host: gpus or granted[host.name].slots or 1)
            if len(set(Counter(host.name for host in self.hosts).values())) > 1:
                raise MusterError("a task for each rank needs equal nodes here. Give --nproc-per-node.")
            self.mpi = os.environ.get("SLURM_MPI_TYPE", "")  # the site's choice
            if not self.mpi and (library := mpi_use.library_flavour(spec)):
                self.mpi = FLAVOURS[library].srun_plugin

    def make_launch(self) -> Launch:
        # srun passes on the whole environment.
        launch = replace(super().make_launch(), environ={}, signals_everyone=True, exits_with_code=True)
        # Slurm tells each node its devices. Ours count only if the user has narrowed them.
        if len(devices.granted(launch.origin_devices)[1]) >= float(os.environ.get("SLURM_GPUS_ON_NODE", "inf")):
            launch.origin_devices = {}
        return launch

    def describe(self) -> list[str]:
        return [shlex.join(self._srun())]

    async def run(self, driver: Driver) -> None:
        def on_word(line: Connection, word: str) -> None:
            """srun outlives a task that fails to start, and the others would wait for that one."""
            if ended := re.match(r"srun: error: \S+ tasks? ([\d,-]+): (.*)", word):
                for node in set(map(int, expand(f"[{ended[1]}]"))) - driver.greeted:
                    driver.loop.call_later(0.5, lose_if_mute, line, node, ended[2])

        def lose_if_mute(line: Connection, node: int, how: str) -> None:
            if node not in driver.greeted:
                driver.lose(line, range(node, node + 1), f"srun says: {how}")

        env = {name: value for name, value in os.environ.items() if not re.fullmatch(_SHAPING, name)}
        await driver.run_agents(range(len(self.hosts)), self._srun(), env | driver.launch_variables(), on_word)

    def _srun(self) -> list[str]:
        # muster ends the step itself, after the grace. An overlapping step need not wait for the shell's.
        common = ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--overlap", "--whole", "--cpu-bind=none"]
        common += [f"--job-name={self.spec.name}", *[f"--mpi={self.mpi}"] * bool(self.mpi)]
        parts: list[str] = []
        for index, group in enumerate(self.groups):
            members = set(group)
            tasks = [host.name for host in self.hosts if host.name in members]
            if nodes := list(dict.fromkeys(tasks)):
                shape = [f"--nodes={len(nodes)}", f"--ntasks={len(tasks)}"]
                if self.allocates:  # only this keeps the hosts in our order
                    cpus = self.spec.cpus_per_node or (self.hosts[0].slots if tasks == nodes else 1) or 1
                    shape[0] = f"--cpus-per-task={cpus}"
                    shape += ["--distribution=arbitrary", f"--nodelist={','.join(tasks)}"]
                else:
                    shape += [f"--ntasks-per-node={len(tasks) // len(nodes)}", "--distribution=block"]
                    shape += [f"--nodelist={','.join(nodes)}"] * (nodes != group)
                shape += self._all_gpus(index)
                shape += ["--input=none" if parts else "--input=0"]
                shape += ["--overcommit"] * (tasks != nodes)
                shape += [f"--het-group={index}"] * (len(self.groups) > 1)
                parts += [":", *shape, *common, *self.spec.launcher_args, *self.agent_command("SLURM_PROCID")]
        return ["srun", *parts[1:]]

    def _all_gpus(self, component: int) -> list[str]:
        """A step inherits --gpus-per-task, and a node's one task would get the GPUs of one task only."""
        suffix = f"_HET_GROUP_{component}" * (len(self.groups) > 1)
        model, _, each = os.environ.get(f"SLURM_GPUS_PER_TASK{suffix}", "").rpartition(":")
        tasks = min(slurm_counts(os.environ.get(f"SLURM_TASKS_PER_NODE{suffix}", "")), default=1)
        if not each.isdigit():
            return []
        return [f"--gpus-per-node={model}{':' * bool(model)}{int(each) * tasks}", "--gpu-bind=none"]


def requeue() -> None:
    say("requeueing the job")  # Slurm ends us before we could say more
    try:
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise MusterError(f"cannot requeue the job: {error}. Was it submitted with --requeue?", code=1) from None
