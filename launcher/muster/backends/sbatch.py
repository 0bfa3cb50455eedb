"""Writes a batch script around `muster run`, submits it, and follows the job."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain

from muster.errors import MusterError, say
from muster.job.spec import JobSpec
from muster.words import signal_name

_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_WARNING = 120  # seconds before the time limit at which --requeue-on's signal comes


def submit(spec: JobSpec, options: list[list[str]], wait: bool, dry_run: bool, as_json: bool) -> int:
    # sbatch's options go on its command line, where no quoting rule of its own applies. The last one wins.
    command = ["sbatch", *_defaults(spec), *spec.sbatch, "--parsable"]
    run = [sys.executable, "-m", "muster", "run", "--backend", "slurm", *chain(*options), "--", *spec.command]
    script = f"#!/bin/sh\nexec {shlex.join(run)}\n"
    if dry_run:
        shown = f"{shlex.join(command)} <<'END'\n{script}END"
        print(json.dumps({"command": command, "script": script}) if as_json else shown)
        return 0
    job = _ask(command, os.fsencode(script)).strip().rpartition("\n")[2].partition(";")[0]
    # With --wait, stdout belongs to the job.
    said = json.dumps({"id": job}) if as_json else f"muster: submitted Slurm job {job}" if wait else job
    print(said, file=sys.stderr if wait else sys.stdout, flush=True)
    if not wait or not job:
        return 0
    try:
        return _follow(job)
    except KeyboardInterrupt:
        raise MusterError(f"job {job} goes on; `scancel {job}` ends it.", code=130) from None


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


def _follow(job: str) -> int:
    offsets: dict[str, int] = {}
    pause, was_pending = 0.1, False
    while True:
        facts = dict(re.findall(r"(\w+)=((?<=Std...=).*|\S*)", _ask(["scontrol", "show", "job", job]))[::-1])
        state = facts["JobState"]
        if state == "PENDING" and pause > 1 and not was_pending:
            was_pending = True
            say(f"job {job} is pending ({facts.get('Reason')})")
        streams = {facts.get("StdErr", ""): sys.stderr, facts.get("StdOut", ""): sys.stdout}
        deadline = time.monotonic() + pause
        while state != "PENDING":
            for pattern, stream in streams.items():
                path = pattern.replace("%j", job).replace("%x", facts["JobName"])
                with suppress(FileNotFoundError), open(path, "rb") as file:
                    file.seek(offsets.get(path, 0) if offsets.get(path, 0) <= os.path.getsize(path) else 0)
                    while data := file.read(1 << 20):
                        stream.buffer.write(data)
                    offsets[path] = file.tell()
                stream.flush()
            if state in _ENDED.split() or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if state in _ENDED.split():
            code, number = map(int, facts["ExitCode"].split(":"))
            if state not in ("COMPLETED", "FAILED"):
                say(f"Slurm ended job {job}: {state}")
            return code or (128 + number if number else int(state != "COMPLETED"))
        time.sleep(max(0, deadline - time.monotonic()))
        pause = min(pause * 1.2, 15)  # the controller serves the whole site


def _ask(command: list[str], script: bytes = b"") -> str:
    try:
        done = subprocess.run(command, input=script, capture_output=True)
    except OSError as error:
        raise MusterError(f"cannot run {command[0]}: {error.strerror}. Submit from a login node.") from None
    if done.returncode:
        raise MusterError(f"{command[0]} refused:\n  {os.fsdecode(done.stderr).strip()}", code=1)
    sys.stderr.buffer.write(done.stderr)
    return os.fsdecode(done.stdout)
