"""`muster show`."""

import itertools
import json
import shlex
import time
from collections.abc import Iterator
from typing import Any

from muster.cli.commands.ps import duration, moment
from muster.cli.parser import Parser
from muster.records import runs
from muster.words import counted, fold, fold_numbers, indent, printable, size_text

# Later stages are drawn over earlier ones, since they overlap.
_MARKS = {"connect": "c", "join": "j", "import": "i", "build": "b", "run": "="}
_WIDTH = 50
_MAX_ROWS = 32
_OF_A_START = ("id", "host", "started", "code", "reason", "cause")
_NO_START = (
    "muster has kept no record of a start here. The job was cancelled or failed early, or its nodes do not share this "
    "folder. Its scheduler knows more."
)


def main(argv: list[str]) -> int:
    parser = Parser(
        "show", "Show a job's plan, each attempt, why it ended, and the time that it lost.", "muster show train"
    )
    parser.add_job_argument()
    parser.add_argument("--json", action="store_true", help="print as JSON, with every node and rank")
    given = parser.parse_args(argv)
    run = runs.find(given.job)
    starts = [
        {name: shown.get(name) for name in _OF_A_START} | {"until": record.until(), "requeue": record.requeue()}
        for record in run.starts
        for shown in [record.summary()]
    ]
    job = run.summary() | {"starts": starts, "attempts": run.attempts(), "time_lost": run.time_lost()}
    print(json.dumps(job, indent=2) if given.json else "\n".join(map(printable, _describe(job))))
    return 0


def _describe(job: dict[str, Any]) -> list[str]:
    attempts, starts = job["attempts"], job["starts"]
    state = [job["state"]]
    state += [f"exit code {job['code']}"] if "code" in job else []
    state += [f"step {job['step']}"] if job["step"] is not None else []
    lines = [
        f"job      {job['id']} ({job['name']})"
        + (f", queue id {job['scheduler_job']}" if job["scheduler_job"] else ""),
        f"state    {', '.join(state)}",
        f"command  {shlex.join(job['command'])}",
        f"folder   {job['cwd']}",
    ]
    if frozen := job.get("frozen"):
        commit = frozen["commit"] and f"commit {frozen['commit'][:12]}, {'dirty' if frozen['dirty'] else 'clean'}; "
        lines.append(f"code     {commit or ''}frozen {moment(frozen['time'])} as {frozen['digest'][:12]}")
    if "submitted" in job:
        lines.append(f"queued   {moment(job['submitted'])}")
    if not starts:
        return [*lines, *([] if job["state"] in ("queued", "stopped") else ["", _NO_START])]
    ran = duration(job["seconds"])
    lines.append(f"started  {moment(job['started'])} on {starts[0]['host']}, backend {job['backend']}; ran {ran}")
    if attempts:
        first, last = attempts[0], attempts[-1]
        ranks, hosts = sum(len(node["ranks"]) for node in last["nodes"]), _hosts(last)
        began = next(start["started"] for start in starts if start["id"] == first["record"])
        lines += [f"plan     {ranks} ranks on {hosts}; master {last['master']}", ""]
        lines += _bars(first["nodes"], first["started"] - began)
        lines += _usage(last.get("usage", []))
    lines += ["", *"\n".join(_history(job)).split("\n")]
    if job.get("cause"):
        lines += ["", *f"cause: {job['cause']}".split("\n")]
    lost = job["time_lost"]
    parts = ", ".join(f"{duration(seconds)} to {what}" for what, seconds in lost.items())
    total = duration(job["seconds"] + lost["waiting"])
    return [*lines, "", f"time lost: {duration(sum(lost.values()))} of {total} ({parts})"]


def _history(job: dict[str, Any]) -> Iterator[str]:
    """Each attempt, and each requeue. The cause of the job's end is left for the last lines."""
    number = 0
    for start, following in itertools.zip_longest(job["starts"], job["starts"][1:]):
        is_final = not following and job["state"] != "queued"
        attempts = [each for each in job["attempts"] if each["record"] == start["id"]]
        for attempt in attempts:
            if attempt["number"] > number:
                yield f"({counted(attempt['number'] - number, 'attempt')} left out)"
            number = attempt["number"] + 1
            step = f", to step {attempt['step']}" if attempt.get("step") is not None else ""
            ran = duration(max(0, attempt.get("ended", start["until"]) - attempt["started"]))
            yield f"attempt {attempt['number']}: {moment(attempt['started'])} on {_hosts(attempt)}, for {ran}{step}"
            if attempt.get("cause") and not (
                is_final and attempt is attempts[-1] and attempt["cause"] == start["cause"]
            ):
                yield indent(attempt["cause"])
        if not attempts:
            yield f"no ranks: {moment(start['started'])} on {start['host']}"
        if is_final:
            break
        if start["cause"] is None:
            yield indent(f"muster on {start['host']} was killed, or lost with its node.")
        elif start["cause"] and not (attempts and attempts[-1].get("cause") == start["cause"]):
            yield indent(start["cause"])
        avoided = (start["requeue"] or {}).get("avoided")
        away = f", away from {fold(avoided)}" if avoided else ""
        waited = duration(max(0, (following["started"] if following else time.time()) - start["until"]))
        yield (f"requeued{away}; {'waited' if following else 'has waited'} {waited}")


def _hosts(attempt: dict[str, Any]) -> str:
    return fold(node["host"] for node in attempt["nodes"])


def _bars(nodes: list[dict[str, Any]], run_at: float) -> list[str]:
    """Where the time went until the ranks ran; of many nodes, the slowest."""

    def ready(node: dict[str, Any]) -> float:
        return float(max(end for _, end in node["spans"].values()))

    run_at = max(run_at, *map(ready, nodes))
    shown = nodes if len(nodes) <= _MAX_ROWS else sorted(nodes, key=ready, reverse=True)[:_MAX_ROWS]
    labels = [f"{node['host']} [{fold_numbers(node['ranks'])}]" for node in shown]
    legend = ", ".join(f"{mark} {stage}" for stage, mark in _MARKS.items())
    lines = [f"start-up, {run_at:.2f} s ({legend}, . waiting for others)"]
    for label, node in zip(labels, shown, strict=True):
        cells = ["."] * _WIDTH
        for stage in filter(node["spans"].__contains__, _MARKS):
            begin, end = (round(at / (run_at or 1) * _WIDTH) for at in node["spans"][stage])
            cells[begin:end] = _MARKS[stage] * (end - begin)
        times = " ".join(f"{stage} {end - begin:.2f}" for stage, (begin, end) in node["spans"].items())
        lines.append(f"  {label:<{max(map(len, labels))}}  {''.join(cells)}===  {times}")
    return lines


def _usage(usage: list[dict[str, Any]]) -> list[str]:
    if len(usage) > _MAX_ROWS:
        usage = sorted(usage, key=lambda rank: -rank["peak_bytes"])[:_MAX_ROWS]
    rows = [
        f"  {rank['rank']:>4}  {rank['code']:>4}  {rank['cpu_seconds']:>9.2f}  {size_text(rank['peak_bytes']):>11}"
        for rank in usage
    ]
    return ["", "  rank  code    CPU (s)  peak memory", *rows] if rows else []
