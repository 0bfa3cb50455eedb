"""What an agent sets up once, and all its attempts use."""

import os
from collections.abc import Callable
from dataclasses import replace

from muster import schedulers
from muster.agent.forkserver_client import ForkServerClient
from muster.agent.health import Health
from muster.agent.logs import Logs
from muster.agent.node_setup import NodeSetup
from muster.agent.scan_ahead import denylist_of
from muster.caches import offer_pack
from muster.caches.kernels import Kernels
from muster.errors import MusterError
from muster.extensions.builds import Builds
from muster.forkserver import wire
from muster.forkserver.scratch import memory_file
from muster.frozen.node import NodeCode
from muster.job import devices, variables
from muster.job.launch import Launch
from muster.job.plan import ANY_ASSIGNMENT
from muster.protocol import messages as m
from muster.protocol.signals import ignored_signals, watched_signals
from muster.schedulers import slurm
from muster.system.pipes import path_of, write_all
from muster.system.secrets import secrets_in


class Node:
    """A node's fork server, extensions and logs. Making one starts the server, and with it the imports."""

    def __init__(
        self,
        launch: Launch,
        setup: NodeSetup,
        host: str,
        post: Callable[[m.Message], None],
        on_event: Callable[[wire.Event], None],
        code: NodeCode,
    ) -> None:
        spec, program, environ = launch.spec, launch.spec.program, dict(setup.environ)
        self.setup = setup
        if secrets := secrets_in(environ):  # a profile's templates and set-up lines are filled in only here
            post(m.Secrets(secrets))

        def say(text: str) -> None:
            post(m.Notice(text, host))

        def warn(text: str) -> None:
            post(m.Notice(text, host, is_warning=True))

        try:
            self.logs = Logs(launch, environ)
        except OSError as error:
            raise MusterError(f"cannot write the logs: {error}.", code=1) from None
        self.builds = Builds(spec, environ, say=say, warn=warn)
        self.late_variables: dict[str, str] = {}  # known only after the imports have begun, and the same for all ranks
        self._heartbeat_file = memory_file("heartbeat")
        self._touched = os.fstat(self._heartbeat_file).st_mtime_ns

        environ |= self.builds.environment() | setup.bindings[0].variables  # those are the same for every rank
        environ |= code.variables(environ)
        environ["MUSTER_HEARTBEAT"] = path_of(self._heartbeat_file)
        offer_pack(setup.python, environ)
        if program.call:
            write_all(call := memory_file("call"), program.call)
            environ["MUSTER_CALL"] = path_of(call)
        late_names = [*variables.late_names(spec), *self.logs.late_names]
        if setup.slurm_cpus:
            late_names += slurm.task_variables(ANY_ASSIGNMENT, 0, setup.slurm_cpus)
        for name in late_names:  # they may be those of a job that we run inside
            environ.pop(name, None)
        late_names += setup.device_variables(0)
        config = wire.Configure(
            kind=program.kind,
            target=program.target,
            cold=launch.cold,
            preload=list(spec.warm_start.preload),
            denied={},
            late_variables=late_names,
            checks_mpi=spec.dialect.checks_mpi or launch.task_per_rank,
            task_per_rank=launch.task_per_rank,
            signals=watched_signals(spec.supervision),
            ignored=ignored_signals(spec.supervision),
            cpus=setup.bindings[0].cpus,
        )
        self.fork_server = ForkServerClient(
            setup.python, program.command, environ, config, denylist_of(spec, code.read), on_event, say, program.flags
        )
        self.kernels = Kernels(program, setup.python, environ, inherited=setup.environ)
        self.gpus = devices.granted(setup.environ)[1][: len(setup.bindings)]  # by local rank
        # Of several agents on a node, one check is enough.
        is_first = not launch.local_task or launch.local_task.local_rank == 0
        supervision = spec.supervision if is_first else replace(spec.supervision, health_check=None)
        self.health = Health(host, self.gpus, launch.rendezvous.nnodes.max > 1, supervision, setup.environ, warn)

    def name_run(self, run: Launch) -> None:
        """A script may well name its checkpoints after its job, so each run of a sweep has ids of its own."""
        environ = self.setup.environ
        self.late_variables |= schedulers.job_marks(run.job_id, environ)
        self.late_variables |= variables.node_variables(run, len(self.setup.bindings), environ)

    def was_touched(self) -> bool:
        """Whether a rank has called muster.heartbeat() since we last asked."""
        before, self._touched = self._touched, os.fstat(self._heartbeat_file).st_mtime_ns
        return self._touched != before
