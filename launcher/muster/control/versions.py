"""Says when the nodes of a job differ in torch's version. The job may well run, or fail in a way that hides why."""

from collections.abc import Iterable

from muster.words import fold


def differences(nodes: Iterable[tuple[str, str]]) -> str | None:
    """`nodes` holds each host with its version, or with nothing where that is not known."""
    hosts: dict[str, list[str]] = {}
    for host, version in nodes:
        if version:
            hosts.setdefault(version, []).append(host)
    if len(hosts) < 2:
        return None
    versions = "; ".join(f"{version} on {fold(names)}" for version, names in hosts.items())
    return f"the nodes differ in torch's version: {versions}. Install the same on all."
