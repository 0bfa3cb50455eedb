"""`muster clean`."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace

from muster.agent import preload_denylist
from muster.agent.strays import end_strays
from muster.caches import store
from muster.cli import options, settings
from muster.cli.on_every_node import ask_every_node
from muster.cli.parser import Parser
from muster.errors import MusterError
from muster.extensions import cache
from muster.frozen import prune as frozen_code
from muster.job.hosts import Host, merge
from muster.job.spec import JobSpec
from muster.records import store as records
from muster.words import beneath, printable, size_text


def main(argv: list[str]) -> int:
    parser = Parser(
        "clean",
        "End what dead jobs left running, remove stale Ray placement groups, and prune caches, records and code.",
        "muster clean --dry-run",
    )
    parser.add_argument("job", nargs="?", metavar="JOB", help="only end what this job left, on all its hosts")
    parser.add_argument("--all", action="store_true", help="remove every cache and record that is not in use")
    parser.add_argument("--dry-run", action="store_true", help="say what would be done")
    parser.add_argument("--json", action="store_true", help="print as JSON")
    options.add_placement(parser, taken=["nproc-per-node"])
    options.add(parser, "Ray's placement groups", [options.OPTIONS[name] for name in ("name", "clean-group")])
    given = parser.parse_args(argv)
    said, dry_run = settings.read(given), given.dry_run
    spec, name = settings.make_spec(said, ["clean"]), said.values.get("name")

    removed: dict[str, list[str]] = {}
    failed: list[str] = []
    kept: list[cache.Entry] = []
    if given.job:
        removed["processes"], survivors = _end_job(given.job, spec, dry_run)
    else:
        ended = {record.id for record in records.all_records() if record.state() != "running"}
        removed["processes"], survivors = end_strays(ended, dry_run)
        if spec.resources.backend == "ray" or spec.ray.address or spec.ray.clean_groups or name:
            from muster.backends.ray import groups

            removed["groups"] = groups.clean(spec.ray, name, dry_run)
        builds = cache.prune(given.all, dry_run)
        pruned: dict[str, Mapping[str, str | None]] = {
            "builds": {_describe(entry): error for entry, error in builds.items()},
            "caches": store.prune(given.all, dry_run),
            "records": {
                f"the record of job {os.path.basename(folder)}": error
                for folder, error in records.prune(given.all, dry_run).items()
            },
            "code": frozen_code.prune(dry_run),
            "denylists": {
                f"the list of imports not to preload in {path}": error
                for path, error in preload_denylist.forget_all(dry_run).items()
            },
        }
        for kind, errors in pruned.items():
            removed[kind] = [what for what, error in errors.items() if not error]
            failed += [f"{what}: {error}" for what, error in errors.items() if error]
        kept = [entry for entry in cache.entries() if entry.name and entry not in builds]
    failed += [f"{each}: it outlasts SIGKILL" for each in survivors]

    if given.json:
        print(
            json.dumps({"dry_run": dry_run, "removed": removed, "failed": failed, "kept": [*map(vars, kept)]}, indent=2)
        )
    else:
        verb = "would remove" if dry_run else "removed"
        lines = [f"{verb} {what}" for kind in removed.values() for what in kind]
        if not (lines or failed):
            lines.append("nothing to remove")
        for line in [*lines, *(f"kept {_describe(entry)}" for entry in kept)]:
            print(printable(line))
    if failed:
        raise MusterError(f"cannot remove:{beneath(map(printable, failed))}", code=1)
    return 0


def _describe(entry: cache.Entry) -> str:
    return f"the build of {entry.name or 'nothing'} ({size_text(entry.size)}) in {entry.path}"


def _end_job(wanted: str, spec: JobSpec, dry_run: bool) -> tuple[list[str], list[str]]:
    """The processes that were ended, and those that could not be."""
    record = records.find(wanted)
    if record.state() == "running":
        raise MusterError(f"job {record.id} is still running. End it with `muster stop {record.id}`.", code=1)
    ended, survivors = end_strays({record.id}, dry_run)
    if not spec.resources.hosts and record.job["backend"] in ("ssh", "pdsh", "mpi"):
        hosts = merge(Host(name, user=user) for user, name in record.job["hosts"])
        spec = replace(spec, resources=replace(spec.resources, hosts=hosts))
    if spec.resources.hosts or spec.resources.names_a_backend:
        code, answers = ask_every_node(spec, "muster.agent.strays", record.id, json.dumps(dry_run), quiet=True)
        if code:
            raise MusterError("not every host could be searched. Name those that can with --hosts.", code)
        ended += [line for answer in answers for line in answer["ended"]]
        survivors += [line for answer in answers for line in answer["survivors"]]
    return list(dict.fromkeys(ended)), list(dict.fromkeys(survivors))
