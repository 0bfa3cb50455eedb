"""Turns a fork of the server into what `python -u script.py` would have been."""

from __future__ import annotations

import builtins
import faulthandler
import os
import resource
import signal
import sys
from contextlib import suppress
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader

from . import wire
from .mpi import MpiWatch
from .reports import Reporter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .veil import Veil

# Real-time signals queue, and no training script uses them. MPI and profilers take the lowest ones.
STACK_SIGNAL = signal.SIGRTMIN + 11
_OUR_FOLDER = os.path.dirname(__file__)


def is_archive(script: str) -> bool:
    """Whether Python would run the `__main__.py` inside it."""
    if os.path.isdir(script):
        return True
    return not script.endswith(".py") and os.path.isfile(script) and __import__("zipfile").is_zipfile(script)


def first_path_entry(kind: str, target: str) -> list[str]:
    if kind == "script" and is_archive(target):
        return [os.path.join(os.getcwd(), target)]
    if getattr(sys.flags, "safe_path", False):
        return []
    return [os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))]


class Rank:
    """A new fork of the server, about to run the user's script."""

    def __init__(
        self, config: wire.Configure, order: wire.Spawn, fds: list[int], reports: int, veil: Veil | None
    ) -> None:
        self.config, self.order, self.fds, self.veil = config, order, fds, veil
        self.reporter = Reporter(reports, order.slot)

    def run(self) -> None:
        """The script runs in this frame, so that few of ours lie beneath its own."""
        self._become_rank()
        argv = self.order.argv
        if self.config.kind == "program":
            self._exec(argv)
        main = sys.modules["__main__"] = type(sys)("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
        if "__mp_main__" in sys.modules:  # multiprocessing's other name for it, given at import
            sys.modules["__mp_main__"] = main
        is_module = self.config.kind == "module"
        sys.argv = ["-m", *argv[1:]] if is_module else list(argv)
        sys.orig_argv = [sys.orig_argv[0], "-u", *(["-m", *argv] if is_module else argv)]
        try:
            if is_module or is_archive(argv[0]):
                # This is the function that `python -m` calls.
                __import__("runpy")._run_module_as_main(argv[0] if is_module else "__main__", is_module)
            else:
                exec(_load(os.path.join(os.getcwd(), argv[0]), vars(main)), vars(main))
        except SystemExit as request:
            code = request.code if isinstance(request.code, int) else int(request.code is not None)
            if verdict := getattr(request, "muster_verdict", None):
                self.reporter.send(wire.Verdict(self.order.slot, code, verdict))
            elif code & 0xFF:
                text = "" if code is request.code else str(request.code)
                self.reporter.send(wire.Raised(self.order.slot, code & 0xFF, text, ""))
            raise
        except BaseException as error:
            self._show(error)
            # Python still ends in its own way: threads, exit handlers, and death by SIGINT after Ctrl-C.
            sys.excepthook = lambda *_: None
            raise

    def _become_rank(self) -> None:
        *streams, stacks = self.fds
        for number, fd in enumerate(streams):
            os.dup2(fd, number)
            os.close(fd)
        os.set_inheritable(stacks, False)
        if self.veil:
            self.veil.enter_rank(self.reporter)
        os.environ.update(self.order.variables)
        resource.setrlimit(resource.RLIMIT_NOFILE, self.order.open_files)
        if self.order.cpus:
            os.sched_setaffinity(0, self.order.cpus)
        if self.config.kind != "program":
            # Only the interrupted thread: reading the frames of a running one can crash.
            faulthandler.register(STACK_SIGNAL, stacks, all_threads=False)
            if not faulthandler.is_enabled():
                faulthandler.enable(stacks)
            if self.config.checks_mpi:
                MpiWatch(self.reporter).install()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _exec(self, argv: list[str]) -> NoReturn:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvp(argv[0], argv)
        except OSError as error:
            self.reporter.send(wire.NotStarted(self.order.slot, 126, f"cannot run {argv[0]}: {error.strerror}"))
            os._exit(126)

    def _show(self, error: BaseException) -> None:
        """Tell the agent first: once we start to exit, our peers fail too, and may be reaped before us."""
        frames = error.__traceback__
        while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == _OUR_FOLDER:
            frames = frames.tb_next
        error.__traceback__ = frames
        with suppress(Exception):  # then the agent goes by our exit code
            import traceback

            lines = "".join(traceback.format_exception_only(error)).splitlines()
            summary = "\n".join(lines[-1:] if isinstance(error, SyntaxError) else lines)[:2000]
            code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
            self.reporter.send(wire.Raised(self.order.slot, code, summary, "".join(traceback.format_exception(error))))
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        try:
            sys.excepthook(type(error), error, frames)
        except Exception:
            sys.__excepthook__(type(error), error, frames)


def _load(path: str, names: dict[str, Any]) -> Any:
    names.update(__file__=path, __cached__=None)
    if path.endswith(".pyc"):
        names["__loader__"] = SourcelessFileLoader("__main__", path)
        return names["__loader__"].get_code("__main__")
    names["__loader__"] = SourceFileLoader("__main__", path)
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)
