"""What warm start has learnt the hard way: imports to leave to the ranks, until certain files change."""

import glob
import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress

from muster import __version__
from muster.forkserver.search_path import changed_at, stamp_of
from muster.frozen.inside.view import read_file
from muster.system import files
from muster.system.folders import answers, cache_home

Read = Callable[[str], bytes | None]  # gives a source file as the ranks would get it


class PreloadDenylist:
    """The imports that one script must make for itself. Those that will surely fail again are kept in the cache."""

    def __init__(self, python: str, dialect: str, script: str, read: Read = read_file) -> None:
        self._read = read
        job = os.fsencode("\0".join([__version__, python, dialect, script]))  # another version rejects other things
        self._path = os.path.join(_folder(), f"{zlib.crc32(job):08x}.json")
        self._saved: dict[str, tuple[str, dict[str, int]]] = {}
        if answers(_folder()):
            with suppress(OSError, ValueError, TypeError, AttributeError), open(self._path) as file:
                saved = json.load(file).items()
                self._saved = {name: (why, stamps) for name, (why, stamps) in saved if self.unchanged(stamps)}
        self._known = dict(self._saved)

    @property
    def reasons(self) -> dict[str, str]:
        """By module, for those whose files are as they were."""
        return {module: reason for module, (reason, stamps) in self._known.items() if self.unchanged(stamps)}

    def unchanged(self, stamps: dict[str, int]) -> bool:
        """The user's sources go by their text, and all other files by their time of change."""
        return all(
            stamp == (stamp_of(self._read(path)) if stamp < 0 else changed_at(path)) for path, stamp in stamps.items()
        )

    def add(self, module: str, reason: str, until_changed: dict[str, int]) -> None:
        self._known[module] = reason, until_changed

    def save(self, module: str) -> None:
        self._saved[module] = self._known[module]
        if answers(_folder()):
            with suppress(OSError):  # then it is learnt again next time
                os.makedirs(_folder(), mode=0o700, exist_ok=True)
                files.replace(self._path, json.dumps(self._saved))


def forget_all(dry_run: bool) -> dict[str, str]:
    """Remove the lists of all scripts. Returns their paths, each with the error, if there was one."""
    errors = dict.fromkeys(sorted(glob.glob(f"{glob.escape(_folder())}/*.json")) if answers(_folder()) else [], "")
    for path in [] if dry_run else errors:
        try:
            os.unlink(path)
        except OSError as error:
            errors[path] = error.strerror or str(error)
    return errors


def _folder() -> str:
    return os.path.join(cache_home(), "warm")
