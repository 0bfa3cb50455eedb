"""muster starts distributed training fast, leaves nothing behind, and names the cause of a failure."""

import os
from contextlib import suppress

__version__ = "0.2.0"
__all__ = ["Identity", "MusterError", "discover", "heartbeat", "launch"]

from muster.errors import MusterError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from muster.api.discover import Identity, discover
    from muster.api.launch import launch
else:
    # The command line starts here too, and is not to pay for these.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'muster' has no attribute {name!r}")
        if name == "launch":
            from muster.api.launch import launch

            return launch
        from muster.api.discover import Identity, discover

        return discover if name == "discover" else Identity


def heartbeat() -> None:
    """Tell --hang-timeout that this rank is making progress. Outside muster it does nothing."""
    if path := os.environ.get("MUSTER_HEARTBEAT"):
        with suppress(OSError):  # a batch job that a rank submitted inherits the name, but not the file
            os.utime(path)


def _use_pack() -> None:
    """For muster's own processes: where it is installed on a network file system, speed up the imports to come."""
    from muster.caches import use_pack

    use_pack()
