"""Host lists and hostfiles. Their order is the ranks' order, so nothing here sorts."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from muster.errors import MusterError
from muster.system.textfile import read_lines

MAX_HOSTS = 100_000

# A name may not begin with "-": ssh would take it for an option.
_ENTRY = re.compile(
    r"(?:(?P<user>\w[\w.@\\$-]*)@)?"
    r"(?:(?P<name>[\w\[][\w.,\[\]-]*)|\[(?P<bracketed>[0-9a-f:.]+(?:%[\w.]+)?)\])(?::(?P<slots>\d{1,9}))?"
    r"|(?:(?P<v6_user>\w[\w.-]*)@)?(?P<v6>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*(?:%[\w.]+)?)",
    re.ASCII | re.IGNORECASE,
)
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)


class Host(NamedTuple):
    name: str
    slots: int | None = None  # None: as many as the node has GPUs
    user: str | None = None
    devices: tuple[int, ...] | None = None  # positions among the node's granted GPUs; None is all

    @property
    def target(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def expand(text: str) -> list[str]:
    """The names in a list such as `login,gpu[008-010,02],r[0-1]n[1-2]`."""
    names: list[str] = []
    for pattern in _split(text):
        names += _expand_pattern(pattern, MAX_HOSTS - len(names))
    return names


def parse_hosts(text: str) -> list[Host]:
    """The hosts of `--hosts`: `a,user@b[1-4]:8`."""
    hosts: list[Host] = []
    for entry in _split(text):
        hosts += _parse_entry(entry, MAX_HOSTS - len(hosts))
    if not hosts:
        raise MusterError("the host list is empty. Name hosts as in a,b[01-04].")
    return merge(hosts)


def read_hostfile(path: str) -> list[Host]:
    """The hosts of a file with lines `host slots=N`, `host:N` or `host`."""
    hosts: list[Host] = []
    counted: dict[str, int] = {}  # the line that gave each host its slots
    for number, line in read_lines(path, "hostfile"):
        try:
            for host in _parse_line(line, MAX_HOSTS - len(hosts)):
                if host.slots is not None and counted.setdefault(host.name.lower(), number) != number:
                    raise MusterError(
                        f"line {counted[host.name.lower()]} already gives the slots of {host.name}. "
                        "Keep one of the two lines."
                    )
                hosts.append(host)
        except MusterError as error:
            raise MusterError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise MusterError(f"the hostfile {path} names no host. Write a line such as `gpu01 slots=8`.")
    return merge(hosts)


def merge(hosts: Iterable[Host]) -> list[Host]:
    """One entry a host, in order of first mention. A repeat adds its slots, or one."""
    merged: dict[str, Host] = {}
    for host in hosts:
        if first := merged.get(key := host.name.lower()):
            merged[key] = first._replace(slots=(first.slots or 1) + (host.slots or 1))
        else:
            merged[key] = host
    return list(merged.values())


def _split(text: str) -> list[str]:
    """Split at the commas and spaces outside brackets."""
    if not re.fullmatch(r"[^\[\]]*(?:\[[^\[\]]*\][^\[\]]*)*", text):
        raise MusterError(f"the brackets in {text[:200]!r} do not match. Write ranges as in gpu[01-04,07].")
    return re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", text)


def _expand_pattern(pattern: str, room: int) -> list[str]:
    pieces = re.split(r"\[(.*?)\]", pattern, flags=re.DOTALL)
    groups = [_parse_ranges(piece, pattern) for piece in pieces[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in group) for group in groups) > room:
        raise MusterError(f"{pattern[:200]} makes more than {MAX_HOSTS:,} hosts. Check its ranges.")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[str(n).zfill(width) for numbers, width in group for n in numbers] for group in groups]
    return ["".join(parts) for parts in itertools.product(*choices)]


def _parse_ranges(text: str, pattern: str) -> list[tuple[range, int]]:
    ranges = []
    for item in text.split(","):
        match = _RANGE.fullmatch(item.strip())
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not match or not numbers:
            raise MusterError(f"{item!r} in {pattern[:200]} is not a number or a rising range such as 01-04.")
        ranges.append((numbers, len(match[1])))
    return ranges


def _parse_entry(entry: str, room: int) -> list[Host]:
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise MusterError(f"{entry[:200]!r} is not a host. Write name, user@name, name:SLOTS or name[01-04].")
    if re.fullmatch(r"[\d,\[\]-]+", match["name"] or ""):  # ssh would read 8 as the address 0.0.0.8
        raise MusterError(f"{entry[:200]!r} is a number and not a host. Give a host's slots as in gpu01:8.")
    slots = _slots(match["slots"]) if match["slots"] else None
    names = _expand_pattern(match["name"], room) if match["name"] else [match["bracketed"] or match["v6"]]
    return [Host(name, slots, match["user"] or match["v6_user"]) for name in names]


def _parse_line(line: str, room: int) -> list[Host]:
    entry, *settings = re.sub(r"\s*=\s*", "=", " ".join(line.partition("#")[0].split())).split()
    hosts = [host for part in _split(entry) for host in _parse_entry(part, room)]
    for setting in settings:
        key, equals, value = setting.lower().replace("-", "_").partition("=")
        if key != "slots" and settings[0].lower().startswith("slots="):
            continue  # DeepSpeed lets any note follow
        if not equals or key not in ("slots", "max_slots"):  # max_slots is Open MPI's, and no concern of ours
            raise MusterError(f"cannot read {line[:200]!r}. Write `host slots=N`, `host:N` or `host`.")
        if key == "slots":
            if any(host.slots is not None for host in hosts):
                raise MusterError(f"{line[:200]!r} gives the slots twice. Keep one count.")
            hosts = [host._replace(slots=_slots(value)) for host in hosts]
    return hosts


def _slots(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 1:
        raise MusterError(f"slots must be a whole number from 1 up, not {text[:200]!r}.")
    return int(text)
