"""The limit on open files. muster needs three descriptors for each rank, and one for each host."""

import resource
from contextlib import suppress

OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)  # as muster found it, and as the ranks get it


def allow_many_files() -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES[1], OPEN_FILES[1]))
