"""Removes from the store what no queued or running job needs."""

import os
import time
from contextlib import suppress
from glob import escape, glob

from muster.frozen import store
from muster.records import store as records
from muster.system import files
from muster.words import size_text

_MAX_BYTES = 1 << 30
_PRUNE_EVERY = 86400
_SUBMITTING = 3600  # for so long, a note that names no job yet may be about to


def prune(dry_run: bool = False) -> dict[str, str | None]:
    """Returns what was removed, in words, each with the reason why it is still there, or None."""
    return {
        f"the frozen code {os.path.basename(path)[:12]} ({size_text(status.st_size)})": _remove(path, status, dry_run)
        for path, status in _unused(_packs(), dry_run)
    }


def prune_now_and_then() -> None:
    """What is as old as the oldest record may be; and past the limit, down to half of it, oldest first."""
    packs, stamp, now = _packs(), os.path.join(store.folder(), ".pruned"), time.time()
    total = sum(status.st_size for _, status in packs)
    if not os.path.exists(stamp):
        files.replace(stamp, "")
    if total <= _MAX_BYTES and now - os.path.getmtime(stamp) < _PRUNE_EVERY:
        return
    os.utime(stamp)
    limit = _MAX_BYTES // 2 if total > _MAX_BYTES else _MAX_BYTES
    for path, status in _unused(packs, dry_run=False):
        if (total > limit or now - status.st_mtime > records.MAX_AGE) and not _remove(path, status, dry_run=False):
            total -= status.st_size


def _packs() -> list[tuple[str, os.stat_result]]:
    """Oldest first, with the drafts of writers that were killed."""
    found = []
    for path in glob(f"{escape(store.folder())}/*.pack*"):
        with suppress(OSError):
            status = os.stat(path)
            if path.endswith(".pack") or time.time() - status.st_mtime > _SUBMITTING:
                found.append((path, status))
    return sorted(found, key=lambda each: each[1].st_mtime)


def _unused(packs: list[tuple[str, os.stat_result]], dry_run: bool) -> list[tuple[str, os.stat_result]]:
    """This also removes the notes of the jobs that are over."""
    # The notes first: one that names its job was written after that job's record.
    paths = glob(f"{escape(store.folder())}/notes/**/*.json", recursive=True)
    notes = {path: note for path in paths if (note := store.load_note(path))}
    # A batch script that is between two of its commands has no record that runs, but may yet be requeued.
    live = [each.job for each in records.all_records() if each.state() in records.ACTIVE or each.queue_entries()]
    frozen = [job["frozen"] for job in live if job.get("frozen")]
    needed, runs = {each["digest"] for each in frozen}, {each["run"] for each in frozen}
    jobs = {name for job in live for name in job.get("known_as", ())}
    for path, note in notes.items():
        is_being_submitted = not note.job and time.time() - note.frozen.time < _SUBMITTING
        if is_being_submitted or note.job in jobs or note.frozen.run in runs:
            needed.add(note.frozen.digest)
        elif not dry_run:
            with suppress(OSError):
                os.unlink(path)
                if os.path.basename(os.path.dirname(path)) != "notes":
                    os.rmdir(os.path.dirname(path))
    return [(path, status) for path, status in packs if os.path.basename(path).removesuffix(".pack") not in needed]


def _remove(path: str, status: os.stat_result, dry_run: bool) -> str | None:
    try:
        if os.stat(path).st_mtime_ns != status.st_mtime_ns:
            return "a command has just frozen it again"
        if not dry_run:
            os.unlink(path)
    except FileNotFoundError:  # another muster was removing it too
        pass
    except OSError as error:
        return error.strerror or str(error)
    return None
