"""The records of jobs, as they lie on disk. docs/history.md gives the format."""

import heapq
import json
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from muster.errors import MusterError
from muster.forkserver import tree
from muster.schedulers.base import Ticket
from muster.system import files
from muster.system.folders import state_home

if TYPE_CHECKING:
    from muster.schedulers.queues import Entry

FORMAT = 2
SEGMENT = 8 << 20  # of a frontend's output, the first segment and the last two are kept
MAX_AGE = 30 * 86400
MAX_COUNT = 2000
MAX_BYTES = 1 << 30
GAP = -1  # in place of a rank, where output was left out
PULSE = 60  # a running job touches its record this often
REQUEUE = "requeue.json"
ACTIVE = ("running", "queued")
ENDING = ("ended", "code", "halted", "reason", "cause", "failure")  # the keys that a job's end adds


class Piece(NamedTuple):
    """Of a rank's output."""

    rank: int
    stream: int
    data: bytes
    time: float | None = None  # format 1 has none


def jobs_folder() -> str:
    return os.path.join(state_home(), "jobs")


def make_folder(job_id: str) -> str:
    folder = os.path.join(jobs_folder(), job_id)
    for each in (jobs_folder(), folder):
        os.makedirs(each, mode=0o700, exist_ok=True)
    return folder


def identity(pid: int) -> list[Any] | None:
    """What tells this process from any other that has had, or will have, its number."""
    try:
        process = tree.Process(pid)
        here = files.read("/proc/sys/kernel/random/boot_id") + os.readlink("/proc/self/ns/pid")
        return None if process.ended else [here, pid, process.started]
    except OSError:
        return None


