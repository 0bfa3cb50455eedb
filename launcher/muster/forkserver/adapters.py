"""All that muster changes in a rank's libraries, whether the rank is forked, exec'ed, or started by a program."""

from __future__ import annotations

import os
import sys

from . import lightning, store, workers
from .hooks import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ENTER = os.path.join(os.path.dirname(__file__), "enter.py")


def install() -> None:
    """It imports nothing. A second call does nothing, even if it comes to another copy of this module."""
    if hasattr(sys, "_muster_adapters"):
        return
    vars(sys)["_muster_adapters"] = True
    after_import("socket", store.adapt_socket)
    after_import("torch.distributed.rendezvous", store.adapt_torch)
    after_import("torch.utils.data._utils.signal_handling", workers.adapt)
    after_import("multiprocessing.util", workers.adapt_forkserver)
    after_import("multiprocessing.spawn", _adapt_spawn)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.connectors.signal_connector", lightning.adapt)


def _adapt_spawn(spawn: Any) -> None:
    """A child that is spawned is to have what a forked one inherits. This is the first thing that it unpickles."""
    plain = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: plain(name) | {"muster": _Entrance()}


class _Entrance:
    def __reduce__(self) -> tuple[Any, ...]:
        with open(_ENTER) as file:
            return exec, (file.read(), {"__file__": _ENTER})
