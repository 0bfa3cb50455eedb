"""`muster deepspeed`."""

import argparse
import dataclasses
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from muster.agent.binding import cpu_list
from muster.cli import settings, values
from muster.cli.commands import run
from muster.cli.dialects import deepspeed_env, deepspeed_hosts
from muster.cli.dialects.base import DialectOption, DialectParser, adopt_python, kind_of
from muster.errors import MusterError, say
from muster.job.spec import MAX_RANKS_PER_NODE, JobSpec

_LAUNCHERS = ("pdsh", "slurm", "openmpi", "mpich", "impi", "mvapich")
_LEVELS = ("debug", "info", "warning", "error", "critical")


def _count(least: int, most: int = 10**9) -> Callable[[str], int | None]:
    """deepspeed's -1 means that none is given."""
    return lambda text: None if text.strip() in ("-1", str(least - 1)) else values.whole(least, most)(text)


def _cores(text: str) -> str:
    with suppress(ValueError):
        if cpu_list(text):
            return text
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of cores such as 1,3-5,7")


_OPTIONS: list[DialectOption] = [
    ("-H --hostfile", "FILE", str, f"lines of `host slots=N` ({deepspeed_hosts.DEFAULT_HOSTFILE}, if there)"),
    ("-i --include", "SLOTS", deepspeed_hosts.choice, "use only these, as in worker-0@worker-1:0,2"),
    ("-e --exclude", "SLOTS", deepspeed_hosts.choice, "use all but these"),
    ("--num_nodes", "N", _count(1), "use the first N hosts"),
    ("--num_gpus --num_accelerators", "N", _count(1, MAX_RANKS_PER_NODE), "use N of each host's granted GPUs"),
    ("--master_port", "PORT", values.port, "the port of the store (a free one; with --no_ssh, 29500)"),
    ("--master_addr", "HOST", str, "node 0's address (found and checked)"),
    ("--node_rank", "N", _count(0), "this node's place, with --no_ssh"),
    ("--launcher", "NAME", values.one_of(*_LAUNCHERS), ", ".join(_LAUNCHERS)),
    ("--launcher_args", "ARGS", values.words, "more arguments for pdsh, srun or mpirun"),
    ("--module", "", None, "SCRIPT is a module, as for python -m"),
    ("--no_python", "", None, "SCRIPT is a program"),
    ("--no_local_rank", "", None, "do not put --local_rank=N before the arguments"),
    ("--no_ssh", "", None, "start this node's share only; you start the other nodes"),
    ("--no_ssh_check", "", None, "not needed: muster makes no trial connection"),
    ("--force_multi", "", None, "use the launcher even for this host alone"),
    ("--save_pid", "", None, "keep muster's process id in /tmp/PID.deepspeed while the job runs"),
    ("--enable_each_rank_log", "DIR", str, "send each rank's output to a file there"),
    ("--autotuning", "MODE", values.one_of("tune", "run"), "tune or run; goes to the real deepspeed"),
    ("--bind_cores_to_rank", "", None, "give each rank its own cores"),
    ("--bind_core_list", "CORES", _cores, "those to share out, as in 1,3-5,7"),
    ("--ssh_port", "PORT", values.port, "where the hosts' sshd listens"),
    ("--venv_script", "FILE", str, "a shell file to source on each node first"),
    ("--log_level", "LEVEL", values.one_of(*_LEVELS), "from warning up, muster speaks only of failures"),
    ("-q --quiet", "", None, "speak only of failures"),
]


def parse(argv: list[str]) -> tuple[DialectParser, argparse.Namespace, list[str]]:
    parser = DialectParser("deepspeed", "muster deepspeed --num_gpus 8 train.py --deepspeed ds_config.json", _OPTIONS)
    parser.set_defaults(include={}, exclude={}, launcher="pdsh")
    return parser, *parser.read(argv)


def main(argv: list[str]) -> int:
    parser, given, command = parse(argv)
    if given.autotuning:
        return parser.hand_over(given, "autotuning")
    if (accelerator := os.environ.get("DS_ACCELERATOR") or "cuda") not in ("cuda", "xpu", "cpu"):
        return parser.hand_over(given, f"sharing out {accelerator} devices")
    spec = settings.make_spec(given, command, dialect="deepspeed", kind=kind_of(given))
    adopt_python(spec)
    spec.local_rank_flag = not given.no_local_rank
    spec.quiet |= given.quiet or given.log_level in _LEVELS[2:]
    spec.master_addr = given.master_addr or spec.master_addr
    spec.master_port = given.master_port or spec.master_port
    if given.bind_cores_to_rank:
        spec.bind = f"cores:{given.bind_core_list}" if given.bind_core_list else "cores"
    if given.enable_each_rank_log not in (None, "", "None"):
        spec.logs.stem = os.path.abspath(os.path.join(given.enable_each_rank_log, time.strftime("%Y%m%d%H%M%S")))
    if _place(spec, given):
        _set_launcher(spec, given)
    _set_environment(spec, given)
    with _pid_file() if given.save_pid and not given.dry_run else nullcontext():
        return run.start(spec, given)


