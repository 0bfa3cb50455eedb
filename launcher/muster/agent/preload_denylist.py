"""What warm start has learnt the hard way: imports to leave to the ranks, until certain files change."""

import json
import os
import zlib
from contextlib import suppress

from muster.system import files
from muster.system.folders import cache_home


def unchanged(sources: dict[str, int]) -> bool:
    return all(changed_at(path) == time for path, time in sources.items())


def changed_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


class PreloadDenylist:
    """Those of one script. It is kept in the cache, so that later launches do not try them again."""

    def __init__(self, python: str, dialect: str, script: str) -> None:
        job = os.fsencode("\0".join([python, dialect, script]))
        self._path = os.path.join(cache_home(), "warm", f"{zlib.crc32(job):08x}.json")
        self._known: dict[str, tuple[str, dict[str, int]]] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError), open(self._path) as file:
            self._known = {
                name: (why, sources) for name, (why, sources) in json.load(file).items() if unchanged(sources)
            }

    @property
    def refused(self) -> dict[str, str]:
        return {module: reason for module, (reason, _) in self._known.items()}

    def learn(self, modules: list[str], reason: str, sources: dict[str, int]) -> None:
        self._known.update(dict.fromkeys(modules, (reason, sources)))
        with suppress(OSError):  # then it is learnt again next time
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            files.replace(self._path, json.dumps(self._known))
