"""The trace that MUSTER_DEBUG=1 turns on: a timed line for each message and each decision."""

import socket
import time
from collections.abc import Callable, Mapping

from muster.errors import say
from muster.system.secrets import Redactor

# Fields that hold the user's own text: arguments, variables, input, and what the ranks wrote.
_PRIVATE = {
    "argv",
    "variables",
    "secrets",
    "data",
    "summary",
    "traceback",
    "stderr_tail",
    "output",
    "text",
    "exception",
    "evidence",
    "health_check",
    "rank_wrapper",
    "wrapper",
    "notes",
    "key",
    "rdzv_id",
}
_MAX_ITEMS = 8

_redactor: Redactor | None = None
_sink: Callable[[str], None] | None = None
_early: list[str] = []


def is_asked_for(environ: Mapping[str, str]) -> bool:
    return environ.get("MUSTER_DEBUG", "").lower() not in ("", "0", "false", "no", "off")


def enable(redactor: Redactor) -> None:
    global _redactor
    _redactor = redactor


def send_to(sink: Callable[[str], None]) -> list[str]:
    """Until now, lines went to stderr. Returns those."""
    global _sink
    _sink, lines = sink, _early.copy()
    _early.clear()
    return lines


def log(what: str, subject: object = None) -> None:
    """`subject` is put into words only if the trace is on."""
    if not _redactor:
        return
    now = time.time()
    clock = f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03}"
    line = f"debug {clock} {socket.gethostname()}: {what}"
    line = _redactor.text(line if subject is None else f"{line}: {_describe(subject)}")
    if _sink:
        _sink(line)
    else:
        _early.append(line)
        say(line)


def _describe(thing: object) -> str:
    """As repr, but short, and without the private fields."""
    if isinstance(thing, dict):
        return _describe([f"{key}={_describe(value)}" for key, value in thing.items()])
    if isinstance(thing, (list, tuple)):
        shown = [_describe(item) for item in thing[:_MAX_ITEMS]]
        if len(thing) > _MAX_ITEMS:
            shown.append(f"and {len(thing) - _MAX_ITEMS} more")
        return f"[{', '.join(shown)}]"
    if not hasattr(thing, "__match_args__"):  # no message, nor any other dataclass
        return str(thing).replace("\n", "\\n")
    fields = (
        f"{name}={'...' if name in _PRIVATE else _describe(value)}"
        for name, value in vars(thing).items()
        if value not in (None, "", [], (), {})
    )
    return f"{type(thing).__name__}({', '.join(fields)})"