def _place(spec: JobSpec, given: argparse.Namespace) -> bool:
    """Choose the hosts. Returns whether a launcher is to reach them."""
    if given.hostfile is not None and spec.sources.get("hosts") == "the command line":
        raise MusterError("--hosts and --hostfile both name the hosts. Give one of them.")
    pool = spec.hosts if spec.hosts and given.hostfile is None else deepspeed_hosts.from_hostfile(given)
    spec.nproc = given.num_gpus or spec.nproc
    if given.no_ssh:
        if given.node_rank is None:
            raise MusterError("with --no_ssh, each node must know its place. Give --node_rank.")
        spec.node_rank = given.node_rank
    is_driven = spec.backend not in ("auto", "local")
    wants_others = is_driven or (given.num_nodes or 1) > 1 or spec.nnodes
    if not pool and wants_others and not (given.include or given.exclude):  # a scheduler is to name them
        spec.hosts, spec.nnodes = [], (given.num_nodes,) * 2 if given.num_nodes else spec.nnodes
        return not given.no_ssh
    if not pool:
        spec.master_addr = None  # deepspeed, too, keeps to loopback then
    spec.hosts = deepspeed_hosts.select(pool or [deepspeed_hosts.this_host(given)], given)
    if given.no_ssh:
        return False
    if is_driven or given.force_multi or len(spec.hosts) > 1 or not deepspeed_hosts.is_here(spec.hosts[0]):
        return True
    spec.hosts, spec.ssh_args = [dataclasses.replace(spec.hosts[0], name="localhost", user=None)], []
    return False


def _set_launcher(spec: JobSpec, given: argparse.Namespace) -> None:
    if given.launcher != "pdsh":
        spec.local_rank_flag = False
        spec.backend = "slurm" if given.launcher == "slurm" else "mpi"
        spec.mpi_flavour = spec.mpi_flavour if given.launcher == "slurm" else given.launcher
    elif spec.backend == "auto" and spec.hosts:
        spec.backend = "pdsh" if shutil.which("pdsh") else "ssh"
    spec.launcher_args += given.launcher_args or []
    port = ["-p", str(given.ssh_port)] if given.ssh_port else []
    spec.ssh_args = [*port, *spec.ssh_args, *os.environ.get("PDSH_SSH_ARGS_APPEND", "").split()]
    path = ":".join(filter(None, [spec.cwd, os.environ.get("PYTHONPATH")]))
    spec.env_templates.setdefault("PYTHONPATH", deepspeed_env.literal(path))


def _set_environment(spec: JobSpec, given: argparse.Namespace) -> None:
    if script := given.venv_script:
        # It may come with arguments, as in "/opt/conda/bin/activate training".
        first, *rest = [script] if os.path.exists(script) else script.split() or [script]
        spec.setup.append(shlex.join(["source", os.path.expanduser(first), *rest]))
    paths = deepspeed_env.find(os.environ)
    if not paths and (named := os.environ.get("DS_ENV_FILE")):
        say(f"DS_ENV_FILE names {named}, which is neither at home nor here")
    for path in paths:
        for name, template in deepspeed_env.read(path).items():
            spec.env_templates[name] = template
            if name not in spec.env:
                spec.sources[f"env {name}"] = path


@contextmanager
def _pid_file() -> Iterator[None]:
    path = f"/tmp/{os.getpid()}.deepspeed"

    def remove() -> None:
        with suppress(OSError):
            os.remove(path)

    remove()  # deepspeed leaves these behind, and process ids come round again
    try:
        with open(path, "x") as file:
            file.write(str(os.getpid()))
    except OSError as error:
        raise MusterError(f"cannot write {path}: {error.strerror}. Leave out --save_pid.") from None
    print(f"launcher pid: {os.getpid()}", flush=True)  # programs read this line of deepspeed's
    try:
        yield
    finally:
        remove()
