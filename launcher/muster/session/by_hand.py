"""The rendezvous of a joined job whose nodes the user starts one by one."""

from collections.abc import Mapping
from dataclasses import replace

from muster.errors import MusterError
from muster.job.launch import Launch, Rendezvous
from muster.job.spec import NodeRange
from muster.system import address

JOIN_TIMEOUT = 600.0


def resolve(launch: Launch, environ: Mapping[str, str]) -> Launch:
    spec, asked = launch.spec, launch.spec.rendezvous
    count = len(spec.resources.hosts) or 1
    rendezvous = Rendezvous(
        # Like torch's own store, the default key stops mix-ups but not attackers.
        key=environ.get("MUSTER_TOKEN") or asked.rdzv_id or "none",
        nnodes=spec.resources.nnodes or NodeRange(count, count),
        by_hand=True,
        master_port=asked.master_port,
        join_timeout=asked.join_timeout or JOIN_TIMEOUT,
    )
    launch = replace(launch, backend="joined")
    return (
        _at_endpoint(launch, rendezvous, *asked.rdzv_endpoint) if asked.rdzv_endpoint else _in_order(launch, rendezvous)
    )


def _at_endpoint(launch: Launch, rendezvous: Rendezvous, host: str, port: int) -> Launch:
    is_host, nnodes = launch.spec.rendezvous.is_host, rendezvous.nnodes
    if nnodes.max == 1:
        is_elsewhere = not (is_host or address.is_loopback(host) or address.is_this_host(host))
        if is_elsewhere and address.resolve(host):  # it would train alone, and seem part of a job
            raise MusterError(
                f"the endpoint {host} is another host, but --nnodes is 1. Give every node the same --nnodes."
            )
        return launch
    if not port:
        if nnodes.min > 1:
            raise MusterError("port 0 is for one node only: no other could know it. Give the endpoint a port.")
        return launch
    if nnodes.min == 1 and address.is_loopback(host):  # with nobody to wait for, nothing else would say so
        launch = launch.with_warning(f"{host} is a loopback address, so no node on another host can join")
    return replace(
        launch, rendezvous=replace(rendezvous, node_rank=None, is_host=is_host, addresses=[host], ports=[port])
    )


def _in_order(launch: Launch, rendezvous: Rendezvous) -> Launch:
    spec, asked = launch.spec, launch.spec.rendezvous
    node_rank = asked.node_rank or 0
    if node_rank >= rendezvous.nnodes.max:
        raise MusterError(
            f"--node-rank is {node_rank}, but --nnodes is {rendezvous.nnodes.max}. "
            "Count node ranks from 0, and give every node the same --nnodes."
        )
    if rendezvous.nnodes.max == 1:
        return launch
    first_host = spec.resources.hosts[0].name if spec.resources.hosts else None
    if not (host := asked.master_addr or first_host or spec.dialect.master_addr):
        raise MusterError("with --node-rank, the nodes need node 0's name or address. Give --master-addr.")
    port = asked.master_port or spec.dialect.master_port
    rendezvous = replace(
        rendezvous,
        node_rank=node_rank,
        is_host=node_rank == 0,
        addresses=[host],
        ports=[port] if port else address.ports_for(rendezvous.key),
        master_port=port,
    )
    return replace(launch, rendezvous=rendezvous)
