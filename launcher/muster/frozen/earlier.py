"""Finds what was frozen for this command before: by `muster submit`, or by an earlier start of this Slurm job."""

import math
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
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
    stem: str | None = None  # of the name under which to keep a note for the next start, if there may be one
    note: Note | None = None
    digest: str | None = None  # of the code that is to run, whether or not the store still has it


def recall_settings(environ: Mapping[str, str]) -> None:
    """Has the profile, and a submitted job's hostfile, read as they were then. This comes before any parsing."""
    if NOTE in environ:
        notes = [_submitted(environ).note]
    elif _slurm_job(environ) and slurm.requeue_count(environ):
        notes = [*_notes(environ)]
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
    stem = f"slurm-{job}/{zlib.crc32(os.fsencode(f'{program.cwd} {program.target}')):08x}"
    notes = _notes(environ, stem) if slurm.requeue_count(environ) else []
    # A batch script may run one script several times, pass over the runs that are done, and give the others a
    # checkpoint or a host among their arguments. The tasks of one step are all one run.
    count, step = this_start(environ)
    unused = [note for note in notes if note.used_by[0] != count or (step and note.used_by[1] == step)]
    note = min(unused, key=lambda note: (note.arguments != arguments_of(program), note.frozen.time), default=None)
    return Earlier(stem, note, note.frozen.digest if note else None)


def forget_older_job(stem: str, arguments: int, environ: Mapping[str, str]) -> None:
    """Slurm gives an id out again in the end. If it cannot say when this job began, only an equal command's go."""
    if slurm.requeue_count(environ) or not (paths := _note_paths(environ)):
        return
    if not _started_at(tuple(environ.items())):
        equal = (note for note in _notes(environ, stem) if note.arguments == arguments)
        paths = [store.note_path(f"{stem}-{note.frozen.run}") for note in equal]
    for path in paths:
        if not _is_from_this_start(path, environ):
            with suppress(FileNotFoundError):
                os.unlink(path)


def arguments_of(program: Program) -> int:
    return zlib.crc32(os.fsencode("\0".join(program.command)))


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
    """With its cluster, since several may share a home folder. A command that a rank gives is a new one each time."""
    if not (job := slurm.job_id(environ)) or schedulers.enclosing_job(environ):
        return None
    return f"{job}@{ticket.cluster}" if (ticket := slurm.ticket(environ)) else job


def _note_paths(environ: Mapping[str, str]) -> list[str]:
    folder = os.path.join(store.folder(), "notes", f"slurm-{_slurm_job(environ)}")
    return [path for path in files.listing(folder) if path.endswith(".json")] if answers(store.folder()) else []


def _notes(environ: Mapping[str, str], stem: str = "") -> list[Note]:
    """Of this Slurm job, oldest first."""
    notes = filter(None, (store.load_note(path) for path in _note_paths(environ) if stem in path))
    return sorted(notes, key=lambda note: note.frozen.time)


def _is_from_this_start(path: str, environ: Mapping[str, str]) -> bool:
    try:
        return os.stat(path).st_mtime >= (_started_at(tuple(environ.items())) or math.inf)
    except (OSError, ValueError):
        return False


@cache
def _started_at(environ: tuple[tuple[str, str], ...]) -> int | None:
    return slurm.started_at(dict(environ))
