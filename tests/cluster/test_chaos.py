"""A random process is killed, signalled, frozen or cut off at a random moment. `-m slow` runs 320 launches."""

import contextlib
import random
import signal
import sys
import time

import psutil
import pytest
from harness import MUSTER, Cluster, until

JOB = """
import os, subprocess, time
subprocess.Popen(["sleep", "600"], start_new_session=True)
time.sleep(1)
open("done" + os.environ["RANK"], "w")
"""
HOSTS = ["--hosts", "node[2-3]"]
KEEP_CODE = ["sh", "-c", '"$@"; exit', "sh"]  # salloc exits with 0 when its command is killed
WAYS = {
    "local": [MUSTER, "run", "--nproc-per-node", 4],
    "ssh": [MUSTER, "run", *HOSTS, "--nproc-per-node", 2],
    "pdsh": [MUSTER, "run", "--backend", "pdsh", *HOSTS, "--nproc-per-node", 2],
    "mpi": [MUSTER, "run", "--backend", "mpi", *HOSTS, "--nproc-per-node", 2],
    "slurm": ["salloc", "-Q", "-N2", "-w", "node[2-3]", *KEEP_CODE, MUSTER, "run", "--nproc-per-node", 2],
}


def cause_havoc(desk, cluster, chance, job, lasting):
    """Returns what was done, and whether muster itself was hit."""
    fault = chance.choice(["SIGKILL", "SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGSTOP", "cut"])
    victims = [each for each in desk.processes() if each.pid != job.process.pid]
    with contextlib.suppress(psutil.Error):
        victims = [each for each in victims if each.name() != "salloc" and '"$@"; exit' not in each.cmdline()]
    pause = 45 if lasting else chance.uniform(0, 1)
    if fault == "cut":
        (host := cluster[chance.choice(["node2", "node3"])]).sh("ip link set eth0 down")
        time.sleep(pause)
        host.sh("ip link set eth0 up")
        return f"cut {host.name}", False
    with contextlib.suppress(psutil.Error, IndexError):
        words = (victim := chance.choice(victims)).cmdline()
        victim.send_signal(signal.Signals[fault])
        if fault == "SIGSTOP":
            time.sleep(pause)
            victim.resume()
            job.process.send_signal(signal.SIGCONT)  # nsenter stops when its child does
        return f"{fault} to {words}", MUSTER in words or "scripts/cluster" in " ".join(words)
    return "nothing", True


def launch(desk, cluster, way, seed, latest):
    chance = random.Random(seed)
    options = ["--grace", 1, "--join-timeout", 20, "--max-restarts", chance.choice([0, 0, 1])]
    job = desk.spawn(*way, *options, desk.write("j.py", JOB), on=cluster["node1"])
    time.sleep(chance.uniform(0.1, latest))
    what, hit_muster = cause_havoc(desk, cluster, chance, job, lasting=seed >= 15 and seed % 23 == 0)
    print(what)
    job.wait(timeout=100)
    finished = len(list(desk.folder.glob("done*")))
    assert "muster/" not in job.err.replace("muster/forkserver", "") or hit_muster, (what, job)
    assert job.code != 0 or finished == 4, (what, job)
    assert job.code == 0 or hit_muster or (job.verdict and not job.verdict.startswith("job ")), (what, job)
    desk.assert_nothing_is_left(timeout=60)


@pytest.mark.parametrize(
    "seed", [seed if seed < 15 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(300)]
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
