"""When a job hangs or dies, muster says why."""

import os
import signal

import pytest
from harness import need, need_programs
from programs import SLEEP, STRAGGLER


def test_native_frames_come_from_py_spy(desk):
    need_programs("py-spy")
    need(os.geteuid() == 0, "py-spy needs root to attach")
    desk.start("run", desk.write("s.py", SLEEP)).wait_for("up")
    assert "native frames of rank 0" in desk.run("stacks", "--native").out


@pytest.mark.parametrize("command", [["--no-python", "sh", "-c", "echo up; sleep 600"], ["e.py"]])
def test_a_process_without_the_handler_is_never_signalled(desk, command):
    desk.write("e.py", "import os; os.execvp('sh', ['sh', '-c', 'echo up; sleep 600'])")
    job = desk.start("run", *command).wait_for("up")
    assert "shows no Python stack" in desk.run("stacks").out
    assert job.signal(signal.SIGTERM).wait(143).verdict == "stopped by SIGTERM."


def test_a_hang_is_reported_with_stacks_and_then_restarts_or_fails(desk):
    script = desk.write("h.py", "import time\ndef stuck(): time.sleep(600)\nstuck()")
    job = desk.run("run", "--hang-timeout", 1, "--max-restarts", 1, script, code=124)
    assert job.err.count("no progress for 1 s") == 2 and job.verdict.endswith("is in stuck")


@pytest.mark.parametrize("sign", ["print('.', end='')", "muster.heartbeat()"])
def test_output_or_a_heartbeat_of_any_rank_is_progress(desk, sign):
    script = (
        f"import muster, os, time\nfor _ in range(50):\n    time.sleep(0.1)\n    if os.environ['RANK'] == '1': {sign}"
    )
    desk.run("run", "--nproc-per-node", 2, "--hang-timeout", 3, desk.write("h.py", script))


def test_when_a_collective_times_out_the_rank_that_never_arrived_is_the_cause(desk):
    job = desk.run("run", "--nproc-per-node", 3, desk.write("s.py", STRAGGLER), 2, code=1)
    assert job.verdict.startswith("rank 2 on") and "never arrived" in job.verdict and "read_next_shard" in job.verdict


def test_a_rank_that_left_early_is_the_cause(desk):
    script = "import os, torch.distributed as d\nd.init_process_group('gloo')\nd.barrier()\nd.barrier() if d.get_rank() else os._exit(0)"
    job = desk.run("run", "--nproc-per-node", 2, desk.write("s.py", script), code=1)
    assert job.verdict.startswith("rank 0 on") and "exited with code 0" in job.verdict


@pytest.mark.parametrize(
    ("deed", "name", "words"),
    [
        ("ctypes.string_at(0)", "SIGSEGV", "line 2 in doomed"),
        ("os.abort()", "SIGABRT", "line 2 in doomed"),
        ("os.kill(os.getpid(), signal.SIGBUS)", "SIGBUS", "/dev/shm holds "),
        ("os.kill(os.getpid(), signal.SIGILL)", "SIGILL", "built on another CPU"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL", "no kill for want of memory"),
    ],
)
def test_a_death_by_signal_comes_with_what_is_known(desk, deed, name, words):
    script = desk.write("d.py", f"import ctypes, os, signal\ndef doomed(): {deed}\ndoomed()")
    job = desk.run("run", script, code=128 + signal.Signals[name])
    assert f"was killed by {name}" in job.verdict and words in job.verdict


@pytest.mark.parametrize(
    ("script", "cure"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args(['--local_rank=0'])", "--no_local_rank"),
        ("print('x' * 99999, file=open('/dev/full', 'w'))", "A disk is full"),
        ("import os, subprocess; os.environ['PATH'] = ''; subprocess.run(['ninja'])", "pip install ninja"),
        ("import ctypes; ctypes.CDLL('libmpi.so.999')", "MPI module"),
        ("import os; os.system('echo \"#include <cudnn_v.h>\" | g++ -xc -') and exit(1)", "header is missing"),
        ("import os; os.system('echo \"#include <Python.h>\" | g++ -xc -') and exit(1)", "python3-dev"),
        ("import socket as s; a = s.create_server(('127.0.0.1', 0)); s.create_server(a.getsockname())", "port is taken"),
        ("import os, torch.distributed as d; os.environ['GLOO_SOCKET_IFNAME'] = 'no0'; d.init_process_group('gloo')", "Gloo could not"),
        # These need a GPU to happen, so only their words are real.
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')", "lower the batch size"),
        ("raise RuntimeError('CUDA error: invalid device ordinal')", "more ranks than visible GPUs"),
        ("raise RuntimeError('Cannot re-initialize CUDA in forked subprocess')", "spawn start method"),
        ("raise RuntimeError('NCCL error in: NCCLUtils.cpp:77, unhandled system error')", "NCCL could not connect"),
    ],
)  # fmt: skip
def test_a_known_failure_ends_with_its_cure(desk, script, cure):
    job = desk.run("run", desk.write("k.py", script), code=None)
    assert job.code and cure in job.verdict.splitlines()[-1]
