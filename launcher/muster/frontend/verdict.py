"""Puts an Outcome into words: the root cause, its consequences, and the cure where one is known.

Nothing but the user reads what is made here.
"""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from muster.control.diagnosis import (
    WAITING_FRAME,
    error_line,
    is_alike,
    is_in_torch_distributed,
    is_waiting,
    last_words,
)
from muster.control.restarts import REPEATS
from muster.frontend.cures import cure_for, cure_for_start
from muster.protocol import messages as m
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
from muster.words import beneath, fate, fold, fold_texts, indent, signal_name, with_numbers

_MAX_LATER_FAILURES = 3


def describe(outcome: Outcome, name_hosts: bool = True) -> str:
    """The job's last lines; none if it succeeded. `name_hosts` is false where the job has no host but this one."""
    endings = [outcome, *outcome.other_nodes]
    of_job = [_describe(each, name_hosts) for each in endings if each.node is None]
    of_nodes = fold_texts((each.node, _describe(each, name_hosts=False)) for each in endings if each.node is not None)
    lines = [*of_job, of_nodes, fold_texts((each.host, each.summary) for each in outcome.faults), *outcome.notes]
    if outcome.is_repeated:
        lines.append(
            f"That is the same exception at the same line {REPEATS} times running, with no progress in between, "
            "so the job does not restart again."
        )
    if outcome.blamed and outcome.reason is not Reason.OUTPUT_CLOSED:
        lines.append(f"To keep the next job off the blamed nodes: --exclude={fold(outcome.blamed)}")
    return "\n".join(filter(None, lines))


def describe_restart(restart: m.Restarting) -> str:
    outcome = replace(restart.outcome, blamed=[])
    if not restart.is_free:
        when = f" in {restart.delay:g} s" if restart.delay else ""
        return f"{describe(outcome)}\nRestarting ({outcome.restarts} of {restart.max_restarts}){when}."
    onward = "a spare takes its place" if restart.has_spare else "going on without it"
    if restart.shed:
        has_fault = outcome.faults or (outcome.failure and outcome.failure.kind is FailureKind.HARDWARE)
        why = "is faulty" if has_fault else "was the first cause twice running"
        return f"{describe(outcome)}\n{fold(restart.shed)} {why}; {onward}."
    if outcome.failure and outcome.node is None:
        return f"lost {outcome.failure.host} ({outcome.failure.summary}); {onward}"
    return describe(outcome)


def describe_silence(silence: m.Silent) -> str:
    return (
        f"the job has shown no progress for {silence.seconds:g} s. It is left running; --hang-timeout would end it.\n"
        + describe_stacks(silence.stacks)
    )


def describe_stacks(groups: Sequence[StackGroup]) -> str:
    """Each stack, and then one line that sums them up."""
    blocks, clauses = [], []
    for group in groups:
        stack, is_one = group.example, (group.members.ranks or "").isdigit()
        if stack.frames:
            native = [f"native frames of rank {stack.rank}:", indent(stack.native)] if stack.native else []
            workers = [f"a DataLoader worker of rank {stack.rank}:" + beneath(frames) for frames in stack.workers]
            blocks.append(f"{_who(group.members)}:\n" + indent("\n".join(stack.frames + native + workers)))
        if stack.exception and not is_waiting(stack):
            blocks.append(f"rank {stack.rank} has raised this, and has not ended:\n{indent(stack.exception)}")
        if is_waiting(stack):
            clauses.append(
                f"{_who(group.members, with_hosts=False)} {'waits' if is_one else 'wait'} in {_function(stack)}"
            )
        elif stack.workers:
            worker = f"a DataLoader worker, which is in {stack.workers[0][-1].rpartition(' in ')[2]}"
            clauses.append(f"{_who(group.members)} {'waits' if is_one else 'wait'} for {worker}")
        elif stack.frames:
            clauses.append(f"{_who(group.members)} {'is' if is_one else 'are'} in {_function(stack)}")
        else:
            clauses.append(f"{_who(group.members)} {describe_state(stack)}")
    return "\n".join([*blocks, "; ".join(clauses)])


def describe_state(stack: Stack) -> str:
    """Why it has no frames."""
    return {
        RankState.RUNNING: "",
        RankState.NOT_STARTED: "has not started",
        RankState.EXITING: "is exiting",
        RankState.EXITED: f"exited with code {stack.code}",
        RankState.STOPPED: "is stopped by a signal or a debugger",
        RankState.NO_HANDLER: f"runs {stack.program}, which shows no Python stack",
        RankState.UNRESPONSIVE: "is outside Python, or stuck in the kernel",
        RankState.IN_MPI_FINALIZE: "is in MPI_Finalize",
        RankState.NODE_SILENT: "did not answer",
    }[stack.state]


def _describe(outcome: Outcome, name_hosts: bool) -> str:
    match outcome.reason:
        case Reason.SOURCE_SAVED:
            return "stopped, since its source was saved."
        case Reason.SUCCEEDED | Reason.SWEPT | Reason.OUTPUT_CLOSED:
            return ""
        case Reason.SIGNALLED:
            where = f" on {outcome.host}" if outcome.host else ""
            return f"stopped by {signal_name(outcome.signal or 0)}{where}."
        case Reason.STOP_COMMAND:
            return "stopped by `muster stop`."
        case Reason.NODE_JOINED:
            return f"{outcome.host} has joined; starting again with it"
        case Reason.COORDINATOR_LOST:
            root = outcome.failures[0].example
            return f"lost node 0, {root.host}: {root.summary}."
        case Reason.HUNG:
            return _describe_hang(outcome)
        case Reason.ERROR:
            return _describe_error(outcome.failures, name_hosts)
        case Reason.RANK_FAILED | Reason.NODE_LOST:
            return "\n".join(_describe_failures(outcome))


