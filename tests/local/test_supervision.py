"""Failures, signals, and what is left afterwards."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from harness import MUSTER, until
from programs import COUNT_SIGNALS, DAEMON, SLEEP

# Rank 1 fails once the others are up and computing.
FAIL = """
import os, sys, time
open(f"up{os.environ['RANK']}", "w")
if os.environ["RANK"] == "1":
    while len([name for name in os.listdir() if name.startswith("up")]) < 3:
        time.sleep(0.01)
    exec(sys.argv[1])
while True:
    pass
"""


def fork_server(desk):
    return min(desk.processes("boot.py"), key=lambda process: len(process.parents()))


@pytest.mark.parametrize(
    ("deed", "code", "words"),
    [
        ("raise ValueError('bad shard')", 1, "ValueError: bad shard"),
        ("sys.exit(7)", 7, "exited with code 7"),
        ("sys.exit('no data')", 1, "no data"),
        ("print('disk on fire', file=sys.stderr); os._exit(9)", 9, "disk on fire"),
        ("sys.excepthook = lambda *_: sys.exit(42); 1/0", 42, "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", 137, "killed by SIGKILL"),
        ("import threading; threading.Thread(target=time.sleep, args=[600]).start(); 1/0", 1, "ZeroDivisionError"),
    ],
)
def test_the_first_failure_ends_the_job_and_is_the_last_word(desk, deed, code, words):
    grace = 1 if "Thread" in deed else 500
    job = desk.run("run", "--nproc-per-node", 3, "--grace", grace, desk.write("f.py", FAIL), deed, code=code)
    assert job.verdict.startswith(f"rank 1 on {os.uname().nodename} ") and words in job.verdict


def test_the_rank_that_raised_is_blamed_and_not_the_peers_that_it_took_down(desk):
    script = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    try:
        if dist.get_rank() == 2:
            raise ValueError("bad shard")
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()
        time.sleep(0.1 * (os.environ["RANK"] == "2"))  # so that the peers fail first
    """
    job = desk.run("run", "--nproc-per-node", 4, desk.write("f.py", script), code=1)
    assert job.verdict.startswith("rank 2 on") and "ValueError: bad shard" in job.verdict
    assert "Connection" not in job.verdict and "muster/node" not in job.err


def test_the_rank_that_raised_still_runs_its_exit_handlers(desk):
    script = "import atexit, time\natexit.register(lambda: (time.sleep(0.5), print('flushed')))\n1/0"
    assert desk.run("run", desk.write("f.py", script), code=1).out == "flushed\n"


def test_a_rank_that_ignores_term_is_killed_after_the_grace(desk):
    script = desk.write("f.py", "import signal; signal.signal(15, signal.SIG_IGN)" + FAIL)
    job = desk.run("run", "--nproc-per-node", 3, "--grace", 0.3, script, "sys.exit(3)", code=3)
    assert "after the grace of 0.3 s" in job.err and "rank 1" in job.verdict


def test_a_daemonised_grandchild_does_not_outlive_a_job_that_succeeds(desk):
    desk.run("run", "--nproc-per-node", 2, "--grace", 500, desk.write("d.py", DAEMON), 0)
    assert not desk.processes()


@pytest.mark.parametrize("victim", ["muster", "fork server"])
def test_nothing_survives_sigkill(desk, victim):
    job = desk.start("run", "--nproc-per-node", 2, desk.write("d.py", DAEMON), 600).wait_for("up", 2)
    assert len(desk.processes()) == 6
    (job.muster() if victim == "muster" else fork_server(desk)).kill()
    job.wait(-9 if victim == "muster" else 1)
    desk.assert_nothing_is_left()
    assert victim == "muster" or "fork server was killed" in job.verdict


def test_other_jobs_and_earlier_children_are_left_alone(desk):
    other = desk.start("run", desk.write("s.py", SLEEP)).wait_for("up")
    before = set(desk.processes())
    job = desk.spawn("sh", "-c", "setsid sleep 600 & exec muster run s.py").wait_for("up")
    (sleeper,) = desk.processes("sleep 600")
    next(each for each in job.muster().children() if each != sleeper).kill()
    job.wait(1)
    assert set(desk.processes()) == before | {sleeper} and other.code is None
    sleeper.kill()


@pytest.mark.parametrize("end", ["success", "sigkill"])
def test_deepspeeds_shared_memory_files_are_removed(desk, end):
    script = """
    import os, sys, time
    print(name := "/dev/shm/deepspeed_allreduce_buffer_%d_{MASTER_ADDR}_{MASTER_PORT}_{RANK}".format(**os.environ) % os.getuid())
    open(name, "w"); print("up", file=sys.stderr); time.sleep(float(sys.argv[1]))
    """
    job = desk.start("run", "--nproc-per-node", 2, desk.write("s.py", script), 0 if end == "success" else 600)
    job.wait_for("up", 2).wait_for("/dev/shm", 2)
    job.wait(0) if end == "success" else job.signal(signal.SIGKILL)
    until(lambda: not any(map(os.path.exists, job.lines)), "their removal", 20)


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_stop_signal_reaches_each_rank_once_and_muster_outlasts_the_checkpoints(desk, name, code):
    job = desk.start("run", "--nproc-per-node", 2, "--max-restarts", 3, desk.write("c.py", COUNT_SIGNALS))
    job.wait_for("up", 2)
    os.killpg(job.process.pid, signal.Signals[name])  # as a terminal does
    assert job.wait(code).lines == [f"got {name} 0", f"got {name} 1", "saved 0", "saved 1", "up 0", "up 1"]
    assert job.verdict == f"stopped by {name}."


