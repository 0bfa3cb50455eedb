"""Makes the JobSpec out of all that the user has said."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from muster.cli import options, profile
from muster.cli.layers import COMMAND_LINE, Settings
from muster.errors import MusterError
from muster.job.dialect import RUN, Dialect
from muster.job.environment import SUBMITTED, activated_python
from muster.job.extensions import Extensions
from muster.job.logs import LogOptions
from muster.job.spec import (
    ConsoleOptions,
    Environment,
    JobSpec,
    Kind,
    LauncherOptions,
    Program,
    RankOptions,
    RayOptions,
    RendezvousOptions,
    Resources,
    Runs,
    Supervision,
    WarmStart,
)
from muster.schedulers.ray import job_config

T = TypeVar("T")


def read(given: argparse.Namespace, of_dialect: Mapping[str, Any] | None = None) -> Settings:
    """The profile, then a dialect's own options where they were given, then ours."""
    typed = options.typed(given)
    if "hosts" in typed and "hostfile" in typed:
        raise MusterError("--hosts and --hostfile both name the hosts. Give one of them.")
    settings = Settings()
    profile.apply(typed.pop("profile", None), settings)
    settings.values |= {name: value for name, value in (of_dialect or {}).items() if value is not None}
    if submitted := os.environ.get(SUBMITTED):
        settings.put_env(_submitted_variables(submitted), "`muster submit`")
    for name, value in typed.items():
        settings.put(name, value, COMMAND_LINE)
    return settings


def make_spec(settings: Settings, command: list[str], kind: Kind = "script", dialect: Dialect = RUN) -> JobSpec:
    values = settings.values | settings.values.get("requeue_on", {})  # that option sets two fields

    def group(of: type[T], **more: Any) -> T:
        """Its fields are named after their options."""
        names = (field.name for field in dataclasses.fields(of))  # type: ignore[arg-type]
        return of(**{name: values[name] for name in names if name in values}, **more)

    if values.get("wrapped_ranks") and not values.get("rank_wrapper"):
        raise MusterError("--wrapped-ranks picks the ranks for --rank-wrapper. Give that too.")
    python = values.get("python") or default_python() or sys.executable
    spec = JobSpec(
        program=Program(command, kind, os.path.abspath(os.path.expanduser(python)) if os.sep in python else python),
        name=values.get("name") or os.path.basename(command[0].rstrip("/")).removesuffix(".py"),
        dialect=dialect,
        environment=group(Environment, env=dict(settings.env), env_templates=dict(settings.env_templates)),
        resources=group(Resources),
        launcher=group(LauncherOptions),
        ray=RayOptions(
            address=values.get("ray_address"),
            namespace=values.get("ray_namespace"),
            driver=values.get("ray_driver", False),
            clean_groups=values.get("clean_group", ()),
        ),
        rendezvous=group(RendezvousOptions),
        ranks=group(RankOptions),
        supervision=group(Supervision),
        runs=group(Runs),
        warm_start=group(WarmStart),
        extensions=Extensions(
            enabled=not values.get("no_prebuild"), ops=values.get("prebuild", ()), declared=values.get("extension", ())
        ),
        console=group(ConsoleOptions),
        logs=group(LogOptions),
        sources=dict(settings.sources),
    )
    if spec.runs.each and spec.runs.watch:
        raise MusterError("--watch is for one run, and --each makes several. Give one of them.")
    if spec.runs.are_several and spec.ray.driver:
        raise MusterError("--watch and --each are for ranks, and a --ray-driver program has none. Use a shell loop.")
    if spec.runs.each:
        from muster.job import sweep

        sweep.check(spec)
        if index := os.environ.pop(sweep.INDEX, None):
            return sweep.run_of(spec, int(index))
    return spec


def default_python() -> str | None:
    """The activated environment's. In a Ray job that is a path which each node has under another name."""
    return None if job_config(os.environ) else activated_python(os.environ)


def _submitted_variables(submitted: str) -> dict[str, str]:
    if submitted.startswith("{"):
        return dict(json.loads(submitted))
    from muster.backends.ray import handover

    return handover.fetch(submitted)
