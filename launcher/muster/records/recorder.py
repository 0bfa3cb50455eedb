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
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.endings import Outcome
from muster.records import store as records
from muster.system import files
from muster.system.pipes import write_all
from muster.system.secrets import Redactor

_BACKLOG = 32 << 20
_MAX_ATTEMPTS = 100
_PRUNE_EVERY = 600
_FINISH_TIMEOUT = 5


class Recorder:
    """Where a launcher starts a frontend on each node, all keep their output, and the first keeps the rest."""

    def __init__(self, launch: Launch, contact: dict[str, Any] | None, redactor: Redactor) -> None:
        spec, rendezvous = launch.spec, launch.rendezvous
        program = spec.recorded_as or spec.program
        self.redactor = redactor
        self.folder = os.path.join(records.jobs_folder(), launch.job_id)
        self.owns = rendezvous.by_hand or not rendezvous.node_rank
        self.job: dict[str, Any] = {
            "format": records.FORMAT,
            "id": launch.job_id,
            "name": spec.name,
            "known_as": schedulers.job_ids(os.environ),
            "command": [redactor.text(word) for word in program.command],
            "kind": program.kind,
            "one_of_several": rendezvous.by_hand,
            "cwd": spec.program.cwd,
            "backend": launch.backend,
            "hosts": [[host.user, host.name] for host in launch.hosts],
            "host": socket.gethostname(),
            "process": records.identity(os.getpid()),
            "contact": contact,
            "started": time.time(),
        }
        self.attempts: list[dict[str, Any]] = []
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
        attempt = {"number": plan.attempt, "started": time.time(), "master": plan.master, "nodes": nodes}
        self.attempts = [*self.attempts[:1], *self.attempts[1:][2 - _MAX_ATTEMPTS :], attempt]
        self.job |= {"nodes": len({node.host for node in plan.nodes}), "ranks": sum(len(n.ranks) for n in plan.nodes)}
        self._save()

    def attempt_ended(self, end: m.AttemptEnded, verdict: str) -> None:
        usage = [vars(each) for each in sorted(end.usage, key=lambda each: each.rank)]
        self.attempts[-1] = self.attempts[-1] | self._ending(end.outcome, verdict) | {"usage": usage}

    def finish(self, outcome: Outcome, verdict: str) -> None:
        self.job |= self._ending(outcome, verdict)
        self.job |= {"code": outcome.code, "halted": outcome.was_stopped, "restarts": outcome.restarts, "contact": None}
        self._save()
        self.chores.put(None)
        self.thread.join(_FINISH_TIMEOUT)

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
            self.chores.put(partial(self._append, log, rank, stream, data))
        elif not self.dropping:
            self.dropping = True
            self.chores.put(partial(self._append, self.output_log, records.GAP, 2, b""))

    def _save(self) -> None:
        if self.owns:
            self.chores.put(partial(self._replace, "attempts.json", list(self.attempts)))
            self.chores.put(partial(self._replace, "job.json", dict(self.job)))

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
        for folder in (records.jobs_folder(), self.folder):
            os.makedirs(folder, mode=0o700, exist_ok=True)

    def _create(self) -> None:
        self._make_folder()
        self._replace("job.json", dict(self.job))
        stamp = os.path.join(records.jobs_folder(), ".pruned")
        if not os.path.exists(stamp) or time.time() - os.path.getmtime(stamp) > _PRUNE_EVERY:
            files.replace(stamp, "")
            threading.Thread(target=records.prune, daemon=True).start()

    def _replace(self, name: str, content: object) -> None:
        files.replace(f"{self.folder}/{name}", json.dumps(content))

    def _append(self, log: "SegmentedLog", rank: int, stream: int, data: bytes) -> None:
        self.written += len(data)
        log.append(rank, stream, self.redactor.data(data))


class SegmentedLog:
    """Pieces of text in numbered files, of which the first and the last two are kept."""

    def __init__(self, stem: str, make_folder: Callable[[], None]) -> None:
        self.stem, self.make_folder = stem, make_folder
        self.file: int | None = None
        self.segment = self.size = 0

    def append(self, rank: int, stream: int, data: bytes) -> None:
        if self.file is not None and self.size >= records.SEGMENT:
            os.close(self.file)
            self.file, self.size, self.segment = None, 0, self.segment + 1
            if self.segment > 2:
                os.unlink(f"{self.stem}.{self.segment - 2}")
        if self.file is None:
            self.make_folder()
            self.file = os.open(f"{self.stem}.{self.segment}", os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600)
        data = data[-records.SEGMENT :]
        try:
            write_all(self.file, frame := b"%d %d %d\n%b" % (rank, stream, len(data), data))
            self.size += len(frame)
        except OSError:  # half a frame would hide all that follows it
            os.ftruncate(self.file, os.lseek(self.file, self.size, os.SEEK_SET))
