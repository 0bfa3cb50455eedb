"""argparse, with muster's kind of error and an example in every help text."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from muster.errors import MusterError
from muster.words import did_you_mean


class HelpAsked(Exception):
    def __init__(self, parser: "Parser") -> None:
        self.parser = parser


class Parser(argparse.ArgumentParser):
    """In the name of any option, underscores may stand for dashes."""

    def __init__(self, command: str, description: str, example: str, **settings: Any) -> None:
        settings.setdefault("allow_abbrev", False)
        super().__init__(
            prog=f"muster {command}",
            description=f"{description}\n\nexample:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **settings,
        )

    def add_job_argument(self) -> None:
        self.add_argument(
            "job", nargs="?", metavar="JOB", help="a name, or muster's or the scheduler's id (default: the latest job)"
        )

    def section(self, title: str) -> Any:
        """Of the help; it is made if need be."""
        return next((each for each in self._action_groups if each.title == title), None) or self.add_argument_group(
            title
        )

    def options(self) -> list[str]:
        return list(self._option_string_actions)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        end = args.index("--") if "--" in args else len(args)
        return super().parse_known_args([*map(self.respell, args[:end]), *args[end:]], namespace)

    def respell(self, word: str) -> str:
        """As we know it, if it is an option of ours with underscores."""
        flag, equals, value = word.partition("=")
        known, dashed = self._option_string_actions, flag.replace("_", "-")
        return f"{dashed}{equals}{value}" if flag not in known and dashed in known else word

    def split(self, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """Our options, and the command after them, which argparse must not see: it would take parts of it."""
        groups, command = self.group(argv)
        return self.parse_args([word for group in groups for word in group]), command

    def group(
        self, argv: list[str], foreign_takes_value: Callable[[str, list[str]], bool] = lambda *_: False
    ) -> tuple[list[list[str]], list[str]]:
        """Each leading option with its value, and the command after them.

        `foreign_takes_value` is given an option that is none of ours, and the words after it.
        """
        groups, at = [], 0
        while at < len(argv) and argv[at].startswith("-") and argv[at] not in ("-", "--"):
            word, action = argv[at], self.action(argv[at])
            is_whole = "=" in word
            takes_value = action.nargs != 0 if action else not is_whole and foreign_takes_value(word, argv[at + 1 :])
            group = argv[at : at + 2] if takes_value else [word]
            at += len(group)
            if action and word.startswith("--") and group[-1].startswith("-") and not self.action(group[-1]):
                group = ["=".join(group)]  # as in --ssh-args -v
            groups.append([self.respell(group[0]), *group[1:]])
        return groups, argv[at + 1 :] if argv[at : at + 1] == ["--"] else argv[at:]

    def action(self, word: str) -> argparse.Action | None:
        known, word = self._option_string_actions, self.respell(word)
        if word not in known and self.allow_abbrev and word.startswith("--"):
            word = next((name for name in known if name.startswith(word)), word)
        return known.get(word)

    def print_help(self, file: Any = None) -> NoReturn:
        raise HelpAsked(self)

    def error(self, message: str) -> NoReturn:
        names = [name[2:] for name in self.options() if name.startswith("--")]
        unknown = re.match(r"unrecognized arguments: (-[^\s=]+)", message)
        advice = (unknown and did_you_mean(unknown[1].lstrip("-"), names, "--{}")) or f"See `{self.prog} --help`."
        raise MusterError(f"{message.rstrip('.')}. {advice}")
