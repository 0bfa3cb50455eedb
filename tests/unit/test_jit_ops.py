"""Which extensions a job is taken to need."""

import base64
import contextlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.errors import MusterError
from muster.extensions import ops
from muster.job.extensions import Extensions, parse_declared
from muster.job.spec import JobSpec, Program

FACTS = {"torch": {"cuda": None}, "deepspeed": {"installed_ops": {"fused_lion": True, "cpu_adam": False}}}
OFFLOAD = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
CONFIG = json.dumps({"optimizer": {"type": "AdamW"}, "zero_optimization": OFFLOAD}, indent=2)
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def guessed(folder, *arguments, imports=(), on_cpu=False):
    spec = JobSpec(Program(["train.py", *arguments], cwd=str(folder)))
    return [op["name"] for op in ops.wanted(spec, frozenset(imports), FACTS, on_cpu)[1]]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"optimizer": {"type": "Adam"}}, ["fused_adam"]),
        ({"optimizer": {"type": "ADAMW"}, "zero_optimization": {"cpu_offload": True}}, ["cpu_adam"]),
        ({"optimizer": {"type": "adam", "params": {"torch_adam": True}}, "zero_optimization": OFFLOAD}, []),
        ({"optimizer": {"type": "Adam", "params": {"torch_adam": "auto"}}}, ["fused_adam"]),
        ({"zero_optimization": {"offload_optimizer": {"device": "none"}}}, []),
        ({"Optimizer": {"Type": "Lion"}, "ZERO_OPTIMIZATION": {"offload_optimizer": {"device": "CPU"}}}, ["cpu_lion"]),
        ({"optimizer": {"type": "Adam"}, "zero_optimization": {**OFFLOAD, "reflow": {}}}, ["reflow_cpu_adam"]),
        ({"optimizer": {"type": "Adagrad"}}, []),
        ({"optimizer": {"type": "Adagrad"}, "zero_optimization": OFFLOAD}, ["cpu_adagrad"]),
        ({"optimizer": {"type": "Lamb"}}, ["fused_lamb"]),
        ({"optimizer": {"type": "SGD"}}, []),
        ({"optimizer": "auto", "zero_optimization": "auto"}, []),
        ({"zero_optimization": OFFLOAD}, ["cpu_adam"]),
        ({"zero_optimization": OFFLOAD, "zero_force_ds_cpu_optimizer": False}, []),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}, "aio": {"use_gds": True}}, ["async_io", "gds"]),
        ({"checkpoint": {"writer": {"type": "FAST"}}}, ["async_io"]),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, ["quantizer"]),
        ({"compile": {"deepcompile": True}}, ["dc"]),
    ],
)  # fmt: skip
def test_a_config_gives_the_ops_that_deepspeed_will_load(config, expected):
    assert ops.configured_ops(config) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ["--deepspeed", "ds.json"],
        ["--deepspeed", "--deepspeed_config=ds.json"],
        ["--config", "ds.json"],
        ["ds.json"],
        ["trainer.deepspeed=ds.json"],
        ["--ds-config", "ds.conf"],
        ["--deepspeed", base64.urlsafe_b64encode(CONFIG.encode()).decode()],
        ["--deepspeed", CONFIG],
    ],
)
def test_the_config_is_found_however_the_script_is_given_it(tmp_path, arguments):
    (tmp_path / "ds.json").write_text(CONFIG)
    (tmp_path / "ds.conf").write_text(CONFIG)
    assert guessed(tmp_path, "--lr", "3e-4", *arguments) == ["cpu_adam"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONFIG.replace("\n", "\r\n").replace("  ", "\t"),
        "# mine\noptimizer: {\n type: AdamW\n}\nzero_optimization: { // why\n offload_optimizer: {device: 'cpu',}\n}",
    ],
)  # fmt: skip
def test_a_config_may_be_hjson_or_saved_on_windows(tmp_path, text):
    (tmp_path / "ds.json").write_bytes(text.encode())
    assert guessed(tmp_path, "--config", "ds.json") == ["cpu_adam"]


