"""Finished builds, kept as CACHE/KEY/NAME@STAMP. An entry appears by one rename and never changes."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from muster.errors import MusterError
from muster.extensions.folders import home_cache, local_root
from muster.extensions.locks import is_busy
from muster.system.files import listing, remove_tree
from muster.system.folders import answers

RECEIPT = ".muster.json"  # what a folder was built from; it travels with the build
_MANIFEST = ".manifest.json"
_MAX_RESTORED = 32  # beside those that a job names; some programs build thousands of extensions


def is_finished(folder: str, ninja: str) -> bool:
    """Whether a rank would find nothing to compile here."""
    if is_busy(folder) or not os.path.exists(f"{folder}/build.ninja"):
        return False
    plan = subprocess.run([ninja, "-n"], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    return b"no work to do" in plan.stdout


def publish(root: str, store: str, ninja: str) -> bool:
    """Copies the builds in `root` that are newer than the store's. True if there were any."""
    published = False
    kept = _newest(store)
    for folder in listing(root):
        name, stamp = os.path.basename(folder), _stamp(folder)
        if name.startswith(".") or stamp <= kept.get(name, 0):
            continue
        files = _manifest(folder)
        if list(files) != [RECEIPT] and not is_finished(folder, ninja):
            continue
        with _staging(store) as copy:
            _copy(files, folder, copy)
            Path(copy, _MANIFEST).write_text(json.dumps(files))
            if _manifest(folder) == files:  # no other job began to rebuild it meanwhile
                with contextlib.suppress(OSError):  # another node was first
                    os.rename(copy, f"{store}/{name}@{stamp}")
                published = True
        for entry in listing(store):
            if entry.startswith(f"{store}/{name}@") and int(entry.rpartition("@")[2]) < stamp:
                shutil.rmtree(entry, ignore_errors=True)
    return published


def restorable(root: str, store: str, wanted: Collection[str]) -> dict[str, str]:
    """The entries that are newer than what `root` holds, by the folder that each would become."""
    kept = _newest(store)
    names = sorted(kept, key=kept.__getitem__, reverse=True)
    return {
        f"{root}/{name}": f"{store}/{name}@{kept[name]}"
        for name in {*names[:_MAX_RESTORED], *(name for name in wanted if name in kept)}
        if kept[name] > _stamp(f"{root}/{name}")
    }


def restore(entry: str, folder: str) -> None:
    with _staging(os.path.dirname(folder)) as copy:
        try:
            files = json.loads(Path(entry, _MANIFEST).read_text())
            whole = all(os.path.getsize(f"{entry}/{name}") == size for name, (size, _) in files.items())
        except (FileNotFoundError, ValueError):
            whole = False
        if not whole:  # a crash or a purge of old files damaged it
            shutil.rmtree(entry, ignore_errors=True)
            return
        _copy(files, entry, copy)
        if not is_busy(folder):
            with contextlib.suppress(FileNotFoundError):
                os.rename(folder, f"{copy}.old")
            os.rename(copy, folder)


def _newest(store: str) -> dict[str, int]:
    entries = (re.fullmatch(r"(.+)@(\d+)", os.path.basename(path)) for path in listing(store))
    return dict(sorted((entry[1], int(entry[2])) for entry in entries if entry))


def _stamp(folder: str) -> int:
    """When a build last changed."""
    results = (path for path in listing(folder) if path.endswith((".so", RECEIPT)))
    try:
        return max((os.stat(path).st_mtime_ns for path in results), default=0)
    except FileNotFoundError:  # it is being linked
        return 0


def _manifest(folder: str) -> dict[str, tuple[int, int]]:
    files = {str(path.relative_to(folder)): path.stat() for path in Path(folder).rglob("*") if path.is_file()}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in files.items()}


def _copy(files: Mapping[str, tuple[int, int]], source: str, target: str) -> None:
    for name, (_, mtime) in files.items():
        os.makedirs(os.path.dirname(f"{target}/{name}"), 0o700, exist_ok=True)
        shutil.copy(f"{source}/{name}", f"{target}/{name}")
        os.utime(f"{target}/{name}", ns=(mtime, mtime))  # ninja compares nanoseconds, which Lustre drops


@contextlib.contextmanager
def _staging(parent: str) -> Iterator[str]:
    os.makedirs(parent, 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=parent, ignore_cleanup_errors=True) as scratch:
        yield f"{scratch}/copy"


@dataclass(frozen=True)
class Entry:
    """The builds of one key, in the persistent cache or on this node."""

    path: str
    name: str
    size: int  # bytes
    last_use: float  # seconds since the epoch


def entries(environ: Mapping[str, str] = os.environ) -> list[Entry]:
    """The most recently used first."""
    found, in_home = [], home_cache(environ)
    folders = listing(in_home) if answers(in_home) else []
    with contextlib.suppress(MusterError):
        folders += [*listing(local_root(environ)), *listing(f"{local_root(environ)}/cache")]
    for folder in folders:
        if re.fullmatch(r"[0-9a-f]{16}|kernels", os.path.basename(folder)):
            with contextlib.suppress(FileNotFoundError):  # another job pruned it
                names = {path.name.partition("@")[0] for path in Path(folder).glob("[!.]*") if path.is_dir()}
                size = sum(size for size, _ in _manifest(folder).values())
                found.append(Entry(folder, ", ".join(sorted(names)), size, os.path.getmtime(folder)))
    return sorted(found, key=lambda entry: -entry.last_use)


def prune(
    everything: bool = False, dry_run: bool = False, environ: Mapping[str, str] = os.environ
) -> dict[Entry, str | None]:
    """Removes the least recently used entries until each cache is within the bound; never one in use.

    Returns those entries, each with the reason why it is still there, or None.
    """
    bound = -1 if everything else size_bound(environ)
    used: dict[str, int] = {}
    errors = {}
    for entry in entries(environ):
        cache = os.path.dirname(entry.path)
        used[cache] = used.get(cache, 0) + entry.size
        if used[cache] > bound:
            # Ranks load from the local cache; the persistent one is only ever copied from.
            is_local = cache != home_cache(environ)
            with contextlib.suppress(OSError), _unless_held(entry.path) if is_local else contextlib.nullcontext():
                errors[entry] = remove_tree(entry.path, dry_run)
    return errors


@contextlib.contextmanager
def _unless_held(folder: str) -> Iterator[None]:
    """Raises OSError if a job uses the folder, and keeps any from beginning to."""
    held = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(held)


def size_bound(environ: Mapping[str, str]) -> int:
    text = environ.get("MUSTER_CACHE_SIZE") or "5G"
    size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT]?)(?:i?B)?\s*", text, re.IGNORECASE)
    if not size:
        raise MusterError(f"MUSTER_CACHE_SIZE={text!r} is not a size. Write it as 500M or 5G.")
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2].upper() or " "))
