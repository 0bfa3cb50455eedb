"""Which parts of its native libraries a process has touched. Of CUDA's gigabytes, that is a small share."""

import os
from collections.abc import Container, Iterator
from contextlib import suppress

from muster.caches.prefetch import BLOCK

_PAGE = os.sysconf("SC_PAGE_SIZE")


def touched_blocks(pid: int, devices: Container[int]) -> Iterator[tuple[str, set[int]]]:
    """For each mapping of a library on one of these devices, its path and the numbers of the blocks."""
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps, open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap:
        for line in maps.readlines():
            if b".so" not in line:
                continue
            addresses, _, offset, device, _, path = os.fsdecode(line[:-1]).split(maxsplit=5)
            if os.makedev(*(int(part, 16) for part in device.split(":"))) not in devices:
                continue
            start, end = (int(part, 16) // _PAGE for part in addresses.split("-"))
            # Each page has 8 bytes, the last of which is 0 unless the page is in memory.
            pages = (
                bytes(int(offset, 16) % BLOCK // _PAGE) + os.pread(pagemap.fileno(), (end - start) * 8, start * 8)[7::8]
            )
            first, step = int(offset, 16) // BLOCK, BLOCK // _PAGE
            yield path, {first + at // step for at in range(0, len(pages), step) if pages[at : at + step].strip(b"\0")}
