"""`muster shims`: commands named torchrun, deepspeed and accelerate, for programs that start those by name."""

import os
import shlex

from muster.cli.parser import Parser
from muster.cli.start import muster_command
from muster.errors import MusterError
from muster.job.environment import SHIM_MARK
from muster.system import files

_COMMANDS = ("torchrun", "deepspeed", "accelerate")


def main(argv: list[str]) -> int:
    parser = Parser(
        "shims",
        "Write torchrun, deepspeed and accelerate commands that call muster, and print a line that puts them on PATH.",
        'eval "$(muster shims ~/.local/share/muster/shims)"',
    )
    parser.add_argument("folder", metavar="DIR", help="a folder for them alone; it is made if need be")
    folder = os.path.abspath(os.path.expanduser(parser.parse_args(argv).folder))
    if os.pathsep in folder:
        raise MusterError(f"{folder} cannot be on PATH, since it holds a colon. Choose another folder.")
    try:
        os.makedirs(folder, exist_ok=True)
        # The whole folder goes ahead on each rank's PATH, and a real command must never be overwritten.
        if (held := os.listdir(folder)) and not any(name.startswith(SHIM_MARK) for name in held):
            raise MusterError(f"{folder} already holds {min(held)}. Give the shims a folder of their own.")
        files.replace(os.path.join(folder, SHIM_MARK), "", 0o666)
        for name in _COMMANDS:
            command = shlex.join([*muster_command(), name])
            files.replace(os.path.join(folder, name), f'#!/bin/sh\nexec {command} "$@"\n', 0o777)
    except OSError as error:
        raise MusterError(f"cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    print(f'export PATH={shlex.quote(folder)}:"$PATH"')
    return 0
