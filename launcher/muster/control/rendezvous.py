"""How an agent finds the coordinator. The join is the check: an address counts once the hello has passed."""

import asyncio
import errno
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from muster.errors import MusterError
from muster.job.launch import Rendezvous
from muster.protocol.channel import Channel, HungUp, WrongPeer, WrongVersion
from muster.system import address, debug
from muster.system.waiting import in_thread, within
from muster.words import beneath

_HEAD_START = 0.15  # that each address has over the next best
_ANSWER_TIMEOUT = 4.0
_LOOKUP_TIMEOUT = 5.0
_PORT_HANDOVER = 3.0  # long enough for the job before this one to give up its port


async def resolve(names: Sequence[str]) -> list[str]:
    found = [await within(_LOOKUP_TIMEOUT, in_thread(address.resolve, name), []) for name in names]
    return list(dict.fromkeys(each for addresses in found for each in addresses))


def listen(ports: Sequence[int]) -> socket.socket:
    """On the first of the ports that is free; with none, on any."""
    for port in ports or [0]:
        try:
            return address.listen(port)
        except OSError as error:
            problem = error
    raise address.port_error(port, problem)


async def is_here(names: Sequence[str]) -> bool:
    """Whether one of them leads to this host."""
    return any([await within(_LOOKUP_TIMEOUT, in_thread(address.is_this_host, name), False) for name in names])


class Finding(NamedTuple):
    """What came of dialling one address and port."""

    text: str
    is_taken: bool = False  # something other than this job listens there


async def dial(
    rendezvous: Rendezvous,
    timeout: float,
    say: Callable[[str], None],
    lead: Callable[[], Awaitable[bool]] | None = None,
) -> Channel | None:
    """Keeps trying, since nodes start in any order. Returns None if `lead` succeeds first.

    That happens where our own name is slow to resolve, as in a new pod, or the job before is slow to end.
    """
    start, next_reminder = time.monotonic(), 3.0
    findings: dict[str, Finding] = {}
    taken_since, hint = math.inf, rendezvous.loopback_hint
    if rendezvous.node_rank is None and not hint:
        hint = "\n  If that address is forwarded to a node and is not its own, give that node --node-rank 0."
    has_one_port = len(rendezvous.ports) == 1
    while True:
        if channel := await _try_all(await resolve(rendezvous.addresses), rendezvous.ports, rendezvous.key, findings):
            return channel
        should_lead = bool(lead) and await should_host(rendezvous)
        if lead and should_lead and await lead():
            return None
        waited = time.monotonic() - start
        evidence = beneath(f"{where:<24}  {finding.text}" for where, finding in findings.items())
        evidence = evidence or f"\n  {', '.join(rendezvous.addresses)}: the name does not resolve"
        is_taken = rendezvous.by_hand and has_one_port and any(each.is_taken for each in findings.values())
        taken_since = min(taken_since, waited) if is_taken or should_lead else math.inf
        if waited - taken_since > _PORT_HANDOVER:
            if not is_taken:
                listen(rendezvous.ports).close()  # for its account of what is wrong
            raise MusterError(
                f"the port of node 0 is in other hands.{evidence}\nChoose another port. If that is this job, "
                "give all nodes the same --rdzv-id and MUSTER_TOKEN, and each its own --node-rank.",
                code=1,
            )
        if waited > timeout:
            advice = "Check the address and open that port, or choose others with --interface and --master-port."
            if rendezvous.by_hand and not has_one_port:
                advice += " These ports follow from --name, so give all nodes the same."
            text = f"cannot reach node 0 after {timeout:g} s, so the job did not start.{evidence}{hint}\n{advice}"
            raise MusterError(text, code=1)
        if waited > next_reminder and taken_since == math.inf:
            next_reminder = waited + 60
            say(f"waiting for node 0:{evidence}{hint}")
        await asyncio.sleep(min(1.0, 0.01 + waited / 10))


async def should_host(rendezvous: Rendezvous) -> bool:
    return await is_here(rendezvous.addresses) if rendezvous.is_host is None else rendezvous.is_host


async def _try_all(
    addresses: list[str], ports: Sequence[int], key: str, findings: dict[str, Finding]
) -> Channel | None:
    async def attempt(delay: float, host: str, port: int) -> Channel | None:
        await asyncio.sleep(delay)
        before = findings.get(where := address.join_address(host, port))
        try:
            return await asyncio.wait_for(Channel.dial(host, port, key), _ANSWER_TIMEOUT)
        except WrongVersion as error:
            raise MusterError(f"cannot join {where}: {error}. Install the same muster on every node.") from None
        except WrongPeer as error:
            findings[where] = Finding(str(error), is_taken=not isinstance(error, HungUp))
        except asyncio.TimeoutError:
            findings[where] = await _probe(host, port)
        except OSError as error:
            findings[where] = Finding(os.strerror(error.errno or errno.ECONNREFUSED).lower())
        if findings[where] != before:
            debug.log(f"dialled {where}", findings[where].text)
        return None

    tasks = [
        asyncio.create_task(attempt(index * _HEAD_START, host, port))
        for index, host in enumerate(addresses)
        for port in ports
    ]
    try:
        for next_done in asyncio.as_completed(tasks):
            if channel := await next_done:
                return channel
        return None
    finally:
        for task in tasks:
            task.cancel()


async def _probe(host: str, port: int) -> Finding:
    """Tell a program that keeps silent from a firewall."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), 1)
    except (OSError, asyncio.TimeoutError):
        return Finding("no answer")
    writer.close()
    return Finding("something else listens there, and says nothing", is_taken=True)
