"""Ends what a job left on this host when its agent and its fork server were killed in the same instant.

Nothing is left to know those processes by descent, so they are known by the job's id in their environment.
"""

import json
import os
import signal
import socket
from contextlib import suppress

from muster.forkserver import tree


def end_strays(job_ids: set[str], dry_run: bool) -> list[str]:
    import psutil

    ourselves = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    found: dict[int, str] = {}
    for _ in range(10):  # they may be forking
        known = len(found)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                job = process.environ().get("MUSTER_JOB_ID")
                if job in job_ids and process.uids().real == os.getuid() and process.pid not in ourselves:
                    found[process.pid] = (
                        f"process {process.pid} ({process.name()}) of job {job} on {socket.gethostname()}"
                    )
                    tree.send_signal([process.pid] * (not dry_run), signal.SIGKILL)
        if len(found) == known:
            break
    return list(found.values())


def main(job_id: str, dry_run: str) -> None:
    """As the program of an errand that `muster clean` sends to every node."""
    print(json.dumps({"host": socket.gethostname(), "strays": end_strays({job_id}, dry_run == "True")}))
