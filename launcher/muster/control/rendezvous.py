"""How an agent finds the coordinator. The join is the check: an address counts once the hello has passed."""

import asyncio
import errno
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable

from muster.errors import MusterError
from muster.job.launch import Rendezvous, loopback_hint
from muster.protocol.channel import Channel, Mismatch, Stranger
from muster.system import address
from muster.system.waiting import in_thread, within
from muster.words import beneath

_HEAD_START = 0.15  # that each address has over the next best
_ANSWER = 4.0
_STRANGER = 3.0  # long enough for the job before this one to give up its port


async def resolve(names: list[str], timeout: float = 5) -> list[str]:
    found = [await within(timeout, in_thread(address.resolve, name), []) for name in names]
    return list(dict.fromkeys(each for addresses in found for each in addresses))


def listen(ports: list[int]) -> socket.socket:
    """On the first of the ports that is free; with none, on any."""
    for port in ports or [0]:
        try:
            return address.listen(port)
        except OSError as error:
            problem = error
    raise address.port_error(port, problem)


async def is_here(names: list[str]) -> bool:
    """Whether one of them leads to this host."""
    return socket.gethostname() in names or any(map(address.is_own, await resolve(names)))


async def dial(
    rendezvous: Rendezvous,
    timeout: float,
    say: Callable[[str], None],
    lead: Callable[[], Awaitable[bool]] | None = None,
) -> Channel | None:
    """Keeps trying, since nodes start in any order. Returns None if `lead` succeeds first.

    That happens where our own name is slow to resolve, as in a new pod, or the job before is slow to end.
    """
    start, next_word = time.monotonic(), 3.0
    findings: dict[str, str] = {}
    taken_since, hint = math.inf, loopback_hint(rendezvous)
    while True:
        if channel := await _try_all(await resolve(rendezvous.addresses), rendezvous.ports, rendezvous.key, findings):
            return channel
        should_lead = bool(
            lead and (await is_here(rendezvous.addresses) if rendezvous.leads is None else rendezvous.leads)
        )
        if lead and should_lead and await lead():
            return None
        waited = time.monotonic() - start
        evidence = beneath(f"{where:<24}  {what}" for where, what in findings.items())
        evidence = evidence or f"\n  {', '.join(rendezvous.addresses)}: the name does not resolve"
        is_taken = rendezvous.by_hand and len(rendezvous.ports) == 1 and "listens" in evidence
        taken_since = min(taken_since, waited) if is_taken or should_lead else math.inf
        if waited - taken_since > _STRANGER:
            if not is_taken:
                listen(rendezvous.ports).close()  # for its account of what is wrong
            raise MusterError(
                f"the port of node 0 is in other hands.{evidence}\nChoose another port. If that is this job, "
                "give all nodes the same --rdzv-id and MUSTER_TOKEN, and each its own --node-rank.",
                code=1,
            )
        if waited > timeout:
            raise MusterError(
                f"cannot reach node 0 after {timeout:g} s, so the job did not start.{evidence}{hint}\n"
                "Check the address and open that port, or choose others with --interface and --master-port."
                + " These ports follow from --name, so give all nodes the same."
                * (rendezvous.by_hand and len(rendezvous.ports) > 1),
                code=1,
            )
        if waited > next_word and taken_since == math.inf:
            next_word = waited + 60
            say(f"waiting for node 0:{evidence}{hint}")
        await asyncio.sleep(min(1.0, 0.01 + waited / 10))


async def _try_all(addresses: list[str], ports: list[int], key: str, findings: dict[str, str]) -> Channel | None:
    async def attempt(delay: float, host: str, port: int) -> Channel | None:
        await asyncio.sleep(delay)
        where = address.join_address(host, port)
        try:
            return await asyncio.wait_for(Channel.dial(host, port, key), _ANSWER)
        except Mismatch as error:
            raise MusterError(f"cannot join {where}: {error}. Install the same muster on every node.") from None
        except Stranger as error:
            findings[where] = str(error)
        except asyncio.TimeoutError:
            findings[where] = await _probe(host, port)
        except OSError as error:
            findings[where] = os.strerror(error.errno or errno.ECONNREFUSED).lower()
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


async def _probe(host: str, port: int) -> str:
    """Tell a program that keeps silent from a firewall."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), 1)
    except (OSError, asyncio.TimeoutError):
        return "no answer"
    writer.close()
    return "something else listens there, and says nothing"
