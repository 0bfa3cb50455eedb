"""The hook of `muster exec`: hands each launch that a Python program makes to `muster python`.

An interpreter that was started as a launcher becomes muster before it has imported anything. In any other, torch's
and accelerate's launch functions are replaced when their modules load; they then run muster as a child, and wait.

It is loaded by on_path/sitecustomize.py and by muster_exec.pth, since a script may undo either. It imports nothing
that a bare interpreter lacks until there is a launch.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from collections.abc import Callable
    from typing import Any

MUSTER = "MUSTER_EXEC"  # the command that starts muster, quoted for a shell
NO_LAUNCH_YET = "MUSTER_EXEC_MARK"  # a file that the first launch removes
CALLER = "MUSTER_EXEC_PYTHON"  # the interpreter in which the launch was made
REPORT = "MUSTER_EXEC_REPORT"  # a file in which a caller that waits is told the root cause

FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "on_path")
# So it is spelled where PYTHONPATH was empty. A script's `PYTHONPATH=src:$PYTHONPATH` would then have had an empty
# entry, which means the working folder, and scripts lean on that.
FOLDER_FOR_NOTHING = f"{FOLDER}/"

TORCHRUN, TORCH_LAUNCH, ACCELERATE = "torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"
# The words after `muster` that stand for each launcher, by its module and by the name of its script.
MODULES = {
    TORCHRUN: ["torchrun"],
    TORCH_LAUNCH: ["torchrun"],
    "deepspeed.launcher.runner": ["deepspeed"],
    "accelerate.commands.accelerate_cli": ["accelerate"],
    ACCELERATE: ["accelerate", "launch"],
}
SCRIPTS = {
    "torchrun": ["torchrun"],
    "deepspeed": ["deepspeed"],
    "ds": ["deepspeed"],
    "accelerate": ["accelerate"],
    "accelerate-launch": ["accelerate", "launch"],
}


def without_hook(path: str) -> list[str]:
    """The entries that PATH or PYTHONPATH would have without `muster exec`."""
    if path in ("", FOLDER_FOR_NOTHING):
        return []
    return ["" if entry == FOLDER_FOR_NOTHING else entry for entry in path.split(":") if entry != FOLDER]


def is_launcher_script(path: str) -> bool:
    if os.path.basename(path) not in SCRIPTS or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:  # and not a user's own, of the same name
        start = file.read(1024)
    return any(module.encode() in start for module in MODULES)


def install() -> None:
    if MUSTER not in os.environ or any(hasattr(finder, "is_musters") for finder in sys.meta_path):
        return
    argv = getattr(sys, "argv", None) or [""]
    if argv[0] == "-m" and sys.orig_argv[-len(argv)].endswith(tuple(MODULES)):
        _become_muster(sys.orig_argv[1:])
    elif is_launcher_script(argv[0]):
        _become_muster(argv)  # the flags of its #! line are not meant for the ranks
    sys.meta_path.insert(0, _Finder(os.environ[MUSTER]))


def _muster_python(muster: str) -> list[str]:
    import shlex

    return [*shlex.split(muster), "python"]


def _become_muster(arguments: list[str]) -> None:
    command = [*_muster_python(os.environ[MUSTER]), *arguments]
    try:
        os.execve(command[0], command, {**os.environ, CALLER: sys.executable})
    except OSError as error:
        sys.stderr.write(f"muster: cannot run {command[0]} here: {error.strerror}. Install muster on this host.\n")
        os._exit(126)


class _Finder:
    """Lets the other finders find the launchers' modules, and has them changed once they have loaded."""

    is_musters = True

    def __init__(self, muster: str) -> None:
        self.muster = muster

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not (change := {TORCHRUN: _change_torchrun, ACCELERATE: _change_accelerate}.get(name)):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec:
            spec.loader = _Loader(spec.loader, lambda module: change(module, self.muster))
        return spec


