"""What the node can add to the news that a rank died of a signal."""

import os
import shutil
import signal
from contextlib import suppress

from muster.system import cgroup
from muster.words import size_text


class Evidence:
    """Make one when the ranks start: the kernel keeps only running totals."""

    def __init__(self) -> None:
        self.kills = cgroup.kills_for_memory()

    def on(self, number: int, peak: int) -> str:
        if number == signal.SIGBUS:
            with suppress(OSError):
                shm = shutil.disk_usage("/dev/shm")
                return f"/dev/shm holds {size_text(shm.used)} of {size_text(shm.total)}."
        if number != signal.SIGKILL:
            return ""
        if cgroup.kills_for_memory() == self.kills:
            return "The kernel reports no kill for want of memory, so a user or a program sent that signal."
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit = min(cgroup.memory_limit() or total, total)
        facts = [
            f"the job's limit is {size_text(limit)}" if limit < total else f"the host has {size_text(total)}",
            f"the rank's peak was {size_text(peak)}",
        ]
        if together := cgroup.memory_peak():
            facts.append(f"that of its cgroup {size_text(together)}")
        return f"It ran out of memory: {', '.join(facts)}. Ask for more, or use fewer workers or smaller batches."
