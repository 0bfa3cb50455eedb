"""A run is a job as its user thinks of it: its submission, and every start of muster that requeues have brought.

Each of those has a record of its own, so that no two processes ever write one. They are put together on reading.
"""

import itertools
import time
from typing import Any

from muster.errors import MusterError
from muster.records import store
from muster.records.store import Record
from muster.schedulers.base import Ticket
from muster.words import beneath, fold_numbers, printable

_CLOCK_SKEW = 60  # a login node's clock may be ahead of a compute node's


class Run:
    def __init__(self, *records: Record) -> None:
        self.records = list(records)  # oldest first
        self.is_superseded = False  # what its scheduler says of the job is about another run
        self.tasks: list[Run] = []  # of an array, which is the run of those tasks that have not started

    @property
    def last(self) -> Record:
        return self.records[-1]

    @property
    def starts(self) -> list[Record]:
        return [record for record in self.records if not record.is_submission]

    @property
    def id(self) -> str:
        """It stays the same through requeues. The tasks of an array share a submission, and so not its id."""
        is_task = self.last.ticket and self.last.ticket.array and self.starts
        return (self.starts if is_task else self.records)[0].id

    @property
    def label(self) -> str | None:
        """What its scheduler calls it."""
        if not (ticket := self.last.ticket):
            return None
        waiting = [int(job.partition("_")[2]) for job in self._unstarted_tasks()]
        return f"{ticket.job}_[{fold_numbers(waiting)}]" if waiting else ticket.job

    @property
    def is_listed(self) -> bool:
        """An array is not, once its tasks speak for themselves."""
        return not self.tasks or bool(self._unstarted_tasks())

    def task_named(self, wanted: str | None) -> str | None:
        """`wanted`, if this is a queued array and that is the id of one of its tasks."""
        ticket = self.last.ticket
        return wanted if ticket and wanted and ticket._replace(job=wanted).array == ticket.job else None

    def _unstarted_tasks(self) -> list[str]:
        if not self.last.is_submission or "ended" in self.last.job:
            return []
        started = {task.label for task in self.tasks}
        return [job for job in self.last.queue_entries() or () if "_" in job and job not in started]

    def state(self) -> str:
        if self.is_superseded:
            return self.last.own_state()
        if self.tasks:
            return "queued" if self._unstarted_tasks() else "ended"
        return self.last.state()

    @property
    def is_active(self) -> bool:
        return self.state() in store.ACTIVE

    def summary(self) -> dict[str, Any]:
        """Of its latest record, but for what runs through all."""
        state, shown = self.state(), self.last.summary()
        if state == "queued":  # how its last start ended is not how the run has
            shown = {name: value for name, value in shown.items() if name not in store.ENDING}
        starts = [record.summary() for record in self.starts]
        shown |= {
            "id": self.id,
            "state": state,
            "scheduler_job": self.label,
            "started": (starts or [shown])[0]["started"],
            "seconds": sum(start["seconds"] for start in starts),
            "requeues": max(0, len(starts) - (state != "queued")),
            "step": next((start["step"] for start in reversed(starts) if start.get("step") is not None), None),
        }
        if self.records[0].is_submission:
            shown["submitted"] = self.records[0].job["started"]
        return shown

    def attempts(self) -> list[dict[str, Any]]:
        """Those of all starts, numbered through. `record` tells the starts apart."""
        found, before = [], 0
        for record in self.starts:
            attempts = record.attempts()
            found += [each | {"number": before + each["number"], "record": record.id} for each in attempts]
            before += attempts[-1]["number"] + 1 if attempts else 0
        return found

    def time_lost(self) -> dict[str, float]:
        """In seconds: while muster ran and no ranks did; while ranks ran and got nowhere; and in the queue."""
        lost = dict.fromkeys(["starts", "hangs", "waiting"], 0.0)
        for record in self.starts:
            free_since, number = record.job["started"], 0
            for attempt in record.attempts():
                if attempt["number"] == number:  # a record leaves out attempts when it has many
                    lost["starts"] += max(0, attempt["started"] - free_since)
                lost["hangs"] += attempt.get("hung", 0)
                free_since, number = attempt.get("ended", record.until()), attempt["number"] + 1
            if not number:
                lost["starts"] += max(0, record.until() - free_since)
        for before, after in itertools.pairwise(self.records):
            lost["waiting"] += max(0, after.job["started"] - before.until())
        if self.state() == "queued":
            lost["waiting"] += max(0, time.time() - self.last.until())
        return lost


