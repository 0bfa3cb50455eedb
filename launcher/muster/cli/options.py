"""muster's own options, in one table for every command, dialect and profile."""

import argparse
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from muster.cli import values
from muster.cli.parser import Parser
from muster.job import hosts
from muster.job.spec import BACKENDS
from muster.schedulers.mpi import FLAVOURS

BINDINGS = ("cores", "node", "socket", "exclusive", "core-complex")


class Option(NamedTuple):
    name: str
    metavar: str | None  # None for a switch
    read: Callable[[str], Any] | None
    help: str
    repeats: bool = False  # `read` then gives a list


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _each(text: str) -> list[tuple[str, list[str]]]:
    name, _, listed = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name) or not all(listed.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name with its values, such as lr=1e-4,3e-4")
    return [(name, listed.split(","))]


def _ranks(text: str) -> list[range]:
    def read(word: str) -> range:
        first, dash, last = word.partition("-")
        start = _count(0)(first)
        return range(start, (_count(start)(last) if dash else start) + 1)

    return list(map(read, values.names(text) or [text]))


_count = values.whole
# By the sections of --help.
PLACEMENT = {
    "where to run": [
        Option("hosts", "LIST", hosts.parse_hosts, "hosts in rank order: a,user@b[01-04]:8"),
        Option("hostfile", "FILE", hosts.read_hostfile, "lines of `host slots=N`, `host:N` or `host`"),
        Option("nnodes", "N|MIN:MAX", values.nnodes, "how many nodes (default: all that are granted)"),
        Option("nproc-per-node", "N", values.nproc, "a count, gpu or cpu (default: slots, GPUs, or 1)"),
        Option("backend", "NAME", values.one_of(*BACKENDS), f"{', '.join(BACKENDS)}; auto says what it chose"),
        Option("cpus-per-node", "N", _count(1), "the CPUs to ask Ray or Slurm for on each node"),
        Option("spares", "N", _count(0), "nodes that stand by to replace a bad one; --nnodes does not count them"),
        Option("python", "PATH", str, "the job's interpreter, which need not have muster"),
        Option("env", "NAME[=VALUE]", values.variable, "set a variable on every node, or pass on ours", repeats=True),
        Option("profile", "NAME|FILE", str, "a site's settings (default: MUSTER_PROFILE, or muster.toml)"),
    ],
    "how the nodes meet": [
        Option("node-rank", "N", _count(0), "this node's place, when you start muster on each node"),
        Option("master-addr", "HOST", str, "node 0's address (default: found and checked)"),
        Option("master-port", "PORT", values.port, "the port of the store (default: a free one)"),
        Option("rdzv-endpoint", "HOST:PORT", values.endpoint, "where nodes meet and take places as they come"),
        Option("interface", "NAME", str, "the network for muster, Gloo and NCCL"),
        Option(
            "join-timeout",
            "TIME",
            values.seconds,
            "how long nodes may take to come (60 s; if others start them, 600 s)",
        ),
    ],
    "ssh, Slurm, MPI and Ray": [
        Option("ssh-args", "ARGS", values.words, "more arguments for ssh", repeats=True),
        Option("launcher-args", "ARGS", values.words, "more arguments for pdsh, srun or mpirun", repeats=True),
        Option("mpi-flavour", "NAME", values.one_of(*FLAVOURS), f"which mpirun to use: {', '.join(FLAVOURS)}"),
        Option("ray-address", "ADDRESS", str, "the Ray cluster"),
        Option("ray-namespace", "GLOB", str, "where --clean-group looks (default: muster, and the program's own)"),
    ],
}
JOB = {
    "ssh, Slurm, MPI and Ray": [
        Option("task-per-rank", None, None, "make each rank an MPI task (default: if the script imports mpi4py)"),
        Option("ray-driver", None, None, "run a program that drives Ray itself, once"),
        Option("clean-group", "GLOB", values.one, "stale Ray placement groups to remove", repeats=True),
    ],
    "how to run": [
        Option("name", "NAME", str, "the job's name (default: the script's)"),
        Option(
            "each", "NAME=A,B", _each, "run once for each value, with {NAME} in the arguments replaced", repeats=True
        ),
        Option("watch", None, None, "run again at each save of the source, until Ctrl-C"),
        Option("live-code", None, None, "run the source as it is at each import, and not as it was at the command"),
        Option("bind", "HOW", values.one_of(*BINDINGS), f"give each rank its own CPUs: {', '.join(BINDINGS)}"),
        Option("cold", None, None, "start each rank as a new interpreter"),
        Option("preload", "MODULES", values.names, "import these too before the fork", repeats=True),
        Option("prebuild", "OPS", values.names, "JIT extensions to build before ranks start", repeats=True),
        Option("no-prebuild", None, None, "build nothing ahead"),
    ],
    "when something fails": [
        Option("max-restarts", "N", _count(0), "how often to start again after a failure (0)"),
        Option("hang-timeout", "TIME", values.seconds, "fail, with stacks, after this long without progress"),
        Option("progress", "REGEX", _pattern, "the lines that are progress; a number that it captures is the step"),
        Option("no-restart-on", "CODES", values.exit_codes, "exit codes that are final", repeats=True),
        Option("max-backoff", "TIME", values.seconds, "the longest wait between attempts that fail early (60 s)"),
        Option("grace", "TIME", values.seconds, "between TERM and KILL (30 s)"),
        Option("health-check", "COMMAND", str, "a shell command that each node must pass before each attempt"),
        Option("health-timeout", "TIME", values.seconds, "how long that may take (60 s)"),
        Option("max-requeues", "N", _count(0), "how often to requeue a Slurm job away from a lost or faulty node (5)"),
        Option(
            "requeue-on", "SIG[:SIG]", values.requeue_signals, "pass it on, or the second, wait, and requeue the job"
        ),
    ],
    "output and debugging": [
        Option("label", None, None, "put the rank before each line"),
        Option("log-dir", "DIR", os.path.abspath, "keep each rank's output in files there"),
        Option("quiet", None, None, "speak only of failures"),
        Option("stdin-rank", "RANK", _count(0), "the rank that reads stdin (0)"),
        Option("rank-wrapper", "COMMAND", values.words, "run ranks under a profiler or debugger; {rank} is filled in"),
        Option("wrapped-ranks", "RANKS", _ranks, "which ones, such as 0,8-11 (default: all)"),
    ],
}
OPTIONS = {option.name: option for options in (*PLACEMENT.values(), *JOB.values()) for option in options}
# In the help of a command that starts a job, these come first, and fit one screen.
OF_SEVERAL_RUNS = ("each", "watch")  # only for a command line
_MOST_USED = ("hosts", "nnodes", "nproc-per-node", "env", "max-restarts", "hang-timeout", "watch", "label")
_DEST = "muster "  # keeps ours apart from a dialect's in one namespace


def add_placement(parser: Parser, taken: Collection[str] = ()) -> None:
    for title, options in PLACEMENT.items():
        add(parser, title, options, taken)


def add_all(parser: Parser, taken: Collection[str] = ()) -> None:
    """For a command that starts a job. Adds --dry-run and --json too."""
    add(parser, "most used", [OPTIONS[name] for name in _MOST_USED], taken)
    add_placement(parser, taken)
    for title, options in JOB.items():
        add(parser, title, options, taken)
    parser.add_argument("--dry-run", action="store_true", help="print the plan and each command; start nothing")
    parser.add_argument("--json", action="store_true", help="with --dry-run: as JSON")


def typed(given: argparse.Namespace) -> dict[str, Any]:
    """Those of our options that were given, by name."""
    return {key.removeprefix(_DEST): value for key, value in vars(given).items() if key.startswith(_DEST)}


def add(parser: Parser, title: str, options: list[Option], taken: Collection[str] = ()) -> None:
    group = parser.section(title)
    for option in options:
        if option.name in taken or f"--{option.name}" in parser.options():
            continue
        how: dict[str, Any] = {"action": "store_true"}
        if option.read:
            how = {"action": "extend" if option.repeats else "store", "type": option.read, "metavar": option.metavar}
        group.add_argument(
            f"--{option.name}", dest=_DEST + option.name, default=argparse.SUPPRESS, help=option.help, **how
        )
