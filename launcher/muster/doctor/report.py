"""Folds the nodes' findings, so that each is said once with its hosts."""

from collections.abc import Mapping
from typing import Any

from muster.extensions.checks import Finding
from muster.words import counted, fold


def summarize(nodes: Mapping[str, list[Finding]]) -> dict[str, Any]:
    checks: dict[str, dict[Finding, list[str]]] = {}
    for host, findings in sorted(nodes.items()):
        for finding in findings:
            checks.setdefault(finding.check, {}).setdefault(finding, []).append(host)
    folded = [
        {**finding._asdict(), "hosts": hosts}
        for groups in checks.values()
        for finding, hosts in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    return {
        "ok": all(finding["level"] != "fault" for finding in folded),
        "hosts": sorted(nodes),
        "findings": folded,
        "differences": [check for check, groups in checks.items() if len(groups) > 1],
    }


def render(summary: Mapping[str, Any]) -> str:
    lines = []
    for finding in summary["findings"]:
        level = "FAULT" if finding["level"] == "fault" else finding["level"]
        where = f"{fold(finding['hosts'])}: " if finding["hosts"] != summary["hosts"] else ""
        lines.append(f"{level:<8}{finding['check']:<12}{where}{finding['text']}")
        if finding["cure"]:
            lines.append(f"{'':<20}cure: {finding['cure']}")
    lines.append("")
    if summary["differences"]:
        lines.append(f"The nodes differ in: {', '.join(summary['differences'])}.")
    levels = [finding["level"] for finding in summary["findings"]]
    counts = (counted(levels.count(level), level) for level in ("fault", "warning"))
    return "\n".join([*lines, f"{fold(summary['hosts'])}: {', '.join(counts)}."])
