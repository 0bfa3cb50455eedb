"""Makes the JobSpec out of all that the user has said."""

import argparse
import os
from typing import Any

from muster.cli import options, profile
from muster.errors import MusterError
from muster.job.spec import JobSpec


def make_spec(given: argparse.Namespace, command: list[str], **fields: Any) -> JobSpec:
    """The profile, then `fields` of the JobSpec, then the options; each wins over the one before."""
    typed = options.typed(given)
    if "hosts" in typed and "hostfile" in typed:
        raise MusterError("--hosts and --hostfile both name the hosts. Give one of them.")
    spec = JobSpec(command)
    profile.apply(typed.pop("profile", None), spec)
    for field, value in fields.items():
        setattr(spec, field, value)
    for name, value in typed.items():
        options.assign(spec, name, value, "the command line")
    if os.sep in spec.python:
        spec.python = os.path.abspath(os.path.expanduser(spec.python))
    spec.name = spec.name or os.path.basename(command[0].rstrip("/")).removesuffix(".py")
    return spec
