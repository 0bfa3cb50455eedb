"""The log files that the user asked for. They are written on the rank's own node."""

import json
import math
import os
import socket
import string
from contextlib import suppress

from muster.job.dialect import LogLayout
from muster.job.launch import Launch
from muster.job.logs import EVERY_RANK, prefix_lines
from muster.job.plan import Assignment
from muster.protocol.endings import Failure
from muster.system.dataclass import dataclass
from muster.system.pipes import write_all

_NAMES = {1: "stdout.log", 2: "stderr.log"}
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"


@dataclass
class Route:
    """Where one stream of one rank goes."""

    file: int | None = None
    shown: bool = True
    prefix: bytes = b""
    needles: tuple[bytes, ...] = ()
    matches: int | None = None  # the file for lines that hold a needle
    at_start: bool = True
    unfinished: bytes = b""

    def write(self, data: bytes) -> bytes:
        complaint = b""
        try:
            if self.file is not None:
                write_all(self.file, data)
            self._sift(data)
        except OSError as error:  # a full disk is to cost neither the job nor its output
            self.close()
            self.shown = True
            text = f"cannot write a log on {socket.gethostname()}: {error.strerror}. The rest is shown here."
            complaint = f"muster: {text}\n".encode()
        at_start, self.at_start = self.at_start, data.endswith(b"\n")
        if not self.shown:
            return b""
        return complaint + (prefix_lines(self.prefix, data, at_start) if self.prefix else data)

    def close(self) -> None:
        with suppress(OSError):
            self._sift(b"\n")
        for fd in filter(None, (self.file, self.matches)):
            with suppress(OSError):  # NFS reports a failed write here
                os.close(fd)
        self.file = self.matches = None

    def _sift(self, data: bytes) -> None:
        if self.matches is not None:
            *lines, self.unfinished = (self.unfinished + data).replace(b"\r", b"\n").split(b"\n")
            found = (line for line in lines if line and any(needle in line for needle in self.needles))
            write_all(self.matches, b"".join(self.prefix + line + b"\n" for line in found))


class RankLog:
    """The files of one rank in one attempt."""

    def __init__(self, logs: "Logs") -> None:
        self.logs = logs
        self.routes = {stream: Route() for stream in _NAMES}
        self.redirected: set[int] = set()  # under torchrun or deepspeed these streams would be no terminal
        self.variables: dict[str, str] = {}  # for the rank
        self.litter: list[str] = []  # folders that are not to stay, if they are empty

    def write(self, stream: int, data: bytes) -> bytes:
        """Keep the data, which ends at a line's end unless the line was slow to come. Returns what to show."""
        return self.routes[stream].write(data)

    def close(self, failure: Failure | None) -> None:
        for route in self.routes.values():
            route.close()
        if error_file := self.variables.get(_ERROR_FILE):
            self.logs.collect(error_file, failure)


class Logs:
    """Lays out a node's log files as the dialect does. Raises OSError if they cannot be made."""

    def __init__(self, launch: Launch, environ: dict[str, str]) -> None:
        self.spec, self.options = launch.spec, launch.spec.logs
        self.as_torchrun = self.spec.dialect.log_layout is LogLayout.TORCHRUN
        self.late_names = [_ERROR_FILE] if self.as_torchrun else []  # those in each RankLog's variables
        self.own_error_file, self.earliest_error = environ.get(_ERROR_FILE), math.inf
        self.folder = None if self.options.log_dir == os.devnull else self.options.log_dir
        self.temporary = ""
        for folder in filter(None, [self.folder, os.path.dirname(self.options.stem or "")]):
            os.makedirs(folder, exist_ok=True)  # so that a wrong path shows before any rank starts
        if self.as_torchrun and self.options.log_dir != os.devnull:
            if not self.folder:
                usable = (each for each in (environ.get("TMPDIR"), "/tmp") if each and os.access(each, os.W_OK))
                self.folder = self.temporary = _fresh(next(usable, "."), "torchelastic")
            self.folder = _fresh(self.folder, (self.spec.rendezvous.rdzv_id or launch.job_id).replace("/", "_"))
        elif self.folder:
            self.folder = os.path.join(self.folder, launch.job_id)

    def open(self, assignment: Assignment, slot: int) -> RankLog:
        log, rank = RankLog(self), assignment.placement.first_rank + slot
        if self.options.stem:
            log.routes = {stream: Route(_open(f"{self.options.stem}_rank{rank}.log"), False) for stream in _NAMES}
            log.redirected = set(_NAMES)
        elif self.as_torchrun:
            log.variables[_ERROR_FILE] = ""
            if self.folder:
                attempt = f"{self.folder}/attempt_{assignment.restarts}"
                self._as_torchrun(log, attempt, rank, assignment.placement.first_local_rank + slot)
        elif self.folder:
            os.makedirs(folder := f"{self.folder}/attempt_{assignment.attempt}/{rank}", exist_ok=True)
            log.routes = {stream: Route(_open(f"{folder}/{name}")) for stream, name in _NAMES.items()}
        return log

    def collect(self, error_file: str, failure: Failure | None) -> None:
        """Pass the node's earliest error on to whoever started us."""
        with suppress(OSError, ValueError, LookupError, TypeError):  # the rank wrote it, or did not
            if failure and self.own_error_file:
                if (written := os.stat(error_file).st_mtime_ns) < self.earliest_error:
                    with open(error_file) as file:
                        error = json.load(file)
                    error["message"]["errorCode"] = failure.code
                    with open(self.own_error_file, "w") as file:
                        json.dump(error, file)
                    self.earliest_error = written

    def _as_torchrun(self, log: RankLog, attempt: str, rank: int, local: int) -> None:
        options = self.options
        for private in filter(None, (self.temporary, self.folder)):
            os.makedirs(private, 0o700, exist_ok=True)
        os.makedirs(f"{attempt}/{local}", exist_ok=True)
        log.variables[_ERROR_FILE] = f"{attempt}/{local}/error.json"
        if self.temporary:
            log.litter = [f"{folder}/" for folder in (f"{attempt}/{local}", attempt, self.folder, self.temporary)]
        self.earliest_error = math.inf
        tee, redirects = (each.get(local, each.get(EVERY_RANK, 0)) for each in (options.tee, options.redirects))
        prefix = string.Template(options.prefix).safe_substitute(
            role_name=self.spec.ranks.role, rank=rank, local_rank=local, hostname=socket.gethostname()
        )
        for stream, route in log.routes.items():
            route.shown = not options.shown_ranks or local in options.shown_ranks
            if (tee | redirects) & stream:
                route.file = _open(f"{attempt}/{local}/{_NAMES[stream]}")
                route.shown, route.prefix = route.shown and bool(tee & stream), os.fsencode(prefix)
                log.redirected.add(stream)
            if needles := options.needles.get(stream):
                route.matches = _open(f"{attempt}/filtered_{_NAMES[stream]}")
                route.needles = tuple(map(os.fsencode, needles)) if route.shown and tee & stream else ()


def _fresh(parent: str, name: str) -> str:
    return os.path.abspath(f"{parent}/{name}_{os.urandom(4).hex()}")


def _open(path: str) -> int:
    """To append: streams and ranks share files, and a change of size begins an attempt's files again."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