class _Loader:
    def __init__(self, loader: Any, change: Callable[[Any], None]) -> None:
        self.loader, self.change = loader, change

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.change(module)

    def get_code(self, name: str) -> Any:
        """For runpy, which would run a second copy of the module, without our change."""
        return compile(f"from {name} import main; main()", name, "exec")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


def _change_torchrun(module: Any, muster: str) -> None:
    store = module.env.__call__

    # A node rank of 0 that was typed is a place, and the default of 0 is none. accelerate keeps the same set.
    def store_and_note(action: Any, parser: Any, given: Any, *rest: Any) -> None:
        store(action, parser, given, *rest)
        vars(given).setdefault("nondefault", set()).add(action.dest)

    def run(args: Namespace) -> None:
        launcher = TORCHRUN if getattr(args, "use_env", True) else TORCH_LAUNCH
        options = _options(module.get_args_parser(), args)
        _launch(muster, ["-m", launcher, *options, "--", args.training_script, *args.training_script_args])

    module.env.__call__, module.run = store_and_note, run


def _change_accelerate(module: Any, muster: str) -> None:
    def launch_command(args: Namespace) -> None:
        options = _options(module.launch_command_parser(), args)
        _launch(muster, ["-m", ACCELERATE, *options, args.training_script, *args.training_script_args])

    module.launch_command = launch_command


def _options(parser: ArgumentParser, given: Namespace) -> list[str]:
    """The words that the parser would read into this namespace."""
    words = []
    for action in parser._actions:
        value = getattr(given, action.dest, None)
        is_given = value != parser.get_default(action.dest) or action.dest in getattr(given, "nondefault", ())
        if not (action.option_strings and is_given) or value is None:
            continue
        flag = max(action.option_strings, key=len)
        if action.nargs == 0:
            words += [flag] if value == action.const else []
        elif isinstance(value, list):  # torchrun's filters
            words.append(f"{flag}={','.join(item.replace(',', ',,') for item in value)}")
        else:
            words.append(f"{flag}={value}")
    return words


def _launch(muster: str, arguments: list[str]) -> None:
    """Returns, or raises, as torch's launcher does: the caller may have more to do."""
    import signal
    import subprocess
    import tempfile
    import threading

    heard: list[int] = []

    def pass_on(number: int, _: object) -> None:
        heard.append(number)
        child.send_signal(number)

    sys.stdout.flush()
    with tempfile.TemporaryFile("w+") as report:
        variables = {CALLER: sys.executable, REPORT: f"/proc/{os.getpid()}/fd/{report.fileno()}"}
        # An MPI task's descriptor must stay open.
        child = subprocess.Popen([*_muster_python(muster), *arguments], env=os.environ | variables, close_fds=False)
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
        handlers = {
            number: signal.signal(number, pass_on)
            for number in numbers
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN
        }
        try:
            code = child.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if code:
            code = code if code > 0 else 128 - code
            raise _quiet_if_uncaught(_torchs_error(code, heard, child.pid, report.read()), code)


def _torchs_error(code: int, heard: list[int], pid: int, report: str) -> Exception:
    import json
    import signal

    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

    error: Exception
    if (number := code - 128) in heard:
        error = SignalException(f"Process {os.getpid()} got signal: {number}", sigval=signal.Signals(number))
    else:
        cause = {"name": "muster", "rank": 0, "local_rank": 0, "code": code, "summary": ""} | json.loads(report or "{}")
        failure = ProcessFailure(cause["local_rank"], pid, cause["code"], error_file="")
        failure.message = cause["summary"] or "muster has printed the cause"
        error = ChildFailedError(cause["name"], {cause["rank"]: failure})
    return error


def _quiet_if_uncaught(error: Exception, code: int) -> Exception:
    """muster's verdict is then the last word, and its exit code the program's."""
    show = sys.excepthook

    def excepthook(kind: type[BaseException], uncaught: BaseException, frames: Any) -> None:
        if uncaught is error:
            sys.exit(code)
        show(kind, uncaught, frames)

    sys.excepthook = excepthook
    return error
