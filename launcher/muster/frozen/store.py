"""Keeps frozen code between starts: each pack under its digest, and a note for each command that may start again.

code/DIGEST.pack
code/notes/submit-RUN.json              of `muster submit`
code/notes/slurm-JOB/SCRIPT-RUN.json    of a command in a batch script
"""

import json
import os
import re
from dataclasses import field
from typing import Any

from muster.frozen.pack import digest_of
from muster.job.frozen import Frozen
from muster.system import files
from muster.system.dataclass import dataclass
from muster.system.folders import answers, state_home


@dataclass
class Note:
    """What a later start of the same command needs."""

    frozen: Frozen
    settings: list[tuple[tuple[str, str], str]]  # the profile and the hostfile: which it is, its path, and its text
    job: str | None = None  # Slurm's id, once there is one
    arguments: int = 0  # their checksum, since they may hold a secret
    used_by: list[Any] = field(default_factory=list)  # the latest start that ran it: its number, and its step


def folder() -> str:
    return os.path.join(state_home(), "code")


def pack_path(digest: str) -> str:
    return os.path.join(folder(), f"{digest}.pack")


def note_path(name: str) -> str:
    return os.path.join(folder(), "notes", f"{name}.json")


def save_pack(frozen: Frozen) -> bool:
    """Returns whether it is new. Raises OSError."""
    path = pack_path(frozen.digest)
    _make_folder_of(path)
    try:
        if os.stat(path).st_size == len(frozen.pack):
            os.utime(path)  # pruning takes the oldest first
            return False
    except FileNotFoundError:
        pass
    files.replace(path, frozen.pack)
    return True


def load_pack(digest: str) -> bytes:
    """Nothing, if it is not there, or is damaged."""
    try:
        if not (re.fullmatch("[0-9a-f]+", digest) and answers(folder())):
            return b""
        with open(pack_path(digest), "rb") as file:
            pack = file.read()
    except OSError:
        return b""
    return pack if digest_of(pack) == digest else b""


def save_note(name: str, note: Note) -> None:
    """Raises OSError."""
    _make_folder_of(path := note_path(name))
    frozen = {key: value for key, value in vars(note.frozen).items() if key != "pack"}
    files.replace(path, json.dumps(vars(note) | {"frozen": frozen}))


def load_note(path: str) -> Note | None:
    """Without its pack."""
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        return Note(**fields | {"frozen": Frozen(**fields["frozen"])})
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _make_folder_of(path: str) -> None:
    if not answers(folder()):
        raise TimeoutError(0, "its file system does not answer")
    for each in (folder(), os.path.dirname(path)):
        os.makedirs(each, mode=0o700, exist_ok=True)
