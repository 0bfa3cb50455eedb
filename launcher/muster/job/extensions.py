"""Which JIT extensions a job asks for."""

import os
from collections.abc import Sequence
from typing import Any

from muster.errors import MusterError
from muster.system.dataclass import dataclass
from muster.words import did_you_mean

# Beside name, sources and callable, the keys are arguments of torch.utils.cpp_extension.load.
_PATH_LISTS = ("sources", "extra_include_paths")
_LISTS = (*_PATH_LISTS, "extra_cflags", "extra_cuda_cflags", "extra_ldflags")
_SWITCHES = ("with_cuda", "is_python_module")
_KEYS = ("name", "callable", *_LISTS, *_SWITCHES)


@dataclass(frozen=True)
class Extensions:
    enabled: bool = True  # --no-prebuild clears it
    ops: Sequence[str] = ()  # --prebuild
    declared: Sequence[dict[str, Any]] = ()  # what parse_declared returns


def parse_declared(tables: list[dict[str, Any]], folder: str) -> list[dict[str, Any]]:
    """A profile's [[extension]] tables, checked, and with their paths made absolute from `folder`."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise MusterError("extension must be a list of tables. Begin each with [[extension]].")
    declared = [_parse(table, os.path.abspath(folder)) for table in tables]
    names = [extension["name"] for extension in declared]
    for name in names:
        if names.count(name) > 1:
            raise MusterError(f"two extensions are named {name}, and would share a folder. Rename one.")
    return declared


def _parse(table: dict[str, Any], folder: str) -> dict[str, Any]:
    def wrong(problem: str) -> MusterError:
        return MusterError(f"the [[extension]] {table.get('name', 'without a name')} {problem}")

    for key, value in table.items():
        if key not in _KEYS:
            advice = did_you_mean(key.lower(), _KEYS) or f"The keys are {', '.join(_KEYS)}."
            raise wrong(f"has the unknown key {key!r}. {advice}")
        if key in _LISTS and not (isinstance(value, list) and all(_is_text(item) for item in value)):
            raise wrong(f'has {key} = {value!r}. Write a list of strings: {key} = ["..."].')
        if key in _SWITCHES and not isinstance(value, bool):
            raise wrong(f"has {key} = {value!r}. Write true or false.")
    name = table.get("name")
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise wrong('needs a name of letters, digits and underscores, such as name = "my_kernels".')

    if "callable" in table:
        module, _, function = str(table["callable"]).partition(":")
        if not all(word.isidentifier() for word in f"{module}.{function}".split(".")):
            raise wrong(f'has callable = {table["callable"]!r}. Write "package.module:function".')
        if unused := sorted(table.keys() - {"name", "callable"}):
            raise wrong(f"has a callable, which would ignore {', '.join(unused)}. Keep one or the other.")
        return {**table, "folder": folder}
    if not table.get("sources"):
        raise wrong('needs sources = ["file.cpp"] or callable = "package.module:function".')
    return table | {
        key: [os.path.abspath(os.path.join(folder, os.path.expanduser(path))) for path in table[key]]
        for key in _PATH_LISTS
        if key in table
    }


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != "" and "\0" not in value
