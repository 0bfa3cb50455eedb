"""Says what kind of failure a rank's end is. This is decided here, on its node, and never again."""

import os
import re
import shutil
import signal
from contextlib import suppress
from dataclasses import replace

from muster.control.diagnosis import last_words
from muster.protocol.endings import Failure, FailureKind
from muster.system import cgroup
from muster.words import size_text

# What torch says in a rank that failed only for want of another. These are compiled only when a job fails.
_CONSEQUENCES = {
    FailureKind.PEER_TIMEOUT: (
        r"Timed out waiting \d+ms for|Watchdog caught collective operation timeout|wait timeout after \d+ms"
        r"|Timed out after \d+ seconds waiting for clients|monitoredBarrier|client socket has timed out"
        r"|Application timeout caused pair closure"
    ),
    FailureKind.PEER_GONE: (
        r"(?:gloo|Gloo)\b.*(?:Connection (?:closed|reset) by peer|Broken pipe|Read error|Socket closed)"
        r"|ncclRemoteError|remote process exited|DistNetworkError.*(?:reset by peer|Broken pipe|Failed to recv)"
    ),
}


def classify(failure: Failure) -> Failure:
    """An exception, an exit or a signal may turn out to be a consequence."""
    if failure.kind in (FailureKind.EXCEPTION, FailureKind.EXIT, FailureKind.SIGNAL):
        for kind, sign in _CONSEQUENCES.items():
            if re.search(sign, failure.summary or last_words(failure)):
                return replace(failure, kind=kind)
    return failure


class Deaths:
    """What the node knows about a rank's death. Make one when the ranks start: the kernel keeps only running totals."""

    def __init__(self) -> None:
        self.kills = cgroup.kills_for_memory()

    def examine(self, code: int, peak_bytes: int) -> tuple[FailureKind, str]:
        """The kind, and the evidence."""
        if code >= 0:
            return FailureKind.EXIT, ""
        if code == -signal.SIGBUS:
            with suppress(OSError):
                shm = shutil.disk_usage("/dev/shm")
                return FailureKind.SIGNAL, f"/dev/shm holds {size_text(shm.used)} of {size_text(shm.total)}."
        if code != -signal.SIGKILL:
            return FailureKind.SIGNAL, ""
        if cgroup.kills_for_memory() == self.kills:
            evidence = "The kernel reports no kill for want of memory, so a user or a program sent that signal."
            return FailureKind.SIGNAL, evidence
        return FailureKind.OUT_OF_MEMORY, _memory_evidence(peak_bytes)


def _memory_evidence(peak_bytes: int) -> str:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = min(cgroup.memory_limit() or total, total)
    facts = [
        f"the job's limit is {size_text(limit)}" if limit < total else f"the host has {size_text(total)}",
        f"the rank's peak was {size_text(peak_bytes)}",
    ]
    if together := cgroup.memory_peak():
        facts.append(f"that of its cgroup {size_text(together)}")
    return f"It ran out of memory: {', '.join(facts)}. Ask for more, or use fewer workers or smaller batches."
