"""Where every command that starts a job ends up."""

import argparse
import os
import sys
from functools import partial
from typing import TYPE_CHECKING

from muster.errors import MusterError
from muster.job.environment import WRAPPED
from muster.job.spec import JobSpec
from muster.system.bootstrap import python_calling
from muster.system.init import fork_if_first

if TYPE_CHECKING:
    from muster.session.run import OnFinish


def muster_command(python: str = sys.executable) -> list[str]:
    """Shims and queued jobs hold this, so `muster.cli.main` keeps its name."""
    return python_calling(python, "muster.cli")


def start(spec: JobSpec, given: argparse.Namespace) -> int:
    """Run the job, or with --dry-run show it. Returns the exit code."""
    fork_if_first()
    show = None
    if given.dry_run:
        from muster.cli import dry_run

        show = partial(dry_run.show, as_json=given.json)
    if spec.ray.driver:
        from muster.ray_program.program import run_driver

        return run_driver(spec, run, show)
    return show(spec) if show else run(spec)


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
