"""Runs the program once, on a cluster that is there or is brought up."""

import base64
import json
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from muster.backends.ray import address, groups, submitted
from muster.backends.ray.connection import connected, require_ray
from muster.errors import MusterError
from muster.job.allocation import RAY_JOB
from muster.job.extensions import Extensions
from muster.job.logs import LogOptions
from muster.job.ray import RayOptions
from muster.job.spec import JobSpec
from muster.protocol import messages as m
from muster.ray_program import diagnosis, hook
from muster.session.resolve import choose
from muster.session.run import run

ENTRY = os.path.join(os.path.dirname(__file__), "entry", "muster_ray.py")
PROGRAM = "MUSTER_RAY_PROGRAM"
_TAKE_DOWN = 10  # what Ray's cluster_nodes get on top of the program's grace


def run_driver(spec: JobSpec, show: Callable[[JobSpec], int] | None) -> int:
    """With `show`, the job that would run is given to it instead."""
    submitted.take_variables(spec)
    has_own_packages = submitted.config().get("runtime_env", {}).keys() & {"pip", "uv", "conda"}
    if has_own_packages and spec.python == sys.executable:  # `muster` itself may be from outside of them
        spec.python = "python"
    is_placed = bool(spec.hosts) or spec.backend not in ("auto", "ray")
    if spec.ray.address and spec.hosts:
        raise MusterError("--ray-address names a cluster, and the hosts ask for a new one. Give one of them.")
    if spec.ray.address or spec.backend == "ray":
        cluster: str | None = address.find(spec.ray)
    else:
        cluster = None if is_placed else address.given(spec.ray) or address.running()
    if cluster:
        return show(alone(spec, cluster)) if show else run_on(spec, cluster)
    if spec.python == sys.executable:
        require_ray()
    return (show or run)(_cluster_nodes(spec))


def run_on(spec: JobSpec, cluster: str, then: Callable[[m.Finished], None] = lambda _: None) -> int:
    """Run the program on this host, which is a node of the cluster."""

    def on_finish(finished: m.Finished) -> None:
        failed = finished.code and not finished.halted_by
        if failed or spec.ray.clean_groups:
            with suppress(MusterError), connected(cluster):  # the cluster itself may be what failed
                groups.remove_those_of(diagnosis.jobs_of(spec), spec.ray.clean_groups)
                if failed:
                    lines = [finished.text, *diagnosis.account(spec, finished.text), groups.leftovers()]
                    finished.text = "\n".join(filter(None, lines))
        then(finished)

    with connected(cluster):
        groups.sweep(RayOptions(), spec.name, spec.mention)
        groups.free_names(spec, None)
    return run(alone(spec, cluster), on_finish=on_finish)


def alone(spec: JobSpec, cluster: str) -> JobSpec:
    """A job of one process on this host, whose Ray jobs are marked as ours."""
    config = submitted.config()
    config["metadata"] = config.get("metadata", {}) | {diagnosis.MARK: spec.id}
    config.setdefault("runtime_env", {})
    env = spec.env | {"RAY_ADDRESS": cluster, RAY_JOB: json.dumps(config)}
    if spec.ray.clean_groups or spec.env or spec.env_templates:
        env |= hook.variables(spec, {**os.environ, **env}, ENTRY)
    return replace(
        spec, env=env, backend="local", hosts=[], nnodes=None, nproc=1, node_rank=None, endpoint=None,
        master_port=None, task_per_rank=False, cold=True,
    )  # fmt: skip


def _cluster_nodes(spec: JobSpec) -> JobSpec:
    """A job with one rank on each node, which keeps Ray up there. Rank 0 also runs the program."""
    # What is done once for each node, or for the whole job, is left to the outer job.
    program = replace(
        spec, env={}, env_templates={}, setup=[], extensions=Extensions(enabled=False), logs=LogOptions(),
        wrapper=[], max_restarts=0, label=False, record=False, stdin_rank=0, requeue_on=None,
    )  # fmt: skip
    cluster_nodes = replace(
        spec, command=[ENTRY, *spec.command], kind="script", dialect="run", local_rank_flag=False,
        virtual_local_rank=False, ray=RayOptions(), nproc=1, task_per_rank=False, cold=True, bind=None,
        hang_timeout=None, grace=spec.grace + _TAKE_DOWN, stdin_rank=0, stands_for=program,
    )  # fmt: skip
    token = {**os.environ, **spec.env}.get("RAY_AUTH_TOKEN")
    rendezvous = choose(replace(cluster_nodes)).rendezvous
    if rendezvous and rendezvous.size[1] > 1 and not token:
        raise MusterError(
            "muster was started on each node, so it cannot hand them a token for Ray. Start it once, without "
            "srun or mpirun, or export the same RAY_AUTH_TOKEN on every node."
        )
    cluster_nodes.env = spec.env | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token or os.urandom(32).hex(),
        PROGRAM: base64.b64encode(pickle.dumps(program, 4)).decode(),
    }
    return cluster_nodes
