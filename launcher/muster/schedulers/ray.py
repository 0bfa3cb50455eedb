"""A submitted Ray job. It is granted no hosts: the Ray backend reserves those."""

import json
from typing import Any

from muster.schedulers.base import Environ, Scheduler, Ticket

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def job_config(environ: Environ) -> dict[str, Any]:
    """The job's runtime environment and metadata; nothing outside a job."""
    return dict(json.loads(environ.get(JOB_CONFIG) or "{}"))


def _job_id(environ: Environ) -> str | None:
    return (job_config(environ).get("metadata") or {}).get("job_submission_id")


def ticket(environ: Environ) -> Ticket | None:
    return Ticket(SCHEDULER.name, job, requeues=0) if (job := _job_id(environ)) else None


SCHEDULER = Scheduler(name="Ray", job_id=_job_id, hosts=lambda _: [], signals_everyone=False)
