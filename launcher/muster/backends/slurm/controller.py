"""What Slurm's controller says of a job."""

import os
import re
import subprocess
import time
from collections.abc import Sequence

from muster.errors import MusterError, say
from muster.schedulers import slurm

Facts = dict[str, str]  # one record of `scontrol show job`

PATIENCE = 3600
MAX_PAUSE = 15  # the controller serves the whole site
_TIMEOUT = 120


def ask(job: str, cluster_options: Sequence[str] = (), patience: float = PATIENCE) -> list[Facts]:
    """A busy controller times out now and then, and one that restarts is away for minutes. The job runs on.

    The error holds only the reason, for the caller to put into a sentence.
    """
    pause, first_failure = 0.2, None
    while True:
        output, complaint = call("scontrol", *cluster_options, "show", "job", job)
        if records := parse(output):
            return records
        is_forgotten = "Invalid job id" in complaint  # scontrol's exit code is the same for every error
        if is_forgotten or not patience or (first_failure and time.monotonic() - first_failure > patience):
            raise MusterError(complaint, code=1)
        if not first_failure:
            first_failure = time.monotonic()
            say(f"scontrol failed, and is asked again: {complaint}")
        time.sleep(pause := min(pause * 2, MAX_PAUSE))


def call(*command: str, stdin: str = "") -> tuple[str, str]:
    """Its output, and its complaints."""
    try:
        done = subprocess.run(command, input=stdin.encode(), capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return "", f"no answer in {_TIMEOUT} s"
    except OSError as error:
        raise MusterError(f"cannot run {command[0]}: {error.strerror}", code=1) from None
    return os.fsdecode(done.stdout), os.fsdecode(done.stderr).strip()


def name_of(facts: Facts) -> str:
    """As squeue prints it. The last task of an array has the array's own id, which would mean all tasks."""
    return f"{facts['ArrayJobId']}_{facts['ArrayTaskId']}" if "ArrayTaskId" in facts else facts["JobId"]


def parse(text: str) -> list[Facts]:
    """Names and paths run to the end of their line. Of two equal keys the first counts: a comment may hold anything."""
    field = r"(\w+)=((?<=Std...=).*|(?<=JobName=).*|(?<=WorkDir=).*|\S*)"
    records = [dict(re.findall(field, record)[::-1]) for record in slurm.split_jobs(text)]
    return [facts for facts in records if "JobState" in facts]
