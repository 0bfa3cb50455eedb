"""What a job depends on and muster cannot freeze: files that its arguments name, and installed packages."""

import os
import stat
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from muster.job.spec import Program
from muster.words import printable

# Settings are small. What is larger, or ends so, is data or what the job writes, and is never opened.
_MAX_SETTINGS = 1 << 20
_NOT_SETTINGS = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp", ".pkl", ".pickle", ".tar", ".npy", ".npz", ".h5"),
    *(".msgpack", ".onnx", ".gguf", ".log", ".out", ".err", ".db"),
)
_MAX_ARGUMENTS = 200
_MAX_NAMED = 8


def named_files(program: Program) -> dict[str, int]:
    """With their checksums. `--config=a.yaml`, `config=a.yaml` and `@a.args` count too."""
    words = [word.rpartition("=")[2].removeprefix("@") for word in program.command[1:_MAX_ARGUMENTS]]
    passed_over = (*_NOT_SETTINGS, ".py") if program.kind == "program" else _NOT_SETTINGS  # there it is the script
    sums = {word: _checksum(os.path.join(program.cwd, word)) for word in words if not word.endswith(passed_over)}
    return {word: checksum for word, checksum in sums.items() if checksum is not None}


def packages_among(names: Iterable[str]) -> list[str]:
    """`torch-2.13.0`, from the entries of a site-packages."""
    return sorted(name.rpartition(".")[0] for name in names if name.endswith((".dist-info", ".egg-info")))


def look_again(cwd: str, words: Iterable[str], folders: Iterable[str]) -> tuple[dict[str, int], dict[str, list[str]]]:
    """The files and the packages as they are now, and here."""
    sums = {word: _checksum(os.path.join(cwd, word)) for word in words}
    packages = {}
    for folder in folders:
        with suppress(OSError):
            packages[folder] = packages_among(os.listdir(folder))
    return {word: checksum for word, checksum in sums.items() if checksum is not None}, packages


def describe(
    cwd: str, arguments: Mapping[str, int], packages: Mapping[str, list[str]], written: Collection[str] = ()
) -> str | None:
    """One line on all that is no longer so, but for the files that the job has `written`."""
    sums, installed = look_again(cwd, arguments, packages)
    changed = [word for word, checksum in arguments.items() if sums.get(word) != checksum and word not in written]
    for folder, names in installed.items():
        then, now = _versions(packages[folder]), _versions(names)
        changed += [
            f"{name} ({version}, now {now.get(name, 'removed')})"
            for name, version in then.items()
            if now.get(name) != version
        ]
    return f"changed since the command, and not frozen: {some_of(changed)}" if changed else None


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return printable(", ".join(names[:_MAX_NAMED])) + more


def _versions(packages: list[str]) -> dict[str, str]:
    return dict(package.partition("-")[::2] for package in packages)


def _checksum(path: str) -> int | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        is_of_the_kernel = path.startswith(("/proc/", "/sys/", "/dev/fd/", "/dev/std"))
        if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_SETTINGS and not is_of_the_kernel:
            with open(path, "rb") as file:
                return zlib.crc32(file.read())
    return None
