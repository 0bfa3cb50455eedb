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
from muster.words import counted, fate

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
    options.add_placement(parser, _THEIRS)
    options.add_job(parser, _THEIRS)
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
        spec = _spec(given, caller, ["accelerate"], "script")
        room = find_room(spec, os.environ, gpus)
        answer = _ask(spec, argv, parser, ours=ours, gpus=gpus, room=room and room._asdict())
        if answer["kind"] != "options":
            break
        ours = answer["ours"]
    if answer["kind"] == "beyond":
        real = caller.real or [*real_command("accelerate", answer["what"]), "launch"]
        flags = [word.partition("=")[0] for word in ours if word.startswith("--") and not word.startswith("--env")]
        theirs = [word for word in argv if word not in {"--dry-run", "--json"}.intersection(ours)]
        return hand_over("accelerate", answer["what"], [*real, *theirs], given, flags)
    if answer["kind"] == "plain":
        spec = _spec(given, caller, answer["command"], answer["program_kind"])
        return start_once(_with_answer(spec, answer), given, caller.on_finish)
    if (total := answer.get("processes", 0)) % (machines := answer.get("machines", 1)):
        raise MusterError(
            f"{total} processes cannot be shared equally among {machines} machines, and accelerate would drop "
            f"{total % machines}. --num_processes is the total: give a multiple of {machines}."
        )
    spec = (
        _as_deepspeed(ours, answer, caller)
        if answer["kind"] == "deepspeed"
        else _as_torchrun(ours, answer, room, caller)
    )
    return start(_with_answer(spec, answer), given, caller.on_finish)


def _guess_ours(parser: Parser, argv: list[str]) -> list[str]:
    def takes_value(flag: str, rest: list[str]) -> bool:
        names_a_program = flag in ("-m", "--module", "--no_python", "--no-python")
        return bool(rest) and not (names_a_program or rest[0].startswith("-") or rest[0].endswith(".py"))

    groups, _ = parser.group(argv, takes_value)
    return [word for group in groups if parser.action(group[0].partition("=")[0]) for word in group]


def _spec(given: argparse.Namespace, caller: Caller, command: list[str], kind: Kind) -> JobSpec:
    said = settings.read(given)
    said.values.setdefault("python", caller.python_for("accelerate"))
    return caller.with_flags(settings.make_spec(said, command, kind))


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


def _as_torchrun(ours: list[str], answer: Answer, room: Room | None, caller: Caller) -> JobSpec:
    """accelerate always fills in a place, an address and a port. Only those that are the user's word are kept."""
    theirs, typed, config = dict(answer["options"]), answer["typed"], answer["config"]
    said = {name: config[name] if value is None else value for name, value in typed.items()}
    rank, host, port = said["machine_rank"], said["main_process_ip"], said["main_process_port"]
    if room and said["num_processes"] in (None, -1):
        theirs["nproc_per_node"] = None  # the nodes need not be alike
    if room and room.needs_srun and not said["num_machines"]:
        ours = ["--backend=slurm", *ours]
    if answer["machines"] == 1:
        theirs["master_port"] = port and theirs["master_port"]
        theirs["nnodes"] = 1
    else:
        is_c10d = theirs.get("rdzv_backend") == "c10d"
        if room and typed["machine_rank"] is None and (room.is_joined or not rank):
            # A config file is shared by all nodes, and was written before these were granted.
            rank, host = None, typed["main_process_ip"]
        elif not host and not (host := room and room.first_host):
            raise _missing(answer, "where the first one is", "--main_process_ip")
        elif rank is None and not is_c10d:
            raise _missing(answer, "which of them this is", "--machine_rank")
        for name in ("rdzv_endpoint", "master_addr", "master_port"):
            theirs[name] = None
        theirs["node_rank"] = rank
        if is_c10d and host:
            theirs["rdzv_endpoint"] = f"{host}:{port or 29500}"
            # A file's rank only orders the nodes, which torch would not do.
            theirs["node_rank"] = typed["machine_rank"]
        elif theirs.get("rdzv_backend") in ("static", "c10d"):
            theirs |= {"rdzv_backend": "static", "master_addr": host, "master_port": port or None}
        else:  # for the real torchrun
            theirs["rdzv_endpoint"] = answer["options"].get("rdzv_endpoint")
    words = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in theirs.items()
        if value is not None and value is not False
    ]
    parser, given, command = torchrun_options.parse([*ours, *words, "--", *answer["command"]])
    if what := torchrun.beyond_us(given):
        os.environ.update(answer["variables"])
        raise SystemExit(parser.hand_over(given, what))
    spec = torchrun.make_spec(given, command, caller._replace(python=caller.python_for("accelerate")), ranks=None)
    if not given.standalone:  # ranks see the name that torchrun gives a job with a port
        spec = replace(spec, rendezvous=replace(spec.rendezvous, rdzv_id=given.rdzv_id or "none"))
    return spec


def _missing(answer: Answer, what: str, option: str) -> MusterError:
    machines = counted(answer["machines"], "machine")
    return MusterError(
        f"the job has {machines}, but nothing says {what}. Give {option}; "
        "or let muster start them all, with --hosts or in a Slurm allocation."
    )


def _as_deepspeed(ours: list[str], answer: Answer, caller: Caller) -> JobSpec:
    from muster.cli.dialects import deepspeed

    argv = answer["command"]
    if argv[:2] == ["--hostfile", "None"]:
        raise _missing({"machines": 2} | answer, "which they are", "--deepspeed_hostfile")
    os.environ.update(answer["variables"])  # so that they win over .deepspeed_env
    _, given, command = deepspeed.parse([*ours, *argv])
    if answer["typed"]["main_process_port"] is None and answer["config"]["main_process_port"] is None:
        given.master_port = None
    spec = deepspeed.make_spec(given, command, caller._replace(python=caller.python_for("accelerate")), _STALE)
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
