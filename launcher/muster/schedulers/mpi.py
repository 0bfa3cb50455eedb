"""The flavours of MPI, and what their launchers tell a task."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from muster.job.hosts import expand
from muster.schedulers.base import Environ, Task
from muster.system.files import read, which


class TaskVariables(NamedTuple):
    rank: str
    world_size: str
    local_rank: str
    local_world_size: str
    launch: tuple[str, ...]  # these tell one launch from another


class Flavour(NamedTuple):
    sign: str  # in what `mpirun --version` or MPI_Get_library_version says
    variables: TaskVariables  # of its mpirun
    srun_plugin: str = "pmi2"
    family: str = "mpich"  # the libraries of one family can stand in for each other


def _comm_world(prefix: str, *launch: str) -> TaskVariables:
    stem = f"{prefix}_COMM_WORLD"
    return TaskVariables(f"{stem}_RANK", f"{stem}_SIZE", f"{stem}_LOCAL_RANK", f"{stem}_LOCAL_SIZE", launch)


_OPEN_MPI = _comm_world("OMPI", "OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE")
_PALS = TaskVariables("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", ("PALS_APID",))
# srun --mpi=pmi2 sets the first two as well, but not the others.
_HYDRA = TaskVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ("PMI_KVSNAME",))

# MPICH's offspring name it too, so it is last.
FLAVOURS = {
    "openmpi": Flavour("Open MPI|OpenRTE|Spectrum MPI", _OPEN_MPI, "pmix", "openmpi"),
    "impi": Flavour(r"Intel\(R\) MPI", _HYDRA),
    "mvapich": Flavour("MVAPICH", _HYDRA),
    "pals": Flavour("CRAY MPICH|mpiexec version", _PALS, ""),
    "mpich": Flavour("MPICH|HYDRA", _HYDRA),
}
# How a task knows its launcher. The last two are MVAPICH's other one, mpirun_rsh.
_LAUNCHERS = (
    ("openmpi", _OPEN_MPI),
    ("pals", _PALS),
    ("mpich", _HYDRA),
    ("mvapich", _comm_world("MV2", "MPIRUN_ID")),
    ("mvapich", _comm_world("MVP", "MPIRUN_ID")),
)
_BINDING_ASKED = (
    *("OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list", "OMPI_MCA_orte_rankfile"),
    *("PRTE_MCA_hwloc_default_binding_policy", "PRTE_MCA_hwloc_default_cpu_list"),
)
_MCA_FILES = (
    "~/.openmpi/mca-params.conf",
    "~/.prte/mca-params.conf",
    "/etc/openmpi/*.conf",
    "{prefix}/etc/*mca-params*.conf",
)


def flavour_of(version_text: str) -> str | None:
    return next((name for name, flavour in FLAVOURS.items() if re.search(flavour.sign, version_text)), None)


def launcher(environ: Environ) -> tuple[str, TaskVariables] | None:
    """The flavour of the mpirun that started us, and its variables."""
    return next((row for row in _LAUNCHERS if row[1].rank in environ and row[1].local_rank in environ), None)


def task(environ: Environ, scheduler_ids: list[str]) -> Task | None:
    if not (found := launcher(environ)):
        return None
    flavour, names = found
    is_size_unsaid = names is _PALS and names.world_size not in environ
    local_world_size = int(environ[names.local_world_size])
    return Task(
        launcher=flavour,
        rank=int(environ[names.rank]),
        world_size=None if is_size_unsaid else int(environ[names.world_size]),
        local_rank=int(environ[names.local_rank]),
        local_world_size=local_world_size,
        # A scheduler's id is a last resort: an mpirun that goes by ssh passes it to the first node only.
        key=" ".join([environ[name] for name in names.launch if environ.get(name)] or scheduler_ids),
        shares_node=local_world_size > 1,
    )


def may_be_pinned(environ: Environ) -> bool:
    """Unless told otherwise, Open MPI binds a node's only task to one core, which all its ranks would then share."""
    if environ.get(_OPEN_MPI.local_world_size) != "1" or any(map(environ.get, _BINDING_ASKED)):
        return False
    return "OMPI_MCA_orte_bound_at_launch" in environ or hides_its_binding(environ)


def hides_its_binding(environ: Environ) -> bool:
    """Open MPI 5 tells a task nothing of it, whether it was asked for or not."""
    return bool(mpirun_host(environ))


def has_chosen_interfaces(setting: str, environ: Environ, arguments: Sequence[str] = ()) -> bool:
    """Whether the user or the site has set `setting`_if_include or _if_exclude, beside which Open MPI takes no other.

    `setting` is a pattern, such as btl_tcp.
    """
    from glob import glob

    prefix = os.path.dirname(os.path.dirname(os.path.realpath(which("mpirun", environ) or "/usr/bin/mpirun")))
    paths = [path for pattern in _MCA_FILES for path in glob(os.path.expanduser(pattern.format(prefix=prefix)))]
    paths += re.split("[:,]", environ.get("OMPI_MCA_mca_base_param_files", ""))
    lines = [*environ, *arguments, *(line for path in paths for line in read(path, 1 << 20).splitlines())]
    return any(re.match(rf"\s*(?:\w+_MCA_)?(?:{setting})_if_(?:in|ex)clude", line) for line in lines)


def daemon_hosts(environ: Environ) -> list[str]:
    """Open MPI 4 lists mpirun's host and then the others, as in node[2:1,3-4]@0(3), where 2 is the width."""

    def pad(group: re.Match[str]) -> str:
        return "[" + re.sub(r"\d+", lambda number: number[0].zfill(int(group[1])), group[2]) + "]"

    return expand(re.sub(r"\[(\d+):([\d,-]+)\]", pad, environ.get("OMPI_MCA_orte_node_regex", "").partition("@")[0]))


def is_beside_mpirun(environ: Environ) -> bool:
    """Such a task of Open MPI 4 gets no list of hosts, but its own is where rank 0 goes if it can."""
    return "OMPI_MCA_orte_hnp_uri" in environ and not daemon_hosts(environ)


def mpirun_host(environ: Environ) -> str | None:
    """Open MPI 5 names its jobs after it."""
    found = re.match(r"\w+-(.+)-\d+@\d+$", environ.get("PMIX_NAMESPACE", ""))
    return found[1] if found else None
