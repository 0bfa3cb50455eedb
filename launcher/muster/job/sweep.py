"""--each: one run of the job for each combination of some values."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from muster.errors import MusterError
from muster.job.spec import JobSpec

MAX_RUNS = 10_000
INDEX = "MUSTER_EACH"  # has a queued job do only that one of the runs


def check(spec: JobSpec) -> None:
    names = [name for name, _ in spec.runs.each]
    for name in names:
        if names.count(name) > 1:
            raise MusterError(f"--each has {name} twice. Give all its values at once, with commas between them.")
        if not any(_placeholder([name]).search(argument) for argument in spec.program.command[1:]):
            raise MusterError(f"--each has {name}, but no argument uses it. Write {{{name}}} after the script.")
    if count(spec) > MAX_RUNS:
        raise MusterError(f"--each makes {count(spec)} runs, which is past the limit of {MAX_RUNS}. Give fewer values.")


def count(spec: JobSpec) -> int:
    return math.prod(len(values) for _, values in spec.runs.each)


def values_of(spec: JobSpec, index: int) -> dict[str, str]:
    """The last name changes fastest, as in nested loops."""
    chosen = {}
    for name, values in reversed(spec.runs.each):
        index, at = divmod(index, len(values))
        chosen[name] = values[at]
    return dict(reversed(chosen.items()))


def run_of(spec: JobSpec, index: int) -> JobSpec:
    """That run, as a job of its own."""
    values, (target, *arguments) = values_of(spec, index), spec.program.command
    filled = [_placeholder(list(values)).sub(lambda found: values[found[1]], argument) for argument in arguments]
    rdzv_id = spec.rendezvous.rdzv_id
    return replace(
        spec,
        program=replace(spec.program, command=[target, *filled]),
        name=_named(spec.name, values),
        rendezvous=replace(spec.rendezvous, rdzv_id=rdzv_id and _named(rdzv_id, values)),
        runs=replace(spec.runs, each=()),
    )


def _named(name: str, values: Mapping[str, str]) -> str:
    return ",".join([name, *map("=".join, values.items())])


def _placeholder(names: list[str]) -> re.Pattern[str]:
    """`${name}` is Hydra's, or a shell's."""
    return re.compile(r"(?<!\$)\{(" + "|".join(map(re.escape, names)) + r")\}")
