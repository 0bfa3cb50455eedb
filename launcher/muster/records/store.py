"""The records of jobs, as they lie on disk. docs/reference.md gives the format."""

import json
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from muster.errors import MusterError
from muster.forkserver import tree
from muster.system import files
from muster.system.folders import state_home

FORMAT = 1
SEGMENT = 8 << 20  # of a frontend's output, the first segment and the last two are kept
MAX_AGE = 30 * 86400
MAX_COUNT = 2000
MAX_BYTES = 1 << 30
GAP = -1  # in place of a rank, where output was left out
PULSE = 60  # a running job touches its record this often


def jobs_folder() -> str:
    return os.path.join(state_home(), "jobs")


def identity(pid: int) -> list[Any] | None:
    """What tells this process from any other that has had, or will have, its number."""
    try:
        process = tree.Process(pid)
        here = files.read("/proc/sys/kernel/random/boot_id") + os.readlink("/proc/self/ns/pid")
        return None if process.ended else [here, pid, process.started]
    except OSError:
        return None


class Record:
    """One job's folder. Raises OSError, ValueError, KeyError or TypeError if it holds no record that we can read."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        with open(f"{folder}/job.json", "rb") as file:
            self.job: dict[str, Any] = json.loads(file.read())
        if self.job["format"] > FORMAT:
            raise ValueError("a later muster wrote it")
        self.id: str = self.job["id"]

    def attempts(self) -> list[dict[str, Any]]:
        try:
            with open(f"{self.folder}/attempts.json", "rb") as file:
                return list(json.load(file))
        except (OSError, ValueError):
            return []

    def last_seen(self) -> float:
        return float(self.job.get("ended") or os.stat(f"{self.folder}/job.json").st_mtime)

    def summary(self) -> dict[str, Any]:
        """What may be shown: not the key."""
        shown = {name: value for name, value in self.job.items() if name not in ("contact", "process")}
        state = self.state()
        until = time.time() if state == "running" else self.last_seen()
        if self.job["kind"] == "module":
            shown["command"] = ["-m", *self.job["command"]]
        return shown | {"state": state, "seconds": max(0, until - self.job["started"])}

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
        if "code" in self.job:
            return "done" if not self.job["code"] else "stopped" if self.job["halted"] else "failed"
        process, ours = self.job["process"], identity(os.getpid())
        if process and ours and process[0] == ours[0]:
            return "running" if self.pid() else "killed"
        if time.time() - self.last_seen() > 10 * PULSE:
            return "killed"
        if address := self.address():
            try:
                socket.create_connection(address, timeout=0.5).close()
            except OSError as error:  # a firewall says nothing about the job
                return "killed" if isinstance(error, ConnectionRefusedError) else "running"
        return "running"

    def output(self, offsets: dict[str, int], log: str = "output") -> Iterator[tuple[int, int, bytes]]:
        """(rank, stream, data) beyond `offsets`, which it advances. `log` is output or debug."""
        segments = [re.fullmatch(rf"{log}\.(\d+)\.(\d+)", name) for name in os.listdir(self.folder)]
        for node_rank, number in sorted((int(found[1]), int(found[2])) for found in segments if found):
            name = f"{log}.{node_rank}.{number}"
            with suppress(FileNotFoundError), open(f"{self.folder}/{name}", "rb") as file:
                if number and name not in offsets and f"{log}.{node_rank}.{number - 1}" not in offsets:
                    yield GAP, 2, b""
                file.seek(offsets.setdefault(name, 0))
                while head := re.fullmatch(rb"(-?\d+) ([12]) (\d{1,9})\n", file.readline(40)):
                    if len(data := file.read(int(head[3]))) < int(head[3]):
                        break  # it is being written, or its writer was killed
                    offsets[name] = file.tell()
                    yield int(head[1]), int(head[2]), data


def all_records() -> list[Record]:
    """Oldest first."""
    records, root = [], jobs_folder()
    for name in os.listdir(root) if os.path.isdir(root) else ():
        with suppress(OSError, ValueError, KeyError, TypeError):
            records.append(Record(f"{root}/{name}"))
    return sorted(records, key=lambda record: record.job["started"])


def matching(wanted: str | None) -> list[Record]:
    """By muster's id or a scheduler's, by name, or by the start of an id. Oldest first, and at least one."""
    records = found = all_records()
    if wanted is not None:
        found = [each for each in records if wanted in (each.id, each.job["name"], *each.job.get("known_as", ()))]
        if not found:
            found = [record for record in records if record.id.startswith(wanted)]
            if len(found) > 1:
                raise MusterError(f"{len(found)} job ids begin with {wanted!r}. Give more of it.")
    if not found:
        raise MusterError(
            f"there is {'no job yet' if wanted is None else f'no job {wanted!r}'} in {jobs_folder()}. "
            "`muster ps --all` lists the jobs.\nOne that is still queued, or that runs where this folder is not "
            "shared, is known only to its scheduler: use squeue and scancel, or `ray job`.",
            code=1,
        )
    return found


def find(wanted: str | None) -> Record:
    return matching(wanted)[-1]


def running(wanted: str | None) -> list[Record]:
    """Those that match and run; failing that, the latest that matches."""
    found = matching(wanted)
    return [record for record in found if record.state() == "running"] or found[-1:]


def prune(everything: bool = False, dry_run: bool = False) -> dict[str, str | None]:
    """Remove the records past the limits, oldest first, but never a running job's.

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
                if Record(folder).state() == "running":
                    continue
            errors[folder] = files.remove_tree(folder, dry_run)
    return errors
