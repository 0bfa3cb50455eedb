"""Asks the installed accelerate what it would start, in the job's interpreter.

Its own code reads the arguments and the config file, and makes the variables, so none of its options is copied here.
It is stopped at the point where it would start something. The question comes on stdin and the answer goes to stdout,
both as JSON; cli/dialects/accelerate.py is the other end.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import signal
import sys
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from muster.doors.torch_stand_in import TorchStandIn

NEEDS_TORCH = 75  # the exit code that asks for another try, with the real torch
_LAYOUT = ("num_machines", "num_processes", "machine_rank", "main_process_ip", "main_process_port")
_DISTRIBUTED = ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm")


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path.pop()  # muster's folder may hold packages that the job's interpreter lacks
    inquiry = Inquiry(json.load(sys.stdin))
    try:
        inquiry.run()
    except Exception as error:
        if inquiry.stand_in and not isinstance(error, ValueError | OSError | AssertionError):  # accelerate's refusals
            _give_up()
        inquiry.answer("error", text=str(error) or repr(error), is_missing=isinstance(error, ModuleNotFoundError))


def _give_up() -> NoReturn:
    os._exit(NEEDS_TORCH)


class Inquiry:
    def __init__(self, question: dict[str, Any]) -> None:
        self.question, self.before = question, dict(os.environ)
        self.found: dict[str, Any] = {}
        self.stand_in: TorchStandIn | None = None
        self.out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever accelerate prints

    def answer(self, kind: str, environ: Any = os.environ, **more: object) -> NoReturn:
        changed = {name: value for name, value in environ.items() if self.before.get(name) != value}
        print("", json.dumps({"kind": kind, "variables": changed, **self.found, **more}), sep="\n", file=self.out)
        for stream in (self.out, sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)

    def run(self) -> NoReturn:
        launch = self._import()
        parser = launch.launch_command_parser()
        parser.error = lambda text: self.answer("error", text=text)
        ours, theirs = _separate(self.question["argv"], self.question["our_options"], parser)
        if ours != self.question["ours"]:
            self.answer("options", ours=ours)
        args = parser.parse_args(theirs)
        typed, config = dict(vars(args)), _config(launch, args)
        self.found = {
            "typed": {name: typed[name] for name in _LAYOUT},
            "config": {name: config.get(name) for name in _LAYOUT},
            "quiet": args.quiet,
        }
        if room := self.question["room"]:
            # With a torch for CPUs, several processes would each train alone, unless they are told to use Gloo.
            is_on_gloo = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
            _fill_in(args, config, room, can_use_gpus=is_on_gloo or not self.stand_in or self.stand_in.has_cuda)
        if args.machine_rank is None and not config:
            args.machine_rank = 0  # or accelerate fails before muster could give one
        self._stop_short(launch, args)
        if room or (typed["main_process_port"] is None and config.get("main_process_port") is None):
            sys.modules["accelerate.utils.launch"].is_port_in_use = lambda *_: False  # type: ignore[attr-defined]
        launch.launch_command(args)
        self.answer("error", text="it ended without starting anything")

    def _import(self) -> Any:
        if self.question["with_torch"]:
            return importlib.import_module("accelerate.commands.launch")
        try:
            self.stand_in = TorchStandIn(self.question["gpus"], _give_up)
            sys.meta_path.insert(0, self.stand_in)
            launch = importlib.import_module("accelerate.commands.launch")
        except Exception:
            _give_up()
        self.stand_in.is_strict = True
        return launch

    def _stop_short(self, launch: Any, args: argparse.Namespace) -> None:
        """Put an answer in the place of each way in which accelerate starts something."""

        def layout() -> dict[str, int]:
            return {"machines": args.num_machines, "processes": args.num_processes}

        def run(given: argparse.Namespace) -> NoReturn:
            options = {name: value for name, value in vars(given).items() if value is not None}
            self.answer(
                "torchrun", options=options, command=[args.training_script, *args.training_script_args], **layout()
            )

        def popen(command: list[str], env: dict[str, str], **_: object) -> NoReturn:
            if getattr(args, "mpirun_hostfile", None) and not args.use_deepspeed:
                self.answer("beyond", what="accelerate's own mpirun")
            if args.use_deepspeed and not args.cpu:
                is_selected = args.deepspeed_inclusion_filter or args.deepspeed_exclusion_filter
                self.answer("deepspeed", env, command=command[1:], **({} if is_selected else layout()))
            kind = "program" if args.no_python else "module" if args.module else "script"
            self.answer("plain", env, command=[args.training_script, *args.training_script_args], program_kind=kind)

        # accelerate copies those of its options that torchrun's parser has too.
        blank = argparse.Namespace(**dict.fromkeys(self.question["torchrun_options"]))
        parser = SimpleNamespace(parse_known_args=lambda _: (blank, []))
        torch_distributed: Any = importlib.import_module("torch.distributed")
        torch_distributed.run = _module("torch.distributed.run", run=run, get_args_parser=lambda: parser)
        # It would append the whole environment, secrets included, to the user's .deepspeed_env.
        _module("deepspeed.launcher.runner", DEEPSPEED_ENVIRONMENT_NAME=os.devnull)
        launch.convert_dict_to_env_variables = lambda _: []
        prepare = launch.prepare_deepspeed_cmd_env

        def prepare_as_after_import(args: argparse.Namespace) -> Any:
            os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # all that ranks get from `import deepspeed`
            return prepare(args)

        launch.prepare_deepspeed_cmd_env = prepare_as_after_import
        for name in vars(launch).keys() & {"subprocess", "psutil"}:
            setattr(launch, name, SimpleNamespace(**vars(getattr(launch, name)) | {"Popen": popen}))
        launch.tpu_launcher = launch.tpu_pod_launcher = lambda *_: self.answer("beyond", what="a launch on TPUs")
        launch.sagemaker_launcher = lambda *_: self.answer("beyond", what="a launch on SageMaker")


def _module(name: str, **members: object) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    return module


def _separate(argv: list[str], our_options: dict[str, bool], parser: Any) -> tuple[list[str], list[str]]:
    """muster's options, and all else. `our_options` says which of them take a value."""
    ours: list[str] = []
    theirs: list[str] = []
    at = 0
    while at < len(argv) and argv[at].startswith("-") and argv[at] != "--":
        flag, equals, _ = argv[at].partition("=")
        is_ours, action = flag.replace("_", "-") in our_options, parser._option_string_actions.get(flag)
        takes_value = our_options[flag.replace("_", "-")] if is_ours else bool(action and action.nargs != 0)
        group = argv[at : at + 1 + (takes_value and not equals)]
        (ours if is_ours else theirs).extend(group)
        at += len(group)
    return ours, theirs + argv[at:]


