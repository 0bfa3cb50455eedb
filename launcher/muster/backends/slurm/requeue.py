"""Puts a batch job back into Slurm's queue: on the signal of --requeue-on, or to get away from a node.

The rules:

- A job that was stopped or cancelled stays so, and one that has been requeued already is not requeued again.
- The job is never held: Slurm may kill us at any moment after the requeue, and nobody would release it.
- A node is excluded only if another can take its place.
"""

import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from muster import schedulers
from muster.backends.slurm import controller
from muster.backends.slurm.controller import Facts
from muster.errors import MusterError, say
from muster.job.hosts import expand
from muster.job.launch import Launch
from muster.protocol.endings import Failure, FailureKind, Outcome, Reason
from muster.protocol.signals import watched_signals
from muster.records import requeues
from muster.records.requeues import Cause
from muster.schedulers import slurm
from muster.schedulers.base import Ticket
from muster.words import counted, fold

_CUT_OFF = 5.0  # a controller that takes longer than this to answer was out of our reach
_HEAD_START = 10.0  # for the first task, over the others
_TERM_TIMEOUT = 60.0
_SWEEP = 0.5  # Slurm signals one process after another
_TRIES = 3


class _Node(NamedTuple):
    """A line of sinfo."""

    name: str
    host: str
    gres: str
    features: frozenset[str]


def prepare(launch: Launch, outcome: Outcome) -> Callable[[], None] | None:
    """What this muster is to do for a requeue after this ending, once the job's last lines are out."""
    supervision = launch.spec.supervision
    if outcome.reason is Reason.SIGNALLED and outcome.signal == supervision.requeue_on:
        return None if launch.rendezvous.node_rank else _Requeue(launch, outcome, Cause.SIGNAL).carry_out
    if (
        outcome.was_stopped
        or not (_losses(outcome) or _ends_for_a_blamed_node(outcome))
        or not supervision.max_requeues
    ):
        return None
    if not (launch.spec.record and slurm.ticket(os.environ)) or schedulers.enclosing_job(os.environ):
        return None
    if _is_our_turn(launch, outcome):
        return _Requeue(launch, outcome, Cause.NODE).carry_out
    # Under --kill-on-bad-exit our exit would end the task whose turn it is.
    return partial(time.sleep, _HEAD_START) if slurm.is_batch_job(os.environ) else None


def _ends_for_a_blamed_node(outcome: Outcome) -> bool:
    """An exception is the program's, wherever it was raised; unless a check has then found a fault."""
    root = outcome.failure
    causes = [*outcome.faults, *([root] if root and root.kind is not FailureKind.EXCEPTION else [])]
    return any(cause.host in outcome.blamed for cause in causes)


def _is_our_turn(launch: Launch, outcome: Outcome) -> bool:
    """With srun in front there is a muster in each task. The first acts; or, if that is lost, one on the next node."""
    if not (task := slurm.task(os.environ)):
        return True
    if outcome.reason is not Reason.COORDINATOR_LOST:
        return task.rank == 0
    is_second = task.local_rank == 0 and list(task.nodes[1:2]) == [slurm.node_name(os.environ)]
    return is_second and launch.backend == "srun"