def test_other_arguments_are_left_to_the_script(tmp_path):
    (tmp_path / "model.json").write_text('{"optimizer": {"type": "Adam"}}')
    (tmp_path / "broken.json").write_text('{"zero_optimization": [}')
    os.mkfifo(tmp_path / "pipe.json")  # reading it would hang
    assert guessed(tmp_path, "model.json", "broken.json", "--deepspeed", "pipe.json", "--deepspeed", "--fp16") == []


def test_imported_classes_and_the_accelerator_add_their_ops_unless_they_came_built(tmp_path):
    imports = ["deepspeed.ops.adam.FusedAdam", "deepspeed.ops.lion.FusedLion", "apex.optimizers.FusedLamb"]
    assert guessed(tmp_path, imports=imports) == ["fused_adam"]
    assert guessed(tmp_path, imports=imports, on_cpu=True) == ["deepspeed_shm_comm", "fused_adam"]
    assert guessed(tmp_path, imports=["torch.utils.cpp_extension", "deepspeed"], on_cpu=True) == []
    (tmp_path / "train.py").write_text("import deepspeed\ndeepspeed.init_distributed()")
    assert guessed(tmp_path, imports=["deepspeed"], on_cpu=True) == ["deepspeed_shm_comm"]


def test_an_op_may_be_asked_for_by_any_of_its_names():
    spec = JobSpec(Program(["x.py"]), extensions=Extensions(ops=["CPU-Adam", "CPUAdamBuilder", "deepspeedcpuadam"]))
    imports = frozenset(["deepspeed.ops.adam.DeepSpeedCPUAdam"])
    assert ops.wanted(spec, imports, FACTS, on_cpu=False) == ([{"name": "cpu_adam"}], [])
    with pytest.raises(MusterError, match="not the name of an op"):
        ops.op_name("../cpu_adam")
    with pytest.raises(MusterError, match="pip install deepspeed"):
        ops.wanted(spec, imports, FACTS | {"deepspeed": None}, on_cpu=False)


def test_a_declared_extensions_paths_are_relative_to_the_profile():
    table = {"name": "k", "sources": ["a.cpp", "/b.cu"], "extra_include_paths": ["../inc"], "extra_cflags": ["-O3"]}
    (declared,) = parse_declared([table], "/site/profiles")
    assert declared == table | {"sources": ["/site/profiles/a.cpp", "/b.cu"], "extra_include_paths": ["/site/inc"]}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([{"name": "k", "source": ["a.cpp"]}], "Did you mean sources"),
        ([{"name": "k", "sources": "a.cpp"}], "list of strings"),
        ([{"name": "my-k", "sources": ["a.cpp"]}], "needs a name"),
        ([{"name": "k"}], "needs sources"),
        ([{"name": "k", "callable": "pkg.load"}], "package.module:function"),
        ([{"name": "k", "callable": "pkg:load", "sources": ["a.cpp"]}], "would ignore sources"),
        ([{"name": "k", "callable": "pkg:load"}] * 2, "two extensions"),
        ({"name": "k"}, r"\[\[extension\]\]"),
    ],
)
def test_a_mistake_in_a_declared_extension_is_named(tables, message):
    with pytest.raises(MusterError, match=message):
        parse_declared(tables, "/")


KEYS = "optimizer type params zero_optimization offload_optimizer device checkpoint writer name sources callable"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from(["auto", "Adam", "cpu", "a:b"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=8,
)


@quick
@given(VALUES)
def test_no_config_or_table_of_any_shape_gives_a_traceback(value):
    assert all(op.isidentifier() for op in ops.configured_ops(value))
    with contextlib.suppress(MusterError):
        assert parse_declared([value], "/")[0]["name"].isidentifier()


@quick
@given(st.text("{}[]:,\"'#/*\\\n u1e-a=", max_size=20))
def test_no_argument_stops_the_search_for_a_config(text):
    assert guessed("/nowhere", "--deepspeed", "{" + text, "--deepspeed", text) == []
