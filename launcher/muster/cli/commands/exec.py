"""`muster exec`: runs a command so that every launch beneath it is muster's. doors/hook.py does the catching."""

import os
import shlex
from contextlib import suppress

from muster.cli.parser import Parser
from muster.cli.start import leave_exec, muster_command
from muster.doors import hook
from muster.errors import MusterError, say
from muster.system import folders
from muster.system.init import fork_if_first


def main(argv: list[str]) -> int:
    parser = Parser(
        "exec",
        "Run a program or a shell script, and take over each torchrun, deepspeed and accelerate launch that it makes.",
        "muster exec trl sft --config sft.yaml",
        usage="muster exec COMMAND [ARGUMENTS...]",
    )
    _, command = parser.split(argv)
    if not command:
        raise MusterError("there is nothing to run. Name a command, as in `muster exec bash run.sh`.")
    if os.pathsep in hook.FOLDER:
        raise MusterError(f"{hook.FOLDER} cannot be on PATH, since it holds a colon. Install muster elsewhere.")
    from muster.cli.keeper import run_kept

    fork_if_first()
    leave_exec()
    python_path = os.environ.get("PYTHONPATH")
    environ = os.environ | {
        hook.MUSTER: shlex.join(muster_command()),
        "PATH": f"{hook.FOLDER}:{os.environ.get('PATH', os.defpath)}",
        "PYTHONPATH": f"{hook.FOLDER}:{python_path}" if python_path else hook.FOLDER_FOR_NOTHING,
    }
    if mark := _make_mark():
        environ[hook.NO_LAUNCH_YET] = mark
    try:
        code = run_kept(command, environ, litter=[mark])
    finally:
        is_unused = _remove(mark)
    if is_unused:
        say(f"nothing was launched: muster saw no torchrun, deepspeed or accelerate launch while {command[0]} ran")
    return code


def _make_mark() -> str:
    """Beside the records, where a launch on another node can remove it too."""
    for folder in (folders.state_home(), os.environ.get("TMPDIR") or "/tmp"):
        with suppress(OSError):
            if folders.answers(folder):
                os.makedirs(folder, mode=0o700, exist_ok=True)
                os.close(os.open(path := f"{folder}/muster-exec-{os.urandom(8).hex()}", os.O_CREAT | os.O_EXCL, 0o600))
                return os.path.abspath(path)
    return ""


def _remove(mark: str) -> bool:
    try:
        os.remove(mark)
    except OSError:
        return False
    return True
