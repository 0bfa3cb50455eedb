"""`muster top`."""

import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple

from muster.cli.parser import Parser
from muster.control.pace import Slow, slow_ranks
from muster.errors import MusterError
from muster.frontend.control_socket import talk_to_job
from muster.protocol import messages as m
from muster.protocol.channel import Channel
from muster.records import store as records
from muster.words import fold, numbered

_FIRST_INTERVAL, _INTERVAL = 0.8, 1.0
_MAX_COST = 0.005  # of a rank's time; to read a full flight recorder takes some 20 ms
_TIMEOUT = 4.0  # for the next page, before the nodes that have not answered are left out


class View(NamedTuple):
    """The job at one moment."""

    world_size: int
    ranks: list[dict[str, Any]]
    slow: Slow | None

    @property
    def slow_ranks(self) -> list[int]:
        return self.slow.ranks if self.slow else []

    def headline(self) -> str:
        if not self.world_size:
            return "the job has no ranks at the moment: its nodes are preparing"
        if not self.slow:
            return "no slow rank can be told yet: too few collectives have run"
        if not self.slow.ranks:
            return "no rank is slow"
        slow = set(self.slow.ranks)
        who = f"{numbered('rank', slow)} on {fold(row['host'] for row in self.ranks if row['rank'] in slow)}"
        wait = "in a collective" if self.slow.loss == 1 else f"{self.slow.loss:.0%} of their time"
        return f"slow: {who}; the others wait {wait} for {'it' if len(slow) == 1 else 'them'}"


def main(argv: list[str]) -> int:
    parser = Parser(
        "top", "Show each rank of a running job, and name the slow one. Ctrl-C ends it.", "muster top train"
    )
    parser.add_job_argument()
    parser.add_argument("--json", action="store_true", help="print one sample as JSON, with every rank")
    given = parser.parse_args(argv)
    record = records.running(given.job)[-1]

    async def show(channel: Channel) -> None:
        views = _views(channel)
        if not (view := await anext(views, None)):
            raise MusterError(f"job {record.id} ended before it answered. See `muster show {record.id}`.", code=1)
        if given.json:
            return print(json.dumps({"ranks": view.ranks, "slow": view.slow_ranks}, indent=2))
        from muster.cli import top_table

        title = f"job {record.id} ({record.job['name']})"
        if not sys.stdout.isatty():
            return top_table.print_once(title, view.headline(), view.ranks, view.slow_ranks)
        with top_table.Screen(title) as screen:
            while view:
                screen.show(view.headline(), view.ranks, view.slow_ranks)
                view = await anext(views, None)
        print(f"job {record.id} has ended")

    with suppress(KeyboardInterrupt):
        talk_to_job(record, show)
    return 0


async def _views(channel: Channel) -> AsyncIterator[View]:
    """Until the job ends. A first, cheap sample starts the GPUs' timing, and is what CPU use is measured against."""
    with suppress(EOFError):
        (_, before), interval = await _sample(channel, with_calls=False), _FIRST_INTERVAL
        while True:
            await asyncio.sleep(interval)
            world_size, samples = await _sample(channel, with_calls=True)
            rows = [_row(samples[rank], before.get(rank)) for rank in sorted(samples)]
            yield View(world_size, rows, slow_ranks(list(samples.values())))
            before, interval = samples, max(_INTERVAL, *(each.cost / _MAX_COST for each in samples.values()), 0)


async def _sample(channel: Channel, with_calls: bool) -> tuple[int, dict[int, m.Sample]]:
    channel.send(m.AskSamples(token := os.urandom(4).hex(), with_calls))
    samples: dict[int, m.Sample] = {}
    world_size, deadline = None, time.monotonic() + 5 * _TIMEOUT
    while world_size is None or len(samples) < world_size:
        try:
            message = await asyncio.wait_for(channel.receive(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            if world_size is None:
                raise
            break
        if not message or isinstance(message, m.JobEnded):
            raise EOFError
        if isinstance(message, m.Samples) and message.question.token == token:
            samples |= {each.rank: each for each in message.samples}
            world_size, deadline = message.world_size, time.monotonic() + _TIMEOUT
    return world_size or 0, samples


def _row(sample: m.Sample, before: m.Sample | None) -> dict[str, Any]:
    cpu_percent = None
    if before and sample.pid and sample.pid == before.pid and sample.at > before.at:
        cpu_percent = round(100 * (sample.cpu_seconds - before.cpu_seconds) / (sample.at - before.at))
    return {
        "rank": sample.rank,
        "host": sample.host,
        "pid": sample.pid,
        "cpu_percent": cpu_percent,
        "memory_bytes": sample.memory or None,
        "gpu_percent": sample.gpu_percent,
        "gpu_memory_bytes": sample.gpu_memory,
        "collectives": sample.collectives,
        "step": sample.step,
        "seconds_since_progress": round(max(0, sample.idle), 1),
    }
