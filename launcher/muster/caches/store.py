"""The folders of the shared cache that hold packs and compiled kernels."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from muster.extensions.folders import make_private
from muster.system.folders import answers, cache_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

PACKS, KERNELS = "packs", "kernels"
_DRAFT = ".draft"
_ABANDONED = 120  # seconds without a write, after which a draft's writer is taken for dead
_DESCRIPTIONS = {PACKS: "the pack of imports", KERNELS: "the compiled kernels"}


def root(kind: str, environ: Mapping[str, str] = os.environ) -> str:
    return os.path.join(cache_home(environ), kind)


def is_usable(folder: str) -> bool:
    """Makes a root. False if it is stalled or read-only, or someone else could have put code in it."""
    return answers(os.path.dirname(folder)) and make_private(folder)


@contextmanager
def turn(folder: str) -> Iterator[BinaryIO]:
    """The sole right to write in the folder, and a draft, which is discarded unless it is given to `put_in_place`.

    Raises FileExistsError during another node's turn. So 500 nodes that have all learnt the same thing write it once.
    """
    if not make_private(folder):
        raise PermissionError(folder)
    path = os.path.join(folder, _DRAFT)
    with suppress(FileNotFoundError):
        if time.time() - os.stat(path).st_mtime > _ABANDONED:
            os.unlink(path)
    with open(path, "xb", buffering=1 << 20, opener=lambda path, flags: os.open(path, flags, 0o600)) as draft:
        try:
            yield draft
        finally:
            if not draft.closed:
                with suppress(OSError):
                    os.unlink(path)


def put_in_place(draft: BinaryIO, name: str) -> None:
    """That ends the turn."""
    draft.flush()
    os.fsync(draft.fileno())
    os.replace(draft.name, os.path.join(os.path.dirname(draft.name), name))
    draft.close()


def mark_used(folder: str) -> None:
    """Seldom, since every node would otherwise write to the server at every launch."""
    with suppress(OSError):
        if time.time() - os.stat(folder).st_mtime > 3600:
            os.utime(folder)


def prune(
    everything: bool = False, dry_run: bool = False, environ: Mapping[str, str] = os.environ
) -> dict[str, str | None]:
    """Removes the least recently used folders until packs and kernels are each within the bound.

    Returns a description of each, with the reason why it is still there, or None.
    """
    from muster.extensions.cache import size_bound
    from muster.system.files import listing, remove_tree
    from muster.words import size_text

    bound = -1 if everything else size_bound(environ)
    errors = {}
    for kind, description in _DESCRIPTIONS.items():
        found = []
        for folder in listing(root(kind, environ)) if answers(cache_home(environ)) else []:
            with suppress(OSError):  # another job is pruning too
                found.append((os.stat(folder).st_mtime, sum(map(os.path.getsize, listing(folder))), folder))
        used = 0
        for _, size, folder in sorted(found, reverse=True):
            if (used := used + size) > bound:
                errors[f"{description} ({size_text(size)}) in {folder}"] = remove_tree(folder, dry_run)
    return errors
