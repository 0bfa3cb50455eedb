"""`muster accelerate launch` on one host, against the installed accelerate."""

import json
import re
import socket
import sysconfig
from pathlib import Path

import pytest
from harness import BIN
from programs import REPORT

from muster.doors.ask_accelerate import machines_for

FSDP = """
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: bf16
fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: SIZE_BASED_WRAP, fsdp_min_num_params: 7}
parallelism_config: {parallelism_config_dp_shard_size: 2}
"""
DEEPSPEED = """
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config: {zero_stage: 2, gradient_clipping: 0.5}
"""
# docs/migrating.md lists these under Differences.
OUR_OWN = (
    *("MUSTER_", "PWD", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE", "python", "PATH"),
    *(
        "C_INCLUDE_PATH",
        "CPLUS_INCLUDE_PATH",
        "LIBRARY_PATH",
        "LD_RUN_PATH",
        "CUDNN_PATH",
        "NCCL_HOME",
        "CUDA_HOME",
        "TORCH_EXTENSIONS_DIR",
    ),
)
# torchrun lets the lines of ranks mix, unless each is one write.
ONE_WRITE = f"print = lambda line: __import__('os').write(1, line.encode() + bytes([10])){REPORT}"


def assert_alike(ours, theirs):
    for our, their in zip(ours, theirs, strict=True):
        names = (name for name in our | their if not name.startswith(OUR_OWN) and our.get(name) != their.get(name))
        assert {name: (our.get(name), their.get(name)) for name in names} == {}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        "--config_file fsdp.yaml --fsdp-min-num-params 9 --role trainer --max_restarts 2",
        slow("--multi_gpu --num_processes 2 --mixed_precision fp16 --gpu_ids 2,3 --debug"),
        slow("--config_file ds.yaml --mixed_precision bf16"),
        slow("--use_megatron_lm --num_processes 2 --megatron_lm_tp_degree 2"),
        slow("--cpu --num_processes 2"),
        slow("--num_processes 1 --dynamo_backend eager"),
    ],
)
def test_ranks_get_the_variables_and_arguments_that_accelerate_gives(desk, options):
    desk.write("fsdp.yaml", FSDP)
    desk.write("ds.yaml", DEEPSPEED)
    desk.write("r.py", ONE_WRITE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["launch", *options.split(), "--main_process_port", port, "r.py", "--name", "a b", "--", "$HOME"]
    env = {"my_var": "1", "PYTHONPATH": "/nowhere", "TMPDIR": str(desk.folder)}
    theirs = desk.spawn(BIN / "accelerate", *words, env=env).wait(0).reports
    ours = desk.run("accelerate", *words, env=env).reports
    assert theirs and theirs[0]["argv"][:2] == ["--name", "a b"]
    assert_alike(ours, theirs)


def test_asking_accelerate_imports_no_torch_and_still_finds_the_gpus(desk):
    desk.write("site/torch/__init__.py", "raise SystemExit('torch was imported')")
    desk.write("site/torch/version.py", "cuda = '12.8'")
    desk.write("multi.yaml", "distributed_type: MULTI_GPU\nnum_processes: 2")
    desk.write("r.py", REPORT)
    env = {"PYTHONPATH": "site", "CUDA_VISIBLE_DEVICES": "4,5,6"}
    assert [r["WORLD_SIZE"] for r in desk.run("accelerate", "launch", "r.py", env=env).reports] == ["3"] * 3
    options = ["--config_file", "multi.yaml", "--mixed_precision", "bf16", "--gpu_ids", "6,4", "--env", "A=b"]
    reports = desk.run("accelerate", "launch", *options, "r.py", env=env).reports
    assert [(r["CUDA_VISIBLE_DEVICES"], r["ACCELERATE_MIXED_PRECISION"], r["A"]) for r in reports] == [
        ("6,4", "bf16", "b")
    ] * 2
    (report,) = desk.run("accelerate", "launch", "--use_deepspeed", "--num_processes=1", "r.py", env=env).reports
    assert report["PYTHONPATH"] == f"site:{desk.folder}"


@pytest.mark.sites
@pytest.mark.parametrize("options", ["", "--config_file fsdp.yaml --mixed_precision bf16 --gpu_ids 3,1"])
def test_with_a_cuda_build_the_stand_in_answers_as_torch_does(desk, cuda_python, options):
    (site := desk.folder / "site").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():  # accelerate and what it needs, but not this torch
        if not re.match("torch|functorch|triton|nvidia", path.name):
            (site / path.name).symlink_to(path)
    desk.write("fsdp.yaml", FSDP)
    desk.write("r.py", ONE_WRITE)
    words = ["-m", "accelerate.commands.launch", *options.split(), "--main_process_port", "19733", "r.py"]
    env = {"PYTHONPATH": str(site), "TMPDIR": str(desk.folder)}
    theirs = desk.spawn(cuda_python, *words, env=env).wait(0).reports
    assert len(theirs) == (2 if options else 4)
    assert_alike(desk.run("python", "--python", cuda_python, *words, env=env).reports, theirs)


@pytest.mark.slow
def test_where_the_stand_in_cannot_answer_the_real_torch_does(desk):
    desk.write("site/torch_sdaa.py", "")
    desk.write(
        "site/sitecustomize.py",
        "import sys\nsys.addaudithook(lambda event, what: event == 'import' and what[0] == 'torch._C' and print('real', file=sys.stderr))",
    )
    job = desk.run("accelerate", "launch", "--use_fsdp", desk.write("r.py", REPORT), env={"PYTHONPATH": "site"})
    assert job.reports[0]["ACCELERATE_USE_FSDP"] == "true" and "real" in job.err


def test_one_process_is_plain_python_with_a_cause_and_a_record(desk):
    desk.write("t", "import os, sys\nprint('RANK' in os.environ, sys.argv[1:])\nraise KeyError('lost')")
    job = desk.run("accelerate", "launch", "--name", "solo", "--cpu", "t", "--name", "its", code=1)
    assert job.out == "False ['--name', 'its']\n" and "KeyError: 'lost'" in job.verdict
    assert json.loads(desk.run("show", "--json", "solo").out)["name"] == "solo"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--multi_gpu --num_machines 2 --num_processes 5", "5 processes cannot be shared equally among 2"),
        ("--multi_gpu --num_machines 2 --num_processes 4 --main_process_ip 127.0.0.1", "Give --machine_rank"),
        ("--use_deepspeed --num_machines 2 --num_processes 4", "Give --deepspeed_hostfile"),
        ("--config_file r.py", "holds no settings"),
        ("--multi_gpu --num_process 2", "unrecognized arguments: --num_process"),
    ],
)
def test_a_launch_that_would_be_wrong_is_refused_without_a_traceback(desk, options, words):
    job = desk.run("accelerate", "launch", *options.split(), desk.write("r.py", "pass"), code=2)
    assert words in job.verdict and "Traceback" not in job.err


def test_what_muster_does_not_do_goes_to_the_real_accelerate(desk):
    for line in ("--tpu t.py", "--use_fsdp --rdzv_backend etcd t.py"):
        assert desk.run("accelerate", "launch", "--dry-run", *line.split()).out == f"{BIN}/accelerate launch {line}\n"


def test_machines_that_are_started_by_hand_meet_and_restart_together(desk):
    desk.write("t.py", "import os\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\nprint(os.environ['RANK'])")
    line = "accelerate launch --multi_gpu --num_machines 2 --num_processes 2 --max_restarts 1 --main_process_ip 127.0.0.1 --main_process_port 19734"
    jobs = [desk.start(*line.split(), "--machine_rank", rank, "t.py") for rank in (1, 0)]
    assert [job.wait(0).out for job in jobs] == ["1\n", "0\n"]


@pytest.mark.parametrize(
    ("total", "nodes", "gpus", "machines"), [(8, 4, 8, 1), (16, 4, 8, 2), (9, 4, 8, 3), (4, 2, 0, 2), (3, 2, 0, 1)]
)
def test_a_total_takes_the_fewest_nodes_that_hold_it(total, nodes, gpus, machines):
    assert machines_for(total, nodes, gpus) == machines
