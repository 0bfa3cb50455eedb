"""Writes a batch script around `muster run`, submits it, and follows the job."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain

from muster.backends.queue import Queue
from muster.errors import MusterError, say
from muster.job.spec import JobSpec
from muster.system.bootstrap import python_calling
from muster.words import signal_name

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_WARNING = 120  # seconds before the time limit at which --requeue-on's signal comes


class SlurmQueue(Queue):
    name = "Slurm"

    def __init__(self, spec: JobSpec, options: list[list[str]]) -> None:
        # sbatch's options go on its command line, where no quoting rule of its own applies. The last one wins.
        self._command = ["sbatch", *_defaults(spec), *spec.sbatch, "--parsable"]
        muster = python_calling(sys.executable, "muster.cli")
        run = [*muster, "run", "--backend", "slurm", *chain(*options), "--", *spec.command]
        self._script = f"#!/bin/sh\nexec {shlex.join(run)}\n"
        self.plan = {"command": self._command, "script": self._script}
        self.by_hand = f"{shlex.join(self._command)} <<'END'\n{self._script}END"

    def submit(self) -> str:
        return _ask(self._command, os.fsencode(self._script)).strip().rpartition("\n")[2].partition(";")[0]

    def how_to_stop(self, job: str) -> str:
        return f"scancel {job}"

    def follow(self, job: str) -> int:
        offsets: dict[str, int] = {}
        pause, was_pending = 0.1, False
        while True:
            facts = dict(re.findall(r"(\w+)=((?<=Std...=).*|\S*)", _ask(["scontrol", "show", "job", job]))[::-1])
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
    options = [f"--job-name={spec.name}"]
    if spec.nnodes:
        options.append("--nodes={}-{}".format(*spec.nnodes))
    if spec.hosts:
        options.append(f"--nodelist={','.join(host.name for host in spec.hosts)}")
    # Without a word on CPUs, Slurm grants one to a node, for all its ranks.
    cpus = spec.cpus_per_node or (spec.nproc if isinstance(spec.nproc, int) else None)
    if cpus and not any(re.match(r"-[cn]|--(?:cpus|ntasks|mincpus|exclusive)", word) for word in spec.sbatch):
        options += ["--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    if spec.requeue_on:
        warning = f"--signal={signal_name(spec.requeue_on)}@{max(_WARNING, round(spec.grace) + 30)}"
        options += ["--requeue", "--open-mode=append", warning]
    return options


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
    return code or (128 + number if number else int(state != "COMPLETED"))


def _ask(command: list[str], script: bytes = b"") -> str:
    try:
        done = subprocess.run(command, input=script, capture_output=True)
    except OSError as error:
        raise MusterError(f"cannot run {command[0]}: {error.strerror}. Submit from a login node.") from None
    if done.returncode:
        raise MusterError(f"{command[0]} refused:\n  {os.fsdecode(done.stderr).strip()}", code=1)
    sys.stderr.buffer.write(done.stderr)
    return os.fsdecode(done.stdout)
