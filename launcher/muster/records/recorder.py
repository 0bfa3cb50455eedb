"""Keeps a job's record. A thread does the writing, so a full, read-only or stalled disk never touches the job."""

import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from muster import schedulers
from muster.job.frozen import Frozen
from muster.job.launch import Launch, make_id
from muster.job.spec import JobSpec
from muster.protocol import messages as m
from muster.protocol.endings import FailureKind, Outcome
from muster.protocol.timeouts import Timeouts
from muster.records import store as records
from muster.records.store import Piece
from muster.schedulers import slurm
from muster.schedulers.base import Ticket
from muster.system import files, folders
from muster.system.pipes import write_all
from muster.system.secrets import Redactor

_BACKLOG = 32 << 20
_MAX_ATTEMPTS = 100
_PRUNE_EVERY = 600
_FINISH_TIMEOUT = 5


def record_submission(spec: JobSpec, ticket: Ticket, submitted_at: float, frozen: Frozen | None) -> None:
    """So that a job is known while it waits in a queue."""
    redactor = Redactor(os.environ, spec.environment.env_templates, spec.environment.env)
    job = _describe(spec, make_id(), redactor, ticket)
    job |= {"known_as": [ticket.job], "backend": ticket.scheduler.lower(), "started": submitted_at}
    job["frozen"] = frozen and frozen.summary
    with suppress(OSError):
        if folders.answers(records.jobs_folder()):
            files.replace(f"{records.make_folder(job['id'])}/job.json", json.dumps(job))


def _describe(spec: JobSpec, job_id: str, redactor: Redactor, ticket: Ticket | None) -> dict[str, Any]:
    program = spec.recorded_as or spec.program
    return {
        "format": records.FORMAT,
        "id": job_id,
        "name": spec.name,
        "ticket": ticket._asdict() if ticket else None,
        "command": [redactor.text(word) for word in program.command],
        "kind": program.kind,
        "cwd": spec.program.cwd,
        "host": socket.gethostname(),
        "hosts": [],
        "process": None,
    }


