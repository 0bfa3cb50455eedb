"""Compares the ranks' flight recorders: who has not come to a collective, and who has called another one."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from muster.control.frames import frames_in
from muster.forkserver.flight_recorder import own_line
from muster.protocol.endings import Call, Failure, FailureKind, Stack

_GLOO_SEGMENT = 1 << 19  # from this size on, the pieces of a tensor no longer grow with it


class Variant(NamedTuple):
    """One of several calls that should have been the same."""

    call: Call
    stacks: list[Stack]
    is_estimate: bool = False  # of its size, which is 0 if it is only known to be smaller


def stuck_in(stack: Stack, has_failed: bool) -> dict[str, Call]:
    """The collectives that the rank waits in, by group. Gloo takes one that has failed for done."""
    stuck = {}
    for group, calls in stack.calls.items():
        if unfinished := [call for call in calls if not call.is_done]:
            stuck[group] = unfinished[0]
    if has_failed and not stuck:
        latest = [(group, calls[-1]) for group, calls in stack.calls.items() if calls]
        return dict(sorted(latest, key=lambda pair: pair[1].at)[-1:])
    return stuck


def absent(stacks: Sequence[Stack], failed: Collection[int | None]) -> list[Stack]:
    """Those that have not come to a collective that another waits in, and wait in none themselves."""
    waits = [stuck_in(stack, stack.rank in failed) for stack in stacks]
    awaited: dict[str, int] = defaultdict(int)
    for group, call in (pair for stuck in waits for pair in stuck.items()):
        awaited[group] = max(awaited[group], call.number)
    return [
        stack
        for stack, stuck in zip(stacks, waits, strict=True)
        if not stuck and any(_latest(calls) < awaited[group] for group, calls in stack.calls.items())
    ]


def mismatch(stacks: Sequence[Stack], failures: Sequence[Failure]) -> list[Variant]:
    """The first collective that a rank is stuck in, and that others have called in another way. The rarest is first."""
    failed = {each.rank for each in failures if each.is_consequence}
    stuck = [pair for stack in stacks for pair in stuck_in(stack, stack.rank in failed).items() if pair[1].number]
    places = dict.fromkeys((group, call.number) for group, call in sorted(stuck, key=lambda pair: pair[1].at))
    variants: dict[tuple[str, int], dict[object, Variant]] = {place: {} for place in places}
    for stack in stacks:
        for group, calls in stack.calls.items():
            for call in calls:
                if (seen := variants.get((group, call.number))) is not None:
                    seen.setdefault((call.name, call.size, call.dtype), Variant(call, [])).stacks.append(stack)
    for seen in variants.values():
        if len(seen) > 1:
            return sorted(seen.values(), key=lambda each: (len(each.stacks), -(each.stacks[0].rank or 0)))
    # With Gloo, a rank that is sent more than its tensor holds aborts at once, and its recorder dies with it.
    aborted = {each.rank: each for each in failures if each.kind is FailureKind.PEER_SENT_MORE}
    if variants and (smaller := [stack for stack in stacks if stack.rank in aborted]):
        (usual,) = next(iter(variants.values())).values()
        return [Variant(_estimate(aborted[smaller[0].rank], usual.call), smaller, is_estimate=True), usual]
    return []


def _latest(calls: list[Call]) -> int:
    return max((call.number for call in calls), default=0)


def _estimate(failure: Failure, usual: Call) -> Call:
    """Gloo gives the sizes of two pieces, and faulthandler the line."""
    sizes = re.search(r"(\d+) vs (\d+)", failure.summary or failure.stderr_tail)
    sent, room = map(int, sizes.groups()) if sizes else (_GLOO_SEGMENT, 0)
    main_thread = re.split(r"(?m)^(?:Current t|T)hread ", failure.traceback)[-1]
    line = own_line(frame.rpartition(" in ")[0] for frame in frames_in(main_thread))
    size = round(usual.size * room / sent) if sent < _GLOO_SEGMENT else 0
    return Call(usual.number, usual.name, size, "", line, usual.at, is_done=False)
