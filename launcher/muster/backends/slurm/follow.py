"""`muster submit --wait`: copies a batch job's output until it ends. An array is followed task by task."""

import os
import re
import shutil
import sys
import time
from contextlib import suppress

from muster.backends.slurm import controller
from muster.backends.slurm.controller import Facts, name_of
from muster.errors import MusterError, say
from muster.words import exit_status

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_NO_TASK = "4294967294"  # what Slurm puts for %a outside an array


def follow(job: str, cluster_options: list[str]) -> dict[str, int]:
    """Returns the exit code of the job, or of each of its tasks, by id."""
    offsets: dict[str, int] = {}
    ended: dict[str, Facts] = {}  # Slurm forgets a task a few minutes after its end
    pause, said_pending = 0.1, False
    while True:
        try:
            records = controller.ask(job, cluster_options)
        except MusterError as error:
            text = f"lost track of job {job}:\n  {error}\nSee `muster show {job}`, or `sacct -j {job}`."
            raise MusterError(text, code=1) from None
        active = [facts for facts in records if facts["JobState"] not in _ENDED]
        if pause > 1 and not said_pending and all(facts["JobState"] == "PENDING" for facts in records):
            said_pending = True
            say(f"job {job} is pending ({records[0].get('Reason')})")
        for facts in records:
            if facts["JobState"] in _ENDED and name_of(facts) not in ended:
                ended[name_of(facts)] = facts
                if not _copy_output(facts, offsets) and facts["JobState"] == "FAILED":
                    say(f"job {name_of(facts)} left no output at {facts.get('StdOut')}. Do the nodes have that folder?")
        if not active:
            return {name: _exit_code(ended[name]) for name in sorted(ended, key=lambda name: (len(name), name))}
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline:
            for facts in active:
                if facts["JobState"] != "PENDING" or facts["Restarts"] != "0":
                    _copy_output(facts, offsets)
            time.sleep(0.1)
        pause = min(pause * 1.2, controller.MAX_PAUSE)


def output_path(pattern: str, facts: Facts) -> str:
    """sbatch's "filename pattern". Which of its letters scontrol has filled in already depends on the release."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    task = facts.get("ArrayTaskId", _NO_TASK)
    values = {
        **dict.fromkeys("jJ", facts["JobId"]),
        **dict.fromkeys("nt", "0"),
        "A": facts.get("ArrayJobId", facts["JobId"]),
        "a": task,
        "b": task[-1],
        "N": facts.get("BatchHost", "").partition(".")[0],
        "s": "batch",
        "u": facts.get("UserId", "").partition("(")[0],
        "x": facts["JobName"],
        "%": "%",
    }

    def fill_in(found: re.Match[str]) -> str:
        value = values.get(found[2], found[0])
        return value.zfill(min(int(found[1] or 0), 10)) if value.isdigit() and found[2] not in "Nux" else value

    return re.sub(r"%(\d*)(.)", fill_in, pattern)


def _copy_output(facts: Facts, offsets: dict[str, int]) -> bool:
    """What is new. Returns whether the job has any output file."""
    has_file = False
    for pattern, stream in {facts.get("StdErr", ""): sys.stderr, facts.get("StdOut", ""): sys.stdout}.items():
        path = output_path(pattern, facts)
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(offsets.get(path, 0) if offsets.get(path, 0) <= os.path.getsize(path) else 0)
            shutil.copyfileobj(file, stream.buffer)
            offsets[path], has_file = file.tell(), True
        stream.flush()
    return has_file


def _exit_code(facts: Facts) -> int:
    state, (code, number) = facts["JobState"], map(int, facts["ExitCode"].split(":"))
    if state not in ("COMPLETED", "FAILED"):
        say(f"Slurm ended job {name_of(facts)}: {state}")
    elif state == "FAILED" and "ArrayTaskId" in facts:
        say(f"task {name_of(facts)} failed with code {code or exit_status(-number)}")
    return code or exit_status(-number) or (0 if state == "COMPLETED" else 1)
