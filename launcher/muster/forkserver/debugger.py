"""Lets pdb work on any rank: at each stop it waits its turn at the terminal, and then asks for line after line."""

from __future__ import annotations

import io
import sys

from . import wire
from .inspector import Inspector

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def adapt_pdb(pdb: Any) -> None:
    """breakpoint(), ipdb and torch's own debugger all stand on it."""
    plain = pdb.Pdb.interaction
    at_terminal: set[object] = set()

    def interaction(debugger: Any, *arguments: Any) -> Any:
        # One that was given streams of its own, such as a socket's, does not want ours.
        inspector = Inspector.of_rank
        if at_terminal or not (debugger.use_rawinput and inspector and inspector.listen()):
            return plain(debugger, *arguments)
        terminal, streams = Terminal(inspector), (sys.stdin, debugger.stdin)
        at_terminal.add(debugger)
        try:
            if terminal.ask(wire.TURN) is not None:  # else the rank has the job's stdin already
                sys.stdin = debugger.stdin = terminal
            return plain(debugger, *arguments)
        finally:
            at_terminal.clear()
            sys.stdin, debugger.stdin = streams
            inspector.reporter.send(wire.Prompt(inspector.reporter.slot, wire.NOTHING))

    pdb.Pdb.interaction = interaction


class Terminal(io.TextIOBase):
    """Stands in for stdin."""

    def __init__(self, inspector: Inspector) -> None:
        self.reporter, self.typed = inspector.reporter, inspector.typed

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self.ask(wire.LINE) or ""

    def ask(self, wanted: str) -> str | None:
        self.reporter.send(wire.Prompt(self.reporter.slot, wanted))
        return self.typed.get()
