"""All that the user has said, by option, before it becomes a JobSpec."""

import os
from collections.abc import Mapping
from typing import Any

from muster.errors import MusterError

COMMAND_LINE = "the command line"


class Settings:
    """Values by the names of their options, with underscores. Each layer is put over the ones before it."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.env: dict[str, str] = {}
        self.env_templates: dict[str, str] = {}
        self.sources: dict[str, str] = {}  # for --dry-run

    def put(self, option: str, value: Any, source: str) -> None:
        if option == "env":
            self.put_env(dict(map(_variable, value)), source)
        else:
            option = "hosts" if option == "hostfile" else option
            self.values[option.replace("-", "_")], self.sources[option] = value, source

    def put_env(self, variables: Mapping[str, str], source: str) -> None:
        self.env |= variables
        self.sources |= {f"env {name}": source for name in variables}

    def put_template(self, name: str, template: str, source: str) -> None:
        self.env_templates[name] = template
        if name not in self.env:
            self.sources[f"env {name}"] = source


def _variable(entry: str) -> tuple[str, str]:
    name, equals, value = entry.partition("=")
    if not equals and name not in os.environ:
        raise MusterError(f"--env {name} passes on a variable that is not set. Write {name}=VALUE.")
    return name, value if equals else os.environ[name]