def _config(launch: Any, args: argparse.Namespace) -> dict[str, Any]:
    """What the file itself says. accelerate's own reading of it has defaults, which are not the user's word."""
    path = args.config_file or (not args.cpu and launch.default_config_file)
    if not (path and os.path.isfile(path)):
        return {}
    yaml = importlib.import_module("yaml")
    with open(path, encoding="utf-8") as file:
        try:
            config = json.load(file) if path.endswith(".json") else yaml.safe_load(file)
        except (yaml.YAMLError, ValueError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds no settings")
    return config


def _fill_in(args: Any, config: dict[str, Any], room: dict[str, Any], can_use_gpus: bool) -> None:
    """Take from the room what the user has left out. accelerate knows only the host that it runs on."""

    def said(name: str) -> Any:
        return config.get(name) if getattr(args, name) is None else getattr(args, name)

    nodes, gpus = room["nodes"], room["gpus"]
    machines, total = said("num_machines"), None if said("num_processes") == -1 else said("num_processes")
    if args.cpu or args.tpu:
        return
    if not any(getattr(args, name) for name in _DISTRIBUTED):
        if config.get("distributed_type") in ("NO", "MULTI_CPU", "XLA"):
            return
        if not config:
            if not (gpus and can_use_gpus) or (total or gpus * (machines or nodes)) < 2:
                return
            args.multi_gpu = True  # as accelerate does where it sees several
    args.num_machines = machines or (nodes if room["is_fixed"] or not total else machines_for(total, nodes, gpus))
    if not total and (config or args.num_machines * (gpus or 1) > 1):
        args.num_processes = args.num_machines * (gpus or 1)
    # deepspeed needs a hostfile, and must not be started by every task.
    hostfile = args.deepspeed_hostfile or (config.get("deepspeed_config") or {}).get("deepspeed_hostfile")
    if room["is_joined"] or not hostfile:
        args.deepspeed_multinode_launcher = "standard"
        vars(args).setdefault("nondefault", set()).add("deepspeed_multinode_launcher")


def machines_for(total: int, nodes: int, gpus: int) -> int:
    """The fewest of the nodes whose GPUs hold equal shares of the total; without such, all that can share it."""
    equal = [count for count in range(1, nodes + 1) if total % count == 0]
    return next((count for count in equal if total // count <= gpus), equal[-1])
