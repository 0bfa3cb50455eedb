"""Work that needs the job's interpreter, which may lack muster: so the standard library only.

The first line of stdin names a function, of this file or another, and its arguments. The result goes to
stdout and all other output to stderr. Stdin then stays open for as long as the parent lives.
"""

import ast
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable
from typing import Any

ANSWER = "muster-answer "
TOOL_TIMEOUT = 20
_TREE = os.path.join(os.path.dirname(os.path.abspath(__file__)), os.pardir, "forkserver", "tree.py")


def describe() -> dict[str, Any]:
    """The interpreter, its packages and its tools, without importing torch."""
    cuda_home = os.environ.get("CUDA_HOME")
    commands = {
        "ninja": ["ninja"],
        "compiler": shlex.split(os.environ.get("CXX") or "c++"),
        "nvcc": [f"{cuda_home}/bin/nvcc" if cuda_home else "nvcc"],
    }
    tools = {name: version_of(command) for name, command in commands.items()}
    header = os.path.join(sysconfig.get_path("include", scheme="posix_prefix"), "Python.h")
    return {
        "python": {"prefix": sys.prefix, "version": sys.version, "header": header},
        "has_header": os.path.exists(header),
        "torch": _constants("torch", "version.py"),
        "deepspeed": _constants("deepspeed", "git_version_info_installed.py"),
        "wrapper": shutil.which("ccache") or shutil.which("sccache"),  # torch puts one before the compiler
        **tools,
    }


def version_of(command: list[str]) -> dict[str, Any]:
    """Runs a tool, since a file of the right name may be another program or a broken wrapper."""
    tool = {"command": command[0], "path": shutil.which(command[0]), "works": False}
    try:
        done = subprocess.run(
            [*command, "--version"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TOOL_TIMEOUT,
            env={**os.environ, "LC_ALL": "C"},
        )
    except subprocess.TimeoutExpired:
        return tool | {"says": f"nothing in {TOOL_TIMEOUT} s"}
    except OSError as error:
        return tool | {"says": error.strerror}
    return tool | {"works": done.returncode == 0, "says": done.stdout.decode(errors="replace").strip()}


def _constants(package: str, file: str) -> dict[str, Any] | None:
    """The literals that a file of a package assigns, with the package's folder."""
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:
        return None
    found: dict[str, Any] = {"folder": os.path.dirname(spec.origin)}
    with contextlib.suppress(OSError), open(os.path.join(found["folder"], file)) as source:
        for line in source:
            name, _, value = line.partition("=")
            with contextlib.suppress(ValueError, SyntaxError):
                found[name.partition(":")[0].strip()] = ast.literal_eval(value.strip())
    return found


def build(extension: dict[str, Any]) -> dict[str, list[str]]:
    """Loads an extension as a rank would. Returns the build folders that it used, and what defines it."""
    folders: list[str] = []

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        # A callable may load any number of extensions, and torch locks the folder of each.
        if event == "open" and str(arguments[0]).endswith("/lock"):
            folders.append(os.path.dirname(os.path.abspath(arguments[0])))

    sys.addaudithook(watch)
    inputs = extension.get("sources", [])
    if "callable" in extension:
        sys.path.append(extension["folder"])
        module_name, _, function = extension["callable"].partition(":")
        module = importlib.import_module(module_name)
        functools.reduce(getattr, function.split("."), module)()  # type: ignore[operator]
        inputs = [module.__file__]
    elif inputs:
        from torch.utils.cpp_extension import load

        load(**extension, verbose=True)
    else:
        _load_op(extension["name"])
    return {"folders": [folder for folder in folders if os.path.exists(f"{folder}/build.ninja")], "inputs": inputs}


def _load_op(name: str) -> None:
    from deepspeed.ops.op_builder.all_ops import ALL_OPS, accelerator_name

    ops = {op: builder for op, builder in ALL_OPS.items() if op != "deepspeed_not_implemented"}
    if name not in ops:
        import difflib

        close = difflib.get_close_matches(name, ops, n=1, cutoff=0.85)
        advice = f"Did you mean {close[0]}?" if close else f"It has {', '.join(sorted(ops))}."
        raise LookupError(f"DeepSpeed has no op {name} for the {accelerator_name} accelerator. {advice}")
    ops[name].load(verbose=True)


def finish(folder: str) -> None:
    """Completes a build whose owner was killed."""
    subprocess.run(["ninja", "-C", folder], stdin=subprocess.DEVNULL, check=True)


def load_mpi4py() -> dict[str, Any] | None:
    """Loads mpi4py and its MPI library, without MPI_Init."""
    if not importlib.util.find_spec("mpi4py"):
        return None
    os.environ["MPI4PY_RC_INITIALIZE"] = os.environ["MPI4PY_RC_FINALIZE"] = "0"
    mpi4py = importlib.import_module("mpi4py")
    mpi4py.rc.initialize = False  # before 3.1, it does not read the variables
    library = importlib.import_module("mpi4py.MPI").Get_library_version()
    with open("/proc/self/maps", errors="replace") as maps:
        return {"version": mpi4py.__version__, "library": library, "gtl": "libmpi_gtl" in maps.read()}


def _die_with_parent(lifeline: int, kill_session: Callable[[int], None]) -> None:
    os.read(lifeline, 1)
    kill_session(os.getpid())
    os._exit(1)


def main() -> None:
    request = json.loads(sys.stdin.readline())
    result = os.fdopen(os.dup(1), "w")
    kill_session = runpy.run_path(_TREE)["kill_session"]
    threading.Thread(target=_die_with_parent, args=(os.dup(0), kill_session), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = request["path"]  # as in a rank, and so that muster's files shadow nothing
    try:
        functions = globals()
        if request["file"]:
            functions = runpy.run_path(request["file"])
        answer = {"result": functions[request["function"]](*request["arguments"])}
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        answer = {"error": str(error) if type(error) is LookupError else f"{type(error).__name__}: {error}"}
    print(f"\n{ANSWER}{json.dumps(answer, default=str)}", file=result, flush=True)
    os._exit(0)  # torch takes half a second to unload


if __name__ == "__main__":
    main()
