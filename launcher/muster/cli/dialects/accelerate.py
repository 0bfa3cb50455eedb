"""`muster accelerate launch`: asks the installed accelerate what it would start, and starts that."""

import argparse
import json
import os
import re
import subprocess
from dataclasses import replace
from typing import Any

from muster.cli import options, settings
from muster.cli.dialects import torchrun, torchrun_options
from muster.cli.dialects.accelerate_room import Room, find_room
from muster.cli.dialects.base import TYPED, Caller, hand_over, real_command
from muster.cli.parser import HelpAsked, Parser
from muster.cli.start import become, leave_exec, start, start_once
from muster.doors.ask_accelerate import NEEDS_TORCH
from muster.errors import MusterError
from muster.job import devices
from muster.job.environment import WRAPPED
from muster.job.spec import JobSpec, Kind
from muster.system.bootstrap import python_calling
from muster.words import fate

# accelerate has options of these names, or for these purposes.
_THEIRS = (
    *("nnodes", "nproc-per-node", "node-rank", "master-addr", "master-port", "rdzv-endpoint"),
    *("max-restarts", "log-dir", "quiet"),
)
# With DeepSpeed's own launchers, accelerate sends the whole environment to the nodes. These would be untrue there.
_OF_THIS_HOST = (
    r"_|SHLVL|OLDPWD|HOST(?:NAME)?|TMPDIR|DISPLAY|XDG_(?:RUNTIME|SESSION).*|(?:SSH|DBUS|SLURM|SLURMD|MUSTER).*"
    r"|.*_VISIBLE_DEVICES|.*_SOCKET_IFNAME|NCCL_HOSTID|CUDA_MPS_.*"
)
# What an earlier run of the real accelerate may have left in .deepspeed_env.
_STALE = ("ACCELERATE_", "PARALLELISM_CONFIG_")
Answer = dict[str, Any]  # see doors/ask_accelerate.py


def make_parser() -> Parser:
    parser = Parser(
        "accelerate launch",
        "Start a job from accelerate's arguments and config file; the real `accelerate launch --help` lists those.\n"
        "muster's own options may stand among them. Other commands of accelerate go to the real one.",
        "muster accelerate launch --config_file fsdp.yaml train.py --lr 3e-4",
        usage="muster accelerate launch [options] SCRIPT [ARGUMENTS...]",
    )
    options.add_all(parser, _THEIRS)
    return parser


def main(argv: list[str], caller: Caller = TYPED) -> int:
    parser, is_launch = make_parser(), argv[:1] == ["launch"]
    if argv[is_launch:][:1] in ([], ["-h"], ["--help"]):
        raise HelpAsked(parser)
    leave_exec(is_launch)
    if not is_launch:
        become([*real_command("accelerate", f"`accelerate {argv[0]}`"), *argv])
    argv, gpus = argv[1:], len(devices.granted(os.environ)[1])
    # Where our options end depends on accelerate's, and which accelerate to ask may depend on ours.
    ours = _guess_ours(parser, argv)
    while True:
        given = parser.parse_args(ours)
        spec = _spec(given, caller)
        room = find_room(spec, os.environ, gpus)
        answer = _ask(spec, argv, parser, ours=ours, gpus=gpus, room=room and room._asdict())
        if answer["kind"] != "options":
            break
        ours = answer["ours"]
    if answer["kind"] == "plain":
        spec = _spec(given, caller, answer["command"], answer["program_kind"])
        return start_once(_with_answer(spec, answer), given, caller.on_finish)
    if (total := answer.get("processes", 0)) % (machines := answer.get("machines", 1)):
        raise MusterError(
            f"{total} processes cannot be shared equally among {machines} machines, and accelerate would drop "
            f"{total % machines}. --num_processes is the total: give a multiple of {machines}."
        )
    with_python = caller._replace(python=caller.python_for("accelerate"))
    if answer["kind"] == "deepspeed":
        return start(_with_answer(_as_deepspeed(ours, answer, with_python), answer), given, caller.on_finish)
    if not (what := answer.get("what")):
        _, theirs, command = torchrun_options.parse([*ours, *_torchrun_words(answer, room), "--", *answer["command"]])
        if not (what := torchrun.beyond_us(theirs)):
            return start(_with_answer(_as_torchrun(theirs, command, with_python), answer), given, caller.on_finish)
    real = caller.real or [*real_command("accelerate", what), "launch"]
    # accelerate has an --env of its own, for TPUs.
    flags = [word.partition("=")[0] for word in ours if word.startswith("--") and not word.startswith("--env")]
    rest = [word for word in argv if word not in {"--dry-run", "--json"}.intersection(ours)]
    return hand_over("accelerate", what, [*real, *rest], given, flags)


def _guess_ours(parser: Parser, argv: list[str]) -> list[str]:
    def takes_value(flag: str, rest: list[str]) -> bool:
        names_a_program = flag in ("-m", "--module", "--no_python", "--no-python")
        return bool(rest) and not (names_a_program or rest[0].startswith("-") or rest[0].endswith(".py"))

    groups, _ = parser.group(argv, takes_value)
    return [word for group in groups if parser.action(group[0].partition("=")[0]) for word in group]


def _spec(
    given: argparse.Namespace, caller: Caller, command: list[str] | None = None, kind: Kind = "script"
) -> JobSpec:
    """Without a command, it is a draft that tells whom to ask, and about which nodes."""
    said = settings.read(given)
    if not command:
        said.values.pop("each", None)  # there are no arguments yet to hold its names
    said.values.setdefault("python", caller.python_for("accelerate"))
    return caller.with_flags(settings.make_spec(said, command or ["accelerate"], kind))


