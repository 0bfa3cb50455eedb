"""Measures a node's ranks for `muster top`."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from muster.agent.inspection import calls_in, oldest_wait
from muster.agent.progress import Progress
from muster.agent.rank_process import RankProcess
from muster.forkserver import wire
from muster.protocol import messages as m
from muster.system import nvidia
from muster.system.waiting import in_thread, within

_NVML_TIMEOUT = 1.0


async def take(
    host: str, processes: Sequence[RankProcess], progress: Progress, with_calls: bool, clock_offset: float
) -> list[m.Sample]:
    """`clock_offset` is how far the coordinator's clock is ahead of ours."""
    gpus = in_thread(nvidia.use, [process.gpu for process in processes if process.gpu])
    depth = wire.PACE if with_calls else wire.TIMING
    answers = await asyncio.gather(*(process.inspection.ask(depth) for process in processes))
    use, samples = await within(_NVML_TIMEOUT, gpus, {}), []
    for process, answer in zip(processes, answers, strict=True):
        sample = m.Sample(process.rank, host, time.time() + clock_offset, process.own_pid())
        sample.step, sample.idle = progress.steps.get(process.rank), progress.idle(process.rank)
        if sample.pid:
            _add_process(sample, sample.pid)
            _add_gpu(sample, use, process.gpu)
        if process.inspection.latest:
            sample.collectives = process.inspection.collectives
        if answer:
            _add_calls(sample, answer, clock_offset, are_progress=not progress.pattern)
        samples.append(sample)
    return samples


def _add_process(sample: m.Sample, pid: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        sample.cpu_seconds, sample.memory = sum(process.cpu_times()[:2]), process.memory_info().rss


def _add_gpu(sample: m.Sample, use: dict[str, nvidia.Use], usual: str | None) -> None:
    """The one on which it holds most. In a container NVML knows other pids, so there it is that of its local rank."""
    held = [gpu for gpu in use.values() if sample.pid in gpu.held]
    if gpu := max(held, key=lambda gpu: gpu.held[sample.pid or 0], default=use.get(usual or "")):
        sample.gpu_percent, sample.gpu_memory = gpu.percent, gpu.held.get(sample.pid or 0, gpu.memory)


def _add_calls(sample: m.Sample, answer: wire.Inspected, clock_offset: float, are_progress: bool) -> None:
    groups = calls_in(answer)
    sample.cost, sample.waited, sample.waiting = answer.cost, answer.waited, oldest_wait(groups)[1]
    if are_progress and answer.has_groups and (times := [calls[-1].at for calls in groups.values() if calls]):
        sample.idle = time.time() - max(times)
    for group, calls in groups.items():
        at = {call.number: round(call.at + clock_offset, 4) for call in calls if call.number}
        first = sample.latest[group] = max(at, default=0)
        while first - 1 in at:
            first -= 1
        if at and answer.waited is None:
            sample.arrivals[group] = [at[number] for number in range(first, sample.latest[group] + 1)]
