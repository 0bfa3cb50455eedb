"""The phrases that messages are made of."""

import itertools
import re
import signal
import sys
from collections.abc import Iterable, Sequence


def counted(number: float, thing: str) -> str:
    """`1 node`, `2 nodes`."""
    return f"1 {thing}" if number == 1 else f"{number:.15g} {thing}s"


def numbered(thing: str, numbers: Iterable[int]) -> str:
    """`rank 3`, `ranks 0-1,3`."""
    return with_numbers(thing, fold_numbers(numbers))


def with_numbers(thing: str, folded: str) -> str:
    """The same, of numbers that are folded already."""
    return f"{thing} {folded}" if folded.isdigit() else f"{thing}s {folded}"


def fold_numbers(numbers: Iterable[int]) -> str:
    """`0-1,3-63`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def fold(hosts: Iterable[str]) -> str:
    """`gpu[01-04]`."""
    unique = list(dict.fromkeys(hosts))
    if len(unique) < 2 or not all(re.fullmatch(r"[a-zA-Z][\w.-]*", name) for name in unique):
        return ",".join(unique)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return str(NodeSet.fromlist(unique, resolver=RESOLVER_NOGROUP))


def fold_texts(texts: Iterable[tuple[str, str]], name_hosts: bool = True) -> str:
    """Each text once, after the hosts that it is true of."""
    hosts: dict[str, list[str]] = {}
    for host, text in texts:
        hosts.setdefault(text, []).append(host)
    return "\n".join(f"{fold(names)}: {text}" if name_hosts else text for text, names in hosts.items())


def size_text(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def fate(code: int) -> str:
    """How a process ended. A signal's code is negative."""
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def exit_status(code: int) -> int:
    """As a shell gives it: 128+N for signal N, whose code is negative."""
    return 128 - code if code < 0 else code


def printable(text: str) -> str:
    """Users' text for a terminal. Control characters, stray bytes and what stdout cannot encode become escapes."""

    def visible(character: str) -> str:
        if "\udc80" <= character <= "\udcff":  # how Python holds a byte that is no character
            return f"\\x{ord(character) - 0xDC00:02x}"
        return character if character.isprintable() else character.encode("unicode_escape").decode()

    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not text.isprintable():
        text = "".join(map(visible, text))
    return text.encode(encoding, "backslashreplace").decode(encoding)


def beneath(lines: Iterable[str]) -> str:
    """Evidence, indented under the sentence that it follows."""
    return "".join(f"\n  {line}" for line in lines)


def indent(text: str) -> str:
    return re.sub(r"(?m)^(?=.*\S)", "  ", text.rstrip())


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def did_you_mean(word: str, choices: Iterable[str], form: str = "{}") -> str:
    """Nothing, if no choice is close."""
    import difflib

    choices = list(choices)
    begun = [choice for choice in choices if len(word) > 3 and choice.startswith(word[:5])]
    close = difflib.get_close_matches(word, choices, 1, 0.7) or begun[:1]
    return f"Did you mean {form.format(close[0])}?" if close else ""
