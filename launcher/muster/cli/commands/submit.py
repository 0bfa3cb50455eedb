"""`muster submit`: has Slurm or Ray run `muster run` later, with the same options."""

import json
import os
import shutil
import sys
import time
from dataclasses import replace

from muster.agent.node_setup import check_script
from muster.backends.queue import Queue
from muster.backends.slurm import sbatch_options
from muster.cli.commands import run
from muster.cli.start import leave_exec, muster_command
from muster.errors import MusterError, say
from muster.frozen.command import ForQueue
from muster.job import sweep
from muster.job.spec import JobSpec
from muster.records.recorder import record_submission

# These have done their work when the job is queued. The values of --env go by another way.
_USED_UP = ("--backend", "--wait", "--dry-run", "--json", "--env")


def main(argv: list[str]) -> int:
    parser = run.make_parser(
        "submit",
        "Queue a job on Slurm or Ray, and print its id. Options that muster does not know go to sbatch.",
        "muster submit --backend slurm --nnodes 4 --time 2:00:00 --gpus-per-node 8 train.py",
    )
    parser.add_argument("--wait", action="store_true", help="follow the output, and exit with the job's code")
    groups, command = parser.group(argv, sbatch_options.takes_value)
    ours = [group for group in groups if parser.action(group[0].partition("=")[0])]
    foreign = [group for group in groups if group not in ours]
    given = parser.parse_args([word for group in ours for word in group])
    leave_exec()
    spec = run.make_spec(given, command)
    if spec.runs.watch:
        raise MusterError("--watch is for a job that you sit at. Use it with `muster run`, in salloc if need be.")
    moves = (
        spec.environment.setup
        or spec.environment.wrapper
        or any(word.startswith(("-D", "--chdir")) for word in [*argv, *spec.launcher.sbatch])
    )
    if spec.program.kind == "script" and not (moves or os.path.isabs(command[0])):
        check_script(spec.program, os.environ)  # now, and not after hours in the queue
    queue: Queue
    code = None
    names_ray = spec.ray.address or os.environ.get("RAY_ADDRESS", "").startswith("http")
    if spec.resources.backend == "ray" or (spec.resources.backend == "auto" and names_ray):
        from muster.backends.ray.queue import RayQueue

        if foreign:
            if foreign[0][0].startswith(("--runtime-env", "--working-dir")):
                raise MusterError(f"that is Ray's option. Type `ray job submit {foreign[0][0]} ... -- muster run ...`.")
            parser.error(f"unrecognized arguments: {foreign[0][0]}")
        queue = RayQueue(spec, _without(ours, *_USED_UP, "--ray-address"))
    elif spec.resources.backend == "slurm" or (spec.resources.backend == "auto" and shutil.which("sbatch")):
        from muster.backends.slurm.queue import SlurmQueue

        launcher = replace(spec.launcher, sbatch=[*spec.launcher.sbatch, *_without(foreign)])
        if not given.dry_run:
            code = ForQueue(spec, sbatch_options.value_of(["-D", "--chdir"], launcher.sbatch), os.environ)
        muster = [*(code.prefix if code else []), *muster_command()]
        queue = SlurmQueue(replace(spec, launcher=launcher), muster, _without(ours, *_USED_UP))
    else:
        raise MusterError("jobs are submitted to Slurm or to Ray. Give --backend slurm, or --ray-address.")
    if given.dry_run:
        print(json.dumps(queue.plan) if given.json else queue.by_hand)
        return 0
    submitted_at = time.time()
    jobs = queue.submit()
    for index, job in enumerate(jobs):
        of_job = sweep.run_of(spec, index) if len(jobs) > 1 else spec
        record_submission(of_job, queue.ticket(job), submitted_at, code.frozen if code else None)
    if code:
        code.submitted(jobs)
    as_json = json.dumps({"id": jobs[0] if jobs else ""} | ({"ids": jobs} if len(jobs) > 1 else {}))
    if not (given.wait and jobs):
        print(as_json if given.json else "\n".join(jobs))
        return 0
    # Now stdout belongs to the job.
    print(as_json if given.json else f"muster: submitted {queue.name} job {', '.join(jobs)}", file=sys.stderr)
    return _follow(queue, jobs, spec)


def _follow(queue: Queue, jobs: list[str], spec: JobSpec) -> int:
    codes: dict[str, int] = {}
    for at, job in enumerate(jobs):
        try:
            codes |= queue.follow(job)
        except KeyboardInterrupt:
            going_on = (f"job {each} goes on; `{queue.how_to_stop(each)}` ends it." for each in jobs[at:])
            raise MusterError("\n".join(going_on), code=130) from None
    if spec.runs.each:
        from muster.frontend.sweep import result_of, table_of

        names = jobs if codes.keys() == set(jobs) else [f"{jobs[0]}_{index}" for index in range(sweep.count(spec))]
        say(table_of(spec, [[name, result_of(codes.get(name, 0), was_stopped=name not in codes)] for name in names]))
    return next(filter(None, codes.values()), 0)


def _without(groups: list[list[str]], *flags: str) -> list[str]:
    return [word for group in groups if group[0].partition("=")[0] not in flags for word in group]
