"""The phrases that messages are made of."""

import itertools
import re
import signal
from collections.abc import Iterable


def counted(number: float, thing: str) -> str:
    """`1 node`, `2 nodes`."""
    return f"{number:g} {thing}{'s' * (number != 1)}"


def numbered(thing: str, numbers: Iterable[int]) -> str:
    """`rank 3`, `ranks 0-1,3`."""
    numbers = set(numbers)
    return f"{thing}{'s' * (len(numbers) > 1)} {fold_numbers(numbers)}"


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


def beneath(lines: Iterable[str]) -> str:
    """Evidence, indented under the sentence that it follows."""
    return "".join(f"\n  {line}" for line in lines)


def indent(text: str) -> str:
    return re.sub(r"(?m)^(?=.*\S)", "  ", text.rstrip())


def did_you_mean(word: str, choices: Iterable[str], form: str = "{}") -> str:
    """Nothing, if no choice is close."""
    import difflib

    choices = list(choices)
    begun = [choice for choice in choices if len(word) > 3 and choice.startswith(word[:5])]
    close = difflib.get_close_matches(word, choices, 1, 0.7) or begun[:1]
    return f"Did you mean {form.format(close[0])}?" if close else ""
