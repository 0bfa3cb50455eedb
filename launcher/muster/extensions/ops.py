"""Which extensions a job will load, as far as its command, configuration and imports show."""

import base64
import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from muster.errors import MusterError
from muster.extensions.checks import pip_install
from muster.job.spec import JobSpec
from muster.system import files
from muster.system.textfile import read_text

# Classes and builders whose op cannot be told from their name alone.
_OPS = {
    "DeepSpeedCPUAdam": "cpu_adam",
    "ZenFlowCPUAdam": "cpu_adam",
    "DeepSpeedCPUAdagrad": "cpu_adagrad",
    "DeepSpeedCPULion": "cpu_lion",
    "FusedAdam": "fused_adam",
    "FusedLamb": "fused_lamb",
    "FusedLion": "fused_lion",
    "ReflowCPUAdam": "reflow_cpu_adam",
    "ReflowCPULion": "reflow_cpu_lion",
    "DeepSpeedTransformerLayer": "transformer",
    "DS4Sci_EvoformerAttention": "evoformer_attn",
    "CPUAdamBuilder": "cpu_adam",
    "CPUAdagradBuilder": "cpu_adagrad",
    "CPULionBuilder": "cpu_lion",
    "FusedAdamBuilder": "fused_adam",
    "FusedLambBuilder": "fused_lamb",
    "FusedLionBuilder": "fused_lion",
    "AsyncIOBuilder": "async_io",
    "GDSBuilder": "gds",
    "QuantizerBuilder": "quantizer",
    "ShareMemCommBuilder": "deepspeed_shm_comm",
}
_MAX_CONFIG = 1 << 20  # a larger JSON file is data


Extension = Mapping[str, Any]  # a declared extension, or only the name of a DeepSpeed op


def wanted(
    spec: JobSpec, imports: frozenset[str], facts: Mapping[str, Any], on_cpu: bool
) -> tuple[list[Extension], list[Extension]]:
    """What the user asked for, and what the job probably needs besides."""
    declared = spec.extensions.declared
    names = {extension["name"] for extension in declared}
    asked = [op_name(typed) for typed in spec.extensions.ops if typed not in names]
    for package, needed in (("torch", asked or declared), ("deepspeed", asked)):
        if needed and not facts[package]:
            cure = pip_install(spec.program.python, package)
            raise MusterError(f"extensions were asked for, but {spec.program.python} has no {package}. Run: {cure}", 1)
    if not facts["deepspeed"]:
        return list(declared), []

    configs = list(configs_in(spec))
    guessed = [*imported_ops(imports), *(op for config in configs for op in configured_ops(config))]
    # An import alone says little: many programs can use DeepSpeed, and mostly do not.
    script = os.path.join(spec.program.cwd, spec.program.target)
    if on_cpu and (configs or guessed or (os.path.isfile(script) and "deepspeed.init" in files.read(script, 1 << 20))):
        guessed.insert(0, "deepspeed_shm_comm")  # any init_distributed loads it
    names |= {op for op, installed in facts["deepspeed"].get("installed_ops", {}).items() if installed}
    ops = [op for op in dict.fromkeys(asked + guessed) if op not in names]
    sure, likely = ([{"name": op} for op in ops if (op in asked) is was_asked] for was_asked in (True, False))
    return [*declared, *sure], [*likely]


def op_name(typed: str) -> str:
    """The op that a user means by cpu_adam, CPU-Adam, CPUAdamBuilder or DeepSpeedCPUAdam."""
    name = typed.strip().lower().replace("-", "_")
    if not (name.isascii() and name.isidentifier()):
        raise MusterError(f"{typed!r} is not the name of an op. Name them as in --prebuild cpu_adam,fused_adam.")
    return next((op for alias, op in _OPS.items() if alias.lower() == name), name)


def imported_ops(imports: frozenset[str]) -> list[str]:
    classes = (name.rpartition(".")[2] for name in sorted(imports) if name.startswith("deepspeed."))
    return [_OPS[name] for name in classes if name in _OPS]


def read_config(path: str) -> dict[str, Any]:
    return _parse(read_text(path, "DeepSpeed config"), path)


def _parse(text: str, source: str) -> dict[str, Any]:
    try:
        try:
            config = json.loads(text)
        except ValueError:
            import hjson  # takes 10 ms, which plain JSON need not pay

            config = hjson.loads(text)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:  # hjson leaks the middle two
        raise MusterError(f"the DeepSpeed config {source} is neither JSON nor HJSON: {error}.") from None
    if not isinstance(config, dict):
        raise MusterError(f"the DeepSpeed config {source} is not an object. Write it as {{...}}.")
    return config


def configs_in(spec: JobSpec) -> Iterator[dict[str, Any]]:
    """The DeepSpeed configs among the script's arguments. Faults in them are the script's to report."""
    for before, argument in zip(spec.program.command, spec.program.command[1:], strict=False):
        option, _, value = argument.partition("=") if "=" in argument.rstrip("=") else (before, "", argument)
        announced = "deepspeed" in option.lower() or option.lstrip("-").lower().startswith(("ds_", "ds-"))
        path = os.path.join(spec.program.cwd, value)
        with contextlib.suppress(MusterError, OSError, ValueError):
            if os.path.isfile(path):  # and no pipe, which reading would empty
                if not (announced or value.lower().endswith("json")) or os.path.getsize(path) > _MAX_CONFIG:
                    continue
                text = read_text(path, "DeepSpeed config")
            elif announced:
                text = value if value.startswith("{") else base64.urlsafe_b64decode(value).decode()
            else:
                continue
            marks = ("zero_optimization", "train_micro_batch_size_per_gpu")
            if (announced and text) or any(mark in text.lower() for mark in marks):
                yield _parse(text, value)


def configured_ops(config: dict[str, Any]) -> list[str]:
    """The ops that DeepSpeed's engine loads for a config."""

    def get(path: str) -> Any:
        value: Any = config
        for key in path.split("."):
            if not isinstance(value, dict):
                return None
            value = {name.lower(): item for name, item in value.items()}.get(key)
        value = value.lower() if isinstance(value, str) else value
        return None if value in ("auto", "none", "false") else value  # Hugging Face fills in "auto" later

    def zero(path: str) -> Any:
        return get(f"zero_optimization.{path}")

    offload = zero("offload_optimizer.device") in ("cpu", "nvme") or zero("cpu_offload")
    on_cpu = "reflow_cpu" if zero("reflow") is not None and zero("zenflow") is None else "cpu"
    place = on_cpu if offload else "fused"
    ops = []
    match get("optimizer.type"):
        case "adam" | "adamw" | "muon" if not get("optimizer.params.torch_adam"):
            ops.append(f"{place}_adam")
        case None if offload and get("zero_force_ds_cpu_optimizer") is not False:
            ops.append(f"{place}_adam")  # offload takes no other, so accelerate swaps the script's for it
        case "lion":
            ops.append(f"{place}_lion")
        case "adagrad" if offload:
            ops.append("cpu_adagrad")
        case "lamb":
            ops.append("fused_lamb")
    fast_writer = get("checkpoint.writer") is not None and get("checkpoint.writer.type") in (None, "fast")
    if fast_writer or "nvme" in (zero("offload_optimizer.device"), zero("offload_param.device")):
        ops += ["async_io", "gds"] if get("aio.use_gds") else ["async_io"]
    if any(zero(f"zero_quantized_{what}") for what in ("weights", "nontrainable_weights", "gradients")):
        ops.append("quantizer")
    if get("compile.deepcompile"):
        ops.append("dc")
    return ops
