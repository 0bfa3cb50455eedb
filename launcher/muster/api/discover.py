"""`muster.discover`: tells a process that bare srun or mpirun started who it is."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from muster import schedulers
from muster.agent.membership import Membership
from muster.errors import MusterError
from muster.frontend import verdict
from muster.job import variables
from muster.job.launch import Launch, Rendezvous
from muster.job.spec import JobSpec, Program, RendezvousOptions
from muster.protocol import messages as m
from muster.session import tasks


class Identity(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    node_rank: int
    nodes: int
    master_addr: str
    master_port: int


# Where deepspeed has another name than torchrun, it comes second.
_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE LOCAL_SIZE",
    "GROUP_RANK CROSS_RANK",
    "GROUP_WORLD_SIZE CROSS_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_held: list[Membership] = []  # and with it the claim on the store's port


def discover(timeout: float = 60) -> Identity:
    """Find this process's place in the job, and export it as torchrun and deepspeed would.

    Under srun or mpirun, every task must call it. Under muster, torchrun or deepspeed it reads what is set; with no
    launcher, the process is a world of one.
    """
    if not (found := _from_variables()):
        with ThreadPoolExecutor(1) as thread:  # a notebook has an event loop running already
            os.environ.update(thread.submit(asyncio.run, _join(timeout)).result())
        found = _from_variables()
    assert found
    return found


def _from_variables() -> Identity | None:
    values = [next(filter(None, map(os.environ.get, names.split())), "") for names in _VARIABLES]
    if not all(values):
        return None
    *numbers, address, port = values
    return Identity._make([*map(int, numbers), address, int(port)])


async def _join(timeout: float) -> dict[str, str]:
    """The same join as in any job, with nothing to prepare."""
    environ = os.environ
    master_port = int(environ.get("MASTER_PORT", 0)) or None
    asked = RendezvousOptions(master_addr=environ.get("MASTER_ADDR"), master_port=master_port, join_timeout=timeout)
    spec = JobSpec(Program([""]), rendezvous=asked)
    launch = Launch(spec, rendezvous=Rendezvous(master_port=master_port), task_per_rank=True)
    if task := schedulers.this_task(environ):
        launch = tasks.resolve(launch, task, environ)
    heard: asyncio.Queue[m.Message | Exception] = asyncio.Queue()
    _held.append(
        membership := Membership(
            launch, heard.put_nowait, heard.put_nowait, lambda: m.Heartbeat(time.monotonic()), heard.put_nowait
        )
    )
    await membership.join(nproc_per_node=1)
    membership.send(m.Prepared({}))
    while True:
        match await heard.get():
            case Exception() as error:
                raise error
            case m.JobEnded(outcome) | m.NodeEnded(outcome):
                raise MusterError(verdict.describe(outcome), outcome.code)
            case m.StartRanks(assignment):
                gloo = await membership.gloo_variables(assignment.master_addr)
                gloo = {name: environ.get(name, value) for name, value in gloo.items()}
                return variables.rank_variables(spec, assignment, 0) | gloo
