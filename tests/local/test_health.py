"""The checks of a node before each attempt. GPUs are the stand-in's, and InfiniBand ports are files."""

import asyncio
import signal

from harness import until

from muster.agent import health
from muster.job.spec import Supervision

FAILS_ONCE = "import os; print('attempt'); exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"


def test_the_sites_check_runs_before_each_attempt(desk):
    desk.run("run", "--max-restarts", 1, "--health-check", "echo ok >> checks", desk.write("s.py", FAILS_ONCE))
    assert (desk.folder / "checks").read_text() == "ok\nok\n"


def test_a_check_that_hangs_is_killed_with_its_children_and_its_last_words_are_shown(desk):
    check = "echo probing; setsid sleep 600 & sleep 600"
    job = desk.run("run", "--health-check", check, "--health-timeout", 1, desk.write("s.py", FAILS_ONCE), code=1)
    assert "did not end in 1 s:\n  probing" in job.verdict and "--exclude" not in job.verdict and not job.out


def test_a_check_dies_with_a_muster_that_is_killed(desk):
    job = desk.start("run", "--health-check", "touch began; sleep 600", desk.write("s.py", ""))
    until((desk.folder / "began").exists)
    job.signal(signal.SIGKILL).wait()
    desk.assert_nothing_is_left()


def test_a_lost_gpu_that_a_rank_would_get_is_named_before_any_starts(desk, fake_gpus):
    (fake_gpus / "lost-2").touch()
    job = desk.run("run", desk.write("s.py", "print('ran')"), code=1)
    assert "GPU 2 is lost" in job.verdict and "--exclude=" in job.verdict and not job.out
    desk.run("run", "s.py", env={"CUDA_VISIBLE_DEVICES": "0,3"})


def test_a_restart_waits_for_its_own_gpu_memory_and_not_for_another_jobs(desk, fake_gpus):
    allocate = "import ctypes, os, time\nassert not ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t({} << 20))\n"
    other = desk.spawn("python", "-uc", allocate.format(300) + "print('up'); time.sleep(600)").wait_for("up")
    script = allocate.format(1500) + "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': time.sleep(0.3); os.kill(os.getpid(), 9)"  # fmt: skip
    options = ["--nproc-per-node", 1, "--max-restarts", 1, desk.write("s.py", script)]
    assert "1.5 GiB of GPU memory" in desk.run("run", *options, env={"FAKEGPU_LINGER": "4"}).err
    assert other.code is None


def test_only_ports_that_were_up_or_that_nccl_is_told_to_use_must_be_up(tmp_path, monkeypatch):
    def set_port(device, state):
        (folder := tmp_path / device / "ports/1").mkdir(parents=True, exist_ok=True)
        (folder / "state").write_text(f"{state}\n")

    def checks(**environ):
        return health.Health("gpu01", [], True, Supervision(), environ, print)

    monkeypatch.setattr(health, "INFINIBAND", str(tmp_path))
    set_port("mlx5_0", "4: ACTIVE")
    set_port("mlx5_1", "1: DOWN")
    assert not asyncio.run((node := checks(NCCL_IB_HCA="mlx5")).fault())
    assert "mlx5_1:1 is DOWN" in asyncio.run(checks(NCCL_IB_HCA="=mlx5_0:1,mlx5_1:1").fault()).summary
    set_port("mlx5_0", "2: INIT")
    assert asyncio.run(node.fault()).summary == "InfiniBand port mlx5_0:1 is INIT"
