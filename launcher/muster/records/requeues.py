"""The note in a record that muster has requeued the job. Like all of a record, it is given up if the disk fails."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum

from muster.records import store
from muster.schedulers.base import Ticket
from muster.system import files, folders


class Cause(Enum):
    SIGNAL = "signal"
    NODE = "node"


def note(job_id: str, cause: Cause, avoided: Sequence[str] | None = None) -> bool:
    """Returns whether it could. Without `avoided`, what the muster of another node has noted stays."""
    with suppress(OSError):
        if folders.answers(store.jobs_folder()):
            path = f"{store.make_folder(job_id)}/{store.REQUEUE}"
            if avoided is not None or not os.path.exists(path):
                files.replace(path, json.dumps({"cause": cause.value, "avoided": avoided or []}))
            return True
    return False


def drop(job_id: str) -> None:
    with suppress(OSError):
        if folders.answers(store.jobs_folder()):
            os.unlink(f"{store.jobs_folder()}/{job_id}/{store.REQUEUE}")


def spent_on_nodes(ticket: Ticket) -> int:
    """How many of this job's requeues so far were for a node. One of which there is no record may have been."""
    was_for_a_node = dict.fromkeys(range(ticket.requeues), True)
    for record in store.all_records() if ticket.requeues and folders.answers(store.jobs_folder()) else ():
        if record.ticket and record.ticket.is_of(ticket) and record.ticket.requeues in was_for_a_node:
            noted = record.requeue() or {}  # of a script's several commands, the last one counts
            was_for_a_node[record.ticket.requeues] = noted.get("cause") == Cause.NODE.value
    return sum(was_for_a_node.values())


def has_ended_for_good(job_id: str) -> bool:
    """Whether node 0 has recorded an ending that owes nothing to a lost node."""
    if not (folders.answers(store.jobs_folder()) and (record := store.open_record(job_id))):
        return False
    failure = record.job.get("failure", {})
    return "ended" in record.job and failure.get("kind") not in ("node_lost", "node_silent")
