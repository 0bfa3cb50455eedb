"""A random process is killed, signalled, frozen or cut off at a random moment. `-m slow` runs 320 launches."""

import collections
import contextlib
import random
import signal
import sys
import time

import psutil
import pytest
from harness import MUSTER, Cluster, until
from programs import assert_no_two_attempts_overlap

JOB = """
import os, subprocess, time
subprocess.Popen(["sleep", "600"], start_new_session=True)
attempt, rank, size = (os.environ[name] for name in ("MASTER_PORT", "RANK", "WORLD_SIZE"))
for _ in range(50):
    with open("diary", "a") as file:
        file.write(f"{attempt} {rank} {os.getpid()}\\n")
    time.sleep(0.02)
open(f"done.{attempt}.{size}.{rank}", "w")
"""
HOSTS = ["--hosts", "node[2-3]"]
KEEP_CODE = ["sh", "-c", '"$@"; exit', "sh"]  # salloc exits with 0 when its command is killed
WAYS = {
    "local": [MUSTER, "run", "--nproc-per-node", 4],
    "ssh": [MUSTER, "run", *HOSTS, "--nproc-per-node", 2],
    "pdsh": [MUSTER, "run", "--backend", "pdsh", *HOSTS, "--nproc-per-node", 2],
    "mpi": [MUSTER, "run", "--backend", "mpi", *HOSTS, "--nproc-per-node", 2],
    "elastic": [MUSTER, "run", "--hosts", "node[1-3]", "--nnodes", "2:3", "--nproc-per-node", 2],
    "slurm": ["salloc", "-Q", "-N2", "-w", "node[2-3]", *KEEP_CODE, MUSTER, "run", "--nproc-per-node", 2],
}


def cause_havoc(desk, cluster, chance, job, lasting):
    """Returns what was done, and whether the command itself was hit. One that finds no victim tries again."""
    fault = chance.choice(["SIGKILL", "SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGSTOP", "cut"])
    pause = 45 if lasting else chance.uniform(0, 1)
    if fault == "cut":
        (host := cluster[chance.choice(["node2", "node3"])]).sh("ip link set eth0 down")
        time.sleep(pause)
        host.sh("ip link set eth0 up")
        return f"cut {host.name}", False
    while job.code is None:
        with contextlib.suppress(psutil.Error, IndexError):
            victims = [each for each in desk.processes() if each.pid != job.process.pid and each.name() != "salloc"]
            victim = chance.choice([each for each in victims if '"$@"; exit' not in each.cmdline()])
            argv = victim.cmdline()
            victim.send_signal(signal.Signals[fault])
            break
    else:
        return "nothing, since the job had ended", False
    if fault == "SIGSTOP":
        time.sleep(pause)
        with contextlib.suppress(psutil.Error):
            victim.resume()
        job.process.send_signal(signal.SIGCONT)  # nsenter stops when its child does
    return f"{fault} to {argv}", MUSTER in argv or "scripts/cluster" in " ".join(argv)


def launch(desk, cluster, way, seed, latest):
    chance = random.Random(seed)
    options = ["--grace", 1, "--join-timeout", 20, "--max-restarts", chance.choice([0, 0, 1])]
    job = desk.spawn(*way, *options, desk.write("j.py", JOB), on=cluster["node1"])
    time.sleep(chance.uniform(0.1, latest))
    what, hit_muster = cause_havoc(desk, cluster, chance, job, lasting=seed >= 18 and seed % 23 == 0)
    print(what)
    job.wait(timeout=100)
    # Python itself reports a SIGINT that comes before a process has its handlers.
    assert "muster/" not in job.err or ("SIGINT" in what and "KeyboardInterrupt" in job.err), (what, job)
    if job.code == 0:
        finished = collections.Counter(tuple(path.name.split(".")[1:3]) for path in desk.folder.glob("done.*"))
        assert any(count == int(size) >= 4 for (_, size), count in finished.items()), (what, job)
    elif not hit_muster:
        assert job.verdict and not job.verdict.startswith("job "), (what, job)
    if (desk.folder / "diary").exists():
        assert_no_two_attempts_overlap(desk)
    desk.assert_nothing_is_left(timeout=60)


@pytest.mark.parametrize(
    "seed", [seed if seed < 18 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(300)]
)
def test_every_launch_ends_with_a_true_code_and_a_cause_and_leaves_nothing(desk, slurm_cluster, seed):
    try:
        launch(desk, slurm_cluster, list(WAYS.values())[seed % len(WAYS)], seed, latest=1.6)
    finally:
        slurm_cluster["node1"].sh("squeue -ho %A | xargs -r scancel")


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.getbasetemp(), 3) as cluster:
        cluster.do("ray")
        yield cluster


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(301, 321))
def test_the_same_holds_on_ray_and_no_group_is_left(desk, ray_cluster, seed):
    launch(desk, ray_cluster, [MUSTER, "run", "--backend", "ray", "--nnodes", 2, "--nproc-per-node", 2], seed, latest=4)
    look = "import ray; ray.init('10.77.0.1:6379'); exit(any(g['state'] != 'REMOVED' for g in ray.util.placement_group_table().values()))"
    until(lambda: desk.spawn(sys.executable, "-c", look, on=ray_cluster["node1"]).wait().code == 0)
