"""Small files and folders, which may well be missing."""

import os
import shutil
from collections.abc import Mapping


def read(path: str, limit: int = 16384) -> str:
    """The start of a file; nothing if it cannot be read. Sandboxes show only a part of /sys."""
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read(limit).strip()
    except OSError:
        return ""


def listing(folder: str) -> list[str]:
    """The paths in a folder, sorted; none if there is no such folder."""
    try:
        return [f"{folder}/{name}" for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def replace(path: str, text: str | bytes, mode: int = 0o600) -> None:
    """By a rename, so that readers and other writers never meet half a file."""
    draft = f"{path}.{os.urandom(4).hex()}"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(fd, "wb") as file:
            file.write(os.fsencode(text))
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def which(program: str, environ: Mapping[str, str]) -> str | None:
    found = shutil.which(program, path=environ.get("PATH", os.defpath))
    return found and os.path.abspath(found)


def remove_tree(folder: str, dry_run: bool = False) -> str | None:
    """Returns why it is still there, or would be."""
    if dry_run:
        return None if os.access(os.path.dirname(folder), os.W_OK) else "it is read-only"
    try:
        shutil.rmtree(folder)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)  # what can go; or another muster was removing it too
        return (error.strerror or str(error)) if os.path.lexists(folder) else None
    return None
