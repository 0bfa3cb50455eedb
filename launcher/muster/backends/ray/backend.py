"""Ranks on a Ray cluster: an actor in each bundle of a placement group runs that node's agent."""

from __future__ import annotations

import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from muster.backends.base import Backend
from muster.backends.ray import address, relay, submitted
from muster.backends.ray.connection import NAMESPACE, connected
from muster.backends.ray.reservation import Reservation
from muster.errors import MusterError
from muster.job.hosts import Host
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.protocol import messages as m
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
    replaces_lost_nodes = True

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        if spec.hosts:
            raise MusterError("Ray chooses the hosts. Leave them out, and give their number with --nnodes.")
        refuse_a_driver(spec)
        submitted.take_variables(spec)
        self.hosts = [Host(f"bundle{node}") for node in range(spec.nnodes[1] if spec.nnodes else 1)]

    @contextmanager
    def allocate(self) -> Iterator[None]:
        with connected(address.find(self.spec.ray)):
            self.reservation = Reservation(self.spec)
            try:
                self.reservation.wait(self.spec.mention)
                self.hosts = self.reservation.hosts()
                self.spec.nproc = None  # the hosts' slots say it: an agent would count CPUs that are not ours
                yield
            finally:
                self.reservation.release()

    def make_launch(self) -> Launch:
        launch = super().make_launch()
        kept_here = _SEARCH_PATHS + _OF_THE_ENTRYPOINT * bool(submitted.config())
        launch.environ = {name: value for name, value in launch.environ.items() if name not in kept_here}
        launch.origin_devices = {}  # Ray grants them, on this host too
        launch.own_python = self.spec.python == sys.executable
        # Ray unpacks a job's working_dir on each node, and starts our actors in it.
        shipped, mark, inside = self.spec.cwd.partition("/runtime_resources/working_dir_files/")
        if shipped and mark:
            launch.folder = inside.partition("/")[2] or "."
        return launch

    def describe(self) -> list[str]:
        where = address.given(self.spec.ray) or "this host's Ray cluster"
        size = f"{len(self.hosts)} nodes" if self.spec.nnodes else "every node that suits"
        return [
            f"# on {where}: the placement group {self.spec.name!r} in namespace {NAMESPACE!r}, on {size}",
            *(shlex.join(self.agent_command(node)) for node in range(len(self.hosts))),
        ]

    async def run(self, driver: Driver) -> None:
        import asyncio

        import ray

        for name in _SERIALIZED:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
        ray.cloudpickle.register_pickle_by_value(relay)
        kind = ray.remote(max_concurrency=2, enable_task_events=False)(relay.Relay)  # one reads, one writes
        actors: dict[int, Any] = {}
        nodes, since = range(len(self.hosts)), time.monotonic()
        starts = asyncio.gather(*(self._start(kind, node, actors) for node in nodes))
        try:
            # After the loss of a node, this lasts until Ray has placed its bundle again.
            while not (await asyncio.wait([starts], timeout=1))[0]:
                self.reservation.account(lambda text: driver.frontend.post(m.Notice(text)), since)
            for node, name in enumerate(starts.result()):
                driver.names[node] = self.hosts[node].name = name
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

        bundle, place = (self.reservation.bundles[node], PlacementGroupSchedulingStrategy(self.reservation.group, node))
        placed = kind.options(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), scheduling_strategy=place)
        python = None if self.spec.wrapper else sys.executable
        paths = {name: os.environ[name] for name in _SEARCH_PATHS if name in os.environ}
        for _ in range(_TRIES):
            actors[node] = placed.remote()
            try:
                return str(await actors[node].start.remote(self.agent_command(node), python, paths))
            except ray.exceptions.RayError as error:
                why = _why(error)
                if not isinstance(error, ray.exceptions.RayActorError):
                    break
        raise MusterError(f"Ray could not start muster on {self.hosts[node].name}: {why}.", code=1)


def refuse_a_driver(spec: JobSpec) -> None:
    """Started on every GPU, copies of such a program would each wait for the GPUs that they hold themselves."""
    if not (spec.ray.driver or spec.nproc) and spec.kind == "script" and os.path.isfile(script := spec.command[0]):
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
    line = driver.connect(range(node, node + 1), outbox.put_nowait, lambda: outbox.put_nowait(b""))
    writing = asyncio.create_task(write())
    try:
        while isinstance(read := await actor.read.remote(), bytes):
            line.decoders[1].feed(read)
            while driver.valve.behind:
                await asyncio.sleep(0.01)
        line.decoders[2].feed(read[1] + b"\n")
        line.end(f"the agent {fate(read[0])}")
    except ray.exceptions.RayError as error:
        line.end(f"Ray lost the actor: {_why(error)}")
    finally:
        writing.cancel()


def _why(error: BaseException) -> str:
    """Ray wraps the reason in a traceback, or puts the actor's description before it."""
    lines = [line for line in str(getattr(error, "cause", None) or error).splitlines() if line.strip()]
    return (lines or [type(error).__name__])[-1].strip().rstrip(".")
