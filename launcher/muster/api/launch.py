"""`muster.launch`: runs a function on every rank."""

import codecs
import io
import marshal
import os
import pickle
import shlex
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import CodeType, FunctionType
from typing import IO, Any, TypeVar

import cloudpickle

from muster.cli import values
from muster.cli.commands import run
from muster.cli.options import OF_SEVERAL_RUNS, OPTIONS
from muster.errors import MusterError
from muster.forkserver import packages, tree
from muster.forkserver.scratch import memory_file
from muster.job.spec import JobSpec
from muster.system.bootstrap import python_calling
from muster.words import did_you_mean

T = TypeVar("T")


class RankTraceback(Exception):
    """Stands as the cause of a rank's exception, and holds the traceback that it had there."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []  # the classes and functions of the caller's __main__ met so far

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, (type, FunctionType)) and thing.__module__ == "__main__":
            self.definitions.append(thing)
        if isinstance(thing, CodeType):  # cloudpickle would drop the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def launch(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nproc_per_node: int | str | None = None,
    hosts: str | Sequence[str] | None = None,
    backend: str | None = None,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> list[T]:
    """Call `fn(*args, **kwargs)` on every rank, and return the results in rank order.

    Any other option of `muster run` is a keyword too: `max_restarts=2`, `cold=True`. If a rank raises, the
    root cause is raised here. Any other failure is a MusterError.
    """
    options |= {"nproc_per_node": nproc_per_node, "hosts": hosts, "backend": backend}
    for name in options:
        if name in OF_SEVERAL_RUNS:
            raise MusterError(f"launch makes one run, so it has no option {name}. Call it in a loop.")
        if name.replace("_", "-") not in OPTIONS:
            advice = did_you_mean(name, (known.replace("-", "_") for known in OPTIONS))
            raise MusterError(f"launch has no option {name}. {advice or 'It takes those of `muster run`.'}")
    options.setdefault("name", getattr(fn, "__name__", "launch").strip("<>"))
    arguments = [word for name, value in options.items() for word in _arguments(name, value)]
    spec = _make_spec(arguments, (fn, tuple(args), dict(kwargs or {})), env or {})

    # In a process of its own: muster takes over signals, and adopts and ends every orphan beneath it.
    with open(memory_file("launch"), "w+b") as file:
        pickle.dump(spec, file)
        file.seek(0)
        _run([*python_calling(sys.executable, __name__, "_serve"), str(file.fileno()), str(os.getpid())], file.fileno())
        file.seek(0)
        result = pickle.load(file)
    if isinstance(result, JobSpec):
        raise MusterError("muster was killed before the job had ended.", code=1)
    code, verdict, culprit, answers = result
    if not code:
        if not all(answers.values()):
            raise MusterError("a rank exited with code 0 before the function had returned.", code=1)
        return [pickle.loads(answers[rank])[0] for rank in sorted(answers)]
    error: BaseException = MusterError(verdict, code)
    pickled, traceback = pickle.loads(answers[culprit]) if answers.get(culprit) else (b"", None)
    if not traceback:
        raise error
    with suppress(Exception):  # not every exception survives pickling
        error = pickle.loads(pickled)
    raise error from RankTraceback(f"on rank {culprit}:\n{traceback}")


def _arguments(name: str, value: Any) -> list[str]:
    """A keyword as it would be typed."""
    if value is None or value is False:
        return []
    if value is True:
        return [f"--{name}"]
    if not isinstance(value, (list, tuple)):
        return [f"--{name}={value}"]
    items, option = list(map(str, value)), OPTIONS[name.replace("_", "-")]
    if option.read is values.words:
        return [f"--{name}={shlex.join(items)}"]
    if option.repeats:
        return [f"--{name}={item}" for item in items]
    return [f"--{name}={':'.join(items) if option.read is values.nnodes else ','.join(items)}"]


def _make_spec(arguments: list[str], call: tuple[Any, ...], env: Mapping[str, str]) -> JobSpec:
    own_folders = [os.path.abspath(folder) for folder in sys.path if not packages.is_installed(folder)]
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump((*call, pickler.definitions))  # that list is full by its turn
    pickled = pickle.dumps(own_folders) + file.getvalue()
    script = os.path.join(os.path.dirname(__file__), "call.py")
    spec = run.make_spec(run.make_parser().parse_args(arguments), [script], python=sys.executable)
    preload = list(spec.warm_start.preload)
    if "torch" in sys.modules or b"torch" in pickled:
        preload.append("torch")
        if any(word in pickled for word in packages.LAZY_USERS):
            preload.append(packages.LAZY)
    return replace(
        spec,
        program=replace(spec.program, call=pickled, call_name=_identify(call[0])),
        environment=replace(
            spec.environment, env={**spec.environment.env, **{name: str(value) for name, value in env.items()}}
        ),
        warm_start=replace(spec.warm_start, preload=preload),
    )


def _identify(function: Any) -> str:
    """Tells one function from another, and from its next version, as a script's path and time of change do."""
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return repr(type(function))
    return f"{code.co_filename}:{code.co_firstlineno}:{function.__qualname__}:{zlib.crc32(code.co_code)}"


def _run(command: list[str], fd: int) -> None:
    # A notebook shows only what goes through sys.stdout.
    streams = [
        None if now is first else now for now, first in ((sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__))
    ]
    out, err = (subprocess.PIPE if stream else None for stream in streams)
    sys.stdout.flush()
    with subprocess.Popen(command, stdout=out, stderr=err, pass_fds=[fd], start_new_session=True) as process:
        pairs = zip((process.stdout, process.stderr), streams, strict=True)
        relays = [threading.Thread(target=_relay, args=pair) for pair in pairs if pair[0]]
        for relay in relays:
            relay.start()
        interrupted = False
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                interrupted = True
                process.send_signal(signal.SIGINT)
        for relay in relays:
            relay.join()
    if interrupted:
        raise KeyboardInterrupt


def _relay(pipe: IO[bytes], stream: IO[str]) -> None:
    for text in codecs.iterdecode(iter(lambda: os.read(pipe.fileno(), 1 << 16), b""), "utf-8", "replace"):
        stream.write(text)


def _serve(fd: str, caller: str) -> None:
    """The other side: reads the job from the file, runs it, and leaves the result in its place."""
    tree.die_with(int(caller))
    from muster.cli.start import leave_exec
    from muster.session.resolve import resolve
    from muster.session.run import run_job

    leave_exec()
    with open(int(fd), "r+b") as file:
        try:
            launch = replace(resolve(pickle.load(file), os.environ), reason=None)
            if not launch.driven and launch.rendezvous.nnodes.max > 1:
                raise MusterError("this process is one of several that were started together. Use muster.discover().")
            outcome, verdict, answers = run_job(launch)
            result = (outcome.code, verdict, outcome.failure.rank if outcome.failure else None, answers)
        except MusterError as error:
            result = (error.code, str(error), None, {})
        file.seek(0)
        pickle.dump(result, file)
