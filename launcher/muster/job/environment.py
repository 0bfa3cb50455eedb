"""The environment that a node's ranks share."""

import os
import re
import string
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from muster.errors import MusterError
from muster.job.dialect import RUN, TORCHRUN
from muster.job.frozen import CODE, NOTE, SITE_IN_MUSTER
from muster.job.spec import JobSpec
from muster.system.files import which
from muster.words import beneath

# A folder on PATH that holds this file stays ahead of the job's own environment.
SHIM_MARK = ".muster-shims"
# Holds the values of --env for a queued job, since others may read its command line: as JSON, or as the name of a
# package on Ray.
SUBMITTED = "MUSTER_SUBMITTED"
# Set where muster has started itself again inside the profile's wrapper.
WRAPPED = "MUSTER_WRAPPED"

# What a job needs of the driver's environment on another host...
_TRAVELS = (
    r"PATH|LD_LIBRARY_PATH|LD_PRELOAD|LIBRARY_PATH|CPATH|CPLUS_INCLUDE_PATH|CC|CXX|CFLAGS|CXXFLAGS|LDFLAGS|MAX_JOBS"
    r"|VIRTUAL_ENV|CONDA_PREFIX|CONDA_DEFAULT_ENV|LANG|TERM|COLORTERM|NO_COLOR|FORCE_COLOR|LOGLEVEL|USE_LIBUV"
    r"|(?:PYTHON|TORCH|PYTORCH|MLFLOW|MKL|OPENBLAS|MV2).*"
    r"|(?:NCCL|RCCL|CCL|GLOO|TP|HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS|TOKENIZERS|ACCELERATE|FSDP|FI|UCX|UCC|DS"
    r"|DEEPSPEED|CUDA|CUDNN|CUBLAS|NVTE|NVSHMEM|TRITON|ROCM|HIP|HSA|MIOPEN|OMP|KMP|WANDB|MUSTER|MPI4PY|MPICH)_.*"
)
# ...except what is true of one host, or one job, only.
_HOST_BOUND = (
    r".*_VISIBLE_DEVICES|TORCHELASTIC_(?!LOG_LINE).*|CUDA_MPS_.*|NCCL_HOSTID"
    r"|MUSTER_(?:JOB_ID|SCHEDULER_JOB|HEARTBEAT|STORE|SUBMITTED|WRAPPED)"
)
# A node that has its own keeps it: interfaces are named differently from host to host.
_NODES_OWN = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
# The identity of an MPI task. Ranks that share one task must not each take it for their own.
_OF_THE_TASK = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
    "MV2_COMM_WORLD_",
    "MVP_COMM_WORLD_",
    "MPI_LOCAL",
    "PALS_RANKID",
    "PALS_LOCAL_",
)


def for_other_hosts(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in without_frozen_code(environ).items()
        if re.fullmatch(_TRAVELS, name) and not re.fullmatch(_HOST_BOUND, name) and name not in _NODES_OWN
    }


def defaults_for_other_hosts(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in _NODES_OWN if name in environ}


def without_task(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(_OF_THE_TASK)}


def without_frozen_code(environ: Mapping[str, str]) -> dict[str, str]:
    """A command that is given inside a job freezes the code for itself, or runs it live."""
    kept = {name: value for name, value in environ.items() if name not in (CODE, NOTE)}
    if SITE_IN_MUSTER in (path := kept.get("PYTHONPATH") or ""):  # of this muster, or of another
        kept["PYTHONPATH"] = ":".join(folder for folder in path.split(":") if not folder.endswith(SITE_IN_MUSTER))
        if not kept["PYTHONPATH"]:
            del kept["PYTHONPATH"]
    return kept


def without_enclosing_job(environ: Mapping[str, str]) -> dict[str, str]:
    """For a job that is submitted from here: nothing of a rank's own, or its task's, is to shape that one."""
    environ = without_frozen_code(environ)
    if not any(name in environ for name in ("LOCAL_RANK", "MUSTER_JOB_ID")):
        return {name: value for name, value in without_task(environ).items() if name != SUBMITTED}
    of_a_rank = RUN.variables | TORCHRUN.variables
    return {
        name: value
        for name, value in without_task(environ).items()
        if name not in of_a_rank and not re.fullmatch(_HOST_BOUND, name)
    }


