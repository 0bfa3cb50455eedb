"""`muster submit --wait`: copies a batch job's output until it ends. An array is followed task by task."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

from muster.errors import MusterError, say
from muster.words import exit_status

Facts = dict[str, str]  # one record of `scontrol show job`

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
_CONTROLLER_TIMEOUT = 3600
_SCONTROL_TIMEOUT = 120
_MAX_PAUSE = 15  # the controller serves the whole site
_NO_TASK = "4294967294"  # what Slurm puts for %a outside an array


def follow(job: str, cluster_options: list[str]) -> int:
    """Returns the job's exit code; of an array, that of the first task that failed."""
    offsets: dict[str, int] = {}
    ended: dict[str, Facts] = {}  # Slurm forgets a task a few minutes after its end
    pause, said_pending = 0.1, False
    while True:
        records = _ask(job, cluster_options)
        active = [facts for facts in records if facts["JobState"] not in _ENDED]
        if pause > 1 and not said_pending and all(facts["JobState"] == "PENDING" for facts in records):
            said_pending = True
            say(f"job {job} is pending ({records[0].get('Reason')})")
        for facts in records:
            if facts["JobState"] in _ENDED and _name(facts) not in ended:
                ended[_name(facts)] = facts
                if not _copy_output(facts, offsets) and facts["JobState"] == "FAILED":
                    say(f"job {_name(facts)} left no output at {facts.get('StdOut')}. Do the nodes have that folder?")
        if not active:
            codes = [_exit_code(ended[name]) for name in sorted(ended, key=lambda name: (len(name), name))]
            return next(filter(None, codes), 0)
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline:
            for facts in active:
                if facts["JobState"] != "PENDING":
                    _copy_output(facts, offsets)
            time.sleep(0.1)
        pause = min(pause * 1.2, _MAX_PAUSE)


def _ask(job: str, cluster_options: list[str]) -> list[Facts]:
    """A busy controller times out now and then, and one that restarts is away for minutes. The job runs on."""
    pause, first_failure = 0.2, None
    while True:
        try:
            command = ["scontrol", *cluster_options, "show", "job", job]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SCONTROL_TIMEOUT)
            if records := parse(os.fsdecode(done.stdout)):
                return records
            complaint = os.fsdecode(done.stderr).strip()
        except subprocess.TimeoutExpired:
            complaint = f"no answer in {_SCONTROL_TIMEOUT} s"
        except OSError as error:
            raise MusterError(f"cannot follow job {job} without scontrol: {error.strerror}. It goes on.", 1) from None
        is_forgotten = "Invalid job id" in complaint  # scontrol's exit code is the same for every error
        if is_forgotten or (first_failure and time.monotonic() - first_failure > _CONTROLLER_TIMEOUT):
            text = f"lost track of job {job}:\n  {complaint}\nSee `muster show {job}`, or `sacct -j {job}`."
            raise MusterError(text, code=1)
        if not first_failure:
            first_failure = time.monotonic()
            say(f"scontrol failed, and is asked again: {complaint}")
        time.sleep(pause := min(pause * 2, _MAX_PAUSE))


def parse(text: str) -> list[Facts]:
    """Names and paths run to the end of their line. Of two equal keys the first counts: a comment may hold anything."""
    field = r"(\w+)=((?<=Std...=).*|(?<=JobName=).*|(?<=WorkDir=).*|\S*)"
    records = [dict(re.findall(field, record)[::-1]) for record in re.split(r"(?m)^(?=JobId=)", text)]
    return [facts for facts in records if "JobState" in facts]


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


def _name(facts: Facts) -> str:
    return f"{facts['ArrayJobId']}_{facts['ArrayTaskId']}" if "ArrayTaskId" in facts else facts["JobId"]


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
        say(f"Slurm ended job {_name(facts)}: {state}")
    elif state == "FAILED" and "ArrayTaskId" in facts:
        say(f"task {_name(facts)} failed with code {code or exit_status(-number)}")
    return code or exit_status(-number) or (0 if state == "COMPLETED" else 1)
