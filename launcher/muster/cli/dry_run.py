"""`--dry-run`: the plan, as far as it can be known from here, and each command."""

import json
import os
import shlex
from typing import Any

from muster.agent.node_setup import prepare_node
from muster.agent.scan_ahead import scan_ahead
from muster.errors import MusterError
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.session.resolve import Way, choose
from muster.words import numbered


def show(spec: JobSpec, as_json: bool) -> int:
    way = choose(spec)
    launch = way.make_launch(spec)
    plan: dict[str, Any] = {
        "backend": way.name,
        "reason": way.reason,
        "command": spec.python_command,
        "cwd": spec.cwd,
        "nodes": _nodes(launch, way),
        "commands": way.backend.describe() if way.backend else [],
        "variables": sorted({*launch.environ, *spec.env, *spec.env_templates}),  # their values may be secret
        "setup": spec.setup,
        "sources": spec.sources,
        **_warm_start(spec),
    }
    print(json.dumps(plan, indent=2) if as_json else _text(plan))
    return 0


def _nodes(launch: Launch, way: Way) -> list[dict[str, Any]]:
    spec, rendezvous = launch.spec, launch.rendezvous
    if way.backend:
        counts = [(host.name, spec.slots_on(host)) for host in spec.hosts]
    elif spec.setup or spec.wrapper:  # a dry run must not run those
        counts = [(os.uname().nodename, spec.slots_on(None))]
    else:
        counts = [(os.uname().nodename, prepare_node(launch).slots)]
    nodes, first = [], 0 if way.backend or rendezvous.size[1] == 1 else None
    for host, slots in counts:
        ranks = None if first is None or slots is None else list(range(first, first + slots))
        nodes.append({"host": host, "slots": slots, "ranks": ranks})
        first = ranks[-1] + 1 if ranks else None
    return nodes


def _warm_start(spec: JobSpec) -> dict[str, list[str]]:
    if spec.kind == "program" or spec.cold or spec.bind:
        why = "bound ranks start cold" if spec.bind else "--cold, MPI tasks and --ray-driver preload nothing"
        why = "it is not Python" if spec.kind == "program" else why
        return {"preload": [], "not_preloaded": [why]}
    try:
        scan = scan_ahead(spec)
    except MusterError as error:
        return {"preload": [], "not_preloaded": [str(error)]}
    return {"preload": scan.preloads, "not_preloaded": scan.notes or ["it imports nothing else that is listed as safe"]}


def _text(plan: dict[str, Any]) -> str:
    def share(node: dict[str, Any]) -> str:
        if node["ranks"]:
            return numbered("rank", node["ranks"])
        return f"{node['slots']} ranks" if node["slots"] else "ranks are counted there"

    rows = {
        "backend": [plan["backend"] + f" ({plan['reason']})" * bool(plan["reason"])],
        "each rank": [shlex.join(plan["command"]), f"in {plan['cwd']}"],
        "nodes": [f"{node['host']}: {share(node)}" for node in plan["nodes"]],
        "preload": [", ".join(plan["preload"]) or "nothing"],
        "not more": plan["not_preloaded"],
        "variables": [" ".join(plan["variables"])] * bool(plan["variables"]),
        "set-up": plan["setup"],
        "settings": [f"{name}: from {source}" for name, source in plan["sources"].items()],
        "commands": plan["commands"],
    }
    lines = (f"{title * (not at):<11}{line}" for title, lines in rows.items() for at, line in enumerate(lines))
    return "\n".join(lines).encode(errors="backslashreplace").decode()
