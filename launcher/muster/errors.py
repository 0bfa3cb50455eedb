"""What muster tells users: the one exception that reaches them, as a message and never as a traceback."""

import os
from collections.abc import Callable
from contextlib import suppress


class MusterError(Exception):
    """Says what happened and where, shows the evidence, and ends with what to do."""

    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message)
        self.code = code


def say(text: str) -> None:
    """Outside a job, that is; while ranks write, the console keeps our lines apart from theirs."""
    # Not sys.stderr: it keeps what it could not write, and Python then changes our exit code to 120.
    with suppress(OSError):  # a full or broken stderr is no reason to stop
        os.write(2, f"muster: {text}\n".encode(errors="backslashreplace"))


def sayer(quiet: bool) -> Callable[[str], None]:
    """For what --quiet leaves out."""
    return (lambda _: None) if quiet else say