def test_a_signal_sent_to_every_process_is_not_repeated(desk):
    job = desk.start("run", "--nproc-per-node", 2, desk.write("c.py", COUNT_SIGNALS)).wait_for("up", 2)
    for process in sorted(desk.processes(), key=lambda each: -each.pid):
        process.terminate()
    assert job.wait(143).out.count("got SIGTERM") == 2


def test_the_child_of_a_shell_wrapper_gets_term_once_and_time_to_save(desk):
    desk.write("c.py", COUNT_SIGNALS)
    job = desk.start("run", "--no-python", "./" + desk.write("w.sh", "#!/bin/sh\npython -u c.py\necho never"))
    assert job.wait_for("up").signal(signal.SIGTERM).wait(143).lines == ["got SIGTERM 0", "saved 0", "up 0"]


def test_a_second_ctrl_c_kills(desk):
    script = desk.write("s.py", "import signal; signal.signal(2, signal.SIG_IGN)" + SLEEP)
    job = desk.start("run", "--grace", 500, script).wait_for("up").signal(signal.SIGINT)
    job.wait_for("Ctrl-C again").signal(signal.SIGINT).wait(130)


def test_usr1_and_usr2_are_passed_on_and_the_job_continues(desk):
    job = desk.start("run", "--nproc-per-node", 2, desk.write("c.py", COUNT_SIGNALS), "SIGUSR2").wait_for("up", 2)
    job.signal(signal.SIGUSR1).wait_for("got SIGUSR1", 2).signal(signal.SIGUSR2).wait(0)
    assert job.out.count("got SIGUSR1") == job.out.count("got SIGUSR2") == 2


def test_under_nohup_hup_stays_ignored(desk):
    job = desk.spawn("nohup", MUSTER, "run", desk.write("c.py", COUNT_SIGNALS), "SIGUSR1").wait_for("up")
    for process in desk.processes():
        process.send_signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1).wait(0)


def test_ctrl_z_suspends_the_ranks_too(desk):
    job = desk.start("run", desk.write("s.py", SLEEP)).wait_for("up")
    (rank,) = fork_server(desk).children()
    job.signal(signal.SIGTSTP)
    until(lambda: rank.status() == job.muster().status() == psutil.STATUS_STOPPED)
    job.signal(signal.SIGCONT)
    until(lambda: rank.status() == psutil.STATUS_SLEEPING)


def test_a_job_on_one_host_listens_on_loopback_only(desk):
    script = "import time, torch.distributed as d; d.init_process_group('gloo'); print('up'); time.sleep(600)"
    job = desk.start("run", "--nproc-per-node", 2, desk.write("s.py", script), env={"GLOO_SOCKET_IFNAME": "lo"})
    job.wait_for("up", 2)
    listening = [each for process in desk.processes() for each in process.net_connections() if each.status == "LISTEN"]
    assert len(listening) >= 2 and {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_head_ends_the_job_quietly(desk):
    script = desk.write("y.py", "while True: print('y')")
    job = desk.start("run", "--quiet", "--nproc-per-node", 2, script, stdout=subprocess.PIPE)
    assert job.process.stdout.readline() == b"y\n"
    job.process.stdout.close()
    assert job.wait(141).err == ""


def test_a_stalled_reader_blocks_the_ranks_costs_no_memory_and_cannot_keep_muster_alive(desk):
    script = "import sys\nfor count in range(1000):\n    print('x' * 1_000_000); open('count', 'w').write(str(count))"
    job = desk.start("run", "--grace", 0, desk.write("y.py", script), stdout=subprocess.PIPE)
    until(lambda: (desk.folder / "count").exists())
    (rank,) = fork_server(desk).children()
    until(lambda: "pipe_write" in open(f"/proc/{rank.pid}/wchan").read() and not job.muster().cpu_percent(0.3))
    assert int((desk.folder / "count").read_text()) < 20 and job.muster().memory_info().rss < 100 << 20
    job.signal(signal.SIGTERM).wait(143)
    job.process.stdout.close()


def test_python_and_muster_agree_on_the_exit_code_of_ctrl_c_in_a_rank(desk):
    script = desk.write("k.py", "raise KeyboardInterrupt")
    assert desk.spawn(sys.executable, script).wait().code == -2
    desk.run("run", script, code=130)


def test_a_transport_that_never_connects_ends_when_the_driver_is_killed(desk):
    desk.write("bin/ssh", "#!/bin/sh\nexec sleep 600")
    job = desk.start(
        "run", "--hosts", "a,b", desk.write("t.py", ""), env={"PATH": f"{desk.folder}/bin:{desk.env['PATH']}"}
    )
    until(lambda: len(desk.processes("sleep 600")) == 2 and desk.processes("watchdog"))
    job.signal(9).wait()
    desk.assert_nothing_is_left()
