"""`muster python`: reads Python's own command line, and goes by what that would run."""

import argparse
import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from muster.cli.commands import run
from muster.cli.dialects.base import Caller
from muster.cli.parser import HelpAsked, Parser
from muster.cli.start import become, leave_exec, start, start_once
from muster.doors import hook
from muster.errors import MusterError, sayer
from muster.job.spec import JobSpec, Kind, Program
from muster.session import own_processes

if TYPE_CHECKING:
    from muster.protocol.endings import Outcome

# Switches, and then at most one flag that takes a value, as in -uOm pkg.
_FLAGS = r"-([bBdEhiIOPqRsSuvVx?]*)(?:([cmWX])(.*))?"


class PythonCommand(NamedTuple):
    ours: list[str]  # muster's options, which may stand among Python's
    flags: list[str]  # each is one word
    how: str  # -m, -c, or nothing for a script
    command: list[str]


def read(argv: list[str], parser: Parser) -> PythonCommand:
    ours: list[str] = []
    flags: list[str] = []
    rest = list(argv)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        if word == "--version":
            flags.append("-V")
        elif word.startswith("--"):
            action = parser.action(word)
            ours += [word, *([rest.pop(0)] if action and action.nargs != 0 and rest else [])]
        elif match := re.fullmatch(_FLAGS, word, re.DOTALL):
            switches, letter, value = match.groups()
            flags += [f"-{switch}" for switch in switches if switch != "u"]  # ranks always have -u
            if letter and not (value or rest):
                raise MusterError(f"-{letter} needs a value. See `python --help`.")
            if letter in ("m", "c"):
                return PythonCommand(ours, flags, f"-{letter}", [value, *rest] if value else rest)
            if letter and (value := value or rest.pop(0)):
                flags.append(f"-{letter}{value}")
        else:
            raise MusterError(f"Python has no option {word}. See `python --help`.")
    return PythonCommand(ours, flags, "", rest[1:] if rest[:1] == ["--"] else rest)


def main(argv: list[str]) -> int:
    parser = run.make_parser(
        "python",
        "Start a job from Python's arguments: as `muster torchrun` with -m torch.distributed.run or .launch,\n"
        "and otherwise as `muster run`. Python's flags, such as -O, -W and -X, reach the ranks.",
        "muster python -u -m torch.distributed.run --nproc-per-node 8 train.py",
    )
    ours, flags, how, command = read(argv, parser)
    caller = _caller(flags)
    if {"-h", "-?"}.intersection(flags):
        raise HelpAsked(parser)
    if "-V" in flags:
        become([caller.python_for("torchrun"), *flags])
    target, *arguments = command or [""]
    if how == "-m" and target in hook.MODULES:
        return _as_launcher(hook.MODULES[target], ours, arguments, caller, ["-m", target])
    if not how and hook.is_launcher_script(target):
        return _as_launcher(hook.SCRIPTS[os.path.basename(target)], ours, arguments, caller, [target])
    given, _ = parser.split(ours)
    if how == "-m" and caller.python:  # the hook goes by the end of the name alone
        leave_exec(is_launch=False)
        become([caller.python, *argv])
    if target == "-" and not how:
        raise MusterError("the ranks cannot share a script on stdin. Put it in a file, or give it with -c.")
    leave_exec()
    kind: Kind = "module" if how == "-m" else given.kind
    given.kind = kind
    spec = run.make_spec(given, command, caller.python_for("torchrun"))
    if how == "-c":
        program = spec.program
        program = Program([program.python, "-u", *flags, "-c", *command], "program", sys.executable, program.cwd)
        return start(replace(spec, program=program, name=spec.rendezvous.rdzv_id or "python"), given)
    if not (sign := own_processes.sign_in(spec, os.environ)):
        return start(caller.with_flags(spec), given)
    return _start_alone(caller.with_flags(spec), sign, given)


def _caller(flags: list[str]) -> Caller:
    """The hook of `muster exec` says in whose interpreter the launch was made, and whether that waits for us."""
    caller = Caller(os.environ.pop(hook.CALLER, None), flags)
    if not (report := os.environ.pop(hook.REPORT, None)):
        return caller
    import signal

    from muster.forkserver import tree

    tree.die_with(os.getppid(), signal.SIGTERM)
    return caller._replace(on_finish=partial(_report, report))


def _report(path: str, outcome: "Outcome") -> "Outcome":
    if (failure := outcome.failure) and failure.rank is not None:
        local_rank = failure.rank % (failure.local_world_size or 1)
        cause = {"rank": failure.rank, "local_rank": local_rank, "code": failure.code, "summary": failure.summary}
        with suppress(OSError), open(path, "w") as file:  # the caller may be gone
            json.dump(cause, file)
    return outcome


def _as_launcher(words: list[str], ours: list[str], arguments: list[str], caller: Caller, target: list[str]) -> int:
    launcher, *subcommand = words
    caller = caller._replace(real=[caller.python_for(launcher), *caller.flags, *target])
    if launcher == "torchrun":
        from muster.cli.dialects import torchrun

        return torchrun.main([*ours, *arguments], caller, is_legacy=target[-1] == hook.TORCH_LAUNCH)
    if launcher == "deepspeed":
        from muster.cli.dialects import deepspeed

        return deepspeed.main([*ours, *arguments], caller)
    from muster.cli.dialects import accelerate

    if not subcommand:
        subcommand, arguments = arguments[:1], arguments[1:]
        caller = caller._replace(real=[*caller.real, *subcommand])
    return accelerate.main([*subcommand, *ours, *arguments], caller)


def _start_alone(spec: JobSpec, sign: own_processes.Sign, given: argparse.Namespace) -> int:
    """A copy for each GPU would start all the workers over again."""
    does = "drives Ray" if sign.drives_ray else "starts its own ranks"
    sayer(spec.console.quiet)(
        f"{sign.file} {does} ({sign.text}), so it runs once. If it is a rank's script, give --nproc-per-node."
    )
    if sign.drives_ray:
        from muster.backends.ray import address

        if spec.names_other_nodes or address.given(spec.ray) or address.running():
            return start(replace(spec, ray=replace(spec.ray, driver=True)), given)
    return start_once(spec, given)
