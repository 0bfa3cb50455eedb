"""Reads torch's flight recorders, which hold a rank's latest collectives: one for Gloo, and one for NCCL.

Any thread may read them, also while the main one is blocked, and after the groups are destroyed.
"""

from __future__ import annotations

import sys
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace", "xccl": "_dump_xccl_trace"}
_DONE_CALLS, _OPEN_CALLS = 48, 8  # of each group: the latest that are done, and the earliest that are not
_MAX_CALLS = 512  # so that they fit one report
_TIMED_SPAN = 30.0
# Which side of these collectives has the same size on every rank. In the others, sizes may rightly differ.
_EQUAL_SIDE = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "reduce_scatter", "_reduce_scatter_base"), "input"),
    **dict.fromkeys(("all_gather", "_all_gather_base"), "output"),
}


def own_line(places: Iterable[str]) -> str:
    """Of `path:line` places, innermost first, the one that means most to the user."""
    places = [place for place in places if "/torch/" not in place and "/forkserver/" not in place]
    return next((place for place in places if "-packages/" not in place), places[0] if places else "")


class FlightRecorder:
    """Make one as the default group is made: an earlier group's entries have the same names and numbers."""

    def __init__(self, c10d: Any) -> None:
        self.c10d, self.torch = c10d, sys.modules["torch"]
        self.born = time.time_ns()
        self.timed_since: float | None = None

    def count(self) -> int:
        """How many collectives are done. This takes microseconds; the entries take milliseconds."""
        groups = (group for _, dump in self._dumps(False, False) for group in dump.get("pg_status", {}).values())
        return sum(max(0, int(group["last_completed_collective"])) for group in groups)

    def has_groups(self) -> bool:
        return bool(self.c10d._world.pg_names)

    def entries(self, with_lines: bool) -> dict[str, list[Any]]:
        """By a name of their group that is the same on all its ranks. A group that has had no call is there too."""
        groups: dict[str, list[Any]] = {}
        live = {name: self.c10d._world.pg_group_ranks.get(group) for group, name in self._groups().items()}
        for backend, dump in self._dumps(True, with_lines):
            # The parts of a split group share its name.
            firsts = {name: min(ranks) for name, ranks in live.items() if ranks}
            for name, config in dump.get("pg_config", {}).items():
                with suppress(ValueError):
                    firsts.setdefault(name, min(map(int, config["ranks"].strip("[]").split(","))))
            keys = {name: f"{backend} {name} {'' if backend == 'gloo' else first}" for name, first in firsts.items()}
            groups |= {keys[name]: [] for name in live if name in keys}
            for entry in dump.get("entries", ()):
                if entry["time_created_ns"] >= self.born:
                    name = entry["process_group"][0]
                    groups.setdefault(keys.get(name, f"{backend} {name} "), []).append(entry)
        return groups

    def waited(self, groups: dict[str, list[Any]]) -> float | None:
        """The share of the recent past that the GPU has spent in collectives. The first call turns their timing on."""
        now = time.time()
        if self.timed_since is None:
            self.timed_since = now
            for group in self._groups():
                if "nccl" in self.c10d.get_backend_config(group):
                    with suppress(RuntimeError):  # it has a backend that cannot
                        group._get_backend(self.torch.device("cuda"))._enable_collectives_timing()
        since = max(self.timed_since, now - _TIMED_SPAN)
        timed = (entry for entries in groups.values() for entry in entries if entry.get("duration_ms") is not None)
        recent = [entry for entry in timed if entry["time_created_ns"] / 1e9 >= since]
        if len(recent) < 2:
            return None
        if max(map(len, groups.values())) == len(recent):  # the recorder may have let earlier ones go
            since = recent[0]["time_created_ns"] / 1e9
        return float(sum(entry["duration_ms"] for entry in recent) / 1000 / (now - since))

    def _groups(self) -> dict[Any, str]:
        return dict(self.c10d._world.pg_names)

    def _dumps(self, with_entries: bool, with_lines: bool) -> Iterator[tuple[str, Any]]:
        names = vars(self.torch)
        # To find lines, torch would import its whole compiler, which takes seconds.
        stand_in = names.setdefault("_inductor", self) if with_lines else None
        try:
            for backend, function in _DUMPS.items():
                if dump := getattr(self.torch._C._distributed_c10d, function, None):
                    yield backend, self.c10d.pickle.loads(dump(with_entries, with_lines, False))
        finally:
            if stand_in is self and names.get("_inductor") is self:
                del names["_inductor"]


def calls(groups: dict[str, list[Any]]) -> dict[str, list[tuple[Any, ...]]]:
    """Those entries that tell where the rank stands, each with the fields of a `protocol.endings.Call`."""
    picked = {}
    for name, entries in groups.items():
        done, open_ = [each for each in entries if _is_done(each)], [each for each in entries if not _is_done(each)]
        room = max(1, min(_DONE_CALLS, _MAX_CALLS // len(groups) - _OPEN_CALLS))
        picked[name] = list(map(_call, done[-room:] + open_[:_OPEN_CALLS] + open_[_OPEN_CALLS:][-1:]))
    return picked


def is_overdue(groups: dict[str, list[Any]]) -> bool:
    open_ = (entry for entries in groups.values() for entry in entries if not _is_done(entry))
    return any(time.time_ns() - entry["time_created_ns"] > entry["timeout_ms"] * 1e6 for entry in open_)


def _is_done(entry: Any) -> bool:
    """Gloo only retires its entries, also those that have failed."""
    return bool(entry["state"] == "completed" or (entry["retired"] and entry["profiling_name"].startswith("gloo")))


def _call(entry: Any) -> tuple[Any, ...]:
    name, size, dtype = entry["profiling_name"].partition(":")[2], 0, ""
    if (side := _EQUAL_SIDE.get(name)) and entry[f"{side}_dtypes"]:
        size, dtype = sum(map(sys.modules["math"].prod, entry[f"{side}_sizes"])), entry[f"{side}_dtypes"][0]
    line = own_line(f"{frame['filename']}:{frame['line']}" for frame in entry.get("frames", ()))
    number = 0 if entry["is_p2p"] else entry["collective_seq_id"]
    return number, name, size, dtype, sys.intern(line), entry["time_created_ns"] / 1e9, _is_done(entry)
