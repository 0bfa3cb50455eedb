"""Runs a job to its end."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext

from muster.errors import MusterError, say
from muster.frontend.console import terminals
from muster.frontend.frontend import Frontend
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.protocol import messages as m
from muster.session import tasks
from muster.session.resolve import Way, choose
from muster.system.bootstrap import python_calling
from muster.system.limits import allow_many_files

OnFinish = Callable[[m.Finished], None]


def run(spec: JobSpec, stdout: int = 1, on_finish: OnFinish = lambda _: None) -> int:
    """Returns the exit code. The ranks' stdout goes to the descriptor `stdout`.

    `on_finish` may change the last lines before they are shown and recorded.
    """
    for fd in (0, 1, 2):  # a closed one would be taken by the next file that we open
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    way = choose(spec)
    if way.rendezvous and spec.wrapper and not os.environ.pop("MUSTER_WRAPPED", ""):
        _enter_wrapper(spec)
    if way.reason and not spec.quiet and (way.backend or spec.dialect == "run"):
        say(f"job {spec.id}, backend {way.name}: {way.reason}")
    return attend(spec, way, stdout, on_finish)[0].code


def attend(
    spec: JobSpec, way: Way, stdout: int = 1, on_finish: OnFinish = lambda _: None
) -> tuple[m.Finished, dict[int, bytes]]:
    """How the job ended, and what the ranks of muster.launch returned."""

    async def with_frontend(launch: Launch) -> tuple[m.Finished, dict[int, bytes]]:
        frontend = Frontend(launch, way.name, stdout, on_finish)
        return await (
            _run_driven(launch, way, frontend) if way.backend else _run_joined(launch, frontend)
        ), frontend.results

    allow_many_files()
    tasks.unpin()
    with way.backend.allocate() if way.backend else nullcontext():
        launch = way.make_launch(spec)
        launch.terminals = terminals(stdout)
        finished, results = asyncio.run(with_frontend(launch))
    if finished.halted_by == spec.requeue_on and not launch.rendezvous.index and "SLURM_JOB_ID" in os.environ:
        from muster.backends.slurm.backend import requeue

        requeue()
    gc.freeze()  # spares the exit a last collection
    return finished, results


async def _run_joined(launch: Launch, frontend: Frontend) -> m.Finished:
    from muster.agent.agent import Agent

    agent = Agent(launch, frontend)
    frontend.request = agent.request
    await frontend.open(agent.pass_on)
    finished = await agent.run()
    # srun and mpirun show the output of all nodes in one place, and once is enough.
    await frontend.close(finished, speak=launch.rendezvous.by_hand or agent.membership.leads or bool(finished.host))
    await agent.membership.part()
    return finished


async def _run_driven(launch: Launch, way: Way, frontend: Frontend) -> m.Finished:
    from muster.frontend.driver import Driver

    backend, most = way.backend, launch.spec.max_restarts
    assert backend
    await frontend.open(lambda number: frontend.request(m.Pass(number)))
    while True:
        try:
            finished = await Driver(launch, backend.transport, frontend).run(backend.run)
        except MusterError as error:
            finished = m.Finished(error.code, str(error))
        if not (backend.replaces_lost_nodes and finished.node_lost) or frontend.halted or finished.restarts >= most:
            await frontend.close(finished)
            return finished
        launch.restarts = finished.restarts + 1
        frontend.post(m.Notice(f"{finished.text}\nRestarting ({launch.restarts} of {most})."))


def _enter_wrapper(spec: JobSpec) -> None:
    """Type the same command again, inside the wrapper."""
    command = [*spec.wrapper, *python_calling(spec.python, "muster.cli"), *sys.argv[1:]]
    try:
        os.execvpe(command[0], command, {**os.environ, "MUSTER_WRAPPED": "1"})
    except OSError as error:
        raise MusterError(f"cannot run the wrapper {command[0]}: {error.strerror}. Check the profile.") from None
