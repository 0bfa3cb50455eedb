"""Gives Lightning back its own checkpoint and requeue on USR1.

It sets that handler only where it takes its ranks from Slurm's variables, and it prefers torchrun's, which muster
gives too. Those stay in use, since Slurm's count of nodes is not the job's where there are spares or fewer hosts.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def adapt(module: Any) -> None:
    connector: Any = getattr(module, "_SignalConnector", None)
    if not all(hasattr(connector, name) for name in ("_slurm_sigusr_handler_fn", "_has_already_handler")):
        return
    plain = connector.register_signal_handlers

    def register_signal_handlers(self: Any) -> None:
        plain(self)
        # An environment that the script has named is its own word on requeueing.
        is_named = getattr(self.trainer._accelerator_connector, "_cluster_environment_flag", True)
        if not is_named and module.SLURMEnvironment.detect() and not self._has_already_handler(module.signal.SIGUSR1):
            self._register_signal(module.signal.SIGUSR1, self._slurm_sigusr_handler_fn)

    connector.register_signal_handlers = register_signal_handlers
