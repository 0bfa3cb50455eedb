"""What one launch leaves in the shared cache to make the next one quick, on any node. docs/caches.md explains it.

    packs      keeps the pack of an environment on a network file system (prefetch, pages)
    kernels    carries the caches of Inductor and Triton between nodes (bundles)
    store      the folders of both: who may write there, and what is pruned

The importing side of a pack is in forkserver/, since it runs in the job's interpreter.
"""

import os
import sys
from collections.abc import Iterable, Mapping, MutableMapping

from muster.system.folders import network_devices

# Every launch imports this file. Only one from a network file system imports more.


def use_pack() -> None:
    """For the imports of this process."""
    if devices := _devices(_own_libraries(), os.environ):
        from muster.caches import packs

        packs.use_for_own_imports(devices)


def offer_pack(python: str, environ: MutableMapping[str, str]) -> None:
    """For those of the fork server and the ranks, which get `environ`."""
    environ.pop("MUSTER_PACK", None)  # that of a job that we run inside
    places = [python, os.path.dirname(python), *_sites(environ.get("PYTHONPATH", "").split(":"))]
    if devices := _devices([*places, *(_own_libraries() if python == sys.executable else ())], environ):
        from muster.caches import packs

        if keeper := packs.keeper_of(python, devices):
            environ["MUSTER_PACK"] = keeper.settings


def before_restart() -> None:
    """A restart, like a launch, is to see what has changed on the file server."""
    if packs := sys.modules.get(f"{__name__}.packs"):
        packs.ask_again()


def _devices(places: list[str], environ: Mapping[str, str]) -> set[int]:
    return set() if environ.get("MUSTER_NO_PACK", "0") not in ("", "0") else network_devices(places)


def _own_libraries() -> list[str]:
    return [os.__file__, __file__, *_sites(sys.path)]


def _sites(folders: Iterable[str]) -> list[str]:
    return [folder for folder in folders if folder.rstrip("/").endswith("-packages")]
