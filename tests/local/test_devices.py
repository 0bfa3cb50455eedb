"""Which GPUs and which of their libraries a rank gets. None of it needs a GPU."""

import re
import subprocess

import pytest
from programs import REPORT

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))


def torch_built_for(desk, accelerator):
    desk.write("site-packages/torch/__init__.py", "open('imported', 'a').write('.')\nfrom . import version")
    versions = {"cuda": None, "hip": None, "xpu": None, accelerator: "6.4"}
    desk.write(
        "site-packages/torch/version.py",
        "".join(f"{name}: str | None = {value!r}\n" for name, value in versions.items()),
    )
    return {"PYTHONPATH": str(desk.folder / "site-packages")}


@pytest.mark.parametrize(
    ("build", "given", "seen"),
    [
        ("hip", {CUDA: "0,1,2,3", HIP: "2,3"}, [{CUDA: "2", HIP: "2"}, {CUDA: "3", HIP: "3"}]),
        ("hip", {CUDA: "2,3", ROCR: "2,3"}, [{CUDA: "0", ROCR: "2"}, {CUDA: "0", ROCR: "3"}]),
        ("hip", {ROCR: "4,5,6", HIP: "2"}, [{ROCR: "4,5,6", HIP: "2"}]),
        ("cuda", {CUDA: "1,2", HIP: "3", ROCR: "3"}, [{CUDA: each, HIP: "3", ROCR: "3"} for each in "12"]),
        ("cpu", {CUDA: "0,1,2,3", HIP: "3"}, [{CUDA: "3", HIP: "3"}]),
    ],
)
def test_devices_are_counted_and_dealt_out_by_the_variable_that_this_torch_reads(desk, build, given, seen):
    env = {CUDA: None} | given | torch_built_for(desk, build)
    job = desk.run("torchrun", "--nproc-per-node=gpu", "--virtual-local-rank", desk.write("r.py", REPORT), env=env)
    assert [{name: report[name] for name in given} for report in job.reports] == seen


def test_a_rocm_build_is_never_imported_by_the_fork_server(desk):
    desk.write("job.py", "import torch, transformers")
    desk.write("site-packages/transformers.py", "import torch")
    job = desk.run("run", "--nproc-per-node", 2, "job.py", env=torch_built_for(desk, "hip"))
    assert (desk.folder / "imported").read_text() == ".." and "untested with ROCm" in job.err


def test_each_rank_gets_one_mig_slice_as_its_device_0(desk):
    desk.write("r.py", REPORT)
    env = {CUDA: "MIG-aa,MIG-bb"}
    for command, argv in {"run": [], "torchrun --nproc-per-node gpu": [], "deepspeed": ["--local_rank=0"]}.items():
        reports = desk.run(*command.split(), "r.py", env=env).reports
        seen = [(each[CUDA], each["LOCAL_RANK"], each["argv"]) for each in reports]
        assert seen == [("MIG-aa", "0", argv), ("MIG-bb", "0", argv)]
    reports = desk.run("run", "--nproc-per-node", 3, "r.py", env=env).reports  # these are not meant for the slices
    assert [(each[CUDA], each["LOCAL_RANK"]) for each in reports] == [(env[CUDA], rank) for rank in "012"]


def test_a_rank_loads_the_nccl_that_python_would_and_what_it_builds_finds_the_wheels(desk):
    def library(path, source, *flags):
        (desk.folder / path).parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o", path, *flags]
        subprocess.run(command, input=source, text=True, cwd=desk.folder, check=True)

    for folder, number in {"site": 1, "wheel/nvidia/nccl/lib": 2}.items():
        library(f"{folder}/libnccl.so.2", f"int version() {{ return {number}; }}", "-Wl,-soname,libnccl.so.2")
    desk.write("user.c", user := "int version(); int ask() { return version(); }")
    library("libuser.so", user, "site/libnccl.so.2", f"-Wl,--enable-new-dtags,-rpath,{desk.folder}/site")
    desk.write("lib.py", "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).ask())")
    env = {"PYTHONPATH": str(desk.folder / "wheel")}
    assert desk.run("run", "lib.py", "./libuser.so", env=env).out == "1\n"
    build = "cc -shared -fPIC user.c -lnccl -o built.so && python lib.py ./built.so"
    assert desk.run("run", "--no-python", "sh", "-c", build, env=env).out == "2\n"


@pytest.mark.parametrize("module", ["first", "second"])
def test_nvml_works_in_a_warm_rank_whichever_preloaded_module_has_started_it(desk, fake_gpus, module):
    for name in ("first", "second"):
        desk.write(f"site-packages/{name}.py", "import os, pynvml; pynvml.nvmlInit(); PID = os.readlink('/proc/self')")
    desk.write(
        "nv.py", f"import os, {module}, pynvml; print(pynvml.nvmlDeviceGetCount(), {module}.PID != str(os.getpid()))"
    )
    env = {"PYTHONPATH": str(desk.folder / "site-packages"), "LD_PRELOAD": None, "FAKEGPU_NVML_THREAD": "1"}
    job = desk.run("run", "--nproc-per-node", 2, "--preload", "first", "--preload", "second", "nv.py", env=env)
    assert job.lines == ["4 True"] * 2


@pytest.mark.sites
def test_the_doctor_sums_among_all_of_a_nodes_gpus_and_gives_the_bandwidth(desk, fake_gpus, cuda_python):
    job = desk.run("doctor", "--python", cuda_python, "--only", "all_reduce")
    assert re.search(r"ok +all_reduce .* among a node's 4 GPUs at [\d.]+ GB/s", job.out)
    assert {f"rank {gpu} of 4 on GPU {gpu}" for gpu in range(4)} <= {*(fake_gpus / "joined").read_text().splitlines()}
