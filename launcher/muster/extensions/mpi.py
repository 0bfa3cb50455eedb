"""Judges mpi4py, which is built against one MPI library and often run with another."""

import asyncio
import os
import re
import shlex

from muster.extensions import tasks
from muster.extensions.checks import Finding, first_line, pip_install
from muster.extensions.child import Interpreter, TaskFailed
from muster.extensions.cuda import unique
from muster.extensions.folders import walk
from muster.schedulers.mpi import FLAVOURS, flavour_of
from muster.system.files import which

_FAMILIES = {"openmpi": "Open MPI", "mpich": "MPICH"}
# Debian and Cray give MPICH's library another name than the one that wheels look for.
_OTHER_NAMES = {"libmpi.so.12": ("libmpich.so.12", "libmpi_cray.so.12")}


async def check_mpi4py(interpreter: Interpreter, mpirun: str | None) -> Finding:
    """`mpirun` is the flavour of the launcher that it is to work with."""
    environ, launcher = interpreter.environ, _family(mpirun)
    rebuild = _rebuild(interpreter, launcher)
    try:
        loaded = await interpreter.call(tasks.load_mpi4py)
    except TaskFailed as error:
        return await asyncio.to_thread(_load_failure, str(error), interpreter, rebuild)
    if not loaded:
        return Finding("mpi4py", "ok", "not installed")
    library = " ".join(first_line(loaded["library"]).partition(",")[0].strip("\0").split())
    if launcher and _family(flavour_of(loaded["library"])) not in (launcher, None):
        text = f"mpi4py loads {library}, but the launcher is {_FAMILIES[launcher]}'s: each rank would run alone"
        return Finding("mpi4py", "fault", text, rebuild)
    if environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1" and "CRAY" in loaded["library"].upper() and not loaded["gtl"]:
        text = "MPICH_GPU_SUPPORT_ENABLED=1, but mpi4py lacks Cray's GTL library, so MPI_Init will abort"
        cure = f"module load craype-accel-nvidia80 && {_rebuild(interpreter, launcher, cray=True)}"
        return Finding("mpi4py", "fault", text, f"{cure}  # name your GPU's module, or unset the variable")
    return Finding("mpi4py", "ok", f"{loaded['version']} with {library}")


def _family(flavour: str | None) -> str | None:
    return FLAVOURS[flavour].family if flavour else None


def _rebuild(interpreter: Interpreter, launcher: str | None, cray: bool = False) -> str:
    environ = interpreter.environ
    if cray or "CRAY_MPICH_DIR" in environ:
        compiler = "cc -shared"
    else:
        compiler = which(f"mpicc.{launcher}", environ) or which("mpicc", environ) or "mpicc"
    install = pip_install(interpreter.python, "--no-binary mpi4py --no-cache-dir --force-reinstall mpi4py")
    return f"MPICC={shlex.quote(compiler)} {install}"


def _load_failure(error: str, interpreter: Interpreter, rebuild: str) -> Finding:
    missing = unique(re.findall(r"([^\s/:]+): cannot open shared object", error))
    # A wheel tries several names of libmpi. Any other name is what a libmpi that it did find needs.
    missing = [name for name in missing if not name.startswith("libmpi.so")] or missing
    if not missing:
        return Finding("mpi4py", "fault", f"mpi4py does not load: {first_line(error)}", rebuild)
    text = f"mpi4py does not load: {' or '.join(missing)} is not found"
    names = {other: name for name in missing for other in (name, *_OTHER_NAMES.get(name, ()))}
    places = walk(_library_roots(interpreter), skip=("include", "share", "doc", "python"), limit=200_000)
    copy = next((path for path in places if os.path.basename(path) in names and os.path.exists(path)), None)
    if not copy:
        return Finding("mpi4py", "fault", f"{text}, and no copy lies in the usual places", rebuild)
    folder, name = shlex.quote(os.path.dirname(copy)), names[os.path.basename(copy)]
    link = ""
    if name != os.path.basename(copy):
        folder = "~/.local/lib/mpi"
        link = f"mkdir -p {folder} && ln -sf {shlex.quote(copy)} {folder}/{name} && "
    cure = f"{link}export LD_LIBRARY_PATH={folder}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}  # or: {rebuild}"
    return Finding("mpi4py", "fault", f"{text}; a copy is {copy}", cure)


def _library_roots(interpreter: Interpreter) -> list[str]:
    environ = interpreter.environ
    searched = ":".join(environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH"))
    beside = [os.path.dirname(folder) for folder in searched.split(":")]
    named = [
        value for name, value in environ.items() if re.search(r"(MPI|CUDA|NVHPC|CONDA).*_(HOME|ROOT|DIR|PREFIX)", name)
    ]
    roots = unique([*named, *beside, "/opt", "/usr/local", "/usr/lib64", "/usr/lib"])
    return [root for root in roots if os.path.isabs(root) and root not in ("/", "/usr")]