def _describe_hang(outcome: Outcome) -> str:
    blamed = outcome.failures[0]
    head = f"the job hung: it showed no progress for {outcome.seconds:g} s."
    if blamed.example.kind is FailureKind.MISMATCH:
        return f"{head}\n{_describe_mismatch(outcome.failures)}"
    if blamed.example.kind is not FailureKind.MPI_FINALIZE:
        return f"{head}\n{describe_stacks(outcome.stacks)}"
    return (
        f"the job hung in MPI_Finalize: {_who(blamed.members)} did not get out of it, or of the exit around it, "
        f"in {outcome.seconds:g} s.\nEvery rank had finished its work with MPI. MPICH 4.0 over UCX is known to "
        "deadlock there across hosts: end the script with `MPI.COMM_WORLD.barrier(); time.sleep(0.3)`, "
        "or use another MPI.\n"
        "If MPI_Finalize is only slow, as under a tracer, allow it more time with --hang-timeout."
    )


def _describe_mismatch(groups: Sequence[FailureGroup]) -> str:
    odd, *others = (
        f"{_who(group.members, with_hosts=group is groups[0])} called {group.example.summary}" for group in groups
    )
    return f"{odd}, where {', and '.join(reversed(others))}."


def _describe_error(groups: Sequence[FailureGroup], name_hosts: bool) -> str:
    root = groups[0].example
    match root.kind:
        case FailureKind.UNKILLABLE:
            return f"cannot start again beside the processes on {root.host}."
        case FailureKind.NODE_UNREACHED:
            return f"muster did not start there: {_with_output(root)}\n{cure_for_start(root)}"
    if root.is_failed_check or (root.kind is FailureKind.NODE_NOT_READY and name_hosts):
        return "\n".join(f"{group.members.hosts}: {group.example.summary}" for group in groups)
    return "\n".join(group.example.summary for group in groups)


def _describe_failures(outcome: Outcome) -> list[str]:
    first, *others = outcome.failures
    root = first.example
    if root.kind is FailureKind.RAY_DRIVER:
        return [root.summary]
    if root.transport:
        return [_with_output(root)]
    if root.kind is FailureKind.MISMATCH:
        return [_describe_mismatch(outcome.failures)]
    if root.kind is FailureKind.NEVER_ARRIVED:
        raised = _shorten(error_line(others[0].example))
        return [
            f"{_who(first.members)} never arrived where {_who(others[0].members)} waited.",
            indent(describe_stacks(outcome.stacks)),
            f"The ranks that waited raised: {raised}" if raised else "So init_process_group could never return.",
        ]
    twins = others.pop(0).members if others and is_alike(others[0].example, root) else None
    if root.is_node_loss:
        lines = [f"lost {root.host}{f' and {twins.hosts}' if twins else ''}: {root.summary}."]
    else:
        lines = _describe_rank(first, twins)
    if waiting := next((group for group in others if group.example.is_consequence), None):
        lines.append(f"As a consequence, {_who(waiting.members)} failed in a collective.")
    for group in [group for group in others if group is not waiting][:_MAX_LATER_FAILURES]:
        lines.append(
            f"Afterwards, {_who(group.members)}: {_shorten(error_line(group.example)) or _fate(group.example)}"
        )
    signs = [root.summary or last_words(root), "" if root.traceback and root.code >= 0 else last_words(root)]
    is_explained = root.kind is FailureKind.HARDWARE or any(each.host == root.host for each in outcome.faults)
    if not is_explained and (cure := cure_for("\n".join(signs), root)):
        lines.append(cure)
    return lines


def _describe_rank(group: FailureGroup, twins: Members | None) -> list[str]:
    root = group.example
    head = f"{_who(group.members)} {_fate(root)}"
    if twins:
        head += f", with the same error as {_who(twins)}"
    shown = root.traceback or root.summary or (root.stderr_tail and f"The end of its stderr:\n{root.stderr_tail}")
    if root.code < 0 and root.summary:  # an error of C++, in a thread of its own; where Python was says less
        shown = root.summary
    return [head + (":" if shown else "."), *filter(None, [indent(shown), root.evidence])]


def _with_output(failure: Failure) -> str:
    """Of a node that the driver missed: what it saw, and what the transport printed."""
    return f"{failure.summary}.{beneath(failure.stderr_tail.splitlines())}"


def _function(stack: Stack) -> str:
    """The innermost function; of torch's, the one that the user called."""
    if stack.waits_in and not is_in_torch_distributed(stack):
        return stack.waits_in
    frames = stack.frames
    while len(frames) > 1 and all(re.search(WAITING_FRAME, frame) for frame in frames[-2:]):
        if frames[-2].endswith(" wrapper"):
            break
        frames = frames[:-1]
    return frames[-1].rpartition(" in ")[2]


def _who(members: Members, with_hosts: bool = True) -> str:
    if members.ranks is None:
        return members.hosts
    ranks = with_numbers("rank", members.ranks)
    return f"{ranks} on {members.hosts}" if with_hosts else ranks


def _fate(failure: Failure) -> str:
    return "failed" if failure.traceback and failure.code >= 0 else fate(failure.code)


def _shorten(text: str) -> str:
    return textwrap.shorten(text, 240, placeholder=" ...")
