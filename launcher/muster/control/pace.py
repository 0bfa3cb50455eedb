"""Finds the slow rank: the one that the others wait for, and that itself waits least."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from muster.protocol.messages import Sample

_LEAST_LOSS = 0.1  # of the others' time
_LEAST_CALLS = 4
_STANDSTILL = 2.0  # seconds


class Slow(NamedTuple):
    ranks: list[int]
    loss: float  # the share of their time that the others wait for these; 1 if the job stands still


def slow_ranks(samples: Sequence[Sample]) -> Slow | None:
    """None, if too few collectives have run to tell."""
    if absent := _absent(samples):
        return Slow(absent, 1)
    shares = {each.rank: each.waited for each in samples if each.waited is not None}
    if len(shares) > 1 and len(shares) == sum(bool(each.latest) for each in samples):
        return _outliers(shares)
    # Without the GPU's own timing, there are the times of the calls. One late call is not enough.
    if not all(halves := _waits_by_arrival(samples)):
        return None
    earlier, later = map(_outliers, halves)
    return Slow(sorted({*earlier.ranks} & {*later.ranks}), later.loss)


def _absent(samples: Sequence[Sample]) -> list[int]:
    awaited: dict[str, int] = defaultdict(int)
    for sample in filter(lambda each: each.waiting > _STANDSTILL, samples):
        for group, number in sample.latest.items():
            awaited[group] = max(awaited[group], number)
    free = [each for each in samples if not each.waiting]
    return [each.rank for each in free if any(number < awaited[group] for group, number in each.latest.items())]


def _waits_by_arrival(samples: Sequence[Sample]) -> tuple[dict[int, float], dict[int, float]]:
    """Each rank's share of time between its calls and the last rank's, in the earlier half of them and the later."""
    groups: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        for group in sample.arrivals:
            groups[group].append(sample)
    halves: tuple[dict[int, float], dict[int, float]] = (defaultdict(float), defaultdict(float))
    newest = max((times[-1] for each in samples for times in each.arrivals.values()), default=0)
    for group, members in groups.items():
        last = min(each.latest[group] for each in members)
        common = [
            each.arrivals[group][: max(0, len(each.arrivals[group]) + last - each.latest[group])] for each in members
        ]
        if len(members) < 2 or (count := min(map(len, common))) <= _LEAST_CALLS:
            continue
        times = [each[-count:] for each in common]
        complete = list(map(max, zip(*times, strict=True)))
        if newest - complete[-1] > complete[-1] - complete[0]:  # the job has not used this group of late
            continue
        # The first call only begins the span: ranks come to a job's first collective as they have started.
        for half, calls in zip(halves, (range(1, count // 2 + 1), range(count // 2 + 1, count)), strict=True):
            span = max(complete[calls[-1]] - complete[calls[0] - 1], 1e-3)
            for member, own in zip(members, times, strict=True):
                half[member.rank] += sum(complete[at] - max(own[at], complete[at - 1]) for at in calls) / span
    return halves


def _outliers(waits: Mapping[int, float]) -> Slow:
    """Those beneath the widest gap, if that is wider than the others differ among themselves."""
    ranks = sorted(waits, key=waits.__getitem__)
    shares = [waits[rank] for rank in ranks]
    gap, cut = max((shares[at] - shares[at - 1], at) for at in range(1, len(ranks) // 2 + 1))
    usual = statistics.median(shares[cut:])
    is_clear = gap > max(_LEAST_LOSS, 2 * (usual - shares[cut]))
    return Slow(sorted(ranks[:cut]), min(usual - shares[cut - 1], 0.99)) if is_clear else Slow([], 0)
