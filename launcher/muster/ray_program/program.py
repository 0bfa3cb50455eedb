"""Runs the program once, on a cluster that is there or is brought up."""

import base64
import json
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from muster.backends.ray import address, groups
from muster.backends.ray.connection import connected, require_ray
from muster.errors import MusterError, sayer
from muster.job.extensions import Extensions
from muster.job.launch import make_id
from muster.job.spec import (
    ConsoleOptions,
    Environment,
    JobSpec,
    Program,
    RankOptions,
    RayOptions,
    RendezvousOptions,
    Resources,
    Supervision,
    WarmStart,
)
from muster.protocol.endings import Outcome
from muster.ray_program import diagnosis, hook
from muster.schedulers.ray import JOB_CONFIG, job_config
from muster.session.resolve import resolve
from muster.session.run import OnFinish

ENTRY = os.path.join(os.path.dirname(__file__), "entry", "muster_ray.py")
PROGRAM = "MUSTER_RAY_PROGRAM"
_TAKE_DOWN = 10  # what the cluster's nodes get on top of the program's grace


def run_driver(spec: JobSpec, run: Callable[[JobSpec, OnFinish], int], show: Callable[[JobSpec], int] | None) -> int:
    """`run` runs a job and returns its exit code. With `show`, the job that would run is given to that instead."""
    spec = replace(spec, job_id=make_id())  # the program's Ray jobs are marked with it
    has_own_packages = job_config(os.environ).get("runtime_env", {}).keys() & {"pip", "uv", "conda"}
    if has_own_packages and spec.program.python == sys.executable:  # `muster` itself may be from outside of them
        spec = replace(spec, program=replace(spec.program, python="python"))
    if cluster := _existing_cluster(spec):
        return show(alone(spec, cluster)) if show else run(alone(spec, cluster), prepare(spec, cluster))
    if spec.program.python == sys.executable:
        require_ray()
    return show(_cluster_nodes(spec)) if show else run(_cluster_nodes(spec), lambda outcome: outcome)


def _existing_cluster(spec: JobSpec) -> str | None:
    backend, hosts = spec.resources.backend, spec.resources.hosts
    if spec.ray.address and hosts:
        raise MusterError("--ray-address names a cluster, and the hosts ask for a new one. Give one of them.")
    if spec.ray.address or backend == "ray":
        return address.find(spec.ray)
    return None if hosts or backend != "auto" else address.given(spec.ray) or address.running()


def prepare(spec: JobSpec, cluster: str) -> OnFinish:
    """Clears stale groups out of the program's way. Returns what is to be done on the cluster when it has ended."""

    def on_finish(outcome: Outcome) -> Outcome:
        has_failed = outcome.code and not outcome.was_stopped
        if has_failed or spec.ray.clean_groups:
            with suppress(MusterError), connected(cluster):  # the cluster itself may be what failed
                groups.remove_those_of(diagnosis.jobs_of(spec), spec.ray.clean_groups)
                if has_failed:
                    return replace(outcome, notes=[*diagnosis.account(spec, outcome.failure), groups.leftovers()])
        return outcome

    with connected(cluster):
        groups.sweep(RayOptions(), spec.name, tell := sayer(spec.console.quiet))
        groups.free_names(spec, None, tell)
    return on_finish


def alone(spec: JobSpec, cluster: str) -> JobSpec:
    """A job of one process on this host, which is a node of the cluster."""
    config = job_config(os.environ)
    config["metadata"] = config.get("metadata", {}) | {diagnosis.MARK: spec.job_id}
    config.setdefault("runtime_env", {})
    env = {**spec.environment.env, "RAY_ADDRESS": cluster, JOB_CONFIG: json.dumps(config)}
    if spec.ray.clean_groups or spec.environment.env or spec.environment.env_templates:
        env |= hook.variables(spec, {**os.environ, **env}, ENTRY)
    return JobSpec(
        spec.program,
        name=spec.name,
        dialect=spec.dialect,
        environment=replace(spec.environment, env=env),
        resources=Resources(backend="local", nproc_per_node=1, cpus_per_node=spec.resources.cpus_per_node),
        ray=spec.ray,
        rendezvous=RendezvousOptions(interface=spec.rendezvous.interface),
        ranks=RankOptions(bind=spec.ranks.bind, task_per_rank=False),
        supervision=spec.supervision,
        warm_start=WarmStart(cold=True),
        extensions=spec.extensions,
        console=spec.console,
        logs=spec.logs,
        sources=spec.sources,
        job_id=spec.job_id,
        record=spec.record,
    )


def _cluster_nodes(spec: JobSpec) -> JobSpec:
    """A job with one rank on each node, which keeps Ray up there. Rank 0 also runs the program.

    What is done once for each node, or for the whole job, is this job's work and not the program's.
    """
    program, supervision, asked = spec.program, spec.supervision, spec.environment
    inner = JobSpec(
        program,
        name=spec.name,
        dialect=spec.dialect,
        resources=Resources(cpus_per_node=spec.resources.cpus_per_node),
        ray=spec.ray,
        rendezvous=RendezvousOptions(interface=spec.rendezvous.interface, join_timeout=spec.rendezvous.join_timeout),
        ranks=RankOptions(bind=spec.ranks.bind),
        supervision=Supervision(
            grace=supervision.grace, hang_timeout=supervision.hang_timeout, stop_signals=supervision.stop_signals
        ),
        extensions=Extensions(enabled=False),
        console=ConsoleOptions(quiet=spec.console.quiet),
        job_id=spec.job_id,
        record=False,
    )
    token = {**os.environ, **asked.env}.get("RAY_AUTH_TOKEN")
    env = {
        **asked.env,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token or os.urandom(32).hex(),
        PROGRAM: base64.b64encode(pickle.dumps(inner, 4)).decode(),
    }
    outer = JobSpec(
        Program([ENTRY, *program.command], "script", program.python, program.cwd),
        name=spec.name,
        environment=Environment(env, asked.env_templates, asked.setup, asked.wrapper),
        resources=replace(spec.resources, nproc_per_node=1),
        launcher=spec.launcher,
        rendezvous=spec.rendezvous,
        ranks=RankOptions(task_per_rank=False),
        supervision=replace(supervision, grace=supervision.grace + _TAKE_DOWN, hang_timeout=None),
        warm_start=WarmStart(cold=True),
        extensions=spec.extensions,
        console=ConsoleOptions(label=spec.console.label, quiet=spec.console.quiet),
        logs=spec.logs,
        sources=spec.sources,
        job_id=spec.job_id,
        recorded_as=program,
    )
    if not token and not (launch := resolve(outer, os.environ)).driven and launch.rendezvous.nnodes.max > 1:
        raise MusterError(
            "muster was started on each node, so it cannot hand them a token for Ray. Start it once, without "
            "srun or mpirun, or export the same RAY_AUTH_TOKEN on every node."
        )
    return outer