class _Requeue:
    """It is noted in the record as soon as it is made, so that the job never reads as having ended in between."""

    def __init__(self, launch: Launch, outcome: Outcome, cause: Cause) -> None:
        self.launch, self.outcome, self.cause = launch, outcome, cause
        self.signals = set(watched_signals(launch.spec.supervision)) - {signal.SIGINT}
        self.has_term = False
        self.is_noted = launch.spec.record and requeues.note(launch.job_id, cause)

    def _drop_note(self) -> None:
        if self.is_noted:
            requeues.drop(self.launch.job_id)

    def carry_out(self) -> None:
        """Returns only when Slurm has told the batch script to end, which must not go on to its next line."""
        with self._outliving_signals():
            try:
                with _shielding_children(self.signals):
                    is_term_due = self._requeue()
            except MusterError as error:
                self._drop_note()
                if self.cause is Cause.SIGNAL:
                    raise MusterError(f"cannot requeue the job: {error}", code=1) from None
                return say(f"cannot requeue the job: {error}") if slurm.is_batch_job(os.environ) else None
            if is_term_due:
                self._await_term(_TERM_TIMEOUT)
                time.sleep(_SWEEP)

    def _await_term(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not (self.has_term or signal.SIGTERM in signal.sigpending()) and time.monotonic() < deadline:
            time.sleep(0.1)

    def _requeue(self) -> bool:
        """Returns whether we have ended a running job."""
        asked_at = time.monotonic()
        parts = _ask(controller.PATIENCE if slurm.is_batch_job(os.environ) else 0)
        was_cut_off = time.monotonic() - asked_at > _CUT_OFF
        if self.outcome.reason is Reason.COORDINATOR_LOST and slurm.is_batch_job(os.environ):
            self._await_term(_HEAD_START)  # node 0 may be well, and it knows best who is not
            parts = _ask(controller.PATIENCE)
        facts, state = parts[0], parts[0]["JobState"]
        # By Slurm, by the script or by another node's muster. Until its first requeue, a job may have another's count.
        is_requeued = int(facts["Restarts"]) not in (0, slurm.requeue_count(os.environ))
        if is_requeued:
            if state in ("PENDING", "COMPLETING") and self.cause is Cause.SIGNAL:
                updates, _ = self._exclusions(parts, self._suspects(parts, was_cut_off))
                controller.call("scontrol", stdin="".join(updates))
            return False  # whoever did it for a lost node has seen to that node, and may have meant ours
        # scancel and the time limit bring the same TERM and the same state.
        is_slurms_doing = facts["Reason"] == "TimeLimit" or facts.get("PreemptTime", "None") != "None"
        ran_out = is_slurms_doing and self.cause is Cause.SIGNAL
        suspects = self._suspects(parts, was_cut_off)
        if not ((state == "RUNNING" or ran_out) and self._may_requeue(facts, suspects)):
            self._drop_note()
            return False
        updates, avoided = self._exclusions(parts, suspects)
        if self.is_noted:
            requeues.note(self.launch.job_id, self.cause, avoided)
        # Slurm may end us before we could say more.
        say("requeueing the job" + (f", away from {fold(avoided)}" if avoided else ""))
        if kept := [name for name in suspects if name not in avoided]:
            say(f"no other node can take the place of {fold(kept)}, so the job may get it again")
        return self._send(facts, updates, only_if_running=not ran_out) and state == "RUNNING"

    def _send(self, before: Facts, updates: list[str], only_if_running: bool) -> bool:
        """A job's nodes can be changed only once it is pending. One scontrol does both, to leave the least gap.

        Returns false if scancel came first.
        """
        order = f"requeue {'Incomplete ' if only_if_running else ''}{controller.name_of(before)}\n"
        for _ in range(_TRIES):
            _, complaint = controller.call("scontrol", stdin="".join([order, *updates]))
            facts = _ask(controller.PATIENCE)[0]
            if facts["Restarts"] != before["Restarts"]:
                if complaint:
                    say(f"scontrol says: {complaint}")
                return True
            if only_if_running and facts["JobState"] != "RUNNING":
                self._drop_note()
                return False
        raise MusterError(complaint)

    def _may_requeue(self, facts: Facts, suspects: list[str]) -> bool:
        is_allowed = facts["Requeue"] == "1" and facts["BatchFlag"] != "0"
        if self.cause is Cause.SIGNAL:
            if not is_allowed:
                raise MusterError("Slurm does not allow it for this one. Submit it with sbatch --requeue.")
            return True
        if not (is_allowed and suspects):
            return False
        if self.outcome.reason is Reason.COORDINATOR_LOST and requeues.has_ended_for_good(self.launch.job_id):
            return False  # while we were cut off from node 0
        ticket = Ticket(slurm.SCHEDULER.name, controller.name_of(facts), requeues=int(facts["Restarts"]))
        if requeues.spent_on_nodes(ticket) >= (limit := self.launch.spec.supervision.max_requeues):
            say(
                f"the job has had its {counted(limit, 'requeue')} for lost or faulty nodes, and ends here. "
                "--max-requeues allows more."
            )
            return False
        return True

    def _suspects(self, parts: list[Facts], was_cut_off: bool) -> list[str]:
        """The nodes of this job to get away from, by Slurm's names for them."""
        granted = [host.name for host in slurm.hosts(os.environ)]
        own, in_use, losses = slurm.node_name(os.environ), set(self.launch.rendezvous.names), _losses(self.outcome)
        hosts = {*self.outcome.blamed, *(host for host, _ in losses)}
        if in_use and in_use <= {host for host, loss in losses if _is_of_the_transport(loss)}:
            hosts.clear()  # srun has ended on all at once: someone has cancelled the step, or Slurm has (see below)
        silent = {host for host, loss in losses if loss.kind is FailureKind.NODE_SILENT}
        if own and silent and (was_cut_off or len(silent) >= max(2, len(in_use or granted) - 1)):
            hosts = hosts - silent | {own}  # it is we who were lost
        if hosts - set(granted):  # an agent goes by its host's name
            short = {host.partition(".")[0] for host in hosts}
            hosts |= {
                node.name
                for node in _nodes("--all", f"--nodes={fold(granted)}")
                if node.host.partition(".")[0] in short
            }
        if parts[0]["JobState"] == "RUNNING":  # under --no-kill, Slurm takes a dead node out of the job
            hosts |= set(granted) - {name for facts in parts for name in _listed(facts, "NodeList")}
        return [name for name in granted if name in hosts]

    def _exclusions(self, parts: list[Facts], suspects: list[str]) -> tuple[list[str], list[str]]:
        """The orders for scontrol, and the nodes that they exclude."""
        updates, avoided = [], []
        for facts, granted in zip(parts, slurm.components(os.environ), strict=False):
            if names := _replaceable(facts, granted, [name for name in suspects if name in granted]):
                # The first component of a heterogeneous job has the id of the whole.
                job = controller.name_of(facts) + ("+0" if facts.get("HetJobId") == facts["JobId"] else "")
                order = f"update JobId={job} ExcNodeList={fold([*_listed(facts, 'ExcNodeList'), *names])}"
                if set(required := _listed(facts, "ReqNodeList")) & set(names):
                    order += f" ReqNodeList={fold(name for name in required if name not in names)}"
                updates.append(f"{order}\n")
                avoided += names
        return updates, avoided

    @contextmanager
    def _outliving_signals(self) -> Iterator[None]:
        """The requeue brings TERM to every process of the job."""

        def note(number: int, frame: object) -> None:
            self.has_term |= number == signal.SIGTERM

        handlers = {number: signal.signal(number, note) for number in self.signals}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


@contextmanager
def _shielding_children(signals: set[int]) -> Iterator[None]:
    """scontrol must not die of that TERM either. It inherits the mask; an ignored signal would be lost to us."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _ask(patience: float) -> list[Facts]:
    """Our job's record, or one for each of its components. Asked for an array's last task, scontrol shows all."""
    job = slurm.job_id(os.environ) or ""
    found = controller.ask(job, patience=patience)
    return [facts for facts in found if facts["JobId"] == job or "HetJobId" in facts]


def _losses(outcome: Outcome) -> list[tuple[str, Failure]]:
    """Each lost host, with a failure like its own. Beside the coordinator's verdict, the driver adds only aftermath."""
    endings = [outcome] if outcome.node is None else [outcome, *outcome.other_nodes]
    groups = [group for each in endings for group in each.failures]
    return [
        (host, group.example) for group in groups if group.example.is_node_loss for host in expand(group.members.hosts)
    ]


def _is_of_the_transport(loss: Failure) -> bool:
    return bool(loss.transport) and loss.kind is FailureKind.NODE_LOST


def _replaceable(facts: Facts, granted: list[str], suspects: list[str]) -> list[str]:
    """Those for which the job could get another node. Without enough, it would stay in the queue for ever."""
    if not suspects:
        return []
    nodes = {node.name: node for node in _nodes(f"--partition={facts['Partition']}")}
    others = nodes.keys() - {*granted, *_listed(facts, "ExcNodeList")}
    if (reservation := facts.get("Reservation", "(null)")) != "(null)":
        found = re.search(r"\bNodes=(\S+)", controller.call("scontrol", "show", "reservation", reservation)[0])
        others &= set(expand(found[1])) if found else set()
    asked_for = set(re.findall(r"[\w.-]+", facts.get("Features", "")))
    replaceable = []
    for lost in filter(None, map(nodes.get, suspects)):
        alike = (name for name in others if nodes[name].gres == lost.gres)
        if stand_in := next((name for name in alike if lost.features & asked_for <= nodes[name].features), None):
            others.remove(stand_in)
            replaceable.append(lost.name)
    return replaceable


def _nodes(*selection: str) -> list[_Node]:
    table, _ = controller.call("sinfo", "--Node", "--noheader", "--format=%N|%n|%G|%f", *selection)
    rows = [row for line in table.splitlines() if len(row := line.split("|")) == len(_Node._fields)]
    # Equal nodes may have their GPUs at different sockets, as in gpu:a100:4(S:0-1).
    return [
        _Node(name, host, re.sub(r"\(S:.*?\)", "", gres), frozenset(features.split(",")))
        for name, host, gres, features in rows
    ]


def _listed(facts: Facts, key: str) -> list[str]:
    return [] if facts.get(key, "") in ("", "(null)") else expand(facts[key])
