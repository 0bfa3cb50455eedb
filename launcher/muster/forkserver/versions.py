"""Which torch the ranks will import, found without importing it."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.machinery import PathFinder


def torch_version(path: list[str]) -> str:
    """Nothing, if there is no torch on this search path, or it does not say."""
    spec = PathFinder.find_spec("torch", path)
    if not (spec and spec.origin):
        return ""
    folder = os.path.dirname(spec.origin)
    for source in (f"{folder}/version.py", spec.origin):
        with suppress(OSError), open(source, errors="replace") as file:
            for line in file:
                name, _, value = line.partition("=")
                if name.partition(":")[0].rstrip() == "__version__" and value.strip().startswith(("'", '"')):
                    return value.strip()[1:].partition(value.strip()[0])[0]
    return ""
