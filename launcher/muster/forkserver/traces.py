"""What an import may leave in the process that a fork would lose, or that ranks must not share."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from . import packages, torch_build
from .hooks import caller

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .recorder import Recorder

_CUDA_ERROR_NOT_INITIALIZED = 3
_GENERATORS: dict[str, Callable[[Any], object]] = {
    "numpy.random": lambda random: (random.get_state()[1][:4], random.get_state()[2]),
    "torch.random": lambda random: random.get_rng_state()[:64].tolist(),
}


class Tripped(BaseException):
    """The import cannot be preloaded. Not an Exception, so that the package cannot swallow it."""

    def __init__(self, reason: str, will_recur: bool = True) -> None:
        self.reason, self.will_recur = reason, will_recur


class Traces:
    """The state of the process before an import."""

    def __init__(self) -> None:
        self.channels, self.threads = _channels(), _threads()
        self.handlers = [signal.getsignal(number) for number in range(1, signal.SIGRTMIN - 2)]
        self.streams = sys.stdout, sys.stderr
        os.umask(umask := os.umask(0))
        self.place = os.getcwd(), umask
        self.generators = {
            name: repr(read(sys.modules[name])) for name, read in _GENERATORS.items() if name in sys.modules
        }

    def check(self, nvml: Nvml) -> None:
        """Raises Tripped."""
        now = Traces()
        if now.channels - self.channels - nvml.own:
            raise Tripped("its import leaves a socket or a pipe open")
        if (now.handlers, now.streams) != (self.handlers, self.streams):
            raise Tripped("its import takes over a signal or the output")
        if now.place != self.place:
            raise Tripped("its import changes the working folder or the umask")
        if not self.generators.items() <= now.generators.items():
            raise Tripped("its import seeds a global random generator, or draws from one")
        if (threading := sys.modules.get("threading")) and threading.active_count() > 1:
            raise Tripped("its import leaves a thread running")
        if name := _unsafe_thread(now.threads - self.threads - nvml.own):
            # It may be a profiler's, which the next run will be without.
            raise Tripped(f"its import leaves the native thread {name} running", will_recur=False)
        version = sys.modules.get("torch.version")
        if getattr(version, "hip", None) or getattr(version, "xpu", None):
            raise Tripped(torch_build.UNTESTED)  # an editable install gets past the look at its files
        with suppress(OSError):  # not loaded, so not started
            cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            if cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED:
                raise Tripped("its import starts the CUDA driver")


class Nvml:
    """NVIDIA's management library, which DeepSpeed starts as it is imported. A forked child must start it again."""

    def __init__(self) -> None:
        self.own: set[str] = set()  # the threads and channels that it has opened; a rank gets its own
        self._library: Any = None

    def watch(self, recorder: Recorder, their_ctypes: Any) -> None:
        plain = their_ctypes.CDLL.__getitem__

        def look_up(library: Any, name: Any) -> Any:
            if recorder.is_on and str(name).startswith("nvmlInit"):  # start it first, to see what is its own
                self._library, before = ctypes.CDLL(library._name), _threads() | _channels()
                self._library.nvmlInit_v2()
                self.own |= (_threads() | _channels()) - before
                recorder.effect(self._library.nvmlInit_v2)
                # pynvml keeps the function, so we shall not see the next module that starts NVML through it.
                if keeper := recorder.journal.entries.get(caller(2 if caller(1) == "ctypes" else 1)):
                    keeper.events.append(self._library.nvmlInit_v2)
            return plain(library, name)

        recorder.hooks.replace(their_ctypes.CDLL, "__getitem__", look_up)

    def shut_down(self) -> None:
        """It counts its users, and fails once none is left."""
        for _ in range(1000):
            if not self._library or self._library.nvmlShutdown():
                break


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _channels() -> set[str]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith(("socket:", "pipe:")):
                found.add(target)
    return found


def _unsafe_thread(threads: set[str]) -> str | None:
    """The name of one that a fork would lose. OpenBLAS ends its pool at a fork, and starts it again on demand."""
    if threads:
        # Through the C library, so that Python's own handlers of a fork do not run.
        if (pid := ctypes.PyDLL(None).fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    for thread in threads:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
            if (name := file.read().strip()) not in packages.FORK_SAFE_THREADS:
                return name
    return None
