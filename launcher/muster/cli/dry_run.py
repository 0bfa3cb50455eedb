"""`--dry-run`: the plan, as far as it can be known from here, and each command."""

import json
import os
import shlex
from typing import Any

from muster import backends
from muster.agent.node_setup import prepare_node
from muster.agent.scan_ahead import scan_ahead
from muster.errors import MusterError, say
from muster.forkserver.startup import injected_tool
from muster.job import sweep
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.session.resolve import resolve
from muster.words import numbered


def show(spec: JobSpec, as_json: bool) -> int:
    launch = resolve(spec, os.environ)
    for warning in launch.warnings:
        say(warning)
    environment, travelling = (
        spec.environment,
        {**launch.driven.environ, **launch.driven.defaults} if launch.driven else {},
    )
    plan: dict[str, Any] = {
        "backend": launch.backend,
        "reason": launch.reason or "",
        "command": spec.program.python_command,
        "runs": [launch.for_run(index).spec.name for index in range(sweep.count(spec))] if spec.runs.each else [],
        "cwd": spec.program.cwd,
        "nodes": _nodes(launch),
        "commands": backends.named(launch.backend)(launch, os.environ).describe() if launch.driven else [],
        "variables": sorted({*travelling, *environment.env, *environment.env_templates}),  # the values may be secret
        "setup": environment.setup,
        "sources": spec.sources,
        **_warm_start(launch),
    }
    print(json.dumps(plan, indent=2) if as_json else _text(plan))
    return 0


def _nodes(launch: Launch) -> list[dict[str, Any]]:
    environment = launch.spec.environment
    if launch.driven:
        counts = [(host.name, launch.nproc_on(host)) for host in launch.hosts]
    elif environment.setup or environment.wrapper:  # a dry run must not run those
        counts = [(os.uname().nodename, launch.nproc_on(None))]
    else:
        counts = [(os.uname().nodename, prepare_node(launch).nproc_per_node)]
    nodes, first = [], 0 if launch.driven or launch.rendezvous.nnodes.max == 1 else None
    for host, slots in counts:
        ranks = None if first is None or slots is None else list(range(first, first + slots))
        nodes.append({"host": host, "slots": slots, "ranks": ranks})
        first = ranks[-1] + 1 if ranks else None
    for node in nodes[launch.rendezvous.nnodes.max - launch.rendezvous.spares :]:
        node |= {"ranks": [], "spare": True}
    return nodes


def _warm_start(launch: Launch) -> dict[str, list[str]]:
    spec = launch.spec
    if spec.program.kind == "program":
        return {"preload": [], "not_preloaded": ["it is not Python"]}
    if launch.cold:
        return {"preload": [], "not_preloaded": ["--cold, MPI tasks and --ray-driver preload nothing"]}
    if tool := injected_tool({**os.environ, **spec.environment.env}):
        return {"preload": [], "not_preloaded": [tool]}
    try:
        scan = scan_ahead(spec, os.environ)
    except MusterError as error:
        return {"preload": [], "not_preloaded": [str(error)]}
    return {"preload": scan.preloads, "not_preloaded": scan.notes or ["it imports nothing else that is listed as safe"]}


def _text(plan: dict[str, Any]) -> str:
    def share(node: dict[str, Any]) -> str:
        if node.get("spare"):
            return "a spare"
        if node["ranks"]:
            return numbered("rank", node["ranks"])
        return f"{node['slots']} ranks" if node["slots"] else "ranks are counted there"

    rows = {
        "backend": [f"{plan['backend']} ({plan['reason']})" if plan["reason"] else plan["backend"]],
        "each rank": [shlex.join(plan["command"]), f"in {plan['cwd']}"],
        "runs": plan["runs"],
        "nodes": [f"{node['host']}: {share(node)}" for node in plan["nodes"]],
        "preload": [", ".join(plan["preload"]) or "nothing"],
        "not more": plan["not_preloaded"],
        "variables": [" ".join(plan["variables"])] if plan["variables"] else [],
        "set-up": plan["setup"],
        "settings": [f"{name}: from {source}" for name, source in plan["sources"].items()],
        "commands": plan["commands"],
    }
    lines = (f"{'' if at else title:<11}{line}" for title, lines in rows.items() for at, line in enumerate(lines))
    return "\n".join(lines).encode(errors="backslashreplace").decode()
