"""`muster show`."""

import json
import shlex
from typing import Any

from muster.cli.commands.ps import duration, moment
from muster.cli.parser import Parser
from muster.records import store as records
from muster.words import fold, fold_numbers, printable, size_text

# Later stages are drawn over earlier ones, since they overlap.
_MARKS = {"connect": "c", "join": "j", "import": "i", "build": "b", "run": "="}
_WIDTH = 50
_MAX_ROWS = 32


def main(argv: list[str]) -> int:
    parser = Parser("show", "Show a job's plan, where its time went, and why it ended.", "muster show train")
    parser.add_job_argument()
    parser.add_argument("--json", action="store_true", help="print as JSON, with every node and rank")
    given = parser.parse_args(argv)
    record = records.find(given.job)
    job = record.summary() | {"attempts": record.attempts()}
    print(json.dumps(job, indent=2) if given.json else "\n".join(map(printable, _describe(job))))
    return 0


def _describe(job: dict[str, Any]) -> list[str]:
    attempts = job["attempts"]
    lines = [
        f"job      {job['id']} ({job['name']})",
        f"state    {job['state']}" + (f", exit code {job['code']}" if "code" in job else ""),
        f"command  {shlex.join(job['command'])}",
        f"folder   {job['cwd']}",
        f"started  {moment(job['started'])} on {job['host']}, backend {job['backend']}; ran {duration(job['seconds'])}",
    ]
    if attempts:
        last = attempts[-1]
        hosts = fold(node["host"] for node in last["nodes"])
        lines += [f"plan     {job['ranks']} ranks on {hosts}; master {last['master']}", ""]
        lines += _bars(attempts[0]["nodes"], attempts[0]["started"] - job["started"])
        lines += _usage(last.get("usage", []))
    for attempt in attempts[:-1]:
        lines += ["", *f"attempt {attempt['number']}: {attempt.get('cause', '')}".split("\n")]
    return lines + (["", *f"cause: {job['cause']}".split("\n")] if job.get("cause") else [])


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
