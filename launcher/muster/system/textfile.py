"""Reads the small text files that users write: hostfiles, variable files and profiles."""

from muster.errors import MusterError

MAX_SIZE = 16 << 20
# Texts, by what each is and its path: those that were read here, and those that a queued job's command had read.
seen: dict[tuple[str, str], str] = {}
recalled: dict[tuple[str, str], str] = {}


def read_text(path: str, what: str) -> str:
    if (what, path) in recalled:
        return seen.setdefault((what, path), recalled[what, path])
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise MusterError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise MusterError(f"the {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_SIZE:
        raise MusterError(f"the {what} {path} is over {MAX_SIZE >> 20} MiB. Is it the right file?")
    if what in ("profile", "hostfile"):
        seen[what, path] = text
    return text


def read_lines(path: str, what: str) -> list[tuple[int, str]]:
    """The stripped lines that are neither blank nor comments, with their numbers."""
    lines = (line.strip() for line in read_text(path, what).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#")]
