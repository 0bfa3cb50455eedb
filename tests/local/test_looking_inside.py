"""`muster top`, `stacks` and `signal`, --progress, --rank-wrapper and breakpoint()."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest
from harness import until

STEPS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(10**6):
    time.sleep(0.3 if os.path.exists(f"slow{dist.get_rank()}") else 0.02)
    while os.path.exists(f"stuck{dist.get_rank()}"): time.sleep(0.05)
    dist.all_reduce(torch.ones(1))
    print(f"step {step}")
"""


def top(desk):
    return json.loads(desk.run("top", "--json").out)


def test_top_names_the_rank_that_the_others_wait_for(desk):
    desk.write("slow2", "")
    job = desk.start("run", "--nproc-per-node", 4, "--progress", r"step (\d+)", desk.write("s.py", STEPS))
    job.wait_for("step 10\n")
    sample = top(desk)
    assert sample["slow"] == [2] and [row["rank"] for row in sample["ranks"]] == [0, 1, 2, 3]
    for row in sample["ranks"]:
        assert os.readlink(f"/proc/{row['pid']}/cwd") == str(desk.folder)
        assert row["collectives"] > 10 and row["step"] >= 10 and row["memory_bytes"] > 1 << 20
    assert "slow: rank 2 on" in desk.run("top").out
    (desk.folder / "slow2").unlink()
    job.wait_for("step 120\n")
    assert "no rank is slow" in desk.run("top").out
    desk.write("stuck1", "")
    until(lambda: top(desk)["slow"] == [1])


def test_top_redraws_on_a_terminal_until_the_job_ends(desk):
    job = desk.start("run", "--nproc-per-node", 2, desk.write("s.py", "import time; print('up'); time.sleep(600)"))
    job.wait_for("up", 2)
    ours, theirs = pty.openpty()
    viewer = desk.start("top", stdout=theirs, env={"TERM": "xterm", "COLUMNS": "100", "LINES": "30"})
    os.close(theirs)
    seen = b""
    while seen.count(b"too few collectives") < 2:
        seen += os.read(ours, 4096)
    job.signal(signal.SIGTERM).wait(143)
    viewer.wait(0)
    os.close(ours)


@pytest.mark.sites
def test_top_names_a_slow_gpu_though_all_ranks_call_at_once(desk, cuda_python):
    script = """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        x = torch.ones(1 << 20, device="cuda")
        while True:
            torch.cuda._sleep(2 * 10**8 if rank == 1 else 2 * 10**7); dist.all_reduce(x[:8]); x[0].item(); print("step")
    """
    desk.start("run", "--python", cuda_python, "--nproc-per-node", 3, desk.write("s.py", script)).wait_for("step", 9)
    sample = top(desk)
    assert sample["slow"] == [1] and all(row["gpu_memory_bytes"] >= 4 << 20 for row in sample["ranks"])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_stacks_show_the_dataloader_worker_that_a_rank_waits_for(desk, method):
    script = """
        import sys, time, torch
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): print("reading", flush=True); time.sleep(600)
        if __name__ == "__main__":
            next(iter(torch.utils.data.DataLoader(Slow(), num_workers=2, multiprocessing_context=sys.argv[1])))
    """
    desk.start("run", desk.write("s.py", script), method).wait_for("reading")
    out = until(lambda: (text := desk.run("stacks").out) and "worker" in text and text)
    assert out.count("a DataLoader worker of rank 0") == 1 and "s.py:4 in __getitem__" in out
    desk.run("stop")


def test_only_lines_that_match_are_progress_and_the_last_step_is_recorded(desk):
    script = """
        import sys, time
        for step in range(1200, 1225): print(f"\\r\\x1b[1mit\\x1b[0m {step:,}/9,999", end="", file=sys.stderr); time.sleep(0.1)
        while True: print("alive"); time.sleep(0.1)
    """
    job = desk.run("run", "--progress", r"it ([\d,]+)/", "--hang-timeout", 2, desk.write("s.py", script), code=124)
    assert "1,224" in job.err
    assert json.loads(desk.run("show", "--json").out)["attempts"][-1]["step"] == 1224


@pytest.mark.parametrize("dialect", ["run", "torchrun"])
def test_ranks_at_a_breakpoint_get_the_terminal_in_turn_and_the_hang_timer_waits(desk, dialect):
    script = "import os\nrank = int(os.environ['RANK'])\nif rank: breakpoint()\nprint('after', rank)"
    options = ["--nproc-per-node", 3, "--hang-timeout", 1, desk.write("b.py", script)]
    ours, theirs = pty.openpty()
    job = desk.start(dialect, *options, stdin=theirs).wait_for("(Pdb)")
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(2.5)
    assert job.out.count("(Pdb)") == 1 and re.search(r"b.py\([34]\)<module>", job.out)
    os.write(ours, b"p rank * 111\nc\np rank * 111\nc\n")
    job.wait(0)
    assert "111" in job.out and "222" in job.out and len(re.findall(r"after \d", job.out)) == 3
    assert "rank 2 has stopped in the debugger" in job.err
    os.close(ours), os.close(theirs)


WRAPPED = """
import json, os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: print("save", os.environ["RANK"]))
print(json.dumps(dict(rank=os.environ["RANK"], tag=os.environ.get("TAG"), forked="\\0server\\0" in open("/proc/self/cmdline").read())))
def work(): time.sleep(600)
work()
"""


def test_wrapped_ranks_are_still_signalled_and_seen_and_the_others_stay_warm(desk):
    wrapper = "sh -c 'TAG=\"$0\" \"$@\"; echo report of $0' 'out {rank}'"
    options = ["--nproc-per-node", 4, "--rank-wrapper", wrapper, "--wrapped-ranks", "0,2-2"]
    job = desk.start("run", *options, desk.write("s.py", WRAPPED)).wait_for("tag", 4)
    assert [(each["tag"], each["forked"]) for each in job.reports] == [("out 0", False), (None, True), ("out 2", False), (None, True)]  # fmt: skip
    assert desk.run("stacks").out.endswith("are in work\n")
    for times in (1, 2):
        assert desk.run("signal", "usr1").out.startswith("sent SIGUSR1 to 4 ranks")
        job.wait_for("save", 4 * times)
    desk.run("stop")
    assert [job.wait(143).out.count(f"save {rank}") for rank in range(4)] == [2] * 4
    assert "report of out 2" in job.out


def test_a_rank_runs_under_a_wrapper_that_closes_its_descriptors(desk):
    wrapper = "python -c 'import subprocess, sys; exit(subprocess.call(sys.argv[1:]))'"
    job = desk.run("run", "--rank-wrapper", wrapper, desk.write("s.py", "raise KeyError('lr')"), code=1)
    assert "KeyError: 'lr'" in job.verdict


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--progress", "step ("], 2, "not a regular expression"),
        (["--wrapped-ranks", "0"], 2, "--rank-wrapper"),
        (["--rank-wrapper", "env", "--wrapped-ranks", "3-1"], 2, "whole number from 3"),
        (["--rank-wrapper", "env", "--wrapped-ranks", "8"], 2, "the ranks end at 0"),
        (["--rank-wrapper", "no-such-profiler"], 126, "cannot run no-such-profiler"),
    ],
)
def test_a_mistaken_option_is_named(desk, options, code, words):
    assert words in desk.run("run", *options, desk.write("s.py", ""), code=code).verdict
