"""A joined job whose nodes the user starts one by one."""

import os

from muster.errors import MusterError, say
from muster.job.launch import Rendezvous
from muster.job.spec import JobSpec
from muster.system import address

_PEERS_PORT = 29500


def find_rendezvous(spec: JobSpec) -> Rendezvous:
    # Like torch's own store, the default key stops mix-ups but not attackers.
    key = os.environ.get("MUSTER_TOKEN") or spec.run_id or "none"
    size = spec.nnodes or (len(spec.hosts) or 1,) * 2
    return _at_endpoint(spec, key, size, *spec.endpoint) if spec.endpoint else _in_order(spec, key, size)


def _at_endpoint(spec: JobSpec, key: str, size: tuple[int, int], host: str, port: int) -> Rendezvous:
    if size[1] == 1:
        found = [] if spec.is_host or address.is_loopback(host) else address.resolve(host)
        if found and not any(map(address.is_own, found)):  # it would train alone, and seem part of a job
            raise MusterError(
                f"the endpoint {host} is another host, but --nnodes is 1. Give every node the same --nnodes."
            )
        return Rendezvous()
    if not port:
        if size[0] > 1:
            raise MusterError("port 0 is for one node only: no other could know it. Give the endpoint a port.")
        return Rendezvous()
    if size[0] == 1 and address.is_loopback(host):  # with nobody to wait for, nothing else would say so
        say(f"{host} is a loopback address, so no node on another host can join")
    return Rendezvous(key, size, None, spec.is_host, [host], [port], by_hand=True)


def _in_order(spec: JobSpec, key: str, size: tuple[int, int]) -> Rendezvous:
    index = spec.node_rank or 0
    if index >= size[1]:
        raise MusterError(
            f"--node-rank is {index}, but --nnodes is {size[1]}. "
            "Count node ranks from 0, and give every node the same --nnodes."
        )
    if size[1] == 1:
        return Rendezvous()
    if spec.dialect != "run":  # theirs may be the one port that is open
        spec.master_port = spec.master_port or _PEERS_PORT
    default = spec.hosts[0].name if spec.hosts else "127.0.0.1" * (spec.dialect == "torchrun")
    if not (host := spec.master_addr or default):
        raise MusterError("with --node-rank, the nodes need node 0's name or address. Give --master-addr.")
    ports = [spec.master_port] if spec.master_port else address.ports_for(key)
    return Rendezvous(key, size, index, index == 0, [host], ports, by_hand=True)
