"""Where every command that starts a job ends up."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from muster.errors import MusterError
from muster.job.dialect import PLAIN
from muster.job.environment import WRAPPED
from muster.job.spec import ONE_NODE, JobSpec
from muster.system.bootstrap import python_calling
from muster.system.init import fork_if_first

if TYPE_CHECKING:
    from muster.session.run import OnFinish


def muster_command(python: str = sys.executable) -> list[str]:
    """Shims and queued jobs hold this, so `muster.cli.main` keeps its name."""
    return python_calling(python, "muster.cli")


def leave_exec(is_launch: bool = True) -> None:
    """Beneath `muster exec`: take its hook out of our variables, which the ranks and any real launcher inherit."""
    if "MUSTER_EXEC" not in os.environ:  # every launch comes here, and is spared the import
        return
    from muster.doors import hook

    del os.environ[hook.MUSTER]
    for name in ("PATH", "PYTHONPATH"):
        if entries := hook.without_hook(os.environ.pop(name, "")):
            os.environ[name] = ":".join(entries)
    if os.environ.get("_", "").startswith(hook.FOLDER):  # bash's name for the shim
        del os.environ["_"]
    if (mark := os.environ.pop(hook.NO_LAUNCH_YET, None)) and is_launch:
        with suppress(OSError):  # an earlier launch has removed it
            os.remove(mark)


def start(spec: JobSpec, given: argparse.Namespace, on_finish: "OnFinish | None" = None) -> int:
    """Run the job, or with --dry-run show it. Returns the exit code."""
    fork_if_first()
    show = None
    if given.dry_run:
        from muster.cli import dry_run

        show = partial(dry_run.show, as_json=given.json)
    if spec.ray.driver:
        from muster.ray_program.program import run_driver

        return run_driver(spec, run, show)
    return show(spec) if show else run(spec, on_finish or (lambda outcome: outcome))


def start_once(spec: JobSpec, given: argparse.Namespace, on_finish: "OnFinish | None" = None) -> int:
    """As one process that is told of no rank, like plain Python; on this host, unless another was named."""
    from muster.schedulers import mpi

    if mpi.launcher(os.environ) and not given.dry_run:  # only the task itself can use its place among mpirun's
        become(spec.program.python_command, {**os.environ, **spec.environment.env})
    backend = spec.resources.backend if spec.names_other_nodes else "local"
    resources = replace(spec.resources, backend=backend, nnodes=ONE_NODE, nproc_per_node=1)
    return start(replace(spec, dialect=PLAIN, resources=resources), given, on_finish)


def become(command: Sequence[str], environ: Mapping[str, str] = os.environ) -> NoReturn:
    try:
        os.execvpe(command[0], list(command), environ)
    except OSError as error:
        raise MusterError(f"cannot run {command[0]}: {error.strerror}. Install it again.", code=126) from None


def run(spec: JobSpec, on_finish: "OnFinish" = lambda outcome: outcome, stdout: int = 1) -> int:
    from muster.session.resolve import resolve
    from muster.session.run import run_job

    launch = resolve(spec, os.environ)
    if spec.environment.wrapper and not launch.driven and WRAPPED not in os.environ:
        _enter_wrapper(spec)
    return run_job(launch, stdout, on_finish).outcome.code


def _enter_wrapper(spec: JobSpec) -> None:
    """Type the same command again, inside the wrapper."""
    command = [*spec.environment.wrapper, *muster_command(spec.program.python), *sys.argv[1:]]
    try:
        os.execvpe(command[0], command, {**os.environ, WRAPPED: "1"})
    except OSError as error:
        raise MusterError(f"cannot run the wrapper {command[0]}: {error.strerror}. Check the profile.") from None
