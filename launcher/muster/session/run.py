"""Runs a job to its end."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext

from muster.control import messages as m
from muster.errors import MusterError, say
from muster.front.console import terminals
from muster.front.front import Front
from muster.job.errand import python_calling
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.session import tasks
from muster.session.choice import Way, choose
from muster.system.limits import allow_many_files

Epilogue = Callable[[m.Finished], None]


def run(spec: JobSpec, stdout: int = 1, epilogue: Epilogue = lambda _: None) -> int:
    """Returns the exit code. The ranks' stdout goes to the descriptor `stdout`.

    `epilogue` may change the last lines before they are shown and recorded.
    """
    for fd in (0, 1, 2):  # a closed one would be taken by the next file that we open
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    way = choose(spec)
    if way.seat and spec.wrapper and not os.environ.pop("MUSTER_WRAPPED", ""):
        _enter_wrapper(spec)
    if way.reason and not spec.quiet and (way.backend or spec.dialect == "run"):
        say(f"job {spec.id}, backend {way.name}: {way.reason}")
    return attend(spec, way, stdout, epilogue)[0].code


def attend(
    spec: JobSpec, way: Way, stdout: int = 1, epilogue: Epilogue = lambda _: None
) -> tuple[m.Finished, dict[int, bytes]]:
    """How the job ended, and what the ranks of muster.launch returned."""

    async def at_the_front(launch: Launch) -> tuple[m.Finished, dict[int, bytes]]:
        front = Front(launch, way.name, stdout, epilogue)
        return await (_drive(launch, way, front) if way.backend else _sit(launch, front)), front.results

    allow_many_files()
    tasks.unpin()
    with way.backend.allocate() if way.backend else nullcontext():
        launch = way.make_launch(spec)
        launch.terminals = terminals(stdout)
        finished, results = asyncio.run(at_the_front(launch))
    if finished.halted_by == spec.requeue_on and not launch.seat.index and "SLURM_JOB_ID" in os.environ:
        from muster.backends.slurm import requeue

        requeue()
    gc.freeze()  # spares the exit a last collection
    return finished, results


async def _sit(launch: Launch, front: Front) -> m.Finished:
    from muster.node.agent import Agent

    agent = Agent(launch, front)
    front.request = agent.request
    await front.open(agent.pass_on)
    finished = await agent.run()
    # srun and mpirun show the output of all nodes in one place, and once is enough.
    await front.close(finished, speak=launch.seat.by_hand or agent.membership.leads or bool(finished.host))
    await agent.membership.part()
    return finished


async def _drive(launch: Launch, way: Way, front: Front) -> m.Finished:
    from muster.driver.driver import Driver

    backend, most = way.backend, launch.spec.max_restarts
    assert backend
    await front.open(lambda number: front.request(m.Pass(number)))
    while True:
        try:
            finished = await Driver(launch, backend.road, front).run(backend.run)
        except MusterError as error:
            finished = m.Finished(error.code, str(error))
        if not (backend.replaces_lost_nodes and finished.node_lost) or front.halted or finished.restarts >= most:
            await front.close(finished)
            return finished
        launch.restarts = finished.restarts + 1
        front.post(m.Notice(f"{finished.text}\nRestarting ({launch.restarts} of {most})."))


def _enter_wrapper(spec: JobSpec) -> None:
    """Type the same command again, inside the wrapper."""
    command = [*spec.wrapper, *python_calling(spec.python, "muster.cli"), *sys.argv[1:]]
    try:
        os.execvpe(command[0], command, {**os.environ, "MUSTER_WRAPPED": "1"})
    except OSError as error:
        raise MusterError(f"cannot run the wrapper {command[0]}: {error.strerror}. Check the profile.") from None
