"""Writes a batch script around `muster run`, and submits it."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from muster.backends.queue import Queue
from muster.backends.slurm import follow, sbatch_options
from muster.errors import MusterError
from muster.job import environment, sweep
from muster.job.environment import SUBMITTED
from muster.job.spec import JobSpec
from muster.schedulers import slurm
from muster.schedulers.base import Ticket
from muster.words import signal_name

_WARNING = 120  # seconds before the time limit at which --requeue-on's signal comes


class SlurmQueue(Queue):
    name = "Slurm"

    def __init__(self, spec: JobSpec, muster: list[str], options: list[str]) -> None:
        """`muster` is the command that starts muster, and `options` are those to give it again."""
        # sbatch's options go on its command line, where no quoting rule of its own applies. The last one wins.
        given = sbatch_options.with_slurm_times(spec.launcher.sbatch)
        given = [word for word in given if word != "-Q"]  # it would hide the job's id
        self._command = ["sbatch", *_defaults(spec), *given, "--parsable"]
        self._environ = slurm.for_sbatch(environment.without_enclosing_job(os.environ))
        self._cluster_options: list[str] = []
        lines = ["#!/bin/sh"]
        if spec.runs.each:
            self._command.append(_array(spec, given))
            lines.append(f"export {sweep.INDEX}=${slurm.ARRAY_TASK_VARIABLE}")
        if env := spec.environment.env:
            # Slurm shows a script to all who ask, and its command stands in `ps`.
            self._environ[SUBMITTED] = json.dumps(env)
            self._command += _exporting(SUBMITTED, given)
            lines.append(f': "${{{SUBMITTED}:?it holds the values of --env, and sbatch did not pass it on}}"')
        if spec.program.python != sys.executable:  # it may be the activated one, which the job need not inherit
            options = ["--python", spec.program.python, *options]
        run = [*muster, "run", "--backend", "slurm", *options, "--", *spec.program.command]
        self._script = "".join(f"{line}\n" for line in [*lines, f"exec {shlex.join(run)}"])
        self.plan = {"command": self._command, "script": self._script, "variables": [*env]}
        self.by_hand = f"{shlex.join(self._command)} <<'END'\n{self._script}END"
        if env:
            self.by_hand += f"\n# with these in {SUBMITTED}, as a JSON object: {' '.join(env)}"

    def submit(self) -> list[str]:
        try:
            done = subprocess.run(
                self._command, input=os.fsencode(self._script), env=self._environ, capture_output=True
            )
        except OSError as error:
            raise MusterError(f"cannot run sbatch: {error.strerror}. Submit from a login node.") from None
        if done.returncode:
            raise MusterError(f"sbatch refused:\n  {os.fsdecode(done.stderr).strip()}", code=1)
        sys.stderr.buffer.write(done.stderr)
        job, _, cluster = os.fsdecode(done.stdout).strip().rpartition("\n")[2].partition(";")
        if not (job or "--test-only" in self._command):
            raise MusterError("sbatch did not print the job's id. See `squeue --me` before you submit again.", code=1)
        self._cluster_options = ["-M", cluster] if cluster else []
        return [job] if job else []

    def ticket(self, job: str) -> Ticket:
        cluster = self._cluster_options[-1] if self._cluster_options else slurm.cluster_name(os.environ)
        return Ticket(self.name, job, cluster, sbatch_options.value_of(["-J", "--job-name"], self._command))

    def how_to_stop(self, job: str) -> str:
        return shlex.join(["scancel", *self._cluster_options, job])

    def follow(self, job: str) -> dict[str, int]:
        return follow.follow(job, self._cluster_options)


def _defaults(spec: JobSpec) -> list[str]:
    resources, supervision = spec.resources, spec.supervision
    options = [f"--job-name={spec.name}"]
    if resources.all_nodes:
        options.append("--nodes={}-{}".format(*resources.all_nodes))
    if resources.spares or (resources.nnodes and resources.nnodes.is_elastic):
        options.append("--no-kill")  # or Slurm ends the job when one node dies
    if resources.hosts:
        options.append(f"--nodelist={','.join(host.name for host in resources.hosts)}")
    options += _cpus(spec)
    if supervision.requeue_on:
        warning = f"--signal={signal_name(supervision.requeue_on)}@{max(_WARNING, round(supervision.grace) + 30)}"
        options += ["--requeue", warning]
    if supervision.requeue_on or _has_own_files(spec.launcher.sbatch):
        options.append("--open-mode=append")  # or a requeue wipes the output so far
    return options


def _array(spec: JobSpec, given: Sequence[str]) -> str:
    at_once = sbatch_options.value_of(["-a", "--array"], given) or ""
    if not re.fullmatch(r"(?:%\d+)?", at_once):
        raise MusterError("--each makes the array. To have at most 4 of its tasks run at once, give --array %4.")
    return f"--array=0-{sweep.count(spec) - 1}{at_once}"


def _has_own_files(options: Sequence[str]) -> bool:
    """Whether the job's id is in the names of its output files, so that they hold nothing of an earlier job."""
    patterns = [sbatch_options.value_of(names, options) for names in (["-o", "--output"], ["-e", "--error"])]
    return all(pattern is None or re.search(r"%\d*[jJA]", pattern) for pattern in patterns)


def _cpus(spec: JobSpec) -> list[str]:
    """Without a word on CPUs, Slurm grants one to each task, and so one to a node for all its ranks."""
    resources, given = spec.resources, spec.launcher.sbatch

    def has(pattern: str) -> bool:
        return any(re.match(pattern, word) for word in given)

    if has(r"-c|--(?:cpus|mincpus|exclusive)") or slurm.has_cpu_defaults(os.environ):
        return []
    cpus = resources.cpus_per_node or (resources.nproc_per_node if isinstance(resources.nproc_per_node, int) else None)
    if cpus and has(r"-n|--n?tasks"):
        return [f"--mincpus={cpus}"]
    if cpus:
        # Told the tasks for each node, Slurm 22.05 grants only the least of a range of nodes. One is its default.
        is_range = "-" in (sbatch_options.value_of(["-N", "--nodes"], given) or str(resources.nnodes).replace(":", "-"))
        tasks = [] if is_range and not has("--gpus-per-task") else ["--ntasks-per-node=1"]
        return [*tasks, f"--cpus-per-task={cpus}"]
    gres = sbatch_options.value_of(["--gres", "--tres-per-task"], given) or ""
    has_gpus = has(r"-G|--gpus") or "gpu" in gres or slurm.has_gpu_defaults(os.environ)
    if has_gpus and not has("--ntasks-per-gpu") and not slurm.has_default_cpus_per_gpu(os.environ):
        return ["--cpus-per-gpu=1"]
    return []


def _exporting(variable: str, options: Sequence[str]) -> list[str]:
    """The option that adds a variable to those that sbatch has been told to pass on, unless that is all."""
    exported = sbatch_options.value_of(["--export"], options) or os.environ.get(slurm.EXPORT_VARIABLE, "ALL")
    if "ALL" in exported.upper().split(","):
        return []
    return [f"--export={variable}" if exported.upper() in ("NONE", "NIL") else f"--export={exported},{variable}"]
