"""Where the user wants each rank's output kept, and how lines of different ranks are kept apart."""

from collections.abc import Mapping, Sequence
from dataclasses import field

from muster.system.dataclass import dataclass

EVERY_RANK = -1


@dataclass(frozen=True)
class LogOptions:
    log_dir: str | None = None

    # torchrun's. A stream is 1 or 2, and the two maps give each local rank the sum of its streams.
    redirects: Mapping[int, int] = field(default_factory=dict)
    tee: Mapping[int, int] = field(default_factory=dict)
    shown_ranks: Sequence[int] = ()  # local ranks; none means all
    needles: Mapping[int, Sequence[str]] = field(default_factory=dict)  # by stream: teed lines to keep once more
    prefix: str = "[${role_name}${local_rank}]:"

    # deepspeed's: both streams of rank N go to this path plus `_rankN.log`, and nowhere else.
    stem: str | None = None


def prefix_lines(prefix: bytes, data: bytes, at_start: bool) -> bytes:
    """Put `prefix` before each line, and before each redrawing of a progress bar."""
    body, end = (data[:-1], b"\n") if data.endswith(b"\n") else (data, b"")
    body = body.replace(b"\n", b"\n" + prefix) + end
    if b"\r" in body:
        body = body.replace(b"\r", b"\r" + prefix).replace(b"\r" + prefix + b"\n", b"\r\n")
    return prefix + body if at_start and not data.startswith(b"\r") else body


class Interleaver:
    """Merges what several ranks write into one stream, in which no line holds the text of two."""

    def __init__(self, is_terminal: bool = False) -> None:
        self._is_terminal = is_terminal
        self._open_line: int | None = None  # the rank whose unfinished line was written last
        self._in_bar = False
        self._broken_off: set[int] = set()

    def add(self, rank: int, data: bytes, prefix: bytes = b"") -> bytes:
        """What to write for this piece."""
        if rank in self._broken_off:  # we have ended its line for it
            self._broken_off.remove(rank)
            if not (data := data.removeprefix(b"\n")):
                return b""
        text = prefix_lines(prefix, data, at_start=self._open_line != rank) if prefix else data
        redraws = self._is_terminal and self._in_bar and data.startswith(b"\r")
        if self._open_line is not None and self._open_line != rank and not redraws:
            text = b"\n" + text
            self._broken_off.add(self._open_line)
        self._open_line = None if data.endswith(b"\n") else rank
        self._in_bar = self._open_line is not None and b"\r" in data
        return text
