"""What the dialects need of the command that they stand in for: its way of reading options, and the real thing."""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from muster.cli import options, settings
from muster.cli.parser import Parser
from muster.cli.start import become
from muster.errors import MusterError, say
from muster.job.environment import SHIM_MARK
from muster.job.spec import JobSpec, Kind, Program
from muster.system import files

if TYPE_CHECKING:
    from muster.session.run import OnFinish

# Python's flags that change how it starts a script, which muster would otherwise do in its place.
_FOR_PYTHON_ALONE = {"-i", "-I", "-S", "-x"}
# And those that are to show what each process does, from its start.
_FOR_A_COLD_START = ("-v", "-Ximporttime", "-Xperf", "-Xpresite")

# The flags, the value's name (none for a switch), how to read it, and the help.
DialectOption = tuple[str, str, Callable[[str], Any] | None, str]


class Caller(NamedTuple):
    """What `muster python` knows of a launcher's command, besides its arguments."""

    python: str | None = None  # the interpreter in which a program made the launch
    flags: Sequence[str] = ()  # Python's own
    real: Sequence[str] = ()  # the command that it stands for
    on_finish: "OnFinish | None" = None

    def python_for(self, launcher: str) -> str:
        return self.python or settings.default_python() or python_of(launcher)

    def with_flags(self, spec: JobSpec) -> JobSpec:
        if not self.flags:
            return spec
        program = replace(spec.program, flags=self.flags)
        if any(flag.startswith(_FOR_A_COLD_START) for flag in self.flags):
            spec = replace(spec, warm_start=replace(spec.warm_start, cold=True))
        return replace(spec, program=as_program(program) if _FOR_PYTHON_ALONE.intersection(self.flags) else program)


TYPED = Caller()  # where the user has typed the launcher's own name


def as_program(program: Program) -> Program:
    """Each rank runs the whole command line, interpreter and all."""
    return Program(program.python_command, "program", sys.executable, program.cwd)


class DialectParser(Parser):
    """torchrun's or deepspeed's options, and then muster's own. One of theirs that was not given is None."""

    def __init__(self, launcher: str, example: str, table: list[DialectOption]) -> None:
        description = f"Start a job from {launcher}'s arguments. muster's own options may stand among them."
        usage = f"muster {launcher} [options] SCRIPT [ARGUMENTS...]"
        super().__init__(launcher, description, example, usage=usage)
        self.launcher = launcher
        for flags, metavar, read, text in table:
            long = [flag[2:] for flag in flags.split() if flag.startswith("--")]
            spellings = [f"--{name.replace(*pair)}" for name in long for pair in ("_-", "-_")]
            how: dict[str, Any] = {"metavar": metavar, "type": read} if metavar else {"action": "store_true"}
            self.add_argument(*dict.fromkeys([*flags.split(), *spellings]), default=None, help=text, **how)
        self.their_options = self.options()
        options.add_all(self)

    def read(self, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
        self.argv = argv
        groups, command = self.group(argv)
        self.command = list(command)
        self.groups = [[self._in_full(word), *value] for word, *value in groups]
        for flag in (word.partition("=")[0] for word, *_ in self.groups):
            meanings = {known.replace("_", "-") for known in self.options() if known.startswith(flag)}
            if len(meanings) > 1 and flag not in self.options():
                raise MusterError(f"{flag} could mean {', '.join(sorted(meanings))}. Write it out.")
        given = self.parse_args([word for group in self.groups for word in group])
        if not (command or getattr(given, "print_completion", None)):
            raise MusterError(f"there is nothing to run. Name a script, as in `{self.prog} train.py`.")
        # Their argparse drops one `--`, whether it stands before the script or right after it.
        if command[1:2] == ["--"] and argv[-len(command) - 1 : -len(command)] != ["--"]:
            del command[1]
        return given, command

    def action(self, word: str) -> argparse.Action | None:
        switches = re.fullmatch(r"-[mq]+(\w)", word)  # as in -mt 3
        return super().action(f"-{switches[1]}" if switches else self._in_full(word))

    def _in_full(self, word: str) -> str:
        """A prefix means their option wherever it would without muster's."""
        prefix, equals, value = word.partition("=")
        for known in (self.their_options, self.options()) if re.fullmatch(r"--\S+", prefix) else ():
            matches = {self._option_string_actions[flag]: flag for flag in known if flag.startswith(prefix)}
            if self.respell(prefix) in known:
                break
            if len(matches) == 1:
                return f"{matches.popitem()[1]}{equals}{value}"
        return word

    def hand_over(self, given: argparse.Namespace, what: str, caller: Caller = TYPED) -> int:
        flags = [word.partition("=")[0] for word, *_ in self.groups if word.startswith("--")]
        ours = [flag for flag in flags if flag not in self.their_options]
        before = self.argv[: len(self.argv) - len(self.command)]
        theirs = [word for word in before if word not in ("--dry-run", "--dry_run", "--json")]
        real = caller.real or real_command(self.launcher, what)
        return hand_over(self.launcher, what, [*real, *theirs, *self.command], given, ours)


def hand_over(launcher: str, what: str, command: list[str], given: argparse.Namespace, our_flags: list[str]) -> int:
    """Become the real command, with the same arguments."""
    said = f"{what} is not something that muster does itself"
    if ours := [flag for flag in our_flags if flag not in ("--dry-run", "--json")]:
        raise MusterError(f"{said}, and the real {launcher} has no {ours[0]}. Leave out one of the two.")
    say(f"{said}; handing over to {command[0]}")
    if not given.dry_run:
        become(command)
    line = shlex.join(command)
    print(json.dumps({"backend": launcher, "commands": [line]}, indent=2) if given.json else line)
    return 0


def real_command(launcher: str, what: str) -> list[str]:
    if real := find_real(launcher):
        return [real]
    raise MusterError(
        f"{what} is not something that muster does itself, and the real {launcher} is not on PATH. Install it.",
        code=127,
    )


def kind_of(given: argparse.Namespace) -> Kind:
    if given.module and given.no_python:
        raise MusterError("--module asks for Python, and --no-python for none. Give one of them.")
    return "module" if given.module else "program" if given.no_python else "script"


def find_real(launcher: str) -> str | None:
    """The one beside muster, or else the first on PATH that is no shim."""
    for folder in [os.path.dirname(sys.executable), *os.get_exec_path()]:
        if found := shutil.which(launcher, path=folder or "."):
            if not os.path.exists(os.path.join(os.path.dirname(os.path.realpath(found)), SHIM_MARK)):
                return found
    return None


def python_of(launcher: str) -> str:
    """Where muster lives apart from the real command, as under pipx, ranks get the interpreter that it would give."""
    real = find_real(launcher)
    if real and os.path.dirname(real) != os.path.dirname(sys.executable):
        # conda, and pip where the path is long, write a shell script that execs the interpreter.
        if named := re.match(r"""#!(?:/bin/sh\n'''exec' "?)?(/[^\s"]+/python[\d.]*)["\s]""", files.read(real)):
            return named[1]
    return sys.executable
