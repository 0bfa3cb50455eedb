"""`muster torchrun`."""

import argparse
import os
import re
import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from muster.cli import settings, values
from muster.cli.dialects import torchrun_options
from muster.cli.dialects.base import TYPED, Caller, as_program, kind_of
from muster.cli.start import leave_exec, start
from muster.errors import MusterError
from muster.job.dialect import TORCHRUN
from muster.job.logs import LogOptions
from muster.job.spec import ONE_NODE, JobSpec, NodeRange, Program, RendezvousOptions
from muster.job.variables import fill_in
from muster.system import files

T = TypeVar("T")


def main(argv: list[str], caller: Caller = TYPED, is_legacy: bool = False) -> int:
    """`is_legacy` is for torch.distributed.launch."""
    leave_exec()
    parser, given, command = torchrun_options.parse(argv, is_legacy)
    if what := beyond_us(given):
        return parser.hand_over(given, what, caller)
    spec = make_spec(given, command, caller)
    if is_legacy and not given.use_env:
        if given.no_python:
            raise MusterError("torch.distributed.launch gives a program no --local-rank. Add --use-env.")
        spec = _with_local_rank(spec, len(command) - 1)
    return start(spec, given, caller.on_finish)


def _with_local_rank(spec: JobSpec, arguments: int) -> JobSpec:
    """It goes ahead of the script's arguments, wherever they begin in the ranks' command."""
    if spec.program.kind != "program":
        return replace(spec, dialect=spec.dialect._replace(local_rank_flag="--local-rank"))
    command = list(spec.program.command)
    command.insert(len(command) - arguments, "--local-rank=${local_rank}")
    return replace(spec, program=replace(spec.program, command=command))


def make_spec(given: argparse.Namespace, command: list[str], caller: Caller = TYPED, ranks: int | None = 1) -> JobSpec:
    """`ranks` are those of a node where nothing says how many; None is one for each GPU."""
    same_meaning = {
        "nnodes": given.nnodes,
        "nproc_per_node": given.nproc_per_node,
        "max_restarts": given.max_restarts,
        "role": given.role,
        "bind": given.numa_binding,
        "stop_signals": given.signals_to_handle,
        "grace": given.shutdown_timeout,
        "virtual_local_rank": given.virtual_local_rank,
        "log_dir": os.path.abspath(given.log_dir) if given.log_dir else None,
    }
    said = settings.read(given, same_meaning)
    if not any(host.slots for host in said.values.get("hosts", ())):
        said.values.setdefault("nproc_per_node", ranks)
    if "python" not in said.values:
        said.values["python"] = (not given.run_path and os.environ.get("PYTHON_EXEC")) or caller.python_for("torchrun")
    spec = settings.make_spec(said, command, "script" if given.run_path else kind_of(given), TORCHRUN)
    spec = caller.with_flags(spec)
    nnodes, rendezvous = _rendezvous(spec, given)
    return replace(
        spec,
        program=_program(spec.program),
        resources=replace(spec.resources, nnodes=nnodes),
        rendezvous=_with_timeouts(rendezvous, given),
        logs=_logs(spec.logs, given),
    )


def beyond_us(given: argparse.Namespace) -> str | None:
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


def _program(program: Program) -> Program:
    # A wrapper, such as a profiler's, must run once for each rank; and one fork server serves one script.
    is_wrapper = "PYTHON_EXEC" in os.environ and not _is_python(program.python)
    if program.kind != "program" and (is_wrapper or fill_in(program.target, 0) != program.target):
        return as_program(program)
    return program


def _is_python(program: str) -> bool:
    is_script = files.read(shutil.which(program) or program).startswith("#!")
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(program))) and not is_script


def _rendezvous(spec: JobSpec, given: argparse.Namespace) -> tuple[NodeRange | None, RendezvousOptions]:
    endpoint, is_driven, is_static = given.rdzv_endpoint, spec.names_other_nodes, given.rdzv_backend != "c10d"
    nnodes = spec.resources.nnodes or (None if is_driven else ONE_NODE)
    asked = replace(spec.rendezvous, rdzv_id=given.rdzv_id or (None if is_driven else "none"))
    if given.standalone and nnodes and nnodes.min > 1:
        raise MusterError(f"--standalone is for one node, but --nnodes is {nnodes.min}. Leave out one.")
    if given.standalone or (nnodes == ONE_NODE and is_static and not endpoint and given.master_port is None):
        if given.node_rank and not given.standalone:  # it would train alone, and seem to be part of a job
            raise MusterError(f"--node-rank is {given.node_rank}, but --nnodes is 1. Give the number of nodes.")
        return ONE_NODE, replace(asked, rdzv_id=str(uuid.uuid4()), local_addr=given.local_addr)
    if is_static:
        host, port = (given.master_addr or "").strip("[]"), given.master_port
        if endpoint:
            host, port = _read("--rdzv-endpoint", lambda text: values.endpoint(text, port or 29500), endpoint)
        if nnodes and not is_driven and (host or port or given.node_rank is not None):
            nnodes = NodeRange(nnodes.max, nnodes.max)  # a static job is never elastic
        return nnodes, replace(
            asked,
            master_addr=host or asked.master_addr,
            master_port=port or asked.master_port,
            node_rank=asked.node_rank if given.node_rank is None else given.node_rank,
        )
    if is_driven:
        return nnodes, asked
    is_host = given.rdzv_conf.get("is_host")
    return nnodes, replace(
        asked,
        rdzv_endpoint=_read("--rdzv-endpoint", values.endpoint, endpoint or "localhost"),
        local_addr=given.local_addr,
        node_order=given.node_rank,
        is_host=_read("--rdzv-conf is_host", _truth, is_host) if is_host else None,
    )


def _with_timeouts(asked: RendezvousOptions, given: argparse.Namespace) -> RendezvousOptions:
    def seconds(key: str, default: T) -> float | T:
        text = given.rdzv_conf.get(key)
        return _read(f"--rdzv-conf {key}", values.seconds, text) if text else default

    return replace(
        asked,
        join_timeout=seconds("join_timeout" if given.rdzv_backend == "c10d" else "timeout", asked.join_timeout),
        last_call_timeout=seconds("last_call_timeout", asked.last_call_timeout),
    )


def _truth(text: str) -> bool:
    yes, no = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
    return values.one_of(*yes, *no)(text) in yes


def _read(what: str, read: Callable[[str], T], text: str) -> T:
    try:
        return read(text)
    except argparse.ArgumentTypeError as error:
        raise MusterError(f"{what}: {error}. See `muster torchrun --help`.") from None


def _logs(logs: LogOptions, given: argparse.Namespace) -> LogOptions:
    template = given.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    return replace(
        logs,
        redirects=given.redirects or {},
        tee=given.tee or {},
        shown_ranks=given.local_ranks_filter or (),
        needles={1: given.duplicate_stdout_filters or (), 2: given.duplicate_stderr_filters or ()},
        prefix=template or logs.prefix,
    )
