"""`muster clean`."""

import json
import os

from muster.agent.strays import end_strays
from muster.cli import options, settings
from muster.cli.on_every_node import ask_every_node
from muster.cli.parser import Parser
from muster.errors import MusterError
from muster.extensions import cache
from muster.job.hosts import Host
from muster.job.spec import JobSpec
from muster.records import store as records
from muster.words import size_text


def main(argv: list[str]) -> int:
    parser = Parser(
        "clean",
        "End what dead jobs left running, remove stale Ray placement groups, and prune builds and records.",
        "muster clean --dry-run",
    )
    parser.add_argument("job", nargs="?", metavar="JOB", help="only end what this job left, on all its hosts")
    parser.add_argument("--all", action="store_true", help="remove every build and record that is not in use")
    parser.add_argument("--dry-run", action="store_true", help="say what would be done")
    parser.add_argument("--json", action="store_true", help="print as JSON")
    options.add_placement(parser, taken=["nproc-per-node"])
    options.add(parser, "Ray's placement groups", [options.OPTIONS[name] for name in ("name", "clean-group")])
    given = parser.parse_args(argv)
    spec, dry_run = settings.make_spec(given, ["clean"]), given.dry_run

    removed: dict[str, list[str]] = {}
    kept: list[cache.Entry] = []
    if given.job:
        removed["processes"] = _end_job(given.job, spec, dry_run)
    else:
        ended = {record.id for record in records.all_records() if record.state() != "running"}
        removed["processes"] = end_strays(ended, dry_run)
        if spec.backend == "ray" or spec.ray.address or spec.ray.clean_groups or "name" in spec.sources:
            from muster.backends.ray import groups

            removed["groups"] = groups.clean(spec.ray, spec.name if "name" in spec.sources else None, dry_run)
        builds = cache.prune(given.all, dry_run)
        removed["builds"] = [_describe(entry) for entry in builds]
        removed["records"] = [f"the record of job {os.path.basename(f)}" for f in records.prune(given.all, dry_run)]
        kept = [entry for entry in cache.entries() if entry.name and entry not in builds]
    if given.json:
        print(json.dumps({"dry_run": dry_run, "removed": removed, "kept": list(map(vars, kept))}, indent=2))
        return 0
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {what}" for kind in removed.values() for what in kind] or ["nothing to remove"]
    print(*lines, *(f"kept {_describe(entry)}" for entry in kept), sep="\n")
    return 0


def _describe(entry: cache.Entry) -> str:
    return f"the build of {entry.name or 'nothing'} ({size_text(entry.size)}) in {entry.path}"


def _end_job(wanted: str, spec: JobSpec, dry_run: bool) -> list[str]:
    record = records.find(wanted)
    if record.state() == "running":
        raise MusterError(f"job {record.id} is still running. End it with `muster stop {record.id}`.", code=1)
    found = end_strays({record.id}, dry_run)
    if not spec.hosts and record.job["backend"] in ("ssh", "pdsh", "mpi"):
        spec.hosts = [Host(name, user=user) for user, name in record.job["hosts"]]
    if spec.hosts or spec.backend not in ("auto", "local"):
        spec.quiet = True
        code, answers = ask_every_node(spec, "muster.agent.strays", record.id, str(dry_run))
        if code:
            raise MusterError("not every host could be searched. Name those that can with --hosts.", code)
        found += [line for answer in answers for line in answer["strays"]]
    return list(dict.fromkeys(found))
