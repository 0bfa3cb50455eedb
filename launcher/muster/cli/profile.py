"""Site profiles: a TOML file of muster's options, variables, set-up lines and a wrapper command."""

import os
import re
import sys
from argparse import ArgumentTypeError
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import muster
from muster.cli import options, values
from muster.cli.layers import Settings
from muster.errors import MusterError
from muster.system import textfile
from muster.system.files import listing
from muster.words import did_you_mean

PROJECT_FILE = "muster.toml"
_TABLES = ("env", "setup", "wrapper", "extension", "sbatch")
_PATHS = ("hostfile", "log-dir")  # relative to the profile


def by_name() -> dict[str, str]:
    """The profiles that come with muster, and the user's own, which win."""
    own = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "muster")
    checkout = os.path.normpath(f"{muster.__path__[0]}/../../configs")  # an editable install
    paths = (listing(f"{muster.__path__[0]}/configs") or listing(checkout)) + listing(own)
    return {os.path.basename(path)[:-5].lower(): path for path in paths if path.endswith(".toml")}


def locate(named: str | None) -> str | None:
    named = os.environ.get("MUSTER_PROFILE") if named is None else named
    if not named:
        # A queued job finds what its command found, even if that was nothing.
        search = f"{PROJECT_FILE} for {os.getcwd()}", ""
        textfile.seen[search] = textfile.recalled[search] if search in textfile.recalled else _in_project() or ""
        return textfile.seen[search] or None
    if named == "none":
        return None
    if os.sep in named or named.lower().endswith(".toml"):
        return os.path.abspath(os.path.expanduser(named))
    known = by_name()
    if named.lower() not in known:
        raise MusterError(f"there is no profile {named!r}. Give a .toml file, or one of: {', '.join(sorted(known))}.")
    return known[named.lower()]


def apply(named: str | None, settings: Settings) -> None:
    if not (path := locate(named)):
        return
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    text = textfile.read_text(path, "profile")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise MusterError(f"the profile {path} is not TOML: {error}. Correct that line.") from None

    @contextmanager
    def blaming(key: str) -> Iterator[None]:
        try:
            yield
        except (MusterError, ArgumentTypeError) as error:
            line = re.search(rf"(?m)^[ \t\[\"']*{re.escape(key)}\b", text)
            where = ", line " + str(text.count("\n", 0, line.start()) + 1) if line else ""
            raise MusterError(f"{path}{where}: {key}: {error}") from None

    seen: dict[str, str] = {}
    for key, value in table.items():
        name = _name(key)
        with blaming(key):
            if seen.setdefault(name, key) != key:
                raise MusterError(f"{seen[name]} gives the same setting. Keep one of the two.")
            _assign(settings, name, value, path)
        for variable, template in value.items() if name == "env" else ():
            with blaming(variable):
                _set_variable(settings, variable, template, path)


def _name(key: str) -> str:
    return key.lower().replace("_", "-")


def _set_variable(settings: Settings, variable: str, template: Any, path: str) -> None:
    if variable.islower() and _name(variable) in (*options.OPTIONS, *_TABLES):
        raise MusterError("under [env], this would only set a variable of that name. Move it above [env].")
    values.variable(f"{variable}={_text(template)}")
    settings.put_template(variable, _text(template), path)


def _assign(settings: Settings, name: str, value: Any, path: str) -> None:
    option = options.OPTIONS.get(name)
    if name == "env":
        if not isinstance(value, dict):
            raise MusterError('write it as a table: [env], then lines such as NCCL_DEBUG = "WARN".')
    elif name == "extension":
        from muster.job.extensions import parse_declared

        settings.put(name, parse_declared(value, os.path.dirname(path)), path)
    elif name in _TABLES:
        single = values.one if name == "setup" else values.words
        settings.put(name, list(map(_text, value)) if isinstance(value, list) else single(_text(value)), path)
    elif not option or name == "profile":
        advice = did_you_mean(name, {*options.OPTIONS, *_TABLES} - {"profile"})
        raise MusterError(f"there is no such key. {advice or 'The keys are the options of `muster run`.'}")
    elif name in options.OF_SEVERAL_RUNS:
        raise MusterError(f"that would hold for every command here. Type --{name} where you want it.")
    elif not option.read:
        if not isinstance(value, bool):
            raise MusterError("write true or false.")
        settings.put(name, value, path)
    elif isinstance(value, list) and option.read in (values.words, values.one):
        settings.put(name, list(map(_text, value)), path)
    else:
        text = ",".join(map(_text, value)) if isinstance(value, list) else _text(value)
        if name in _PATHS or (name == "python" and os.sep in text):
            text = os.path.join(os.path.dirname(path), os.path.expanduser(text))
        settings.put(name, option.read(text), path)


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)) or "\0" in str(value):
        raise MusterError(f"{str(value)[:60]!r} should be a number, or text in quotes.")
    return str(value)


def _in_project() -> str | None:
    """In this folder or above, up to the project's root. It can run commands, so above us it must be ours."""
    folder = here = os.getcwd()
    while True:
        path = os.path.join(folder, PROJECT_FILE)
        if os.path.exists(path):
            trusted = os.stat(path).st_uid in (os.getuid(), 0, os.stat(here).st_uid)
            return path if trusted else None
        if os.path.exists(os.path.join(folder, ".git")) or folder in (os.path.expanduser("~"), "/"):
            return None
        folder = os.path.dirname(folder)
