"""CUDA and NCCL in a warm-started rank. Run these with `scripts/test -m gpu`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from jit_support import Site, examine

pytestmark = pytest.mark.gpu

TRAIN = """
warm = "libtorch" in open("/proc/self/maps").read()
import json, os, torch, torch.distributed as dist
assert torch.cuda.is_available()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
optimizer = torch.optim.AdamW(model.parameters())
model(noise := torch.rand(4, device="cuda")).sum().backward()
optimizer.step()
dist.all_reduce(total := torch.ones(1, device="cuda"))
if os.environ["TORCHELASTIC_RESTART_COUNT"] < os.environ["TORCHELASTIC_MAX_RESTARTS"]:
    os.kill(os.getpid(), 9)
print(json.dumps(dict(rank=dist.get_rank(), warm=warm, total=total.item(), noise=noise[0].item())))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def gpus():
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = os.path.exists("/dev/nvidiactl") and int(subprocess.check_output(ask))
    return count or pytest.skip("there is no GPU that torch can use")


@pytest.mark.parametrize("restarts", [0, 1])
def test_every_gpu_gets_a_warm_rank_that_trains_over_nccl(desk, gpus, restarts):
    reports = desk.run("run", "--max-restarts", restarts, desk.write("t.py", TRAIN)).reports
    assert [(report["warm"], report["total"]) for report in reports] == [(True, gpus)] * gpus
    assert len({report["noise"] for report in reports}) == gpus


def test_cuda_works_after_deepspeed_and_transformers_were_preloaded(desk, gpus):
    pytest.importorskip("deepspeed")
    script = desk.write(
        "t.py", TRAIN.replace("assert torch", "import deepspeed\nfrom transformers import Trainer\nassert torch")
    )
    assert [report["total"] for report in desk.run("run", script).reports] == [gpus] * gpus


def test_a_rank_may_still_choose_its_devices_after_the_preload(desk, gpus):
    script = "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = ''\nprint(torch.cuda.is_available())"
    assert desk.run("run", "--nproc-per-node", 1, desk.write("t.py", script)).out == "False\n"


def test_an_import_that_starts_the_driver_is_left_to_the_ranks(desk, gpus):
    desk.write("site-packages/eager.py", "import torch; torch.zeros(1, device='cuda')")
    env = {"PYTHONPATH": str(desk.folder / "site-packages")}
    script = desk.write("t.py", "import eager, torch; print(torch.ones(1, device='cuda').item())")
    assert desk.run("run", "--preload", "eager", script, env=env).lines == ["1.0"] * gpus


@pytest.mark.timeout(600)
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_a_cuda_op_is_built_once_for_the_gpu(tmp_path):
    site = Site(tmp_path)
    report = json.loads(site.run("prebuild", "fused_adam", "--json", timeout=500).out)
    assert report["nodes"][0]["extensions"] == ["fused_adam"]
    assert list(site.local.glob("*/fused_adam/*.cuda.o"))
    site.new_node()
    assert "building" not in site.run("prebuild", "fused_adam").err


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_a_gpu_node_sums_over_nccl(site):
    found = examine(site, "devices,all_reduce")
    assert " x " in found["devices"]["text"] and "nccl" in found["all_reduce"]["text"]
