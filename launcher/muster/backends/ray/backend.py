"""Ranks on a Ray cluster: an actor in each bundle of a placement group runs that node's agent."""

from __future__ import annotations

import os
import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from muster.backends.base import Backend, from_here
from muster.backends.ray import address, relay
from muster.backends.ray.connection import NAMESPACE, connected
from muster.backends.ray.reservation import Reservation
from muster.errors import MusterError, sayer
from muster.job.hosts import Host
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.protocol.transport import Transport
from muster.schedulers.ray import job_config
from muster.system import files
from muster.words import fate

if TYPE_CHECKING:
    from muster.frontend.driver import Driver

# Ours go before each node's own, in which a runtime environment names that node's copies.
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
# Ray sets these for a job's entrypoint. Those of a runtime environment reach the nodes without us.
_OF_THE_ENTRYPOINT = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_PRELOAD")
# Before its first call Ray imports these, if it can, to serialize their objects. That costs 0.3 s.
_SERIALIZED = ("pyarrow", "pydantic", "starlette")
_DRIVES_RAY = r"(?m)^[^#\n]*\b(ray\.init|(?:from|import) ray\.(?:train|tune))\b"
_TRIES = 3  # Ray learns of a node's death later than we do, and until then sends actors there


class Ray(Backend):
    transport = Transport("Ray")

    @classmethod
    def resolve(cls, launch: Launch, environ: Mapping[str, str]) -> Launch:
        """The hosts are stand-ins until `allocate`."""
        spec = launch.spec
        if spec.resources.hosts:
            raise MusterError("Ray chooses the hosts. Leave them out, and give their number with --nnodes.")
        refuse_a_driver(spec)
        kept_here = _SEARCH_PATHS + _OF_THE_ENTRYPOINT if job_config(environ) else _SEARCH_PATHS
        # Ray unpacks a job's working_dir on each node, and starts our actors in it.
        shipped, mark, inside = spec.program.cwd.partition("/runtime_resources/working_dir_files/")
        usual = from_here(environ)
        driven = replace(
            usual,
            environ={name: value for name, value in usual.environ.items() if name not in kept_here},
            devices={},  # Ray grants them, on this host too
            folder=(inside.partition("/")[2] or ".") if shipped and mark else None,
            own_python=spec.program.python == sys.executable,
            replaces_nodes=True,
        )
        count = spec.resources.all_nodes.max if spec.resources.all_nodes else 1 + spec.resources.spares
        return cls.on_hosts(launch, [Host(f"bundle{node}") for node in range(count)], driven, environ)

    @contextmanager
    def allocate(self) -> Iterator[Launch]:
        assert self.launch.driven
        with connected(address.find(self.spec.ray)):
            self.reservation = Reservation(self.spec, tell := sayer(self.spec.console.quiet))
            try:
                self.reservation.wait(tell)
                self.bundles = list(range(len(self.reservation.bundles)))  # by node
                # The hosts' slots say how many ranks: an agent would count CPUs that are not ours.
                by_slots = replace(self.launch, nproc_per_node=None)
                yield self.on_hosts(by_slots, self.reservation.hosts(), self.launch.driven, self.environ)
            finally:
                self.reservation.release()

    def keep_only(self, nodes: Sequence[int], launch: Launch) -> Launch:
        self.bundles = [self.bundles[node] for node in nodes]
        return super().keep_only(nodes, launch)

    def describe(self) -> list[str]:
        where = address.given(self.spec.ray) or "this host's Ray cluster"
        size = f"{len(self.launch.hosts)} nodes" if self.spec.resources.nnodes else "every node that suits"
        return [
            f"# on {where}: the placement group {self.spec.name!r} in namespace {NAMESPACE!r}, on {size}",
            *(shlex.join(self.agent_command(node)) for node in range(len(self.launch.hosts))),
        ]

    async def run(self, driver: Driver) -> None:
        import asyncio

        import ray

        for name in _SERIALIZED:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        ray.cloudpickle.register_pickle_by_value(relay)
        kind = ray.remote(max_concurrency=2, enable_task_events=False)(relay.Relay)  # one reads, one writes
        actors: dict[int, Any] = {}
        nodes, since = range(len(self.bundles)), time.monotonic()
        starts = asyncio.gather(*(self._start(kind, node, actors) for node in nodes))
        try:
            # After the loss of a node, this lasts until Ray has placed its bundle again.
            while not (await asyncio.wait([starts], timeout=1))[0]:
                self.reservation.account(driver.say, since)
            for node, name in enumerate(starts.result()):
                driver.rename(node, name)
            await asyncio.gather(*(_relay(driver, node, actors[node]) for node in nodes))
        finally:
            starts.cancel()
            starts.add_done_callback(lambda _: starts.exception())  # or asyncio would report it
            for actor in actors.values():
                ray.kill(actor)

    async def _start(self, kind: Any, node: int, actors: dict[int, Any]) -> str:
        """Start the agent, and return its host's name."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        bundle = self.reservation.bundles[self.bundles[node]]
        place = PlacementGroupSchedulingStrategy(self.reservation.group, self.bundles[node])
        placed = kind.options(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), scheduling_strategy=place)
        python = None if self.spec.environment.wrapper else sys.executable
        paths = {name: self.environ[name] for name in _SEARCH_PATHS if name in self.environ}
        for _ in range(_TRIES):
            actors[node] = placed.remote()
            try:
                return str(await actors[node].start.remote(self.agent_command(node), python, paths))
            except ray.exceptions.RayError as error:
                why = _why(error)
                if not isinstance(error, ray.exceptions.RayActorError):
                    break
        raise MusterError(f"Ray could not start muster as node {node}: {why}.", code=1)


def refuse_a_driver(spec: JobSpec) -> None:
    """Started on every GPU, copies of such a program would each wait for the GPUs that they hold themselves."""
    script, is_decided = spec.program.target, spec.ray.driver or spec.resources.nproc_per_node
    if not is_decided and spec.program.kind == "script" and os.path.isfile(script):
        if sign := re.search(_DRIVES_RAY, files.read(script, 1 << 20)):
            raise MusterError(
                f"{script} seems to drive Ray itself ({sign[1]}). Give --ray-driver to run it once, "
                "or --nproc-per-node if it is a rank's script after all."
            )


async def _relay(driver: Driver, node: int, actor: Any) -> None:
    import asyncio

    import ray

    async def write() -> None:
        with suppress(ray.exceptions.RayError):  # the reader reports it
            while True:  # one at a time, since the actor's threads keep no order
                await actor.write.remote(await outbox.get())

    outbox: asyncio.Queue[bytes] = asyncio.Queue()
    connection = driver.connect(range(node, node + 1), outbox.put_nowait, lambda: outbox.put_nowait(b""))
    writing = asyncio.create_task(write())
    try:
        while isinstance(read := await actor.read.remote(), bytes):
            connection.feed(1, read)
            while driver.valve.behind:
                await asyncio.sleep(0.01)
        connection.feed(2, read[1] + b"\n")
        connection.end(f"the agent {fate(read[0])}", read[0])
    except ray.exceptions.RayError as error:
        connection.end(f"Ray lost the actor: {_why(error)}", None)
    finally:
        writing.cancel()


def _why(error: BaseException) -> str:
    """Ray wraps the reason in a traceback, or puts the actor's description before it."""
    lines = [line for line in str(getattr(error, "cause", None) or error).splitlines() if line.strip()]
    return (lines or [type(error).__name__])[-1].strip().rstrip(".")
