"""The `muster` command."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from functools import partial

from muster import __version__
from muster.errors import MusterError, say
from muster.words import did_you_mean

_SECTIONS = {
    "start a job": {
        "run": "start a job here, over ssh or pdsh, or on Slurm, MPI or Ray",
        "torchrun": "the same, with torchrun's arguments",
        "deepspeed": "the same, with deepspeed's arguments",
        "accelerate": "the same, with the arguments of accelerate launch",
        "python": "the same, with Python's, as in -m torch.distributed.run",
        "exec": "run any command, and take over each launch that it makes",
        "submit": "queue a job on Slurm or Ray",
    },
    "look after it": {
        "ps": "list jobs",
        "show": "show a job's plan, timings and root cause",
        "logs": "print a job's output",
        "top": "watch every rank of a running job, and name the slow one",
        "stacks": "print where every rank of a running job is",
        "signal": "send a signal to every rank of a running job",
        "stop": "stop a running job",
    },
    "the machines": {
        "doctor": "check every node, and say how to cure each fault",
        "prebuild": "build JIT extensions without a job",
        "env": "print the build environment, or run a command in it",
        "clean": "prune caches, and remove what dead jobs left",
        "shims": "write launchers' commands that call muster",
        "completion": "print a shell completion script",
    },
}
COMMANDS = {name: summary for commands in _SECTIONS.values() for name, summary in commands.items()}
_LAUNCHES = ("run", "torchrun", "deepspeed", "accelerate", "python")


def main(*argv: str) -> int:
    command, *rest = argv or sys.argv[1:] or ["--help"]
    command = "python" if command == "python3" else command
    try:
        if command in ("-h", "--help", "help"):
            print(_help())
            return 0
        if command in ("-V", "--version"):
            print(f"muster {__version__}")
            return 0
        if command not in COMMANDS:
            raise _unknown(command)
        gc.set_threshold(50_000)  # at Python's 700, a tenth of our start would go to collecting
        if command in _LAUNCHES:
            from muster.caches import use_pack

            use_pack()
        code = _run(command, rest)
        if sys.stdout:
            sys.stdout.flush()
        return code
    except MusterError as error:
        say(str(error))
        if command in _LAUNCHES:
            from muster.schedulers.platforms import report_failure

            report_failure(str(error))
        return error.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains when it flushes at exit
        return 128 + signal.SIGPIPE
    except OSError as error:  # the machine is out of files, processes or space
        say(f"{error}. Check this host's limits and disks; `muster doctor` lists them.")
        return 1


def _run(command: str, argv: list[str]) -> int:
    from muster.cli.parser import HelpAsked

    if command in ("run", "torchrun", "deepspeed", "accelerate", "python") and argv != ["--help"]:
        from muster.frozen.earlier import recall_settings

        recall_settings(os.environ)
    try:
        return entry_point(command)(argv)
    except HelpAsked as asked:
        print(asked.parser.format_help(), end="")
        return 0


def entry_point(command: str) -> Callable[[list[str]], int]:
    """Only the command that was named is imported."""
    main: Callable[[list[str]], int]
    match command:
        case "run":
            from muster.cli.commands.run import main
        case "torchrun":
            from muster.cli.dialects.torchrun import main
        case "deepspeed":
            from muster.cli.dialects.deepspeed import main
        case "accelerate":
            from muster.cli.dialects.accelerate import main
        case "python":
            from muster.cli.dialects.python import main
        case "exec":
            from muster.cli.commands.exec import main
        case "submit":
            from muster.cli.commands.submit import main
        case "ps":
            from muster.cli.commands.ps import main
        case "show":
            from muster.cli.commands.show import main
        case "logs":
            from muster.cli.commands.logs import main
        case "stacks":
            from muster.cli.commands.stacks import main
        case "top":
            from muster.cli.commands.top import main
        case "signal":
            from muster.cli.commands.signal import main
        case "stop":
            from muster.cli.commands.stop import main
        case "doctor":
            from muster.cli.commands.doctor import main
        case "prebuild":
            from muster.cli.commands.prebuild import main
        case "env":
            from muster.cli.commands.env import main
        case "clean":
            from muster.cli.commands.clean import main
        case "shims":
            from muster.cli.commands.shims import main
        case "completion":
            from muster.cli.commands import completion

            return partial(completion.main, commands=COMMANDS, entry_point=entry_point)
    return main


def _help() -> str:
    sections = (
        f"{title}:" + "".join(f"\n  {name:<12}{summary}" for name, summary in commands.items())
        for title, commands in _SECTIONS.items()
    )
    usage = "usage: muster COMMAND [options]; `muster COMMAND --help` gives those"
    return "\n\n".join([usage, "example:\n  muster run train.py --lr 3e-4", *sections])


def _unknown(command: str) -> MusterError:
    if command.endswith(".py") or command.startswith("-"):
        advice = f"Did you mean `muster run {command}`?"
    else:
        advice = did_you_mean(command, COMMANDS, "`muster {}`") or "`muster --help` lists the commands."
    return MusterError(f"there is no command {command!r}. {advice}")
