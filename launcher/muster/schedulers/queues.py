"""Asks Slurm or Ray about a job whose muster does not run, and cancels it. No launch imports this."""

import json
import os
import re
import subprocess
import time
from functools import cache
from typing import Any, Literal, NamedTuple

from muster.errors import MusterError
from muster.schedulers import ray, slurm
from muster.schedulers.base import Ticket
from muster.system import files
from muster.system.folders import home

_FRESH = 10  # an answer is used for this long: the controller serves the whole site
_SLURM_TIMEOUT, _RAY_TIMEOUT = 20, 5
_SLURM_PHASES: dict[str, "Phase"] = {"RUNNING": "running", "SUSPENDED": "running", "COMPLETING": "ending"}

Phase = Literal["pending", "running", "ending"]


class Entry(NamedTuple):
    """A job, or a task of an array, that has not yet left the queue."""

    phase: Phase
    requeues: int = 0
    name: str | None = None


_Listing = dict[str, dict[str, Entry]]  # by the id of the job or array, and then by the job's or the task's
_answers: dict[tuple[str, ...], tuple[float, _Listing | None]] = {}


def entries(ticket: Ticket) -> dict[str, Entry] | None:
    """The job's own, or those of an array's tasks, by their ids. None if the scheduler cannot be asked."""
    is_ray = ticket.scheduler == ray.SCHEDULER.name
    question = (ticket.scheduler, ticket.cluster or "", ticket.job if is_ray else "")
    if question not in _answers or time.monotonic() - _answers[question][0] > _FRESH:
        answer = _ask_ray(ticket) if is_ray else _ask_slurm(ticket.cluster)
        _answers[question] = time.monotonic(), answer
    if (listed := _answers[question][1]) is None:
        return None
    found = listed.get(ticket.array or ticket.job, {})
    jobs = found.keys() & {ticket.job} if ticket.array else found
    return {job: found[job] for job in jobs if ticket.name in (None, found[job].name)}  # an id is given out again


def forget_answers() -> None:
    _answers.clear()


def cancel(ticket: Ticket, at_once: bool = False) -> None:
    try:
        if ticket.scheduler == ray.SCHEDULER.name:
            _call_ray(ticket, "/stop", b"{}")
        else:
            if at_once:  # it leaves a job that is pending as it is
                _call_slurm(ticket.cluster, "scancel", "--full", "--signal=KILL", "--state=RUNNING", ticket.job)
            _call_slurm(ticket.cluster, "scancel", ticket.job)
    except (OSError, ValueError) as error:
        raise MusterError(
            f"cannot cancel {ticket.scheduler} job {ticket.job}: {error}\nRun this where the job was submitted.", code=1
        ) from None
    forget_answers()


def _ask_slurm(cluster: str | None) -> _Listing | None:
    """All the user's jobs, in one request."""
    columns = "--Format=JobArrayID:|,State:|,RestartCnt:|,Name:|"
    try:
        table = _call_slurm(cluster, "squeue", f"--user={os.getuid()}", "--all", "--array", "--noheader", columns)
    except OSError:
        return None
    listing: _Listing = {}
    for job, state, requeues, name in re.findall(r"(?m)^([\d_]+)(?:\+0)?\|(\w+)\|(\d+)\|(.*)\|$", table):
        entry = Entry(_SLURM_PHASES.get(state, "pending"), int(requeues), name)
        listing.setdefault(job.partition("_")[0], {})[job] = entry
    return listing


@cache
def _own_cluster() -> str | None:
    return slurm.cluster_name(os.environ)


def _call_slurm(cluster: str | None, program: str, *arguments: str) -> str:
    """Raises OSError. Several clusters may share a home folder, and each has a job of any number."""
    if not _own_cluster():
        raise OSError("Slurm does not answer here.")
    options = [] if cluster in (None, _own_cluster()) else [f"--clusters={cluster}"]
    # The user's defaults for these commands are filters.
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            [program, *options, *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SLURM_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{program} gave no answer in {_SLURM_TIMEOUT} s.") from None
    if done.returncode:
        raise OSError(os.fsdecode(done.stderr).strip())
    return os.fsdecode(done.stdout)


_silent_dashboards: set[str | None] = set()  # each costs one timeout, however many jobs it has


def _ask_ray(ticket: Ticket) -> _Listing | None:
    from http.client import HTTPException
    from urllib.error import HTTPError

    if ticket.cluster in _silent_dashboards:
        return None
    try:
        status = _call_ray(ticket)["status"]
    except HTTPError as error:
        return {} if error.code == 404 else None
    except (OSError, HTTPException, ValueError, KeyError):
        _silent_dashboards.add(ticket.cluster)
        return None
    return {ticket.job: {ticket.job: Entry(status.lower())}} if status in ("PENDING", "RUNNING") else {}


def _call_ray(ticket: Ticket, action: str = "", body: bytes | None = None) -> Any:
    """By the job service's REST interface, since importing Ray's client would take `muster ps` seconds."""
    from urllib.request import Request, urlopen

    request = Request(f"{ticket.cluster}/api/jobs/{ticket.job}{action}", body)
    headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
    path = os.environ.get("RAY_AUTH_TOKEN_PATH") or f"{home()}/.ray/auth_token"
    if os.environ.get("RAY_AUTH_MODE") != "disabled" and (token := os.environ.get("RAY_AUTH_TOKEN", files.read(path))):
        headers = {"Authorization": f"Bearer {token}"} | headers
    for name, value in headers.items():
        request.add_unredirected_header(name, value)
    with urlopen(request, timeout=_RAY_TIMEOUT) as answer:
        return json.load(answer)
