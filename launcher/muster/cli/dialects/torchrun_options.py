"""torchrun's options, and the PET_ variables that stand in for them."""

import argparse
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from muster.cli import values
from muster.cli.dialects.base import DialectOption, DialectParser
from muster.cli.options import BINDINGS
from muster.errors import MusterError
from muster.job.logs import EVERY_RANK


def streams(text: str) -> dict[int, int]:
    if not re.fullmatch(r"[0-3]|[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", text):
        raise ArgumentTypeError(
            f"{text!r} is not 0, 1 (stdout), 2 (stderr) or 3 (both), nor a map of local ranks such as 0:1,1:3"
        )
    pairs = (pair.rpartition(":") for pair in text.split(","))
    return {int(rank or EVERY_RANK): int(chosen) for rank, _, chosen in pairs}


def settings(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",")] if text.strip() else []
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ArgumentTypeError("write it as KEY=VALUE,KEY=VALUE")  # it may hold a password
    return {key.strip(): value.strip() for key, _, value in pairs}


def needles(text: str) -> list[str]:
    return [needle.replace("\0", ",") for needle in text.replace(",,", "\0").split(",")]


def _each(read: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: [read(item) for item in values.names(text)]


def _nproc(text: str) -> int | str:
    """A word may name a plug-in's device."""
    return text.lower() if text.isalpha() else values.nproc(text)


def _switch(text: str) -> bool:
    return bool(values.whole(0)(text))


_NO_VARIABLE = {"logs_specs", "numa_binding", "print_completion"}
_count = values.whole(0)
_OPTIONS: list[DialectOption] = [
    ("--nnodes", "N|MIN:MAX", values.nnodes, "how many nodes (1)"),
    ("--nproc-per-node", "N", _nproc, "a count, gpu, xpu, cpu or auto (1)"),
    ("--rdzv-backend", "NAME", str, "static (the default) or c10d; others go to the real torchrun"),
    ("--rdzv-endpoint", "HOST:PORT", str, "where the nodes meet"),
    ("--rdzv-id", "ID", str, "the same on every node of a job"),
    ("--rdzv-conf", "KEY=VALUE,...", settings, "is_host, timeout, join_timeout, last_call_timeout"),
    ("--standalone", "", _switch, "one node, on a free port"),
    ("--max-restarts", "N", _count, "how often to start all ranks again after a failure (0)"),
    ("--monitor-interval", "SECONDS", float, "not needed: muster hears of an exit at once"),
    ("--start-method", "NAME", values.one_of("spawn", "fork", "forkserver"), "not needed: see --cold"),
    ("--event-log-handler", "NAME", str, "any but null goes to the real torchrun"),
    ("--role", "NAME", str, "the role of this node's ranks"),
    ("-m --module", "", _switch, "SCRIPT is a module, as for python -m"),
    ("--no-python", "", _switch, "SCRIPT is a program"),
    ("--run-path", "", _switch, "SCRIPT is a script, whatever else is said"),
    ("--log-dir", "DIR", str, "where log and error files go (a temporary folder)"),
    ("-r --redirects", "STREAMS", streams, "send to files: 1 stdout, 2 stderr, 3 both, or by rank as 0:1,1:3"),
    ("-t --tee", "STREAMS", streams, "send to files and to the console"),
    ("--log-line-prefix-template", "TEXT", str, "before teed lines: ${role_name}, ${local_rank}, ${rank}, ${hostname}"),
    ("--local-ranks-filter", "RANKS", _each(_count), "show only these local ranks"),
    ("--duplicate-stdout-filters", "TEXTS", needles, "copy teed lines with these to filtered_stdout.log"),
    ("--duplicate-stderr-filters", "TEXTS", needles, "copy teed lines with these to filtered_stderr.log"),
    ("--node-rank", "N", _count, "this node's place in a static job (0)"),
    ("--master-addr", "HOST", str, "node 0 of a static job (127.0.0.1)"),
    ("--master-port", "PORT", values.port, "its port (29500; on one node, a free one)"),
    ("--local-addr", "HOST", str, "the MASTER_ADDR to announce, if this node has the endpoint"),
    ("--logs-specs", "NAME", str, "any but default goes to the real torchrun"),
    ("--numa-binding", "HOW", values.one_of(*BINDINGS[1:]), ", ".join(BINDINGS[1:])),
    ("--signals-to-handle", "SIGNALS", _each(values.signal_number), "those that stop the job"),
    ("--shutdown-timeout", "SECONDS", values.seconds, "between that signal and KILL (30)"),
    ("--virtual-local-rank", "", _switch, "each rank sees its own GPU only, and has LOCAL_RANK=0"),
    ("--print-completion", "SHELL", str, "goes to the real torchrun"),
]
READERS = {flags.rpartition("--")[2].replace("-", "_"): read for flags, _, read, _ in _OPTIONS if read}
_USE_ENV: DialectOption = ("--use-env", "", _switch, "do not put --local-rank=N before the arguments")


def parse(argv: list[str], is_legacy: bool = False) -> tuple[DialectParser, argparse.Namespace, list[str]]:
    """`is_legacy` is for torch.distributed.launch, which has one option more."""
    table = [*_OPTIONS, _USE_ENV] if is_legacy else _OPTIONS
    parser = DialectParser("torchrun", "muster torchrun --nproc-per-node 8 train.py --lr 3e-4", table)
    given, command = parser.read(argv)
    stand_ins = [(name, f"PET_{name.upper()}") for name in READERS.keys() - _NO_VARIABLE]
    for name, variable in [*stand_ins, ("shutdown_timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")]:
        if getattr(given, name) is None and os.environ.get(variable):
            try:
                setattr(given, name, READERS[name](os.environ[variable]))
            except (ArgumentTypeError, ValueError) as error:
                raise MusterError(f"{variable}: {error}. Correct that variable, or unset it.") from None
    given.rdzv_conf = given.rdzv_conf or {}
    return parser, given, command
