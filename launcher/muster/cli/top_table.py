"""Draws the table of `muster top`. Nothing else imports rich."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from muster.words import fold, fold_numbers, printable, size_text

Row = dict[str, Any]

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "pid": ("PID", str),
    "cpu_percent": ("CPU", "{}%".format),
    "memory_bytes": ("MEMORY", size_text),
    "gpu_percent": ("GPU", "{}%".format),
    "gpu_memory_bytes": ("GPU MEMORY", size_text),
    "collectives": ("COLLECTIVES", str),
    "step": ("STEP", str),
    "seconds_since_progress": ("IDLE", "{:.1f}s".format),
}
_OTHER_LINES = 4
_MAX_PRINTED = 128
_ANY_WIDTH = 1000


class Screen(Live):
    def __init__(self, title: str) -> None:
        super().__init__(auto_refresh=False)
        self.title = title

    def show(self, headline: str, rows: Sequence[Row], slow: Collection[int]) -> None:
        room = max(1, self.console.height - _OTHER_LINES)
        self.update(_page(self.title, headline, rows, slow, room), refresh=True)


def print_once(title: str, headline: str, rows: Sequence[Row], slow: Collection[int]) -> None:
    Console(width=_ANY_WIDTH).print(_page(title, headline, rows, slow, _MAX_PRINTED))


def folded(rows: Sequence[Row], slow: Collection[int], room: int) -> list[Sequence[Row]]:
    """At most `room` groups of rows. Slow ranks come first, and alone; hosts stay whole."""
    if len(rows) <= room:
        return [[row] for row in rows]
    alone = {row["rank"]: row for row in [row for row in rows if row["rank"] in slow][: room // 2]}
    others = (row for row in rows if row["rank"] not in alone)
    hosts = [list(group) for _, group in itertools.groupby(others, lambda row: row["host"])]
    units = hosts if len(hosts) > 1 else [[row] for row in hosts[0]]
    size = -(-len(units) // (room - len(alone)))
    groups = [[row for unit in units[at : at + size] for row in unit] for at in range(0, len(units), size)]
    return [*([row] for row in alone.values()), *groups]


def _page(title: str, headline: str, rows: Sequence[Row], slow: Collection[int], room: int) -> Group:
    shown = [key for key in _COLUMNS if any(row[key] is not None for row in rows)]
    table = Table("RANK", "HOST", box=None, pad_edge=False)
    for key in shown:
        table.add_column(_COLUMNS[key][0], justify="right")
    for column in table.columns:
        column.no_wrap = True
    for group in folded(rows, slow := set(slow), room):
        names = [fold_numbers(row["rank"] for row in group), printable(fold(row["host"] for row in group))]
        cells = [*names, *(_cell(key, group) for key in shown)]
        table.add_row(*map(Text, cells), style="bold red" if group[0]["rank"] in slow else None)
    return Group(Text(printable(title)), Text(printable(headline), style="bold"), table if rows else "")


def _cell(key: str, group: Sequence[Row]) -> str:
    """Of several ranks, the least and the most."""
    values = [row[key] for row in group if row[key] is not None]
    if not values or (key == "pid" and len(group) > 1):
        return "-"
    return "..".join(dict.fromkeys(map(_COLUMNS[key][1], (min(values), max(values)))))