def all_runs(records: list[Record] | None = None) -> list[Run]:
    """Oldest first."""
    runs: list[Run] = []
    by_job: dict[str, list[Run]] = {}  # by the scheduler's id
    records = store.all_records() if records is None else records
    for record in sorted(records, key=lambda each: each.job["started"] - _CLOCK_SKEW * each.is_submission):
        if not (ticket := record.ticket):
            runs.append(Run(record))
            continue
        earlier = _of_job(by_job, ticket)
        if run := _continued_by(record, earlier):
            run.records.append(record)
        else:
            runs.append(run := Run(record))
            by_job.setdefault(ticket.job, []).append(run)
            arrays = _of_job(by_job, ticket._replace(job=ticket.array)) if ticket.array else []
            if array := _continued_by(record, arrays):
                array.tasks.append(run)
                run.records.insert(0, array.last)
        run.is_superseded = False
        for other in earlier:  # an earlier line of the script is done with; or the id has been given out again
            if other is not run and (other.last.job.get("code") == 0 or record.is_submission):
                other.is_superseded = True
    return sorted(runs, key=lambda run: (run.starts or run.records)[0].job["started"])


def _of_job(by_job: dict[str, list[Run]], ticket: Ticket) -> list[Run]:
    return [run for run in by_job.get(ticket.job, ()) if run.last.ticket and run.last.ticket.is_of(ticket)]


def _continued_by(record: Record, runs: list[Run]) -> Run | None:
    """A batch script may have several commands, and their arguments may differ after a requeue."""
    assert record.ticket
    candidates = [
        run
        for run in reversed(runs)
        if run.last.ticket and run.last.ticket.requeues < record.ticket.requeues and _has_name_of(record, run.last)
    ]
    same = [run for run in candidates if run.last.job["command"] == record.job["command"]]
    unfinished = [run for run in candidates if run.last.job.get("code") != 0]
    return next(iter(same or unfinished), None)


def _has_name_of(record: Record, earlier: Record) -> bool:
    """A run of a sweep has its values behind the name that was submitted."""
    name, before = record.job["name"], earlier.job["name"]
    return bool(name == before or (earlier.is_submission and name.startswith(f"{before},")))


def matching(wanted: str | None) -> list[Run]:
    """Oldest first, and at least one. A task that is still queued is found as its array."""
    records = store.all_records()
    found = {record.id for record in store.matching(wanted, records)}
    runs = [run for run in all_runs(records) if found & {record.id for record in run.records}]
    if arrays := [run for run in runs if run.task_named(wanted)]:
        return arrays
    return [run for run in runs if run.is_listed] or runs


def find(wanted: str | None) -> Run:
    """The latest that matches."""
    *others, run = matching(wanted)
    if others and wanted and run.last.ticket and run.last.ticket.array == wanted:
        raise MusterError(f"{wanted} is an array:{listing([*others, run])}\nGive the id of one task.")
    return run


def listing(runs: list[Run]) -> str:
    return beneath(
        f"{run.id}  {printable(run.last.job['name'])}" + (f" ({run.label})" if run.label else "") + f", {_where(run)}"
        for run in runs
    )


def _where(run: Run) -> str:
    return f"on {run.last.job['host']}" if run.state() == "running" and run.starts else run.state()
