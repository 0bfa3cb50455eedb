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

# What torch says of a broken GPU, and in a rank that failed only through another.
# These are compiled only when a job fails.
_SIGNS = {
    FailureKind.HARDWARE: r"uncorrectable (?:ECC|NVLink) error|cudaError(?:ECC|Nvlink)Uncorrectable",
    FailureKind.PEER_SENT_MORE: r"op\.preamble\.length <= op\.nbytes",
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


NCCL_TIMEOUT = b"Watchdog caught collective operation timeout"
_TAIL_LINES = 8


def classify(failure: Failure, stderr: list[str], gpu: str | None) -> Failure:
    """An exception, an exit or a signal may turn out to be more than that. `gpu` is the rank's own."""
    failure = replace(failure, stderr_tail="\n".join(stderr[-_TAIL_LINES:])[-2000:])
    if failure.kind not in (FailureKind.EXCEPTION, FailureKind.EXIT, FailureKind.SIGNAL):
        return failure
    if failure.code == -signal.SIGABRT:  # as by a C++ exception that no one has caught
        failure.summary = last_match(r"^\s*what\(\):\s*(?:\[.*?\] )?(.*)", stderr)
    words = failure.summary or last_words(failure)
    if "device-side assert" in words:
        failure.evidence = last_match(r"(.*Assertion .* failed.*)", stderr)
    failure.kind = next((kind for kind, sign in _SIGNS.items() if re.search(sign, words)), failure.kind)
    if failure.kind is FailureKind.HARDWARE:
        device = f"GPU {gpu}" if gpu else "a GPU"
        failure.evidence = f"That is a fault of the hardware, in {device} of {failure.host}: have the node looked at."
    return failure


def last_match(pattern: str, lines: list[str]) -> str:
    return next((found[1] for line in reversed(lines) if (found := re.search(pattern, line))), "")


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
    facts = [f"the job's limit is {size_text(limit)}" if limit < total else f"the host has {size_text(total)}"]
    if peak_bytes:  # unknown until the rank is reaped
        facts.append(f"the rank's peak was {size_text(peak_bytes)}")
    if together := cgroup.memory_peak():
        facts.append(f"that of its cgroup {size_text(together)}")
    return f"It ran out of memory: {', '.join(facts)}. Ask for more, or use fewer workers or smaller batches."
