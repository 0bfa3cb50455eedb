"""`muster.discover`: tells a process that bare srun or mpirun started who it is."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from muster.agent.membership import Membership
from muster.errors import MusterError
from muster.job import variables
from muster.job.launch import Launch, Rendezvous
from muster.job.spec import JobSpec
from muster.job.task import this_task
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


# Where the peers' names differ, torchrun's comes first.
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

    Under srun or mpirun, every task must call it. Under muster or a peer it reads what is set; with no
    launcher, the process is a world of one.
    """
    if not (found := _from_variables()):
        with ThreadPoolExecutor(1) as thread:  # a notebook has an event loop running already
            os.environ.update(thread.submit(asyncio.run, _meet(timeout)).result())
        found = _from_variables()
    assert found
    return found


def _from_variables() -> Identity | None:
    values = [next(filter(None, map(os.environ.get, names.split())), "") for names in _VARIABLES]
    if not all(values):
        return None
    *numbers, address, port = values
    return Identity._make([*map(int, numbers), address, int(port)])


async def _meet(timeout: float) -> dict[str, str]:
    """The same join as in any job, with nothing to prepare."""
    spec = JobSpec([""], task_per_rank=True, join_timeout=timeout, master_addr=os.environ.get("MASTER_ADDR"))
    spec.master_port = int(os.environ.get("MASTER_PORT", 0)) or None
    task = this_task(os.environ)
    launch = Launch(spec, tasks.find_rendezvous(spec, task) if task else Rendezvous())
    heard: asyncio.Queue[m.Message] = asyncio.Queue()
    _held.append(membership := Membership(launch, heard.put_nowait, heard.put_nowait))
    await membership.join(slots=1)
    membership.send(m.Prepared({}))
    while True:
        match await heard.get():
            case m.Finished(code, text):
                raise MusterError(text, code)
            case m.Start(placement):
                gloo = await membership.gloo_variables(placement.master_addr)
                gloo = {name: os.environ.get(name, value) for name, value in gloo.items()}
                return variables.rank_variables(spec, placement, 0) | gloo
