"""Reads the values of options. Each function raises ArgumentTypeError with what it expected."""

import math
import re
import shlex
import signal
from argparse import ArgumentTypeError
from collections.abc import Callable

from muster.job.hosts import MAX_HOSTS
from muster.job.spec import ENDPOINT_PORT, MAX_RANKS_PER_NODE, NodeRange


def whole(least: int, most: int = 10**9) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,10}", text.strip()) or not least <= int(text) <= most:
            limit = f"to {most}" if most < 10**9 else "up"
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} {limit}")
        return int(text)

    return read


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    vars(read)["choices"] = list(choices)  # for completion
    return read


port = whole(0, 65535)


def nproc(text: str) -> int | str:
    if not text.isalpha():
        return whole(1, MAX_RANKS_PER_NODE)(text)
    if text.lower() not in ("gpu", "xpu", "cpu", "auto"):
        raise ArgumentTypeError(f"{text!r} is not a number, nor gpu, xpu, cpu or auto")
    return text.lower()


def nnodes(text: str) -> NodeRange:
    least, colon, most = text.partition(":")
    low = whole(1, MAX_HOSTS)(least)
    return NodeRange(low, whole(low, MAX_HOSTS)(most) if colon else low)


def seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([smh]?)", text.strip().lower())
    if not match or not math.isfinite(float(match[1])):
        raise ArgumentTypeError(f"{text!r} is not a time such as 30, 90s, 10m or 1h")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def endpoint(text: str, default_port: int = ENDPOINT_PORT) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([\w.-]+))(?::(.*))?|([0-9a-fA-F:]+)", text.strip())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not HOST or HOST:PORT")
    return match[1] or match[2] or match[4], default_port if match[3] is None else port(match[3])


def signal_number(text: str) -> int:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ArgumentTypeError(f"{text!r} is not a signal that can be caught, such as USR1 or TERM")
    return int(signal.Signals[name])


def requeue_signals(text: str) -> dict[str, int | None]:
    """Two fields of Supervision: the scheduler's warning, and what the ranks get in its place."""
    first, colon, second = text.partition(":")
    warning = signal_number(first)
    for_ranks = signal_number(second) if colon else warning
    if warning == signal.SIGTERM != for_ranks:
        raise ArgumentTypeError(
            "TERM cannot be turned into another signal, since it must still end the ranks and their children; "
            "have the scheduler warn with USR1"
        )
    return {"requeue_on": warning, "save_on": None if for_ranks == warning else for_ranks}


def names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def exit_codes(text: str) -> list[int]:
    return [whole(1, 255)(code) for code in names(text)]


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ArgumentTypeError(f"cannot split {text!r}: {error}") from None


def variable(text: str) -> list[str]:
    if not re.match(r"[A-Za-z_][\w.-]*(=|$)", text) or "\0" in text:
        raise ArgumentTypeError(f"{text.partition('=')[0]!r} is not the name of a variable; write NAME=VALUE or NAME")
    return [text]


def one(text: str) -> list[str]:
    return [text]
