"""Keeps a job's record. A thread does the writing, so a full, read-only or stalled disk never touches the job."""

import json
import os
import queue
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from muster.job.allocation import scheduler_ids
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.records import store as records
from muster.system import files
from muster.system.pipes import write_all

_SECRET = r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|(?:^|_)(?:API)?KEY(?:_|$)"
_BACKLOG = 32 << 20
_MAX_ATTEMPTS = 100
_PRUNE_EVERY = 600


class Recorder:
    def __init__(self, launch: Launch, backend: str, contact: dict[str, Any] | None) -> None:
        """Where a launcher starts a frontend on each node, all keep their output and the first keeps the rest."""
        spec, rendezvous = launch.spec, launch.rendezvous
        self.folder = os.path.join(records.jobs_folder(), spec.id)
        self.frontend, self.owns = rendezvous.index or 0, rendezvous.by_hand or not rendezvous.index
        variables = {**os.environ, **spec.env_templates, **spec.env}
        secrets = {value for name, value in variables.items() if len(value) >= 8 and re.search(_SECRET, name.upper())}
        self.secrets = sorted(map(os.fsencode, secrets), key=len, reverse=True)
        self.job: dict[str, Any] = {
            "format": records.FORMAT,
            "id": spec.id,
            "name": spec.name,
            "known_as": scheduler_ids(os.environ),
            "command": [self._clean(word) for word in (spec.stands_for or spec).command],
            "kind": (spec.stands_for or spec).kind,
            "one_of_several": rendezvous.by_hand,
            "cwd": spec.cwd,
            "backend": backend,
            "hosts": [[host.user, host.name] for host in spec.hosts],
            "host": socket.gethostname(),
            "process": records.identity(os.getpid()),
            "contact": contact,
            "started": time.time(),
        }
        self.attempts: list[dict[str, Any]] = []
        self.queued = self.written = self.segment = self.size = 0
        self.dropping = False
        self.file: int | None = None
        self.chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()
        if self.owns:
            self.chores.put(self._create)

    def output(self, rank: int, stream: int, data: bytes) -> None:
        if self.queued - self.written < _BACKLOG:
            self.dropping = False
            self.queued += len(data)
            self.chores.put(partial(self._append, rank, stream, data))
        elif not self.dropping:
            self.dropping = True
            self.chores.put(partial(self._append, -1, 2, b""))

    def planned(self, plan: m.Planned, connected: list[float]) -> None:
        """`connected` says how long after the command each node's agent began."""
        nodes = []
        for index, node in enumerate(plan.nodes):
            begin = connected[index] if len(connected) == len(plan.nodes) else 0
            spans = {stage: [round(begin + moment, 3) for moment in span] for stage, span in node.spans.items()}
            nodes.append({"host": node.host, "ranks": node.ranks, "spans": {"connect": [0, round(begin, 3)], **spans}})
        attempt = {"number": plan.attempt, "started": time.time(), "master": plan.master, "nodes": nodes}
        self.attempts = [*self.attempts[:1], *self.attempts[1:][2 - _MAX_ATTEMPTS :], attempt]
        self.job |= {"nodes": len({node.host for node in plan.nodes}), "ranks": sum(len(n.ranks) for n in plan.nodes)}
        self._save()

    def ended(self, end: m.Ended) -> None:
        usage = [vars(each) for each in sorted(end.usage, key=lambda each: each.rank)]
        self.attempts[-1] = self.attempts[-1] | {"ended": time.time(), "cause": self._clean(end.cause), "usage": usage}

    def finish(self, finished: m.Finished) -> None:
        self.job |= {
            "ended": time.time(),
            "code": finished.code,
            "halted": bool(finished.halted_by),
            "cause": self._clean(finished.text),
            "restarts": finished.restarts,
            "contact": None,
        }
        self._save()
        self.chores.put(None)
        self.thread.join(5)

    def _clean(self, text: str) -> str:
        return self._redact(text.encode(errors="backslashreplace")).decode()

    def _redact(self, data: bytes) -> bytes:
        for secret in self.secrets:
            data = data.replace(secret, b"[secret]")
        return data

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

    def _append(self, rank: int, stream: int, data: bytes) -> None:
        self.written += len(data)
        stem = f"{self.folder}/output.{self.frontend}"
        if self.file is not None and self.size >= records.SEGMENT:
            os.close(self.file)
            self.file, self.size, self.segment = None, 0, self.segment + 1
            if self.segment > 2:
                os.unlink(f"{stem}.{self.segment - 2}")
        if self.file is None:
            self._make_folder()
            self.file = os.open(f"{stem}.{self.segment}", os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600)
        data = self._redact(data)[-records.SEGMENT :]
        try:
            write_all(self.file, frame := b"%d %d %d\n%b" % (rank, stream, len(data), data))
            self.size += len(frame)
        except OSError:  # half a frame would hide all that follows it
            os.ftruncate(self.file, os.lseek(self.file, self.size, os.SEEK_SET))