def _ask(spec: JobSpec, argv: list[str], parser: Parser, **question: object) -> Answer:
    wrapper = () if WRAPPED in os.environ else spec.environment.wrapper
    command = [*wrapper, *python_calling(python := spec.program.python, "muster.doors.ask_accelerate")]
    actions = {flag: parser.action(flag) for flag in parser.options()}
    question |= {
        "argv": argv,
        "our_options": {flag: action.nargs != 0 for flag, action in actions.items() if action},
        "torchrun_options": list(torchrun_options.READERS),
    }
    for with_torch in (False, True):
        try:
            text = json.dumps(question | {"with_torch": with_torch})
            done = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE)
        except OSError as error:
            raise MusterError(f"cannot start {command[0]}: {error.strerror}. Check --python.") from None
        if done.returncode != NEEDS_TORCH:
            break
    if done.returncode or not done.stdout:
        raise MusterError(f"{python} {fate(done.returncode)} while accelerate read its arguments. Check --python.")
    answer: Answer = json.loads(done.stdout.splitlines()[-1])
    if answer.get("is_missing"):
        raise MusterError(
            f"{python} cannot run accelerate: {answer['text']}. Install that, or give --python.", code=127
        )
    if answer["kind"] == "error":
        raise MusterError(f"accelerate says: {answer['text'].rstrip('. ')}. See `accelerate launch --help`.")
    return answer


def _torchrun_words(answer: Answer, room: Room | None) -> list[str]:
    """accelerate always fills in a place, an address and a port. Only those that are the user's word are kept."""
    theirs = dict(answer["options"])
    if room and _said(answer, "num_processes") in (None, -1):
        theirs["nproc_per_node"] = None  # the nodes need not be alike
    if room and room.needs_srun and not _said(answer, "num_machines"):
        theirs["backend"] = "slurm"
    if answer["machines"] == 1:
        theirs |= {"nnodes": 1, "master_port": theirs["master_port"] if _said(answer, "main_process_port") else None}
    elif theirs["rdzv_backend"] in ("static", "c10d"):
        theirs |= dict.fromkeys(("rdzv_endpoint", "master_addr", "master_port")) | _rendezvous(answer, room)
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in theirs.items()
        if value is not None and value is not False
    ]


def _rendezvous(answer: Answer, room: Room | None) -> dict[str, object]:
    typed, is_c10d = answer["typed"], answer["options"]["rdzv_backend"] == "c10d"
    rank, host, port = (_said(answer, name) for name in ("machine_rank", "main_process_ip", "main_process_port"))
    if room and typed["machine_rank"] is None and (room.is_joined or not rank):
        # A config file is shared by all nodes, and was written before these were granted.
        rank, host = None, typed["main_process_ip"]
    elif room and room.is_joined:
        host = host or room.first_host
    elif not host:
        raise _missing("where the first one is", "--main_process_ip")
    elif rank is None and not is_c10d:
        raise _missing("which of them this is", "--machine_rank")
    if is_c10d and host:
        return {"rdzv_endpoint": f"{host}:{port or 29500}", "node_rank": typed["machine_rank"]}
    return {"rdzv_backend": "static", "node_rank": rank, "master_addr": host, "master_port": port or None}


def _said(answer: Answer, name: str) -> Any:
    """On the command line, or else in the config file."""
    return answer["config"][name] if answer["typed"][name] is None else answer["typed"][name]


def _as_torchrun(given: argparse.Namespace, command: list[str], caller: Caller) -> JobSpec:
    spec = torchrun.make_spec(given, command, caller, ranks=None)
    if given.standalone:
        return spec
    # Ranks see the id that torchrun gives a job with a port, even where muster chooses the port.
    return replace(spec, rendezvous=replace(spec.rendezvous, rdzv_id=given.rdzv_id or "none"))


def _missing(what: str, option: str) -> MusterError:
    return MusterError(
        f"the job has several machines, but nothing says {what}. Give {option}; "
        "or let muster start them all, with --hosts or in a Slurm allocation."
    )


def _as_deepspeed(ours: list[str], answer: Answer, caller: Caller) -> JobSpec:
    from muster.cli.dialects import deepspeed

    argv = answer["command"]
    if argv[:2] == ["--hostfile", "None"]:
        raise _missing("which they are", "--deepspeed_hostfile")
    os.environ.update(answer["variables"])  # so that they win over .deepspeed_env
    _, given, command = deepspeed.parse([*ours, *argv])
    if not (_said(answer, "main_process_port") or given.no_ssh):
        given.master_port = None
    spec = deepspeed.make_spec(given, command, caller, _STALE)
    shell = {name: value for name, value in os.environ.items() if not re.fullmatch(_OF_THIS_HOST, name)}
    return _with_variables(spec, shell)


def _with_answer(spec: JobSpec, answer: Answer) -> JobSpec:
    console = replace(spec.console, quiet=spec.console.quiet or answer["quiet"])
    return replace(_with_variables(spec, answer["variables"]), console=console)


def _with_variables(spec: JobSpec, variables: dict[str, str]) -> JobSpec:
    """They go to every node as data. Those of --env and the profile win."""
    asked = spec.environment
    env = {name: value for name, value in variables.items() if f"env {name}" not in spec.sources}
    return replace(spec, environment=replace(asked, env=env | dict(asked.env)))
