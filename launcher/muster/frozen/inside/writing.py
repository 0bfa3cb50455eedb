"""What the job writes, it is to get back. An audit hook sees that, by whichever function of Python's it is done."""

import os
import sys

from .view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR
_WATCHED = frozenset(("open", "os.rename", "os.link", "os.symlink"))


def watch_writes(view: View) -> None:
    endings = (".py", *map(os.path.basename, view.arguments))

    def on_write(path: "Any", source: "Any" = None) -> None:
        if (path := os.fsdecode(path)).endswith(endings):
            view.note_written(path)
        elif source and os.path.isdir(source := os.fsdecode(source)):
            target = view.locate(path)
            for folder in [each for each in view.folders if f"{each}/".startswith(f"{target}/")]:
                for name in view.folders[folder]:
                    view.note_written(f"{folder}/{name}", now_at=f"{source}{folder[len(target) :]}/{name}")

    def audit(event: str, arguments: "tuple[Any, ...]") -> None:
        if event in _WATCHED:
            try:
                if event != "open":
                    on_write(arguments[1], arguments[0] if event == "os.rename" else None)
                elif arguments[2] & _WRITING:
                    on_write(arguments[0])
            except (TypeError, ValueError, LookupError, OSError):  # a descriptor; or a mistake, which is not ours
                pass

    sys.addaudithook(audit)
