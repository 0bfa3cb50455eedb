"""What warm start has learnt the hard way: imports to leave to the ranks, until certain files change."""

import glob
import json
import os
import zlib
from contextlib import suppress

from muster import __version__
from muster.forkserver.search_path import changed_at
from muster.system import files
from muster.system.folders import answers, cache_home


def unchanged(sources: dict[str, int]) -> bool:
    return all(changed_at(path) == time for path, time in sources.items())


class PreloadDenylist:
    """The imports that one script must make for itself. Those that will surely fail again are kept in the cache."""

    def __init__(self, python: str, dialect: str, script: str) -> None:
        job = os.fsencode("\0".join([__version__, python, dialect, script]))  # another version rejects other things
        self._path = os.path.join(_folder(), f"{zlib.crc32(job):08x}.json")
        self._saved: dict[str, tuple[str, dict[str, int]]] = {}
        if answers(_folder()):
            with suppress(OSError, ValueError, TypeError, AttributeError), open(self._path) as file:
                self._saved = {name: (why, times) for name, (why, times) in json.load(file).items() if unchanged(times)}
        self._known = dict(self._saved)

    @property
    def reasons(self) -> dict[str, str]:
        """By module, for those whose files are as they were."""
        return {module: reason for module, (reason, times) in self._known.items() if unchanged(times)}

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
