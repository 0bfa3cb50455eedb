"""Removes stale named placement groups: those whose creator's job has ended."""

import shlex
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from muster.backends.ray import address, tables
from muster.backends.ray.connection import NAMESPACE, connected
from muster.errors import MusterError, say
from muster.job.spec import JobSpec, RayOptions
from muster.words import beneath

_TIMEOUT = 75  # the job of a driver that is cut off reads as running for 62 s
_POLL = 0.2


def clean(options: RayOptions, name: str | None, dry_run: bool) -> list[str]:
    """For `muster clean`. Without a name, every stale group of muster's own goes."""
    with connected(address.find(options)):
        stale, held = _survey(options, lambda own: own == name or not (name or options.clean_groups))
        for group, job in held:
            say(f"keeping {_held(group, job)}")
        if others := leftovers(but=stale):
            say(others)
        if not dry_run:
            remove([group.placement_group_id for group in stale])
    return [_stale(group) for group in stale]


def sweep(options: RayOptions, name: str | None, tell: Callable[[str], None]) -> list[tuple[Any, Any]]:
    """Remove the stale groups. Returns the others that match, each with its job."""
    stale, held = _survey(options, lambda own: own == name)
    remove([group.placement_group_id for group in stale])
    for group in stale:
        tell(f"removed {_stale(group)}")
    return held


def free_names(spec: JobSpec, name: str | None, tell: Callable[[str], None]) -> None:
    """Return when the name of muster's own group, and those under --clean-group, are free."""
    options, timeout = spec.ray, spec.rendezvous.join_timeout or _TIMEOUT
    deadline, told = time.monotonic() + timeout, set()
    while (held := sweep(options, name, tell)) and time.monotonic() < deadline:
        for group, job in held:
            if job.job_id not in told:
                told.add(job.job_id)
                tell(f"waiting up to {timeout:g} s for {_held(group, job)}")
        time.sleep(_POLL)
    for group, job in held:
        is_ours = (group.ray_namespace, group.name) == (NAMESPACE, name)
        if is_ours or group.name in options.clean_groups:
            way_out = "give this one another --name" if is_ours else "wait for its end"
            raise MusterError(
                f"gave up after {timeout:g} s on {_held(group, job)}. Stop that job, or {way_out}.", code=1
            )
        tell(f"keeping {_held(group, job)}")  # a pattern matches it, but its name may not be needed


def remove_those_of(jobs: list[Any], globs: Sequence[str]) -> None:
    """When a program has ended, its own detached groups are stale, whatever their namespace."""
    ids = {job.job_id for job in jobs}
    remove(
        [row.placement_group_id for row in tables.groups() if row.creator_job_id in ids and matches(row.name, globs)]
    )


def leftovers(but: list[Any] | None = None) -> str:
    """Names the groups of ended jobs that are still there, in any namespace, and how to remove them."""
    named = [group for group in tables.groups() if group.name and group not in (but or ())]
    live = {key for key, job in tables.jobs().items() if not job.is_dead}
    if not (stale := [group for group in named if group.creator_job_id not in live]):
        return ""
    command = shlex.join(["muster", "clean", "--ray-namespace", "*", "--clean-group", stale[0].name])
    listed = beneath(map(_title, stale[:5]))
    if len(stale) > 5:
        listed += beneath([f"and {len(stale) - 5} more"])
    return f"Ray jobs that have ended still hold:{listed}\nIf nothing uses them, remove them as in `{command}`."


def remove(ids: list[bytes]) -> None:
    """The name is free when Ray has answered, though the resources come back later."""
    import ray
    from ray.util.placement_group import PlacementGroup

    for each in ids:
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(each)))


def matches(name: str, globs: Sequence[str]) -> bool:
    return bool(name) and any(name == glob or fnmatchcase(name, glob) for glob in globs)


def _survey(options: RayOptions, is_meant: Callable[[str], bool]) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """The groups in question: the stale ones, and the others with their jobs."""
    found = [
        group
        for group in tables.groups()
        if (group.ray_namespace == NAMESPACE and group.name and is_meant(group.name))
        or (
            matches(group.ray_namespace, [options.namespace or NAMESPACE]) and matches(group.name, options.clean_groups)
        )
    ]
    # Read after the groups, so that a job is missing only if it ended so long ago that Ray forgot it.
    live = {key: job for key, job in tables.jobs().items() if not job.is_dead} if found else {}
    return (
        [group for group in found if group.creator_job_id not in live],
        [(group, live[group.creator_job_id]) for group in found if group.creator_job_id in live],
    )


def _stale(group: Any) -> str:
    return f"{_title(group)}, left by the ended Ray job {group.creator_job_id.hex()}"


def _held(group: Any, job: Any) -> str:
    driver = f"pid {job.driver_pid} on {job.driver_address.ip_address}"
    submission = job.config.metadata.get("job_submission_id")
    return f"{_title(group)}, held by the running Ray job {submission or job.job_id.hex()} ({driver})"


def _title(group: Any) -> str:
    return f"the placement group {group.name!r} in namespace {group.ray_namespace!r}"
