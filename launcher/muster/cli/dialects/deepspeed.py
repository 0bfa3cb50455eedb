"""`muster deepspeed`."""

import argparse
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from muster.agent.binding import cpu_list
from muster.cli import options, settings, values
from muster.cli.dialects import deepspeed_env, deepspeed_hosts
from muster.cli.dialects.base import TYPED, Caller, DialectOption, DialectParser, kind_of
from muster.cli.layers import Settings
from muster.cli.start import leave_exec, start
from muster.errors import MusterError, say
from muster.job.dialect import DEEPSPEED
from muster.job.environment import expand
from muster.job.spec import MAX_RANKS_PER_NODE, JobSpec, NodeRange
from muster.system import address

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


def main(argv: list[str], caller: Caller = TYPED) -> int:
    leave_exec()
    parser, given, command = parse(argv)
    if given.autotuning:
        return parser.hand_over(given, "autotuning", caller)
    if (accelerator := os.environ.get("DS_ACCELERATOR") or "cuda") not in ("cuda", "xpu", "cpu"):
        return parser.hand_over(given, f"sharing out {accelerator} devices", caller)
    spec = make_spec(given, command, caller)
    with _pid_file() if given.save_pid and not given.dry_run else nullcontext():
        return start(spec, given, caller.on_finish)


def make_spec(
    given: argparse.Namespace, command: list[str], caller: Caller = TYPED, stale: tuple[str, ...] = ()
) -> JobSpec:
    """Variables of .deepspeed_env whose names begin with one of `stale` are passed over."""
    same_meaning = {
        "nproc_per_node": given.num_gpus,
        "master_addr": given.master_addr or None,
        "master_port": given.master_port or None,
        "quiet": given.quiet or given.log_level in _LEVELS[2:] or None,
    }
    said = settings.read(given, same_meaning)
    if "python" not in said.values:
        said.values["python"] = caller.python_for("deepspeed")
    if given.bind_cores_to_rank:
        said.values["bind"] = f"cores:{given.bind_core_list}" if given.bind_core_list else "cores"
    _add_environment(said, given, stale)
    spec = caller.with_flags(settings.make_spec(said, command, kind_of(given), DEEPSPEED))
    if given.enable_each_rank_log not in (None, "", "None"):
        stem = os.path.abspath(os.path.join(given.enable_each_rank_log, time.strftime("%Y%m%d%H%M%S")))
        spec = replace(spec, logs=replace(spec.logs, stem=stem))
    spec, needs_launcher = _with_hosts(spec, given)
    if given.no_local_rank or (needs_launcher and given.launcher != "pdsh"):
        spec = replace(spec, dialect=spec.dialect._replace(local_rank_flag=None))
    if needs_launcher and given.launcher == "slurm":  # under the real one, each rank is a task
        spec = replace(spec, dialect=spec.dialect._replace(ranks_are_tasks=True))
    return _with_launcher(spec, given) if needs_launcher else spec


def _with_hosts(spec: JobSpec, given: argparse.Namespace) -> tuple[JobSpec, bool]:
    """And whether a launcher is to reach them."""
    resources, rendezvous = spec.resources, spec.rendezvous
    if given.hostfile is not None and "hosts" in options.typed(given):
        raise MusterError("--hosts and --hostfile both name the hosts. Give one of them.")
    pool = resources.hosts if resources.hosts and given.hostfile is None else deepspeed_hosts.from_hostfile(given)
    if given.no_ssh:
        if given.node_rank is None:
            raise MusterError("with --no_ssh, each node must know its place. Give --node_rank.")
        rendezvous = replace(rendezvous, node_rank=given.node_rank)
    wants_others = resources.names_a_backend or (given.num_nodes or 1) > 1 or resources.nnodes
    if not pool and wants_others and not (given.include or given.exclude):  # a scheduler is to name them
        nnodes = NodeRange(given.num_nodes, given.num_nodes) if given.num_nodes else resources.nnodes
        return replace(
            spec, resources=replace(resources, hosts=(), nnodes=nnodes), rendezvous=rendezvous
        ), not given.no_ssh
    if not pool:
        rendezvous = replace(rendezvous, master_addr=None)  # deepspeed, too, keeps to loopback then
    hosts = deepspeed_hosts.select(pool or [deepspeed_hosts.this_host(given)], given, resources.spares)
    spec = replace(spec, resources=replace(resources, hosts=hosts), rendezvous=rendezvous)
    if given.no_ssh:
        return spec, False
    if resources.names_a_backend or given.force_multi or len(hosts) > 1 or not address.is_this_host(hosts[0].name):
        return spec, True
    here = replace(resources, hosts=[hosts[0]._replace(name="localhost", user=None)])
    return replace(spec, resources=here, launcher=replace(spec.launcher, ssh_args=())), False


def _with_launcher(spec: JobSpec, given: argparse.Namespace) -> JobSpec:
    backend, launcher = spec.resources.backend, spec.launcher
    if given.launcher == "slurm":
        backend = "slurm"
    elif given.launcher != "pdsh":
        backend, launcher = "mpi", replace(launcher, mpi_flavour=given.launcher)
    elif backend == "auto" and spec.resources.hosts:
        backend = "pdsh" if shutil.which("pdsh") else "ssh"
    port = ["-p", str(given.ssh_port)] if given.ssh_port else []
    launcher = replace(
        launcher,
        launcher_args=[*launcher.launcher_args, *(given.launcher_args or ())],
        ssh_args=[*port, *launcher.ssh_args, *os.environ.get("PDSH_SSH_ARGS_APPEND", "").split()],
    )
    path = deepspeed_env.literal(":".join(filter(None, [spec.program.cwd, os.environ.get("PYTHONPATH")])))
    environment = replace(spec.environment, env_templates={"PYTHONPATH": path, **spec.environment.env_templates})
    return replace(spec, resources=replace(spec.resources, backend=backend), launcher=launcher, environment=environment)


def _add_environment(said: Settings, given: argparse.Namespace, stale: tuple[str, ...]) -> None:
    if script := given.venv_script:
        # It may come with arguments, as in "/opt/conda/bin/activate training".
        first, *rest = [script] if os.path.exists(script) else script.split() or [script]
        said.values["setup"] = [*said.values.get("setup", ()), shlex.join(["source", os.path.expanduser(first), *rest])]
    paths = deepspeed_env.find(os.environ)
    if not paths and (named := os.environ.get("DS_ENV_FILE")):
        say(f"DS_ENV_FILE names {named}, which is neither at home nor here")
    templates = {name: (template, path) for path in paths for name, template in deepspeed_env.read(path).items()}
    overruled: dict[str, list[str]] = {}
    for name, (template, path) in templates.items():
        if name.startswith(stale):
            continue
        # Tools write this file and leave it behind, so what is set for this launch wins, unless the line builds on it.
        if name in os.environ and f"${{{name}}}" not in template.replace("$$", ""):
            if name not in said.env and os.environ[name] != expand(template, os.environ):
                overruled.setdefault(path, []).append(name)
            said.put_template(name, deepspeed_env.literal(os.environ[name]), "the environment")
        else:
            said.put_template(name, template, path)
    for path, names in overruled.items():
        say(f"the environment overrules {path} for {', '.join(names)}")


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
