"""The submitted Ray job that this process runs in, if any."""

import json
import os
from typing import Any

from muster.job.allocation import RAY_JOB
from muster.job.spec import JobSpec

# Holds the values of --env. All may read an entrypoint, and Ray expands each `$` in a plain variable.
VARIABLES = "MUSTER_SUBMITTED"


def config() -> dict[str, Any]:
    """Its runtime environment and metadata."""
    return dict(json.loads(os.environ.get(RAY_JOB) or "{}"))


def take_variables(spec: JobSpec) -> None:
    spec.env |= json.loads(os.environ.pop(VARIABLES, "{}"))
