"""Tells the root cause from its consequences, among an attempt's failures and its ranks' stacks."""

import re
import signal
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from muster.control import collectives
from muster.protocol.endings import (
    Failure,
    FailureGroup,
    FailureKind,
    Members,
    Outcome,
    RankState,
    Reason,
    Stack,
    StackGroup,
)
from muster.words import counted, exit_status, fold, fold_numbers

HUNG = 124  # as timeout(1) exits
MAX_GROUPS = 20

# Frames in which a rank waits for others. It is compiled only when stacks are taken.
WAITING_FRAME = r"torch/distributed/|deepspeed/comm/|torch/nn/parallel/|in (?:_engine_run_backward|synchronize)$"


def of_failures(failures: Sequence[Failure], stacks: Sequence[Stack] = ()) -> Outcome:
    """`failures` are in the order in which they came. `stacks` were taken if only consequences had been seen."""
    if not failures:
        return Outcome(Reason.SUCCEEDED, 0)
    root = next((each for each in failures if not each.is_consequence), failures[0])
    if root.kind is FailureKind.FORK_SERVER_DIED or root.code == -signal.SIGKILL:
        # Slurm clears a node that it has given up one process after another, and the agent may be the last.
        root = next((each for each in failures if each.is_node_loss and each.host == root.host), root)
    if root.is_consequence and (odd := _mismatch(failures, stacks, root.code)):
        return Outcome(Reason.RANK_FAILED, exit_status(root.code), odd)
    if failures[0].is_consequence and not root.is_node_loss and (absent := _absent(failures, stacks)):
        raised = [each for each in failures if each.is_consequence]
        blamed = Failure(FailureKind.NEVER_ARRIVED, absent[0].host, absent[0].rank, raised[0].code)
        waiting = _members([*raised, *(stack for stack in stacks if stack.waits_in)])
        groups = [FailureGroup(blamed, _members(absent)), FailureGroup(raised[0], waiting)]
        return Outcome(Reason.RANK_FAILED, exit_status(blamed.code), groups, group_stacks(absent))
    reason = Reason.NODE_LOST if root.is_node_loss else Reason.RANK_FAILED
    others = _group_failures(each for each in failures if each is not root)
    others.sort(key=lambda group: (not is_alike(group.example, root), not group.example.is_node_loss))
    return Outcome(reason, exit_status(root.code), [FailureGroup(root, _members([root])), *others[:MAX_GROUPS]])


def of_problems(problems: Sequence[Failure]) -> Outcome:
    """For nodes that could not prepare."""
    groups: dict[str, list[Failure]] = defaultdict(list)
    for problem in problems:
        groups[problem.summary].append(problem)
    failures = [FailureGroup(group[0], _members(group)) for group in groups.values()]
    return Outcome(Reason.ERROR, max(each.code for each in problems), failures[:MAX_GROUPS])


def of_hang(seconds: float, stacks: Sequence[Stack]) -> Outcome:
    """Failing the flight recorders, the rank that is blamed is the one least like the others that wait for nobody."""
    groups = group_stacks(stacks)
    if is_stuck_in_finalize(stacks):
        stuck = [each for each in stacks if each.state is RankState.IN_MPI_FINALIZE]
        blamed = FailureGroup(Failure(FailureKind.MPI_FINALIZE, stuck[0].host, stuck[0].rank, HUNG), _members(stuck))
    elif odd := _mismatch([], stacks, HUNG):
        return Outcome(Reason.HUNG, HUNG, odd, groups, seconds=seconds)
    elif absent := collectives.absent(stacks, failed=()):
        blamed = FailureGroup(Failure(FailureKind.HANG, absent[0].host, absent[0].rank, HUNG), _members(absent))
    else:
        alive = [group for group in groups if group.example.state is not RankState.EXITED] or groups
        rarest = alive[-1]
        blamed = FailureGroup(Failure(FailureKind.HANG, rarest.example.host, rarest.example.rank, HUNG), rarest.members)
    return Outcome(Reason.HUNG, HUNG, [blamed], groups, seconds=seconds)


def of_unformed_group(left_early: Sequence[int], stacks: Sequence[Stack]) -> Outcome | None:
    """If ranks still wait for those, in init_process_group."""
    waiting = [each for each in stacks if any(frame.endswith(" in init_process_group") for frame in each.frames)]
    absent = [each for each in stacks if each.rank in left_early]
    if not (waiting and absent):
        return None
    blamed = FailureGroup(Failure(FailureKind.NEVER_ARRIVED, absent[0].host, absent[0].rank), _members(absent))
    waiter = Failure(FailureKind.PEER_GONE, waiting[0].host, waiting[0].rank)
    return Outcome(Reason.RANK_FAILED, 1, [blamed, FailureGroup(waiter, _members(waiting))], group_stacks(absent))


