"""The rendezvous of a joined job whose nodes the user, or a platform, starts one by one."""

from collections.abc import Mapping
from dataclasses import replace

from muster.errors import MusterError
from muster.job.launch import LONG_JOIN_TIMEOUT, Launch, Rendezvous
from muster.job.spec import ENDPOINT_PORT, NodeRange, RendezvousOptions
from muster.schedulers.platforms import Place
from muster.system import address


def resolve(launch: Launch, asked: RendezvousOptions, nnodes: NodeRange | None, environ: Mapping[str, str]) -> Launch:
    """`asked` and `nnodes` are the user's, with what a platform has added."""
    count, spares = len(launch.spec.resources.hosts) or 1, launch.spec.resources.spares
    if nnodes and launch.spec.resources.nnodes:  # a platform's count has the spares in it, and the user's has not
        nnodes = NodeRange(nnodes.min, nnodes.max + spares)
    rendezvous = Rendezvous(
        # Like torch's own store, the default key stops mix-ups but not attackers.
        key=environ.get("MUSTER_TOKEN") or asked.rdzv_id or "none",
        nnodes=nnodes or NodeRange(count, count),
        by_hand=True,
        master_port=asked.master_port,
        join_timeout=asked.join_timeout or LONG_JOIN_TIMEOUT,
    ).with_spares(spares)
    launch = replace(launch, backend="joined")
    return _at_endpoint(launch, asked, rendezvous) if asked.rdzv_endpoint else _in_order(launch, asked, rendezvous)


def on_platform(launch: Launch, name: str, place: Place, environ: Mapping[str, str]) -> Launch | None:
    """The platform starts each node as the user would by hand. None, if it is no job of several nodes."""
    spec, asked = launch.spec, launch.spec.rendezvous
    nnodes = spec.resources.nnodes or place.nnodes
    if not nnodes or nnodes.max + spec.resources.spares == 1:
        return None
    if place.rdzv_endpoint and asked.node_rank is None and not asked.master_addr:
        host, _, port = place.rdzv_endpoint.rpartition(":")
        endpoint = (host.strip("[]"), int(port)) if host and port.isdigit() else (place.rdzv_endpoint, ENDPOINT_PORT)
        asked = replace(asked, rdzv_endpoint=endpoint, node_order=place.node_rank)
    else:
        asked = replace(
            asked,
            node_rank=place.node_rank if asked.node_rank is None else asked.node_rank,
            master_addr=asked.master_addr or place.master_addr,
            master_port=asked.master_port or place.master_port,
        )
        for value, what, option in (
            (asked.node_rank, "which this is", "--node-rank"),
            (asked.master_addr, "where node 0 is", "--master-addr"),
        ):
            if value is None:
                raise MusterError(f"{name} shows {nnodes} nodes, but does not say {what}. Give {option}.")
    launch = replace(
        launch, reason=f"{name} shows {nnodes} nodes", nproc_per_node=launch.nproc_per_node or place.nproc_per_node
    )
    return resolve(launch, asked, nnodes, environ)


def _at_endpoint(launch: Launch, asked: RendezvousOptions, rendezvous: Rendezvous) -> Launch:
    assert asked.rdzv_endpoint
    (host, port), is_host, nnodes = asked.rdzv_endpoint, asked.is_host, rendezvous.nnodes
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
    order = asked.node_order if asked.node_rank is None else asked.node_rank
    rendezvous = replace(rendezvous, node_rank=None, node_order=order, is_host=is_host, addresses=[host], ports=[port])
    return replace(launch, rendezvous=rendezvous)


def _in_order(launch: Launch, asked: RendezvousOptions, rendezvous: Rendezvous) -> Launch:
    spec, node_rank = launch.spec, asked.node_rank or 0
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
