"""Which hosts and slots a deepspeed command selects."""

import argparse
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence

from muster.agent.binding import numa_nodes
from muster.errors import MusterError
from muster.job import devices
from muster.job.hosts import Host, read_hostfile
from muster.job.spec import MAX_RANKS_PER_NODE
from muster.words import fold, fold_numbers

DEFAULT_HOSTFILE = "/job/hostfile"
Choice = dict[str, set[int]]  # slots by host; none means the whole host


def choice(text: str) -> Choice:
    """`worker-0@worker-1:0,2`."""
    chosen: Choice = {}
    for part in text.split("@") if text.strip() else ():
        if not (match := re.fullmatch(r"\s*([^\s:,]+)\s*(?::((?:\s*[0-9]{1,4}\s*,)*\s*[0-9]{1,4}))?\s*", part)):
            raise ArgumentTypeError(f"{part!r} is not HOST or HOST:SLOT,SLOT; join hosts with @, as in a@b:0,2")
        chosen.setdefault(match[1].lower(), set()).update(map(int, match[2].split(",") if match[2] else ()))
    return chosen


def from_hostfile(given: argparse.Namespace) -> list[Host]:
    if given.hostfile is None:
        return read_hostfile(DEFAULT_HOSTFILE) if os.path.isfile(DEFAULT_HOSTFILE) else []
    # These are how people tell deepspeed to ignore the default one. With one node, a missing file loses nothing.
    is_none = given.hostfile.lower() in ("", "none", os.devnull) or given.num_nodes == 1
    return [] if is_none and not os.path.isfile(given.hostfile) else read_hostfile(given.hostfile)


def this_host(given: argparse.Namespace) -> Host:
    """With a slot for each granted GPU; or, as DeepSpeed counts CPUs, for each NUMA node."""
    on_cpu = os.environ.get("DS_ACCELERATOR") == "cpu"
    if not on_cpu and (entries := devices.granted(os.environ)[1]):
        # deepspeed takes a slot for a device's number, and so do we as long as that stays within the grant.
        for chosen in (given.include, given.exclude):
            if (slots := chosen.get("localhost")) and set(map(str, slots)) <= set(entries):
                chosen["localhost"] = {entries.index(str(slot)) for slot in slots}
        return Host("localhost", len(entries))
    size = os.environ.get("LOCAL_SIZE", "")
    return Host("localhost", (size.isdecimal() and int(size)) or len(numa_nodes()))


def select(pool: Sequence[Host], given: argparse.Namespace, spares: int = 0) -> list[Host]:
    """The hosts in the pool's order, each with its `devices`. The spares come on top of --num_nodes."""
    include, exclude = given.include, given.exclude
    if include and exclude:
        raise MusterError("--include and --exclude cannot be combined. Give one of them.")
    if (include or exclude) and (given.num_nodes or given.num_gpus):
        raise MusterError("--include and --exclude already set the counts. Leave out --num_nodes and --num_gpus.")
    if unknown := (include or exclude).keys() - {host.name.lower() for host in pool}:
        known = fold(host.name for host in pool)
        raise MusterError(
            f"there is no host {min(unknown)} among {known}. Give a hostfile that has it, under that name."
        )
    hosts = []
    for host in pool:
        name, slots = host.name.lower(), set(range(min(host.slots or 0, MAX_RANKS_PER_NODE + 1)))
        named = (include or exclude).get(name)
        if named and not named <= slots and (slots or exclude):
            has = f"it has {fold_numbers(slots)}" if slots else "the hostfile does not give its slots"
            raise MusterError(f"{host.name} has no slot {max(named)}: {has}. Choose others, or give it slots=N.")
        if include:
            is_kept, slots = named is not None, named or slots
        else:
            is_kept, slots = named is None or bool(named and slots - named), slots - (named or set())
        if is_kept:
            chosen = list(range(given.num_gpus)) if given.num_gpus else sorted(slots)
            hosts.append(host._replace(slots=len(chosen) or None, devices=tuple(chosen) or None))
    if not hosts:
        raise MusterError("--exclude leaves no slot. Exclude fewer.")
    count = given.num_nodes + spares if given.num_nodes else len(hosts)
    if count > len(hosts):
        known, asked = fold(host.name for host in hosts), "--num_nodes with --spares" if spares else "--num_nodes"
        raise MusterError(f"{asked} is {count}, but the hostfile has only {known}. Ask for fewer.")
    return hosts[:count]