def of_failed_checks(faults: Sequence[Failure], nodes: int) -> Failure | None:
    """If the site's check has failed on all of so many nodes, the one failure that stands for those."""
    if not faults or sum(each.kind is FailureKind.HEALTH_CHECK for each in faults) < nodes:
        return None
    advice = "It fails on every node, so the check itself is the likelier fault: try --health-check's command by hand."
    return Failure(FailureKind.ERROR, fold(each.host for each in faults), summary=f"{faults[0].summary}\n{advice}")


def is_stuck_in_finalize(stacks: Sequence[Stack]) -> bool:
    """Whether no rank is left that could still come there."""
    return {each.state for each in stacks} - {RankState.EXITED} == {RankState.IN_MPI_FINALIZE}


def in_debugger(stacks: Sequence[Stack]) -> bool:
    return any(re.search(r"/(?:bdb|pdb|pydevd)\.py", frame) for stack in stacks for frame in stack.frames)


def is_waiting(stack: Stack) -> bool:
    return bool(stack.waits_in) or is_in_torch_distributed(stack)


def is_in_torch_distributed(stack: Stack) -> bool:
    return bool(stack.frames and re.search(WAITING_FRAME, stack.frames[-1]))


def group_stacks(stacks: Iterable[Stack]) -> list[StackGroup]:
    """Equal stacks once each: first those that wait, and the rarest last. Of too many, the middle is left out."""
    groups: dict[Hashable, list[Stack]] = defaultdict(list)
    for stack in sorted(stacks, key=lambda stack: stack.rank or 0):
        groups[(stack.state, stack.code, stack.program, stack.waits_in, bool(stack.exception), *stack.frames)].append(
            stack
        )
    ordered = sorted(groups.values(), key=lambda group: (not is_waiting(group[0]), -len(group)))
    kept = ordered[:2] + ordered[2:][2 - MAX_GROUPS :]
    return [StackGroup(replace(group[0], calls={}), _members(group)) for group in kept]


def is_alike(one: Failure, other: Failure) -> bool:
    return _likeness(one) == _likeness(other)


def _likeness(failure: Failure) -> Hashable:
    """Errors that differ only in their numbers (a rank, a size) are the same, and so are all consequences."""
    if failure.is_consequence:
        return None
    return failure.kind, failure.code, re.sub(r"\d+", "", error_line(failure))


def error_line(failure: Failure) -> str:
    """Its exception; else the last error that it printed, since a wrapper or an abort in C++ leaves no more."""
    lines = reversed(last_words(failure).strip().splitlines())
    return failure.summary or next((line for line in lines if re.search(r"Error|Exception|timeout", line)), "")


def last_words(failure: Failure) -> str:
    """What a rank printed before it was killed from outside says nothing about why."""
    return "" if failure.code == -signal.SIGKILL else failure.stderr_tail


def _group_failures(failures: Iterable[Failure]) -> list[FailureGroup]:
    groups: dict[Hashable, list[Failure]] = defaultdict(list)
    for failure in failures:
        groups[_likeness(failure)].append(failure)
    return [FailureGroup(replace(group[0], traceback=""), _members(group)) for group in groups.values()]


def _absent(failures: Sequence[Failure], stacks: Sequence[Stack]) -> list[Stack]:
    """The ranks that the others waited for in vain."""
    waited = {each.rank for each in failures if each.is_consequence}
    others = [stack for stack in stacks if stack.rank not in waited]
    if failures[0].kind is FailureKind.PEER_TIMEOUT:
        # One that gives no account of its calls, as on a node that is silent, may be absent as well.
        unknown = [stack for stack in others if not stack.calls and not is_waiting(stack)]
        return collectives.absent(stacks, waited) or unknown or [stack for stack in others if not is_waiting(stack)]
    return [stack for stack in others if stack.state is RankState.EXITED]


def _mismatch(failures: Sequence[Failure], stacks: Sequence[Stack], code: int) -> list[FailureGroup]:
    """Each way in which one collective was called."""
    groups = []
    for call, callers, is_estimate in collectives.mismatch(stacks, failures)[:MAX_GROUPS]:
        elements = counted(call.size, f"{call.dtype.lower()} element".strip())
        if is_estimate:
            data = f" on about {elements}" if call.size else " on less data"
        else:
            data = f" on {elements}" if call.dtype else ""
        summary = call.name + data + (f" at {call.line}" if call.line else "")
        groups.append(
            FailureGroup(
                Failure(FailureKind.MISMATCH, callers[0].host, callers[0].rank, code, summary), _members(callers)
            )
        )
    return groups


def _members(group: Sequence[Failure | Stack]) -> Members:
    ranks = [each.rank for each in group if each.rank is not None]
    return Members(fold_numbers(ranks) if ranks else None, fold(each.host for each in group))
