"""What the flight recorders add to a verdict. NCCL's cases run the CUDA build of torch on the stand-in driver."""

import pytest

GLOO = """import datetime, os, sys, threading, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(8)
dist.barrier()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=float(os.environ.get("PATIENCE", 600))))
"""
NCCL = """import ctypes, datetime, os, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"]); torch.cuda.set_device(rank)
dist.init_process_group("nccl"); x = torch.ones(8, device="cuda")
dist.all_reduce(x); x[0].item()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=float(os.environ.get("PATIENCE", 600))))
"""


@pytest.fixture
def over_gloo(desk):
    def run(script, *options, ranks=4, code=None, patience=600):
        script = desk.write("t.py", GLOO + script)
        return desk.run("run", "--nproc-per-node", ranks, *options, script, code=code, env={"PATIENCE": str(patience)})

    return run


@pytest.fixture
def over_nccl(desk, cuda_python):
    def run(script, *options, ranks=3, code=None, patience=600):
        command = ["--python", cuda_python, "--nproc-per-node", ranks, *options, desk.write("t.py", NCCL + script)]
        return desk.run("run", *command, code=code, env={"PATIENCE": str(patience)})

    return run


@pytest.mark.parametrize(
    ("script", "odd", "usual"),
    [
        ("dist.broadcast(x, 0) if rank == 2 else dist.all_reduce(x)", "broadcast on 8 float elements", "all_reduce on 8 float"),
        ("dist.all_reduce(torch.ones(4096 if rank == 2 else 1024))", "all_reduce on 4096 float elements", "all_reduce on 1024 float"),
        ("dist.all_reduce(torch.ones(256 if rank == 2 else 1024))", "all_reduce on about 256 elements", "all_reduce on 1024 float"),
    ],
)  # fmt: skip
def test_a_mismatch_ends_in_one_sentence(desk, over_gloo, script, odd, usual):
    job = over_gloo(script, patience=3)
    assert job.code and "\n" not in job.verdict
    assert job.verdict.startswith("rank 2 on") and f"called {odd} at {desk.folder}/t.py:6, where rank" in job.verdict
    assert usual in job.verdict.partition(", where ")[2]


def test_a_rank_that_waits_in_another_group_is_not_the_one_that_never_came(over_gloo):
    script = """pair = dist.new_group([1, 2])
if rank == 2: time.sleep(600)
if rank == 1: work = dist.all_reduce(x, group=pair, async_op=True); time.sleep(600)
dist.all_reduce(x)"""
    verdict = over_gloo(script, ranks=3, code=1, patience=3).verdict
    assert verdict.startswith("rank 2 on") and "never arrived where ranks 0-1" in verdict


def test_a_killed_rank_that_is_slow_to_die_is_named(over_gloo):
    script = """import ctypes
if rank == 1:
    me = os.getpid()
    if os.fork() == 0:  # a tracer keeps it from being reaped, as a CUDA context does
        os.closerange(3, 1024); ctypes.CDLL(None).ptrace(0x4206, me, 0, 0); os.kill(me, 9); time.sleep(3); os._exit(0)
    time.sleep(600)
dist.barrier()"""
    verdict = over_gloo(script, ranks=3, code=137).verdict
    assert verdict.startswith("rank 1 on") and "killed by SIGKILL" in verdict


def test_a_logging_thread_hides_no_hang_and_the_verdict_has_the_exception_that_was_never_printed(over_gloo):
    script = """def log():
    while True: print("alive"); time.sleep(0.1)
threading.Thread(target=log, daemon=True).start()
try:
    if rank == 1: raise ValueError("bad batch")
    dist.all_reduce(x)
finally:
    time.sleep(600)"""
    verdict = over_gloo(script, "--hang-timeout", 4, ranks=2, code=124).verdict
    assert "ValueError: bad batch" in verdict and "rank 0 waits in all_reduce; rank 1 on" in verdict


