"""Known failures, and a line on what to do about each."""

import re
import signal
import sys

from muster.protocol.endings import Failure

_NOT_FOUND = 127  # as a shell exits

_BY_TEXT = {
    r"CUDA out of memory|CUDA error: out of memory|HIP out of memory": (
        "The GPU ran out of memory: lower the batch size, or shard or offload the model."
    ),
    r"but the product \(\d+ \* \d+\) does not match the world size|You requested gpu.*\s*But your machine only has"
    r"|You set `(?:devices|num_nodes)=\d+` in Lightning": (
        "Lightning must be told this job's layout: pass devices={local_world_size}, num_nodes={nnodes}."
    ),
    r"invalid device ordinal|Duplicate GPU detected": (
        "There are more ranks than visible GPUs, or the device was chosen by RANK: "
        "lower --nproc-per-node, and choose the device by LOCAL_RANK."
    ),
    r"Cannot re-initialize CUDA in forked subprocess|CUDA(?: driver)? (?:error: )?initialization (?:error|failed)": (
        "CUDA was started before a fork: use the spawn start method for the script's own processes, "
        "and if it has none, run with --cold."
    ),
    r"illegal memory access|device-side assert|misaligned address|illegal instruction was": (
        "That is a fault of the program's, which CUDA reports late: --env CUDA_LAUNCH_BLOCKING=1 finds its line."
    ),
    r"unspecified launch failure|(?:CUDA|HIP) error: unknown error": (
        "That may be the program or the GPU, in which NVML finds no fault. Look for Xid in that host's `dmesg`; "
        "if there is none, --env CUDA_LAUNCH_BLOCKING=1 finds the line."
    ),
    r"shared memory segment /dev/shm|failed to extend /dev/shm": (
        "NCCL has run out of shared memory: enlarge /dev/shm (docker's --shm-size)."
    ),
    r"(?:NCCL|nccl).*(?:socketStartConnect|socketPollConnect|no socket interface|SystemError|system error)": (
        "NCCL could not connect the ranks: name the network with --interface, "
        "and see which one it tried with --env NCCL_DEBUG=INFO."
    ),
    r"connectFullMesh|[Gg]loo.*(?:Connection refused|Unable to find address|No route to host)": (
        "Gloo could not connect the ranks: name a network that all nodes share with --interface."
    ),
    r"(?s)ProcessRaisedException.*(?:EADDRINUSE|[Aa]ddress already in use)": (
        "The script starts its own ranks, and another copy of it has the port: "
        "run it once, with `muster python SCRIPT` or --nproc-per-node 1."
    ),
    r"EADDRINUSE|[Aa]ddress already in use": (
        "The port is taken: let muster choose one, and have the script keep the MASTER_PORT that it is given."
    ),
    r"(?:unrecognized arguments|not used by the HfArgumentParser|[Nn]o such option):.*--local-rank": (
        "The script does not take --local-rank: add --use-env before it, and read LOCAL_RANK instead."
    ),
    r"(?:unrecognized arguments|not used by the HfArgumentParser|[Nn]o such option):.*--local_rank": (
        "The script does not take --local_rank: add --no_local_rank before it, and read LOCAL_RANK instead."
    ),
    r"Ninja is required|Unable to JIT load .* ninja|No such file or directory: 'ninja'": (
        "Building an extension needs ninja: `pip install ninja` into the job's environment."
    ),
    r"Python\.h: No such file": "Python's headers are missing: install python3-dev, or your system's equivalent.",
    r"\.h(?:pp)?: No such file or directory": (
        "A header is missing: `muster doctor` checks the toolchain, and `muster env` shows the paths to use."
    ),
    r"libmpi\w*\.so[\d.]*: cannot open|cannot load MPI library": (
        "mpi4py cannot load its MPI library: load the site's MPI module, or ask `muster doctor` for the rebuild."
    ),
    r"error occurred in MPI_Init|Fatal error in \w*_Init": (
        "MPI could not start: use its own mpirun, or srun --mpi=pmix for Open MPI and --mpi=pmi2 for MPICH. "
        "`muster run` alone picks the right one."
    ),
    r"Too many open files(?! in system)|received 0 items of ancdata": (
        "The rank ran out of file descriptors: type `ulimit -n $(ulimit -Hn)` before muster. "
        "If that is not enough, close what the script leaks, or have the nodes' hard limit raised."
    ),
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing": (
        "A disk is full: check the output folder, /tmp and /dev/shm on that host with `df -h`."
    ),
}
_BY_SIGNAL: dict[int, str] = {
    signal.SIGILL: (
        "Native code used an instruction that this CPU lacks, as an extension built on another CPU does: "
        "build it again on this node."
    ),
    signal.SIGBUS: "If /dev/shm is full, enlarge it (docker's --shm-size) or use fewer DataLoader workers.",
}


def cure_for(text: str, failure: Failure) -> str | None:
    cure = next((cure for sign, cure in _BY_TEXT.items() if re.search(sign, text)), _BY_SIGNAL.get(-failure.code))
    return cure and cure.format(local_world_size=failure.local_world_size, nnodes=failure.nnodes)


def cure_for_start(failure: Failure) -> str:
    """For a node on which muster did not start."""
    if "No module named" in failure.stderr_tail:
        return f"Install muster there, for {sys.executable}."
    if failure.code == _NOT_FOUND or "No such file" in failure.stderr_tail:
        return f"Every node needs {sys.executable}, with muster installed: use a shared folder, or the same path."
    if failure.transport == "ssh":
        return "Check that `ssh HOST true` works without a prompt; --join-timeout allows a slow host more time."
    if failure.stderr_tail:
        return f"The lines above are from {failure.transport}."
    return "--join-timeout allows a slow host more time."
