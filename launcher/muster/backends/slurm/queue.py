"""Writes a batch script around `muster run`, submits it, and follows the job."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from muster.backends.queue import Queue
from muster.errors import MusterError, say
from muster.job.environment import SUBMITTED
from muster.job.spec import JobSpec
from muster.schedulers import slurm
from muster.words import exit_status, signal_name

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_CONTROLLER_TIMEOUT = 3600
_WARNING = 120  # seconds before the time limit at which --requeue-on's signal comes


class SlurmQueue(Queue):
    name = "Slurm"

    def __init__(self, spec: JobSpec, muster: list[str], options: list[str]) -> None:
        """`muster` is the command that starts muster, and `options` are those to give it again."""
        # sbatch's options go on its command line, where no quoting rule of its own applies. The last one wins.
        self._command = ["sbatch", *_defaults(spec), *spec.launcher.sbatch, "--parsable"]
        self._environ = {name: value for name, value in os.environ.items() if name != SUBMITTED}
        lines = ["#!/bin/sh"]
        if env := spec.environment.env:
            # Slurm shows a script to all who ask, and its command stands in `ps`.
            self._environ[SUBMITTED] = json.dumps(env)
            self._command += _exporting(SUBMITTED, spec.launcher.sbatch)
            lines.append(f': "${{{SUBMITTED}:?it holds the values of --env, and sbatch did not pass it on}}"')
        lines.append(
            f"exec {shlex.join([*muster, 'run', '--backend', 'slurm', *options, '--', *spec.program.command])}"
        )
        self._script = "".join(f"{line}\n" for line in lines)
        self.plan = {"command": self._command, "script": self._script, "variables": [*env]}
        self.by_hand = f"{shlex.join(self._command)} <<'END'\n{self._script}END"
        if env:
            self.by_hand += f"\n# with these in {SUBMITTED}, as a JSON object: {' '.join(env)}"

    def submit(self) -> str:
        done = _run(self._command, os.fsencode(self._script), self._environ)
        if done.returncode:
            raise MusterError(f"sbatch refused:\n  {os.fsdecode(done.stderr).strip()}", code=1)
        sys.stderr.buffer.write(done.stderr)
        return os.fsdecode(done.stdout).strip().rpartition("\n")[2].partition(";")[0]

    def how_to_stop(self, job: str) -> str:
        return f"scancel {job}"

    def follow(self, job: str) -> int:
        offsets: dict[str, int] = {}
        pause, was_pending = 0.1, False
        while True:
            facts = _facts_of(job)
            state, deadline = facts["JobState"], time.monotonic() + pause
            if state == "PENDING" and pause > 1 and not was_pending:
                was_pending = True
                say(f"job {job} is pending ({facts.get('Reason')})")
            while time.monotonic() < deadline:
                if state != "PENDING":
                    _copy_output(job, facts, offsets)
                if state in _ENDED.split():
                    if not offsets and state == "FAILED":
                        say(f"job {job} left no output at {facts.get('StdOut')}. Do the nodes have that folder?")
                    return _exit_code(job, state, facts["ExitCode"])
                time.sleep(0.1)
            pause = min(pause * 1.2, 15)  # the controller serves the whole site


def _defaults(spec: JobSpec) -> list[str]:
    resources, supervision = spec.resources, spec.supervision
    options = [f"--job-name={spec.name}"]
    if resources.nnodes:
        options.append("--nodes={}-{}".format(*resources.nnodes))
    if resources.hosts:
        options.append(f"--nodelist={','.join(host.name for host in resources.hosts)}")
    # Without a word on CPUs, Slurm grants one to a node, for all its ranks.
    cpus = resources.cpus_per_node or (resources.nproc_per_node if isinstance(resources.nproc_per_node, int) else None)
    if cpus and not any(re.match(r"-[cn]|--(?:cpus|ntasks|mincpus|exclusive)", word) for word in spec.launcher.sbatch):
        options += ["--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    if supervision.requeue_on:
        warning = f"--signal={signal_name(supervision.requeue_on)}@{max(_WARNING, round(supervision.grace) + 30)}"
        options += ["--requeue", "--open-mode=append", warning]
    return options


def _exporting(variable: str, options: Sequence[str]) -> list[str]:
    """The option that adds a variable to those that sbatch has been told to pass on, unless that is all."""
    exported = os.environ.get(slurm.EXPORT_VARIABLE, "ALL")
    for before, word in itertools.pairwise(["", *options]):
        if before == "--export" or word.startswith("--export="):
            exported = word.removeprefix("--export=")
    if "ALL" in exported.upper().split(","):
        return []
    return [f"--export={variable}" if exported.upper() in ("NONE", "NIL") else f"--export={exported},{variable}"]


def _facts_of(job: str) -> dict[str, str]:
    """A busy controller times out now and then, and one that restarts is away for minutes. The job runs on."""
    pause, first_failure = 0.2, None
    while (done := _run(["scontrol", "show", "job", job])).returncode:
        complaint = os.fsdecode(done.stderr).strip()
        is_forgotten = "Invalid job id" in complaint  # scontrol's exit code is the same for every error
        if is_forgotten or (first_failure and time.monotonic() - first_failure > _CONTROLLER_TIMEOUT):
            text = f"lost track of job {job}:\n  {complaint}\nSee `muster show {job}`, or `sacct -j {job}`."
            raise MusterError(text, code=1)
        if not first_failure:
            first_failure = time.monotonic()
            say(f"scontrol failed, and is asked again: {complaint}")
        time.sleep(pause := min(pause * 2, 15))
    return dict(re.findall(r"(\w+)=((?<=Std...=).*|\S*)", os.fsdecode(done.stdout))[::-1])


def _copy_output(job: str, facts: dict[str, str], offsets: dict[str, int]) -> None:
    for pattern, stream in {facts.get("StdErr", ""): sys.stderr, facts.get("StdOut", ""): sys.stdout}.items():
        path = pattern.replace("%j", job).replace("%x", facts["JobName"])
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(offsets.get(path, 0) if offsets.get(path, 0) <= os.path.getsize(path) else 0)
            shutil.copyfileobj(file, stream.buffer)
            offsets[path] = file.tell()
        stream.flush()


def _exit_code(job: str, state: str, as_slurm_gives_it: str) -> int:
    code, number = map(int, as_slurm_gives_it.split(":"))
    if state not in ("COMPLETED", "FAILED"):
        say(f"Slurm ended job {job}: {state}")
    return code or exit_status(-number) or (0 if state == "COMPLETED" else 1)


def _run(
    command: list[str], script: bytes = b"", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, input=script, env=env, capture_output=True)
    except OSError as error:
        raise MusterError(f"cannot run {command[0]}: {error.strerror}. Submit from a login node.") from None
