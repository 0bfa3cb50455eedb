"""Finds what was frozen for this command before: by `muster submit`, or by an earlier start of this Slurm job."""

import itertools
import os
import zlib
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from muster import schedulers
from muster.frozen import store
from muster.frozen.store import Note
from muster.job.frozen import NOTE
from muster.job.spec import Program
from muster.schedulers import slurm
from muster.system import files, textfile
from muster.system.folders import answers


class Earlier(NamedTuple):
    name: str | None = None  # under which to keep the note for the next start, if there may be one
    note: Note | None = None
    digest: str | None = None  # of the code that is to run, whether or not the store still has it


def recall_settings(environ: Mapping[str, str]) -> None:
    """Has the profile, and a submitted job's hostfile, read as they were then. This comes before any parsing."""
    if NOTE in environ:
        notes = [_submitted(environ).note]
    elif _slurm_job(environ) and slurm.requeue_count(environ):
        notes = list(map(store.load_note, _notes_of_the_job(environ)))
    else:
        return
    for note in filter(None, notes):
        for (what, path), text in note.settings:
            # A batch script may well write these for the nodes that it has now.
            if NOTE in environ or (what != "hostfile" and not _is_from_this_start(path, environ)):
                textfile.recalled.setdefault((what, path), text)


def find(program: Program, environ: Mapping[str, str]) -> Earlier:
    if NOTE in environ:
        return _submitted(environ)
    # The caller of `muster.launch` is itself live, and must not meet older modules than its own.
    if program.call or not (job := _slurm_job(environ)):
        return Earlier()
    is_requeued, start = bool(slurm.requeue_count(environ)), this_start(environ)
    # Not by the arguments, which may name a checkpoint or a host.
    command = zlib.crc32(os.fsencode(f"{program.cwd}\0{program.target}"))
    for count in itertools.count() if answers(store.folder()) else ():
        name = f"slurm-{job}/{command:08x}-{count}"
        if not (note := store.load_note(store.note_path(name))):
            return Earlier(name)
        if not is_requeued and not _is_from_this_start(store.note_path(name), environ):
            return Earlier(name)  # Slurm has given the id out again
        is_of_this_step = note.used_by == start and bool(slurm.step_id(environ))  # another task was quicker
        if is_of_this_step or note.used_by[0] != start[0]:
            return Earlier(name, note, note.frozen.digest)
    return Earlier(f"slurm-{job}/{command:08x}-0")


def forget_older_job(environ: Mapping[str, str]) -> None:
    """The notes of one that had this job's id."""
    if not slurm.requeue_count(environ):
        for path in _notes_of_the_job(environ):
            if not _is_from_this_start(path, environ):
                os.unlink(path)


def this_start(environ: Mapping[str, str]) -> list[int | str | None]:
    return [slurm.requeue_count(environ), slurm.step_id(environ)]


@cache
def pack_of(digest: str) -> bytes:
    return store.load_pack(digest)


def _submitted(environ: Mapping[str, str]) -> Earlier:
    run, _, digest = environ[NOTE].partition(":")
    note = store.load_note(store.note_path(f"submit-{run}")) if answers(store.folder()) else None
    return Earlier(None, note, digest)


def _slurm_job(environ: Mapping[str, str]) -> str | None:
    """A command that a rank starts is a new one each time."""
    return None if schedulers.enclosing_job(environ) else slurm.job_on_cluster(environ)


def _notes_of_the_job(environ: Mapping[str, str]) -> list[str]:
    folder = os.path.join(store.folder(), "notes", f"slurm-{_slurm_job(environ)}")
    return [path for path in files.listing(folder) if path.endswith(".json")] if answers(store.folder()) else []


def _is_from_this_start(path: str, environ: Mapping[str, str]) -> bool:
    try:
        return os.stat(path).st_mtime >= _started_at(tuple(environ.items()))
    except (OSError, ValueError):
        return False


@cache
def _started_at(environ: tuple[tuple[str, str], ...]) -> float:
    return slurm.started_at(dict(environ)) or float("inf")
