"""What a shell sets for a process besides its variables: limits, umask and niceness.

muster itself needs three descriptors for each rank, and one for each host, so it raises its own limit on those.
"""

import os
import resource
from contextlib import suppress
from typing import NamedTuple

from muster.system import files

_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)


def open_files() -> tuple[int, int]:
    """The limit as the user had it, and as the ranks get it."""
    return _open_files


def allow_many_files() -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_open_files[1], _open_files[1]))


class ShellSettings(NamedTuple):
    """For agents that ssh starts, which would otherwise have sshd's. srun carries the like by itself."""

    limits: dict[int, int]  # the soft ones
    # Those that the user has not set lower no node's own. Sites keep them low on login hosts, where nobody is to
    # compute; on a node they would kill the job, or keep InfiniBand from locking memory.
    of_the_site: frozenset[int]
    umask: int
    niceness: int

    @classmethod
    def of_this_process(cls) -> "ShellSettings":
        limits = {kind: resource.getrlimit(kind)[0] for kind in range(resource.RLIMIT_RTPRIO + 1)}
        limits[resource.RLIMIT_NOFILE] = _open_files[0]
        at_login = _limits_at_login()
        of_the_site = frozenset(kind for kind in limits if at_login.get(kind) == limits[kind])
        # Reading it with os.umask would change it for a moment, under the feet of other threads.
        umask = files.read("/proc/self/status").partition("Umask:")[2].split()[:1]
        return cls(limits, of_the_site, int(umask[0], 8) if umask else 0o022, os.nice(0))

    def apply(self) -> None:
        """To this process, up to its hard limits."""
        global _open_files
        for kind, wanted in self.limits.items():
            own, hard = resource.getrlimit(kind)
            soft = min(max(wanted, own, key=_size) if kind in self.of_the_site else wanted, hard, key=_size)
            if kind == resource.RLIMIT_NOFILE:
                _open_files = (soft, hard)
            else:
                with suppress(ValueError, OSError):  # a sandbox may refuse
                    resource.setrlimit(kind, (soft, hard))
        os.umask(self.umask)
        os.nice(max(0, self.niceness - os.nice(0)))


def _size(limit: int) -> float:
    return float("inf") if limit == resource.RLIM_INFINITY else limit


def _limits_at_login() -> dict[int, int]:
    """Those of the process that started this session, such as sshd. No `ulimit` of the user's has changed them."""
    try:
        parent = files.read(f"/proc/{os.getsid(0)}/stat").rpartition(")")[2].split()[1]
        rows = files.read(f"/proc/{parent}/limits").splitlines()[1:]  # in the order of their numbers
        softs = (row[26:].split()[0] for row in rows)
        return {kind: resource.RLIM_INFINITY if soft == "unlimited" else int(soft) for kind, soft in enumerate(softs)}
    except (IndexError, ValueError):
        return {}
