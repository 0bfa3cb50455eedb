"""Ends what a job left on this host when its agent and its fork server were killed in the same instant.

Nothing is left to know those processes by descent, so they are known by the job's id in their environment.
"""

import json
import os
import socket
from collections.abc import Collection
from contextlib import suppress

from muster import schedulers
from muster.forkserver import tree
from muster.records import store

_TIMEOUT = 3.0


def end_strays(job_ids: Collection[str], dry_run: bool) -> tuple[list[str], list[str]]:
    """Describes those that were ended, and those that could not be."""
    import psutil

    spared = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    # A muster that runs, and all beneath it, may have inherited an ended job's id.
    running = [pid for record in store.all_records() if (pid := record.pid())]
    found: dict[int, str] = {}

    def find() -> list[int]:
        in_use = {*spared, *running, *(each.pid for pid in running for each in tree.descendants(pid))}
        strays = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ValueError):
                job = schedulers.enclosing_job(process.environ())
                if job in job_ids and process.uids().real == os.getuid() and process.pid not in in_use:
                    found[process.pid] = (
                        f"process {process.pid} ({process.name()}) of job {job} on {socket.gethostname()}"
                    )
                    strays.append(process.pid)
        return strays

    survivors = []
    if dry_run:
        find()
    else:
        survivors = tree.kill_all(find, _TIMEOUT)
    return [text for pid, text in found.items() if pid not in survivors], [found[pid] for pid in survivors]


def main(job_id: str, dry_run: str) -> None:
    """What `muster clean JOB` runs on every node."""
    ended, survivors = end_strays({job_id}, json.loads(dry_run))
    print(json.dumps({"host": socket.gethostname(), "ended": ended, "survivors": survivors}))
