"""`muster torchrun`."""

import argparse
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable
from typing import TypeVar

from muster.cli import settings, values
from muster.cli.commands import run
from muster.cli.dialects import torchrun_options
from muster.cli.dialects.base import adopt_python, kind_of
from muster.errors import MusterError
from muster.job.spec import JobSpec
from muster.job.variables import fill_in
from muster.system import files

T = TypeVar("T")
_SAME_MEANING = {
    "nnodes": "nnodes",
    "nproc_per_node": "nproc",
    "max_restarts": "max_restarts",
    "role": "role",
    "numa_binding": "bind",
    "signals_to_handle": "stop_signals",
    "shutdown_timeout": "grace",
    "virtual_local_rank": "virtual_local_rank",
}


def main(argv: list[str]) -> int:
    parser, given, command = torchrun_options.parse(argv)
    given.rdzv_conf = given.rdzv_conf or {}
    if what := _beyond_us(given):
        return parser.hand_over(given, what)
    fields = {field: getattr(given, name) for name, field in _SAME_MEANING.items()}
    fields = {field: value for field, value in fields.items() if value is not None}
    spec = settings.make_spec(given, command, dialect="torchrun", **fields)
    if not any(host.slots for host in spec.hosts):
        spec.nproc = spec.nproc or 1
    _set_command(spec, given)
    _set_rendezvous(spec, given)
    _set_logs(spec, given)
    return run.start(spec, given)


def _beyond_us(given: argparse.Namespace) -> str | None:
    if given.print_completion:
        return "torchrun's own completion"
    if not given.standalone and given.rdzv_backend not in (None, "static", "c10d"):
        return f"the rendezvous backend {given.rdzv_backend}"
    if given.rdzv_conf.get("store_type", "tcp").lower() != "tcp":
        return "a rendezvous in a file"
    if given.logs_specs not in (None, "default"):
        return f"the log plug-in {given.logs_specs}"
    if given.event_log_handler not in (None, "null"):
        return f"the event log handler {given.event_log_handler}"
    if isinstance(given.nproc_per_node, str) and given.nproc_per_node not in ("gpu", "xpu", "cpu", "auto"):
        return f"counting {given.nproc_per_node} devices"
    if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        return "the watchdog of TORCHELASTIC_ENABLE_FILE_TIMER"
    return None


def _set_command(spec: JobSpec, given: argparse.Namespace) -> None:
    adopt_python(spec)
    if not given.run_path:
        spec.kind = kind_of(given)
        if "python" not in spec.sources:
            spec.python = os.environ.get("PYTHON_EXEC") or spec.python
    # A wrapper, such as a profiler's, must run once for each rank; and one fork server serves one script.
    is_wrapper = "PYTHON_EXEC" in os.environ and not _is_python(spec.python)
    if spec.kind != "program" and (is_wrapper or fill_in(spec.command[0], 0) != spec.command[0]):
        spec.command = spec.python_command
        spec.kind, spec.python = "program", sys.executable


def _is_python(program: str) -> bool:
    is_script = files.read(shutil.which(program) or program).startswith("#!")
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(program))) and not is_script


def _set_rendezvous(spec: JobSpec, given: argparse.Namespace) -> None:
    conf, endpoint = given.rdzv_conf, given.rdzv_endpoint
    is_driven = bool(spec.hosts) or spec.backend not in ("auto", "local") or bool(spec.ray.address)
    if not is_driven:
        spec.nnodes = spec.nnodes or (1, 1)
    is_alone = spec.nnodes == (1, 1)
    is_static = given.rdzv_backend != "c10d"
    spec.run_id = given.rdzv_id or (None if is_driven else "none")
    if given.standalone and spec.nnodes and spec.nnodes[0] > 1:
        raise MusterError(f"--standalone is for one node, but --nnodes is {spec.nnodes[0]}. Leave out one.")
    if given.standalone or (is_alone and is_static and not endpoint and given.master_port is None):
        if given.node_rank and not given.standalone:  # it would train alone, and seem to be part of a job
            raise MusterError(f"--node-rank is {given.node_rank}, but --nnodes is 1. Give the number of nodes.")
        spec.run_id, spec.local_addr, spec.nnodes = str(uuid.uuid4()), given.local_addr, (1, 1)
    elif is_static:
        host, port = (given.master_addr or "").strip("[]"), given.master_port
        if endpoint:
            host, port = _read("--rdzv-endpoint", lambda text: values.endpoint(text, port or 29500), endpoint)
        spec.master_addr, spec.master_port = host or spec.master_addr, port or spec.master_port
        if given.node_rank is not None:
            spec.node_rank = given.node_rank
        if spec.nnodes and not is_driven and (host or port or given.node_rank is not None):
            spec.nnodes = spec.nnodes[1], spec.nnodes[1]  # a static job is never elastic
    elif not is_driven:
        spec.endpoint = _read("--rdzv-endpoint", values.endpoint, endpoint or "localhost")
        spec.local_addr = given.local_addr
        if "is_host" in conf:
            spec.is_host = _read("--rdzv-conf is_host", _truth, conf["is_host"])
    waits = {"timeout" if is_static else "join_timeout": "join_timeout", "last_call_timeout": "last_call"}
    for key in waits.keys() & conf.keys():
        setattr(spec, waits[key], _read(f"--rdzv-conf {key}", values.seconds, conf[key]))


def _truth(text: str) -> bool:
    yes, no = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
    return values.one_of(*yes, *no)(text) in yes


def _read(what: str, read: Callable[[str], T], text: str) -> T:
    try:
        return read(text)
    except argparse.ArgumentTypeError as error:
        raise MusterError(f"{what}: {error}. See `muster torchrun --help`.") from None


def _set_logs(spec: JobSpec, given: argparse.Namespace) -> None:
    logs = spec.logs
    logs.folder = os.path.abspath(given.log_dir) if given.log_dir else logs.folder
    logs.redirects, logs.tee = given.redirects or {}, given.tee or {}
    logs.shown_ranks = given.local_ranks_filter or []
    logs.needles = {1: given.duplicate_stdout_filters or [], 2: given.duplicate_stderr_filters or []}
    template = given.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    logs.prefix = template or logs.prefix