class Recorder:
    """Where a launcher starts a frontend on each node, all keep their output, and the first keeps the rest."""

    def __init__(self, launch: Launch, contact: dict[str, Any] | None, redactor: Redactor) -> None:
        rendezvous, ticket = launch.rendezvous, schedulers.ticket(os.environ)
        self.launch, self.redactor = launch, redactor
        self.folder = os.path.join(records.jobs_folder(), launch.job_id)
        self.owns = rendezvous.by_hand or not rendezvous.node_rank
        self.job = _describe(launch.spec, launch.job_id, redactor, ticket) | {
            "known_as": schedulers.job_ids(os.environ),
            "one_of_several": rendezvous.by_hand,
            "backend": launch.backend,
            "hosts": [[host.user, host.name] for host in launch.hosts],
            "process": records.identity(os.getpid()),
            "contact": contact,
            "started": time.time(),
            "frozen": launch.frozen and launch.frozen.summary,  # git's answer comes into it a little later
        }
        self.attempts: list[dict[str, Any]] = []
        self.last_setback: tuple[dict[str, Any], Outcome] | None = None
        node_rank = rendezvous.node_rank or 0
        self.output_log = SegmentedLog(f"{self.folder}/output.{node_rank}", self._make_folder)
        self.debug_log = SegmentedLog(f"{self.folder}/debug.{node_rank}", self._make_folder)
        self.queued = self.written = 0
        self.dropping = False
        self.chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()
        if self.owns:
            self.chores.put(self._create)
            if ticket and (ticket.array or ticket.requeues):
                threading.Thread(target=self._check, args=(ticket,), daemon=True).start()

    def output(self, rank: int, stream: int, data: bytes) -> None:
        self._queue(self.output_log, rank, stream, data)

    def debug(self, line: str) -> None:
        self._queue(self.debug_log, 0, 1, f"{line}\n".encode(errors="backslashreplace"))

    def attempt_started(self, plan: m.AttemptStarted, agent_delays: Mapping[int, float]) -> None:
        """`agent_delays` says how long after the command each node's agent began."""
        nodes = []
        for node_rank, node in enumerate(plan.nodes):
            begin = agent_delays.get(node_rank, 0) if len(agent_delays) == len(plan.nodes) else 0
            spans = {stage: [round(begin + moment, 3) for moment in span] for stage, span in node.spans.items()}
            nodes.append({"host": node.host, "ranks": node.ranks, "spans": {"connect": [0, round(begin, 3)], **spans}})
        number = self.attempts[-1]["number"] + 1 if self.attempts else 0  # a new coordinator counts from 0 again
        attempt = {"number": number, "started": time.time(), "master": plan.master, "nodes": nodes}
        self._close_attempt(*self.last_setback or ({"ended": attempt["started"]}, None))
        self.last_setback = None
        self.attempts = [*self.attempts[:1], *self.attempts[1:][2 - _MAX_ATTEMPTS :], attempt]
        self.job |= {"nodes": len({node.host for node in plan.nodes}), "ranks": sum(len(n.ranks) for n in plan.nodes)}
        self.job["step"] = None
        self._save()

    def step(self, number: int) -> None:
        self.job["step"] = number
        if self.owns:
            self.chores.put(self._write_job)

    def attempt_ended(self, end: m.AttemptEnded, verdict: str) -> None:
        if end.step is not None:
            self.job["step"] = end.step
        usage = [vars(each) for each in sorted(end.usage, key=lambda each: each.rank)]
        self._close_attempt(self._ending(end.outcome, verdict) | {"usage": usage}, end.outcome)
        self._save()

    def restarting(self, outcome: Outcome, verdict: str) -> None:
        """No AttemptEnded comes if the coordinator's node was lost. Nor need the attempt end, if a spare was."""
        self.last_setback = self._ending(outcome, verdict), outcome

    def finish(self, outcome: Outcome, verdict: str) -> None:
        ending = self._ending(outcome, verdict)
        self._close_attempt(ending, outcome)
        ending |= {"code": outcome.code, "halted": outcome.was_stopped, "restarts": outcome.restarts, "contact": None}
        self.chores.put(partial(self.job.update, ending))  # in its turn: who sees the ending has seen all the output
        self._save()
        self.chores.put(None)
        self.thread.join(_FINISH_TIMEOUT)

    def _close_attempt(self, ending: dict[str, Any], outcome: Outcome | None) -> None:
        """Unless it has an ending already."""
        if not self.attempts or "ended" in self.attempts[-1]:
            return
        hung = outcome.seconds if outcome else 0
        if outcome and outcome.failure and outcome.failure.kind is FailureKind.NODE_SILENT:
            hung = Timeouts.of(self.launch).node  # the ranks waited for it for as long as we did
        self.attempts[-1] = self.attempts[-1] | ending | {"step": self.job["step"], "hung": hung}

    def _ending(self, outcome: Outcome, verdict: str) -> dict[str, Any]:
        ending: dict[str, Any] = {
            "ended": time.time(),
            "reason": outcome.reason.value,
            "cause": self.redactor.text(verdict),
        }
        if root := outcome.failure:
            ending["failure"] = {"kind": root.kind.value, "rank": root.rank, "host": root.host, "code": outcome.code}
        return ending

    def _queue(self, log: "SegmentedLog", rank: int, stream: int, data: bytes) -> None:
        if self.queued - self.written < _BACKLOG:
            self.dropping = False
            self.queued += len(data)
            self.chores.put(partial(self._append, log, Piece(rank, stream, data, time.time())))
        elif not self.dropping:
            self.dropping = True
            self.chores.put(partial(self._append, self.output_log, Piece(records.GAP, 2, b"", time.time())))

    def _save(self) -> None:
        if self.owns:
            self.chores.put(partial(self._replace, "attempts.json", list(self.attempts)))
            self.chores.put(self._write_job)

    def _check(self, ticket: Ticket) -> None:
        """In a thread of its own, since Slurm may be slow to answer."""
        if (checked := slurm.checked(ticket, os.environ)) != ticket:
            self.job["ticket"] = checked._asdict()
            self.chores.put(self._write_job)

    # The rest runs in the thread.

    def _work(self) -> None:
        pulse = time.monotonic()
        while True:
            with suppress(OSError, queue.Empty):
                if time.monotonic() - pulse >= records.PULSE:
                    pulse = time.monotonic()
                    os.utime(f"{self.folder}/job.json")
                if not (chore := self.chores.get(timeout=records.PULSE)):
                    return
                chore()

    def _make_folder(self) -> None:
        records.make_folder(self.launch.job_id)

    def _create(self) -> None:
        self._make_folder()
        self._write_job()
        stamp = os.path.join(records.jobs_folder(), ".pruned")
        if not os.path.exists(stamp) or time.time() - os.path.getmtime(stamp) > _PRUNE_EVERY:
            files.replace(stamp, "")
            threading.Thread(target=records.prune, daemon=True).start()

    def _write_job(self) -> None:
        self._replace("job.json", dict(self.job))

    def _replace(self, name: str, content: object) -> None:
        files.replace(f"{self.folder}/{name}", json.dumps(content))

    def _append(self, log: "SegmentedLog", piece: Piece) -> None:
        self.written += len(piece.data)
        log.append(piece._replace(data=self.redactor.data(piece.data)))


class SegmentedLog:
    """Pieces of text in numbered files, of which the first and the last two are kept."""

    def __init__(self, stem: str, make_folder: Callable[[], None]) -> None:
        self.stem, self.make_folder = stem, make_folder
        self.file: int | None = None
        self.segment = self.size = 0

    def append(self, piece: Piece) -> None:
        if self.file is not None and self.size >= records.SEGMENT:
            os.close(self.file)
            self.file, self.size, self.segment = None, 0, self.segment + 1
            if self.segment > 2:
                os.unlink(f"{self.stem}.{self.segment - 2}")
        if self.file is None:
            self.make_folder()
            self.file = os.open(f"{self.stem}.{self.segment}", os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600)
        data = piece.data[-records.SEGMENT :]
        frame = b"%d %d %d %.3f\n%b" % (piece.rank, piece.stream, len(data), piece.time or 0, data)
        try:
            write_all(self.file, frame)
            self.size += len(frame)
        except OSError:  # half a frame would hide all that follows it
            os.ftruncate(self.file, os.lseek(self.file, self.size, os.SEEK_SET))
