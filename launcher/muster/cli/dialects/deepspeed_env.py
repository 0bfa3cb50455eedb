"""Reads `.deepspeed_env`. No shell ever sees it: values become templates that each node fills in."""

import os
import re
from collections.abc import Mapping

from muster.errors import MusterError
from muster.system.textfile import read_lines

_SETTING = r"(?:export\s+)?([A-Za-z_][\w.-]*)\s*=(\s*)(.*)"
_IN_DOUBLE_QUOTES = r'"((?:\\.|[^"\\])*)"'


def find(environ: Mapping[str, str]) -> list[str]:
    """The one at home, then the one here, which wins."""
    name = os.path.expanduser(environ.get("DS_ENV_FILE") or ".deepspeed_env")
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in (os.path.expanduser("~"), "."))
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]


def read(path: str) -> dict[str, str]:
    templates: dict[str, str] = {}
    for number, line in read_lines(path, "variable file"):
        try:  # no message quotes a value, which may be a secret
            if "\0" in line or not (match := re.fullmatch(_SETTING, line, re.ASCII)):
                raise MusterError("this is no setting. Write NAME=VALUE, or put # before it.")
            name, gap = match[1], match[2]
            value = os.fsdecode(match[3].encode())  # the same bytes in any locale
            template = (
                "" if gap and value.startswith("#") else _template(value, is_exported=bool(re.match(r"export\s", line)))
            )
        except MusterError as error:
            raise MusterError(f"{path}, line {number}: {error}") from None
        # As in a shell, a line builds on those before it.
        templates[name] = re.sub(r"\$\$|\$\{(\w+)\}", lambda use: templates.get(use[1], use[0]), template)
    return templates


def literal(text: str) -> str:
    """The template that gives this very text."""
    return text.replace("$", "$$")


def _template(value: str, is_exported: bool) -> str:
    """Quotes and comments are a shell's, but spaces, brackets, an apostrophe and JSON need no quoting."""
    is_json, is_quoted = value.startswith(("{", "[")), value.startswith(("'", '"'))
    pieces = []
    single = r"'([^']*)'" if is_quoted else r"(?!)()"
    for match in re.finditer(rf"{single}|{_IN_DOUBLE_QUOTES}|(\s+#.*)|((?:\\.?|[^\s'\"\\])+|.)", value):
        verbatim, quoted, comment, bare = match.groups()
        if bare == '"' or (bare == "'" and is_quoted):
            raise MusterError("a quote is not closed. Close it on the same line.")
        ends_a_setting = bare and (bare.endswith(";") or (is_exported and bare.isspace() and not is_json))
        if ends_a_setting and re.match(r"\s*(?:export\s+\w+|\w+=)", value[match.end() :]):
            raise MusterError("this may be two settings. Give each a line, or put the value in quotes.")
        if verbatim is not None:
            pieces.append(literal(verbatim))
        elif not comment:
            pieces.append(_with_variables(match[0] if is_json or quoted is None else quoted, is_json))
    return "".join(pieces)


def _with_variables(text: str, is_json: bool) -> str:
    def translate(match: re.Match[str]) -> str:
        escaped, name, braced, for_a_shell = match.groups()
        if for_a_shell:
            raise MusterError(
                f"only $NAME and ${{NAME}} are expanded, and {for_a_shell} needs a shell. "
                "Put the value in single quotes to keep it as it is, or set it in a --venv_script."
            )
        if name or braced:
            return f"${{{name or braced}}}"
        return literal(match[0] if not escaped or (is_json and escaped != "$") else escaped)

    return re.sub(r"\\([$\"\\`])|\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}|(\$[({]|`)|\$", translate, text, flags=re.A)
