"""One real coordinator, and many simulated agents of 8 ranks each, over real sockets on loopback."""

import asyncio
import time

import psutil

from muster.protocol import messages as m
from muster.protocol.channel import Channel
from muster.protocol.endings import Failure, FailureKind
from muster.system import address
from muster.system.limits import allow_many_files


async def swarm(coordinator: psutil.Process, port: int, size: int) -> tuple[float, float, int]:
    """Seconds to join and plan, seconds from one failure to the end, and the coordinator's memory."""

    async def next_of(channel: Channel, kind: type) -> m.Message:
        while not isinstance(message := await channel.receive(), kind):
            assert message, "the coordinator hung up"
        return message

    async def join(index: int) -> Channel:
        channel = await Channel.dial("127.0.0.1", port, "none")
        channel.send(m.Join(str(index), f"n{index}", index, 8, size, size, reached="127.0.0.1"))
        channel.send(m.Prepared({"join": [0.0, 0.1], "import": [0.0, 1.0]}))
        await next_of(channel, m.StartRanks)
        return channel

    async def obey(index: int, channel: Channel) -> None:
        await next_of(channel, m.StopRanks)
        channel.send(m.Stopped(0, [m.Usage(8 * index + slot, -15, 1.0, 1 << 30) for slot in range(8)]))
        assert (await next_of(channel, m.JobEnded)).outcome.code == 3
        channel.close()

    allow_many_files()
    while not any(each.laddr.port == port for each in coordinator.net_connections()):
        await asyncio.sleep(0.05)
    start = time.perf_counter()
    channels = await asyncio.gather(*map(join, range(1, size)))
    joined = time.perf_counter() - start
    await asyncio.sleep(0.5)
    memory = coordinator.memory_info().rss
    start = time.perf_counter()
    channels[-1].send(m.Failed(0, Failure(FailureKind.EXCEPTION, "last", 8 * size - 1, 3, "ValueError")))
    await asyncio.gather(*(obey(index, channel) for index, channel in enumerate(channels, 1)))
    return joined, time.perf_counter() - start, memory


def free_port() -> int:
    with address.listen(0) as probe:
        return probe.getsockname()[1]
