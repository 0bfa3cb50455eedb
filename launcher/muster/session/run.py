"""Runs a Launch to its end."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from muster import __version__, backends, schedulers
from muster.errors import say
from muster.frontend.console import terminals
from muster.frontend.frontend import Frontend
from muster.frozen.command import ForLaunch
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.endings import Outcome
from muster.schedulers import mpi, slurm
from muster.schedulers.base import environ_of
from muster.system import debug
from muster.system.limits import allow_many_files
from muster.system.secrets import Redactor

if TYPE_CHECKING:
    from muster.backends.base import Backend

OnFinish = Callable[[Outcome], Outcome]


class Result(NamedTuple):
    outcome: Outcome
    verdict: str
    answers: dict[int, bytes]  # what the ranks of muster.launch left


def run_job(
    launch: Launch, stdout: int = 1, on_finish: OnFinish = lambda outcome: outcome, show_verdict: bool = True
) -> Result:
    """The ranks' stdout goes to the descriptor `stdout`. `on_finish` may add to the outcome before it is shown."""
    spec = launch.spec
    for fd in (0, 1, 2):  # a closed one would be taken by the next file that we open
        if not os.path.exists(f"/proc/self/fd/{fd}"):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    redactor = Redactor(os.environ, spec.environment.env_templates, spec.environment.env)
    if launch.debug:
        debug.enable(redactor)
        _trace(launch)
    code = ForLaunch(launch, os.environ)
    launch, on_finish = code.launch, code.finishing(on_finish)
    backend = backends.named(launch.backend)(launch, os.environ) if launch.driven else None
    _announce(launch)

    requeue: Callable[[], None] | None = None

    def finish(frontend: Frontend, outcome: Outcome) -> Outcome:
        nonlocal requeue
        outcome = on_finish(outcome)
        if outcome.code and slurm.job_id(os.environ) and not frontend.had_stop_command:
            from muster.backends.slurm.requeue import prepare

            requeue = prepare(launch, outcome)
        return outcome

    async def run(launch: Launch) -> Result:
        frontend = Frontend(launch, stdout, redactor)
        if backend:
            outcome = finish(frontend, await _run_driven(launch, backend, frontend))
            await frontend.close(outcome, show_verdict)
        else:
            outcome = await _run_joined(launch, frontend, partial(finish, frontend), show_verdict)
        return Result(outcome, frontend.verdict(outcome), frontend.results)

    allow_many_files()
    if mpi.may_be_pinned(os.environ):
        _unpin(launch)
    with backend.allocate() if backend else nullcontext(launch) as allocated:
        result = asyncio.run(run(replace(allocated, terminals=terminals(stdout))))
    if requeue:
        requeue()
    gc.freeze()  # spares the exit a last collection
    return result


async def _run_joined(launch: Launch, frontend: Frontend, on_finish: OnFinish, show_verdict: bool) -> Outcome:
    from muster.agent.agent import Agent

    agent = Agent(launch, frontend)
    await frontend.open(agent.request)
    ending = await agent.run()
    outcome = on_finish(ending.outcome)
    # srun and mpirun show the output of all nodes in one place, and once is enough.
    is_ours_to_tell = launch.rendezvous.by_hand or agent.membership.is_host or isinstance(ending, m.NodeEnded)
    await frontend.close(outcome, show_verdict and is_ours_to_tell)
    if isinstance(ending, m.JobEnded):
        await agent.membership.outwait_coordinator()
    return outcome


async def _run_driven(launch: Launch, backend: "Backend", frontend: Frontend) -> Outcome:
    from muster.frontend.driver import Driver

    driver = Driver(launch, backend, frontend)
    await frontend.open(driver.request)
    return await driver.run()


def _unpin(launch: Launch) -> None:
    """Take the CPUs of mpirun's daemon."""
    from muster.forkserver import tree

    ours, ancestor = os.sched_getaffinity(0), os.getppid()
    with suppress(OSError):
        while _is_of_the_task(ancestor):
            ancestor = tree.Process(ancestor).parent
        if (wider := os.sched_getaffinity(ancestor)) > ours:
            os.sched_setaffinity(0, wider)
            if mpi.hides_its_binding(os.environ) and not (launch.rendezvous.node_rank or launch.spec.console.quiet):
                say(
                    "Open MPI had bound each node's ranks to the same few CPUs; they get all of the node's. See --bind."
                )


def _is_of_the_task(pid: int) -> bool:
    """As a wrapper script is, and the daemon is not."""
    return mpi.FLAVOURS["openmpi"].variables.rank in environ_of(pid)


def _announce(launch: Launch) -> None:
    for warning in launch.warnings:
        say(warning)
    # torchrun and deepspeed say nothing where they start their ranks themselves.
    if launch.reason and not launch.spec.console.quiet and (launch.driven or launch.spec.dialect.takes_every_node):
        say(f"job {launch.job_id}, backend {launch.backend}: {launch.reason}")


def _trace(launch: Launch) -> None:
    """What a report needs first. It names variables, and never gives their values."""
    spec = launch.spec
    debug.log(f"muster {__version__}, dialect {spec.dialect.name}, Python {sys.version.split()[0]}", sys.executable)
    debug.log(f"job {launch.job_id}, backend {launch.backend}", launch.reason)
    debug.log("schedulers' jobs", schedulers.job_ids(os.environ))
    for asked in (spec.resources, spec.rendezvous, spec.ranks, spec.supervision, spec.warm_start):
        debug.log("asked", asked)
    debug.log("variables", " ".join([*spec.environment.env_templates, *spec.environment.env]))
    debug.log("decided", launch.rendezvous)
    debug.log(
        "decided", {"nproc_per_node": launch.nproc_per_node, "local_task": launch.local_task, "cold": launch.cold}
    )
