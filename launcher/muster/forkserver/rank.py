"""Runs the script as `python -u script.py` would, in a forked rank and in an exec'ed one alike."""

from __future__ import annotations

import builtins
import io
import os
import signal
import sys
from contextlib import suppress
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from itertools import takewhile

from . import adapters, wire
from .debugger import adapt_pdb
from .hooks import after_import
from .inspector import Inspector, adapt_c10d
from .mpi import MpiWatch
from .reports import Reporter
from .stacks import adapt_spawn, write_stacks_to

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_OUR_FOLDER = os.path.dirname(__file__)
BOOT = os.path.join(_OUR_FOLDER, "boot.py")
# With its flags, but not the -S that only the server has.
_INTERPRETER = [word for word in takewhile(BOOT.__ne__, sys.orig_argv) if word != "-S"]


def adapt() -> None:
    """Beyond what any Python of the job gets, a rank gets what ties it to its agent."""
    adapters.install()
    after_import("multiprocessing.spawn", adapt_spawn)
    after_import("torch.distributed.distributed_c10d", adapt_c10d)
    after_import("pdb", adapt_pdb)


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


def clear_modules(keep: set[str]) -> dict[str, Any]:
    """Take our own imports out of sight, and return them. Our functions keep what they use."""
    return {name: sys.modules.pop(name) for name in sys.modules.keys() - keep}


def exec_command(kind: str, argv: list[str], reporter: Reporter, stacks: int, checks_mpi: bool) -> list[str]:
    """The command for a rank that is a new interpreter, with this one's flags. It ends up in `after_exec`."""
    settings = f"{kind},{reporter.slot},{reporter.fd},{reporter.inode},{stacks},{checks_mpi:d}"
    return [*_INTERPRETER, BOOT, "rank", settings, *argv]


def after_exec(settings: str, argv: list[str], modules_at_start: set[str]) -> Rank:
    kind, *numbers = settings.split(",")
    slot, reports, inode, stacks, checks_mpi = map(int, numbers)
    if (reporter := Reporter(reports, slot, inode)).is_connected():
        for fd in (reports, stacks):
            os.set_inheritable(fd, False)
    else:  # a --rank-wrapper has closed both
        stacks = 2
    first = first_path_entry(kind, argv[0])
    clear_modules(modules_at_start)
    sys.path[:0] = first
    return Rank(kind, argv, reporter, stacks, bool(checks_mpi))


class Rank:
    """Runs the user's script in this process, and tells the agent how it failed."""

    def __init__(self, kind: str, argv: list[str], reporter: Reporter, stacks: int, checks_mpi: bool) -> None:
        self.kind, self.argv, self.reporter = kind, argv, reporter
        self.at_end: Callable[[], object] = lambda: None  # of the script itself, ahead of its exit handlers
        write_stacks_to(stacks)
        if checks_mpi:
            MpiWatch(reporter).install()
        self.inspector = Inspector.of_rank = Inspector(reporter)
        adapt()

    def run(self) -> None:
        """The script runs in this frame, so that few of ours lie beneath its own."""
        argv, main, is_module = self.argv, sys.modules["__main__"], self.kind == "module"
        vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
        sys.argv[:] = ["-m", *argv[1:]] if is_module else argv
        sys.orig_argv = [*_INTERPRETER, *(["-m", *argv] if is_module else argv)]
        try:
            try:
                if is_module or is_archive(argv[0]):
                    # This is the function that `python -m` calls.
                    __import__("runpy")._run_module_as_main(argv[0] if is_module else "__main__", is_module)
                else:
                    exec(_load(os.path.join(os.getcwd(), argv[0]), vars(main)), vars(main))
            finally:
                self.at_end()
        except SystemExit as request:
            code = request.code if isinstance(request.code, int) else int(request.code is not None)
            if verdict := getattr(request, "muster_verdict", None):
                self.reporter.send(wire.Verdict(self.reporter.slot, code, verdict))
            elif code & 0xFF:
                text = "" if code is request.code else str(request.code)
                self.reporter.send(wire.Raised(self.reporter.slot, code & 0xFF, text, ""))
                self.inspector.hand_over()
            raise
        except BaseException as error:
            self._show(error)
            # Python still ends in its own way: threads, exit handlers, and death by SIGINT after Ctrl-C.
            sys.excepthook = lambda *_: None
            raise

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
            self.reporter.send(
                wire.Raised(self.reporter.slot, code, summary, "".join(traceback.format_exception(error)))
            )
        self.inspector.hand_over()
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
    with io.open_code(path) as file:  # which gives the frozen text
        return compile(file.read(), path, "exec", dont_inherit=True)