class Record:
    """The folder of one start of muster, or of one `muster submit`. runs.py puts those of one job together.

    Raises OSError, ValueError, KeyError or TypeError if it holds no record that we can read.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        with open(f"{folder}/job.json", "rb") as file:
            self.job: dict[str, Any] = json.loads(file.read())
        if self.job["format"] > FORMAT:
            raise ValueError("a later muster wrote it")
        self.id: str = self.job["id"]
        self.ticket = Ticket(**self.job["ticket"]) if self.job.get("ticket") else None
        self.is_submission = self.ticket is not None and self.ticket.requeues < 0

    def attempts(self) -> list[dict[str, Any]]:
        attempts = list(self._read("attempts.json") or ())
        if attempts and "ended" not in attempts[-1]:
            attempts[-1]["step"] = self.job.get("step")
        return attempts

    def requeue(self) -> dict[str, Any] | None:
        """Why muster has requeued the job, if it has."""
        return self._read(REQUEUE) or None

    def _read(self, name: str) -> Any:
        with suppress(OSError, ValueError), open(f"{self.folder}/{name}", "rb") as file:
            return json.load(file)
        return None

    def last_seen(self) -> float:
        return float(self.job.get("ended") or os.stat(f"{self.folder}/job.json").st_mtime)

    def until(self) -> float:
        """For how long its muster has run."""
        if self.is_submission:
            return float(self.job["started"])
        return time.time() if self.state() == "running" else self.last_seen()

    def summary(self) -> dict[str, Any]:
        """What may be shown: not the key, nor an address that may hold a password."""
        shown = {name: value for name, value in self.job.items() if name not in ("contact", "process", "ticket")}
        if self.job["kind"] == "module":
            shown["command"] = ["-m", *self.job["command"]]
        return shown | {"state": self.state(), "seconds": max(0, self.until() - self.job["started"])}

    def address(self) -> tuple[str, int] | None:
        """Where its frontend listens, if we can reach that from here."""
        contact = self.job.get("contact")
        if contact and self.job["host"] == socket.gethostname():
            return contact["loopback"], contact["port"]
        return (self.job["host"], contact["port"]) if contact and contact["public"] else None

    def pid(self) -> int | None:
        """Of its muster, if that runs on this host."""
        process = self.job["process"]
        return process[1] if process and identity(process[1]) == process else None

    def state(self) -> str:
        """It is "queued" for as long as its scheduler has a later start of the job to come, or under way."""
        if not self.ticket:
            return self.own_state()
        if self.is_submission:
            return self._state_of_submission()
        if not self.ticket.cluster or ("ended" not in self.job and self._is_alive):
            return self.own_state()
        if (entries := self.queue_entries()) is None:
            is_queued = bool(self.requeue()) and time.time() - self.last_seen() < MAX_AGE
        elif entry := entries.get(self.ticket.job):
            is_queued = entry.requeues > self.ticket.requeues or bool(self.requeue())
        else:
            is_queued = False
        return "queued" if is_queued else self.own_state()

    def own_state(self) -> str:
        """What has become of this one muster."""
        if "ended" in self.job:
            if "code" not in self.job:
                return "ended"
            return "done" if not self.job["code"] else "stopped" if self.job["halted"] else "failed"
        if self.is_submission:
            return "ended"
        return "killed" if self._is_alive is False else "running"

    @cached_property
    def _is_alive(self) -> bool | None:
        """None if there is no telling from here."""
        process, ours = self.job["process"], identity(os.getpid())
        if process and ours and process[0] == ours[0]:
            return bool(self.pid())
        if time.time() - self.last_seen() > 10 * PULSE:
            return False
        if address := self.address():
            try:
                socket.create_connection(address, timeout=0.5).close()
            except OSError as error:  # a firewall says nothing about the job
                return False if isinstance(error, ConnectionRefusedError) else None
            return True
        return None

    def _state_of_submission(self) -> str:
        assert self.ticket
        if "ended" in self.job:
            return self.own_state()
        if (entries := self.queue_entries()) is None:  # a Ray cluster may well be gone for good
            is_trusted = self.ticket.scheduler == "Slurm" and time.time() - self.job["started"] < MAX_AGE
            return "queued" if is_trusted else "unknown"
        if any(entry.phase == "pending" for entry in entries.values()):
            return "queued"
        if entries:
            return "running"
        if time.time() - self.job["started"] > PULSE:  # else the answer may be older than the submission
            self.close_submission()
        return "ended"

    def close_submission(self, **ending: Any) -> None:
        """Then nobody need ask its scheduler again."""
        self.job |= {"ended": time.time(), **ending}
        with suppress(OSError):
            files.replace(f"{self.folder}/job.json", json.dumps(self.job))

    def queue_entries(self) -> "dict[str, Entry] | None":
        from muster.schedulers import queues

        return queues.entries(self.ticket) if self.ticket else {}

    def output(self, offsets: dict[str, int], log: str = "output") -> Iterator[Piece]:
        """What lies beyond `offsets`, which it advances, in the order of its writing. `log` is output or debug."""
        segments: dict[int, list[int]] = {}
        for name in os.listdir(self.folder):
            if found := re.fullmatch(rf"{log}\.(\d+)\.(\d+)", name):
                segments.setdefault(int(found[1]), []).append(int(found[2]))
        of_nodes = (_pieces(f"{self.folder}/{log}.{node}", segments[node], offsets) for node in sorted(segments))
        return heapq.merge(*of_nodes, key=lambda piece: piece.time or 0)


def _pieces(stem: str, segments: list[int], offsets: dict[str, int]) -> Iterator[Piece]:
    for number in sorted(segments):
        path = f"{stem}.{number}"
        with suppress(FileNotFoundError), open(path, "rb") as file:
            if number and path not in offsets and f"{stem}.{number - 1}" not in offsets:
                yield Piece(GAP, 2, b"")
            file.seek(offsets.setdefault(path, 0))
            while head := re.fullmatch(rb"(-?\d+) ([12]) (\d{1,9})(?: (\d+\.\d+))?\n", file.readline(60)):
                if len(data := file.read(int(head[3]))) < int(head[3]):
                    break  # it is being written, or its writer was killed
                offsets[path] = file.tell()
                yield Piece(int(head[1]), int(head[2]), data, float(head[4]) if head[4] else None)


def open_record(job_id: str) -> Record | None:
    try:
        return Record(f"{jobs_folder()}/{job_id}")
    except (OSError, ValueError, KeyError, TypeError):
        return None


def all_records() -> list[Record]:
    """Oldest first."""
    names = os.listdir(jobs_folder()) if os.path.isdir(jobs_folder()) else ()
    return sorted(filter(None, map(open_record, names)), key=lambda record: record.job["started"])


def matching(wanted: str | None, records: list[Record] | None = None) -> list[Record]:
    """By muster's id or a scheduler's, by name, or by the start of an id. Oldest first, and at least one."""
    records = found = all_records() if records is None else records
    if wanted is not None:
        found = [record for record in records if wanted in _names(record)]
        if not found and (task := re.fullmatch(r"(\d+)_\d+", wanted)):  # it has not started
            arrays = [record for record in records if record.is_submission and task[1] in _names(record)]
            found = [record for record in arrays if wanted in (record.queue_entries() or ())]
        if not found:
            found = [record for record in records if record.id.startswith(wanted)]
            if len(found) > 1:
                raise MusterError(f"{len(found)} job ids begin with {wanted!r}. Give more of it.")
    if not found:
        raise MusterError(
            f"there is {'no job yet' if wanted is None else f'no job {wanted!r}'} in {jobs_folder()}. "
            "`muster ps --all` lists the jobs.\nOne that was queued without `muster submit`, or that runs where this "
            "folder is not shared, is known only to its scheduler: use squeue and scancel, or `ray job`.",
            code=1,
        )
    return found


def _names(record: Record) -> list[str | None]:
    in_queue = [record.ticket.job, record.ticket.array] if record.ticket else []
    return [record.id, record.job["name"], *record.job.get("known_as", ()), *in_queue]


def find(wanted: str | None) -> Record:
    return matching(wanted)[-1]


def running(wanted: str | None) -> list[Record]:
    """Those that match and run; failing that, the latest that matches."""
    found = matching(wanted)
    return [record for record in found if not record.is_submission and record.state() == "running"] or found[-1:]


def prune(everything: bool = False, dry_run: bool = False) -> dict[str, str | None]:
    """Remove the records past the limits, oldest first, but never those of a job that runs or is queued.

    Returns their folders, each with the reason why it is still there, or None.
    """
    root, found = jobs_folder(), []
    for entry in os.scandir(root) if os.path.isdir(root) else ():
        with suppress(OSError):
            stats = [file.stat() for file in os.scandir(entry)]
            found.append((max(s.st_mtime for s in [entry.stat(), *stats]), sum(s.st_size for s in stats), entry.path))
    errors: dict[str, str | None] = {}
    total = 0
    for count, (changed, size, folder) in enumerate(sorted(found, reverse=True), 1):
        total += size
        if everything or count > MAX_COUNT or (total > MAX_BYTES and count > 1) or time.time() - changed > MAX_AGE:
            with suppress(OSError, ValueError, KeyError, TypeError):
                if Record(folder).state() in ACTIVE:
                    continue
            errors[folder] = files.remove_tree(folder, dry_run)
    return errors
