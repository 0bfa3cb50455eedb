"""Ships the working folder, and has a Ray job run `muster run` in it."""

import logging
import math
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from muster.backends.queue import Queue
from muster.backends.ray import address, handover
from muster.backends.ray.backend import refuse_a_driver
from muster.backends.ray.connection import import_ray, refusal, require_ray
from muster.errors import MusterError, say
from muster.job import sweep
from muster.job.environment import SUBMITTED
from muster.job.launch import make_id
from muster.job.spec import JobSpec
from muster.schedulers.base import Ticket
from muster.words import exit_status

_ADDRESSES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_TIMEOUTS = (15, 600)  # to connect, and to be answered; Ray's client has none


class RayQueue(Queue):
    name = "Ray"

    def __init__(self, spec: JobSpec, options: list[str]) -> None:
        self._spec = spec
        self._where = where = spec.ray.address or next(filter(None, map(os.environ.get, _ADDRESSES)), "auto")
        if where == "auto":
            self._where = where = address.find(spec.ray)
        refuse_a_driver(spec)
        self._entry = shlex.join(["muster", "run", "--backend", "ray", *_arguments(spec, options)])
        self.plan = {
            "address": where,
            "working_dir": spec.program.cwd,
            "entrypoint": self._entry,
            "variables": [*spec.environment.env],
        }
        command = ["ray", "job", "submit", "--address", where, "--working-dir", spec.program.cwd]
        self.by_hand = f"{shlex.join(command)} -- {self._entry}"
        if spec.environment.env:
            self.by_hand += f"\n# with these handed over apart: {' '.join(spec.environment.env)}"

    def submit(self) -> list[str]:
        spec = self._spec
        # `ray job stop` would kill after 3 s.
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(spec.supervision.grace) + 5)}
        runtime = {"working_dir": spec.program.cwd, "env_vars": variables}
        with _client(self._where) as client:
            if spec.environment.env:
                variables[SUBMITTED] = handover.upload(client._do_request, spec.environment.env)
            jobs: list[str] = []
            for index in range(sweep.count(spec)):
                if spec.runs.each:
                    variables[sweep.INDEX] = str(index)
                if index == 1:  # all runs get the copy that the first has shipped
                    runtime["working_dir"] = client.get_job_info(jobs[0]).runtime_env["working_dir"]
                name = f"muster-{make_id()}"
                jobs.append(client.submit_job(entrypoint=self._entry, submission_id=name, runtime_env=runtime))
            self._dashboard: str = client.get_address()
        return jobs

    def ticket(self, job: str) -> Ticket:
        return Ticket(self.name, job, self._dashboard.rstrip("/"))

    def how_to_stop(self, job: str) -> str:
        return shlex.join(["ray", "job", "stop", "--address", self._where, job])

    def follow(self, job: str) -> dict[str, int]:
        with _client(self._where) as client:
            return {job: _follow(client, job)}


def _arguments(spec: JobSpec, options: list[str]) -> list[str]:
    target, *rest = spec.program.command
    if spec.program.kind == "script" and os.path.normpath(target).startswith("../"):
        raise MusterError(f"only the working folder is shipped, and {target} is outside it. Submit from further up.")
    if target.startswith(spec.program.cwd + os.sep):  # it is the shipped copy that is to run
        target = os.path.join(".", os.path.relpath(target, spec.program.cwd))
    return [*options, "--", target, *rest]


@contextmanager
def _client(where: str) -> Iterator[Any]:
    require_ray()
    if "://" not in where and not address.knock(where):  # of a head, Ray asks where its dashboard is
        where = f"http://{where}"
    for name in _ADDRESSES:  # Ray would prefer them to what was typed
        os.environ.pop(name, None)
    import_ray()
    import ray
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):  # type: ignore[misc]
        def _do_request(self, *arguments: Any, **settings: Any) -> Any:
            return super()._do_request(*arguments, **{"timeout": _TIMEOUTS, **settings})

    logging.disable(logging.INFO)
    try:
        yield Client(where)
    except ray.exceptions.AuthenticationError:
        raise refusal(where) from None
    except BrokenPipeError:
        raise
    except (ray.exceptions.RayError, OSError, RuntimeError, ValueError) as error:
        size = "" if isinstance(error, ConnectionError) else ", and list large files in .rayignore"
        raise MusterError(
            f"the Ray job service at {where} failed: {str(error).strip()[-1000:]}\nCheck that this is the "
            f"dashboard's address (port 8265 unless changed){size}.",
            code=1,
        ) from None


def _follow(client: Any, job: str) -> int:
    import asyncio

    async def copy() -> None:
        own_lines = ("Runtime env is setting up.", f"Running entrypoint for job {job}: ")
        at_start = True
        async for text in client.tail_job_logs(job):
            while at_start and any(line in text.partition("\n")[0] for line in own_lines):
                text = text.partition("\n")[2]
            at_start = at_start and not text
            print(text, end="", flush=True)

    asyncio.run(copy())
    info = client.get_job_info(job)
    code: int | None = info.driver_exit_code
    if not info.status.is_terminal():
        raise MusterError(f"lost the output of Ray job {job}, which goes on. See `ray job logs -f {job}`.", 1)
    if info.status == "STOPPED":
        raise MusterError(f"Ray job {job} was stopped.", code=143)
    if code is None:
        raise MusterError(f"Ray job {job} failed: {info.message}", code=1)
    if code == 127 and "muster: not found" in info.message.replace("command not", "not"):
        say("the cluster has no `muster` command. Install muster beside Ray on every node.")
    return exit_status(code)
