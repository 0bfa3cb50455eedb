"""Asks git which commit a project is at. Nothing else depends on git."""

import os
import signal
import subprocess
from contextlib import suppress
from typing import Any

# It takes no lock from the user's own commands, and starts no daemon.
_STATUS = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "status", "--porcelain=v2", "--branch", "-z"]


class Status:
    """One question, which another thread may give up."""

    def __init__(self, project: str, frozen_folders: list[str]) -> None:
        self._project, self._frozen_folders = project, set(frozen_folders)
        self._git: subprocess.Popen[bytes] | None = None
        self._is_given_up = False

    def ask(self) -> dict[str, Any]:
        """`commit` and `dirty`, or nothing. Untracked source makes a tree dirty; untracked logs and data do not."""
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        try:
            self._git = subprocess.Popen(
                [*_STATUS, "--untracked-files=normal", "--no-ahead-behind"], cwd=self._project, **pipes
            )
        except OSError:
            return {}
        if self._is_given_up:
            self.give_up()
        entries = os.fsdecode(self._git.communicate()[0]).split("\0")
        commit = next((entry.split()[2] for entry in entries if entry.startswith("# branch.oid ")), "(initial)")
        if commit == "(initial)" or self._is_given_up:
            return {}
        return {"commit": commit, "dirty": any(map(self._is_change, entries))}

    def give_up(self) -> None:
        self._is_given_up = True
        if self._git:
            with suppress(OSError):
                self._git.send_signal(signal.SIGKILL)

    def _is_change(self, entry: str) -> bool:
        if entry.startswith("? "):
            return entry.endswith(".py") or os.path.join(self._project, entry[2:].rstrip("/")) in self._frozen_folders
        return entry.startswith(("1 ", "2 ", "u "))