def for_node(spec: JobSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    """What was inherited, then the set-up lines, then the user's variables, then the job's own `bin`."""
    asked, inherited = spec.environment, without_frozen_code(inherited)
    environ = _after_setup(asked.setup, inherited) if asked.setup else dict(inherited)
    for name, template in asked.env_templates.items():
        known = environ | dict(asked.env)
        if (
            (root := re.fullmatch(r"\$\{?(\w+)\}?/[^:]*", template))
            and not known.get(root[1])
            and name not in asked.env
        ):
            raise MusterError(
                f"{name} is to be a path under ${root[1]}, which is not set. "
                f"Set that, or correct {spec.sources.get(f'env {name}', 'the path')}."
            )
        environ[name] = expand(template, known)
    environ.update(asked.env, PWD=spec.program.cwd)
    for name in (SUBMITTED, WRAPPED):  # they were for us, and would mislead a muster that a rank starts
        environ.pop(name, None)
    if own_bin := _own_bin(which(spec.program.python, environ)):
        folders = [folder for folder in environ.get("PATH", os.defpath).split(":") if folder != own_bin]
        shims = [folder for folder in folders if os.path.exists(os.path.join(folder, SHIM_MARK))]
        environ["PATH"] = ":".join([*shims, own_bin, *(folder for folder in folders if folder not in shims)])
    return environ


def expand(template: str, environ: Mapping[str, str]) -> str:
    """`$NAME` and `${NAME}` as a shell reads them, `$$` as a dollar, and nothing else."""
    return string.Template(template).safe_substitute(defaultdict(str, environ))


def activated_python(environ: Mapping[str, str]) -> str | None:
    """That of the activated venv or conda environment, where muster is installed elsewhere, as by pipx."""
    prefix = environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX")
    if not prefix or os.path.realpath(prefix) == os.path.realpath(sys.prefix):
        return None
    # conda activates its base in every shell, which is no sign that the user means it.
    if not environ.get("VIRTUAL_ENV") and environ.get("CONDA_DEFAULT_ENV") == "base":
        from glob import escape, glob

        if not glob(f"{escape(prefix)}/lib/python*/site-packages/torch") or find_spec("torch"):
            return None
    return which(os.path.join(prefix, "bin", "python"), environ)


def _own_bin(python: str | None) -> str | None:
    """The `bin` of the interpreter's venv or conda environment. A system folder is never moved up."""
    if python:
        folder = os.path.dirname(python)
        if any(os.path.exists(os.path.join(folder, "..", mark)) for mark in ("pyvenv.cfg", "conda-meta")):
            return folder
    return None


def _after_setup(lines: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Run the lines in a login shell, where `module` is defined, and take the variables that they leave."""
    import tempfile

    # Logging in may reset PATH, so put ours back. It all shares the user's first line, so that bash counts as they do.
    opening = """export PATH="$1"; shift; exec 3>&1 >&2; set -e; trap 'echo "failed: $BASH_COMMAND"' ERR; """
    script = opening + "\n".join([*lines, r"printf '\0\0' >&3; command -p env -0 >&3"])
    # Files and not pipes: the lines may start a daemon, which would hold a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        command = ["bash", "-lc", script, "set-up", environ.get("PATH", os.defpath)]
        code = subprocess.call(command, env=environ, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        out.seek(0)
        err.seek(0)
        _, reached_end, table = out.read().partition(b"\0\0")
        if code or not reached_end:
            stderr_tail = beneath(err.read().splitlines()[-10:])
            raise MusterError(f"the set-up lines ended with code {code}.{stderr_tail}\nCorrect them and run again.")
    return dict(entry.split("=", 1) for entry in os.fsdecode(table).split("\0") if "=" in entry)
