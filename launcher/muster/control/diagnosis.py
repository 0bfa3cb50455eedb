"""Puts into words why a job ended: the root cause, its consequences, and the cure where one is known."""

import re
import signal
import textwrap
from collections import defaultdict
from collections.abc import Iterable

from muster.protocol.messages import Failure, Stack
from muster.words import fate, fold, indent, numbered

HUNG = 124  # as timeout(1) exits
VERDICT = "muster: "  # begins the summary of a rank of our own, which has put its failure into words itself

# These are compiled only when a job fails.
_TIMED_OUT = (
    r"Timed out waiting \d+ms for|Watchdog caught collective operation timeout|wait timeout after \d+ms"
    r"|Timed out after \d+ seconds waiting for clients|monitoredBarrier|client socket has timed out"
    r"|Application timeout caused pair closure"
)
_PEER_GONE = (
    r"(?:gloo|Gloo)\b.*(?:Connection (?:closed|reset) by peer|Broken pipe|Read error|Socket closed)"
    r"|ncclRemoteError|remote process exited|DistNetworkError.*(?:reset by peer|Broken pipe|Failed to recv)"
)
_WAITS = r"torch/distributed/|deepspeed/comm/|torch/nn/parallel/|in (?:_engine_run_backward|synchronize)$"


def is_consequence(failure: Failure) -> bool:
    """Whether the rank failed only for want of a peer."""
    if failure.summary.startswith(VERDICT):
        return False
    return failure.rank is not None and bool(re.search(f"{_TIMED_OUT}|{_PEER_GONE}", _complaint(failure)))


def root_of(failures: list[Failure]) -> Failure:
    return next((each for each in failures if not is_consequence(each)), failures[0])


def explain(failures: list[Failure], stacks: list[Stack]) -> tuple[int, str]:
    """The job's exit code and its last lines. `stacks` were taken if only consequences had been seen."""
    if not failures:
        return 0, ""
    root = root_of(failures)
    if absent := _absent(failures, stacks):
        root, waiting = failures[0], list(filter(is_consequence, failures))
        lines = [
            f"{_who(absent)} never arrived where {_who(waiting)} waited.",
            indent(describe_stacks(absent)),
            f"The ranks that waited raised: {_shorten(_exception(root))}",
        ]
    else:
        lines = _blame(root, failures)
    return (root.code if root.code > 0 else 128 - root.code), "\n".join(lines)


def _blame(root: Failure, failures: list[Failure]) -> list[str]:
    from muster.control.cures import cure_for

    if root.summary.startswith(VERDICT):
        return [root.summary.removeprefix(VERDICT)]
    twins = [each for each in failures if _sameness(each) == _sameness(root) and each is not root]
    rest = [each for each in failures if _sameness(each) != _sameness(root)]
    if root.rank is None:
        lines = [f"lost {fold(each.host for each in [root, *twins])}: {root.summary}."]
    else:
        lines = [f"{_who([root])} {_fate(root)}" + (", with the same error as " + _who(twins) if twins else "")]
        shown = root.detail or root.summary or (root.last_words and f"The end of its stderr:\n{root.last_words}")
        lines[0] += ":" if shown else "."
        lines += filter(None, [indent(shown), root.evidence])
    if peers := list(filter(is_consequence, rest)):
        lines.append(f"As a consequence, {_who(peers)} failed in a collective.")
    others = defaultdict(list)
    for each in rest:
        if not is_consequence(each):
            others[_shorten(_exception(each)) or _fate(each)].append(each)
    lines += [f"Afterwards, {_who(group)}: {what}" for what, group in list(others.items())[:3]]
    if cure := cure_for(f"{_complaint(root)}\n{root.last_words if not root.detail else ''}", root.code):
        lines.append(cure)
    return lines


def _absent(failures: list[Failure], stacks: list[Stack]) -> list[Stack]:
    """The ranks that the others waited for in vain."""
    if not stacks:
        return []
    failed = {each.rank for each in failures if is_consequence(each)}
    others = [stack for stack in stacks if stack.rank not in failed]
    if re.search(_TIMED_OUT, _complaint(failures[0])):
        return [stack for stack in others if not _is_waiting(stack)]
    return [stack for stack in others if stack.state.startswith("exited")]


def explain_silence(seconds: float, stacks: list[Stack], fatal: bool) -> str:
    if fatal:
        return f"the job hung: it showed no progress for {seconds:g} s.\n{describe_stacks(stacks)}"
    return (
        f"the job has been silent for {seconds:g} s. It is left running; --hang-timeout would end it.\n"
        + describe_stacks(stacks)
    )


def in_debugger(stacks: list[Stack]) -> bool:
    return any(re.search(r"/(?:bdb|pdb|pydevd)\.py", frame) for stack in stacks for frame in stack.frames)


def describe_stacks(stacks: list[Stack]) -> str:
    """Equal stacks once each, the rarest last, and then one line that sums them up."""
    groups = defaultdict(list)
    for stack in sorted(stacks, key=lambda stack: stack.rank):
        groups[(stack.state, *stack.frames)].append(stack)
    blocks, clauses = [], []
    for group in sorted(groups.values(), key=lambda group: (not _is_waiting(group[0]), -len(group))):
        first, one = group[0], len(group) == 1
        if first.frames:
            more = [f"native frames of rank {first.rank}:", indent(first.native)] if first.native else []
            blocks.append(f"{_who(group)}:\n" + indent("\n".join(first.frames + more)))
            verb = ("waits" if one else "wait") if _is_waiting(first) else ("is" if one else "are")
            where = f"{verb} in {_place(first)}"
        else:
            where = first.state
        clauses.append(f"{_who(group, hosts=not _is_waiting(first))} {where}")
    return "\n".join([*blocks[-20:], "; ".join(clauses[:2] + clauses[2:][-18:])])


def _is_waiting(stack: Stack) -> bool:
    return bool(stack.frames and re.search(_WAITS, stack.frames[-1]))


def _place(stack: Stack) -> str:
    """The innermost function; of torch's, the one that the user called."""
    frames = stack.frames
    while len(frames) > 1 and all(re.search(_WAITS, frame) for frame in frames[-2:]):
        if frames[-2].endswith(" wrapper"):
            break
        frames = frames[:-1]
    return frames[-1].rpartition(" in ")[2]


def _who(members: Iterable[Failure | Stack], hosts: bool = True) -> str:
    members = list(members)
    ranks = {each.rank for each in members if each.rank is not None and each.rank >= 0}
    where = fold(each.host for each in members)
    if not ranks:
        return where
    return numbered("rank", ranks) + f" on {where}" * hosts


def _fate(failure: Failure) -> str:
    return "failed" if failure.detail and failure.code >= 0 else fate(failure.code)


def _complaint(failure: Failure) -> str:
    """Its exception; else what it said last, since a wrapper or an abort in C++ leaves no more than that."""
    if failure.summary or failure.code == -signal.SIGKILL:
        return failure.summary
    return failure.last_words


def _exception(failure: Failure) -> str:
    if failure.summary:
        return failure.summary
    lines = _complaint(failure).strip().splitlines()
    return next((line for line in reversed(lines) if re.search(r"Error|Exception|timeout", line)), "")


def _shorten(text: str) -> str:
    return textwrap.shorten(text, 240, placeholder=" ...")


def _sameness(failure: Failure) -> tuple[int, str]:
    """Errors that differ only in their numbers (a rank, an address, a size) are the same."""
    return failure.code, re.sub(r"\d+", "", _exception(failure))
