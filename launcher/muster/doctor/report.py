"""Folds the nodes' findings, so that each is said once with its hosts."""

from collections.abc import Mapping
from typing import Any

from muster.extensions.checks import Finding
from muster.words import counted, fold

_SLOW = 0.75  # of the best node's bandwidth


def summarize(nodes: Mapping[str, list[Finding]]) -> dict[str, Any]:
    checks: dict[str, dict[Finding, list[str]]] = {}
    for host, findings in sorted(_with_bandwidths(nodes).items()):
        for finding in findings:
            checks.setdefault(finding.check, {}).setdefault(finding, []).append(host)
    folded = [
        {"check": finding.check, "level": finding.level, "text": finding.text, "cure": finding.cure, "hosts": hosts}
        for groups in checks.values()
        for finding, hosts in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    return {
        "ok": all(finding["level"] != "fault" for finding in folded),
        "hosts": sorted(nodes),
        "findings": folded,
        "differences": [check for check, groups in checks.items() if len(groups) > 1],
    }


def _with_bandwidths(nodes: Mapping[str, list[Finding]]) -> dict[str, list[Finding]]:
    """No two nodes measure the same. So each says the range of its kind: the fast nodes, or those well behind."""
    measured = [finding for findings in nodes.values() for finding in findings if finding.bandwidth]
    best = max((finding.bandwidth for finding in measured), default=0)
    kinds: dict[tuple[str, bool], list[Finding]] = {}
    for finding in measured:
        kinds.setdefault((finding.text, finding.bandwidth < best * _SLOW), []).append(finding)
    worded: dict[Finding, Finding] = {}
    for (text, _), kind in kinds.items():
        speeds = [finding.bandwidth for finding in kind]
        ends = dict.fromkeys(f"{speed:.{0 if speed >= 10 else 2}f}" for speed in (min(speeds), max(speeds)))
        worded |= dict.fromkeys(kind, kind[0]._replace(text=f"{text} at {' to '.join(ends)} GB/s", bandwidth=0))
    return {host: [worded.get(finding, finding) for finding in findings] for host, findings in nodes.items()}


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
