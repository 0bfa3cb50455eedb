"""Sets a process up, if it belongs to the job."""

import os
import sys

from .finders import LastResort
from .reading import hook_readers, run_script_if_changed
from .view import View, read_file
from .writing import watch_writes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .reading import AfterImport


def install(header: str, after_import: "AfterImport") -> None:
    role = sys.argv[1] if sys.argv[0].endswith("/forkserver/boot.py") else None
    if not _is_of_the_job(header):
        if role:
            print("muster: the code is not frozen, since /proc does not show muster to the ranks", file=sys.stderr)
        return
    view = View(header)
    finder = LastResort(view)
    sys.meta_path.append(finder)
    sys.path_hooks.insert(0, finder.path_hook)
    _forget_finders(view)
    hook_readers(view, after_import)
    if role == "server":
        _wait_for_fork(view)
    else:
        watch_writes(view)
        run_script_if_changed(view)


def _is_of_the_job(header: str) -> bool:
    """What a rank has handed to sbatch or ssh inherits the variable, but does not descend from the agent."""
    agent, pid = header.split("/")[2:3], "self"
    while stat := read_file(f"/proc/{pid}/stat", 0, 512):
        if [pid := stat.rpartition(b")")[2].split()[1].decode()] == agent:
            return bool(read_file(header, 0, 1)) and "frozen-code" in os.readlink(header)
    return False


def _wait_for_fork(view: View) -> None:
    """An audit hook would slow the server's imports. And by the time of a fork, the agent may have other code."""
    is_server = True

    def in_child() -> None:
        nonlocal is_server
        if is_server:
            is_server = False
            if view.reload():
                _forget_finders(view)
            watch_writes(view)

    os.register_at_fork(after_in_child=in_child)


def _forget_finders(view: View) -> None:
    for path in [path for path in sys.path_importer_cache if view.place(path) in view.folders]:
        del sys.path_importer_cache[path]