def test_silent_collectives_are_progress_and_so_is_output_once_the_group_is_gone(over_gloo):
    script = """for _ in range(30): dist.barrier(); time.sleep(0.2)
dist.destroy_process_group()
for _ in range(30): print(); time.sleep(0.2)"""
    over_gloo(script, "--hang-timeout", 3, ranks=2, code=0)


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_group_that_can_never_form_ends_the_job(desk, leaver):
    script = f"import os, torch.distributed as dist\nif os.environ['RANK'] == '{leaver}': exit()\ndist.init_process_group('gloo')"
    verdict = desk.run("run", "--nproc-per-node", 3, desk.write("t.py", script), code=1).verdict
    assert (
        verdict.startswith(f"rank {leaver} on") and "exited with code 0" in verdict and "init_process_group" in verdict
    )


def test_a_rank_may_leave_early_while_the_others_form_a_group_without_it(desk):
    script = """
        import os, time, torch.distributed as dist
        if (rank := int(os.environ["RANK"])) == 2: exit()
        time.sleep(3 * rank)
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.barrier()
    """
    desk.run("run", "--nproc-per-node", 3, desk.write("t.py", script))


def test_nccls_words_alone_end_no_job(over_gloo):
    over_gloo("print('Watchdog caught collective operation timeout', file=sys.stderr); time.sleep(1)", ranks=1, code=0)


LATE = "if rank == 2: time.sleep(600)\n"


@pytest.mark.sites
def test_an_nccl_timeout_names_the_rank_that_never_came_before_the_watchdog_aborts(over_nccl):
    job = over_nccl(LATE + "dist.all_reduce(x); x[0].item()", code=1, patience=3)
    assert job.verdict.startswith("rank 2 on") and "never arrived where ranks 0-1" in job.verdict
    assert "t.py:6 in <module>" in job.verdict and "terminate called" not in job.err


@pytest.mark.sites
def test_ranks_in_item_are_not_called_absent(over_nccl):
    script = "work = dist.all_reduce(x, async_op=True)\nwork.wait(datetime.timedelta(seconds=3)) if rank == 0 else work.wait()\nx[0].item()"
    verdict = over_nccl(LATE + script).verdict
    assert verdict.startswith("rank 2 on") and "never arrived where ranks 0-1" in verdict
    verdict = over_nccl(LATE + "dist.all_reduce(x); x[0].item()", "--hang-timeout", 20, code=124).verdict
    assert "ranks 0-1 wait in all_reduce; rank 2 on" in verdict


@pytest.mark.sites
def test_a_mismatch_under_nccl(over_nccl):
    verdict = over_nccl("dist.all_reduce(y := torch.ones(16 if rank == 2 else 8, device='cuda')); y[0].item()", patience=3).verdict  # fmt: skip
    assert (
        verdict.startswith("rank 2 on") and "on 16 float elements" in verdict and "t.py:6, where ranks 0-1" in verdict
    )


@pytest.mark.sites
@pytest.mark.parametrize(
    ("deed", "words", "cure"),
    [
        ("fail(700)", "illegal memory access", "CUDA_LAUNCH_BLOCKING=1"),
        ("os.write(2, b'Indexing.cu:12: Assertion `i < n` failed.\\n'); fail(710)", "Assertion `i < n` failed", "CUDA_LAUNCH_BLOCKING=1"),
        ("fail(214)", "uncorrectable ECC error", "in GPU 1 of"),
        ("fail(719)", "unspecified launch failure", "NVML finds no fault"),
        ("open(os.environ['FAKEGPU_DIR'] + '/lost-1', 'w'); fail(719)", "unspecified launch failure", "GPU 1 is lost"),
        ("ctypes.CDLL(None).fakegpu_fail_nccl(2, b'Error while creating shared memory segment /dev/shm/nccl-x')", "NCCL", "enlarge /dev/shm"),
    ],
)  # fmt: skip
def test_a_cuda_error_that_the_watchdog_meets_stands_in_the_verdict(over_nccl, deed, words, cure):
    script = f"""fail = ctypes.CDLL(None).fakegpu_fail
if rank == 1:
    torch.cuda._sleep(10**9); dist.all_reduce(x); {deed}; time.sleep(600)
dist.all_reduce(x); x[0].item(); time.sleep(600)"""
    verdict = over_nccl(script, ranks=2).verdict
    assert verdict.startswith("rank 1 on") and words in verdict and cure in verdict
