"""A week in a few minutes: a submitted job meets every kind of trouble, in a seeded order."""

import json
import random
import re

import psutil
import pytest
from harness import Batch, Cluster, installed, until

TRAIN = """
import hashlib, os, socket, time, torch, torch.distributed as dist
import settings
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
step, weights = torch.load("checkpoint.pt") if os.path.exists("checkpoint.pt") else (0, torch.zeros(8))
dist.barrier()
print(f"up {rank} {socket.gethostname()} {os.getpid()}")
while step < 300:
    dist.all_reduce(allowed := torch.tensor(int(open("allowed").read() or 0)), dist.ReduceOp.MIN)
    time.sleep(0.02)
    if step < allowed:
        step += 1
        inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * world + rank))
        dist.all_reduce(gradient := inputs.T @ (inputs @ weights - inputs.sum(1).sin()))
        weights -= settings.RATE * gradient
        if rank == 0 and step % 7 == 0:
            torch.save((step, weights), "draft.pt")
            os.replace("draft.pt", "checkpoint.pt")
            print("step", step)
print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(3))
def test_a_job_that_loses_ranks_nodes_and_links_and_is_edited_ends_with_the_weights_of_a_calm_run(desk, tmp_path_factory, seed):  # fmt: skip
    desk.write("train.py", TRAIN), desk.write("settings.py", "RATE = 0.001"), desk.write("allowed", "300")
    calm = set(re.findall(r"weights \w+", desk.run("run", "--nproc-per-node", 2, "train.py").out))
    (desk.folder / "checkpoint.pt").unlink()
    desk.write("allowed", "0")
    chance = random.Random(seed)
    troubles = chance.sample(["rank", "rank", "node", "node 0", "link", "requeue"], 6)
    with Cluster(
        tmp_path_factory.getbasetemp(), 7, ["slurmctld", "munged"], LAB_OVER=str(installed("newer"))
    ) as cluster:
        cluster.do("slurm")
        job = Batch.__new__(Batch)
        job.desk, job.login = desk, cluster["node1"]
        line = r"submit -o log --open-mode=append --exclude node1 --nnodes 2 --spares 1 --max-restarts 9 --progress step.(\d+)"
        job.id = desk.run(*line.split(), "train.py", on=job.login).out.strip()

        def ranks_of_attempt(number):
            def have_started():
                if job.fact("JobState") == "PENDING":
                    job.hurry()
                    until(lambda: job.fact("JobState") != "PENDING")
                assert job.fact("JobState") != "FAILED", job.log
                return sorted(re.findall(r"up (\d) (\w+) \d+", job.log)[2 * number :])[1:] and job.log

            return dict(re.findall(r"up (\d) (\w+) \d+", until(have_started, lambda: job.log, 240))[-2:])

        def on(host, mark):
            found = [each for each in desk.processes(mark) if cluster[host].holds(each) and "python" in each.name()]
            return max(found, key=psutil.Process.create_time)

        for number, trouble in enumerate(troubles):
            hosts = ranks_of_attempt(number)
            desk.write("settings.py", f"RATE = {number + 1}")
            desk.write("allowed", str(40 * (number + 1)))
            until(lambda: f"step {(40 * number + 20) // 7 * 7}\n" in job.log, lambda: job.log)  # noqa: B023
            other = chance.choice([host for host in hosts.values() if host != job.fact("BatchHost")])
            if trouble == "rank":
                on(hosts[chance.choice("01")], "boot.py").kill()
            elif trouble in ("node", "node 0"):
                on(hosts["0"] if trouble == "node 0" else other, "agent.remote").kill()
            elif trouble == "link":
                cluster[other].sh("ip link set eth0 down")
                until(lambda: f"lost {other}" in job.log or f"{other}: no answer" in job.log, lambda: job.log)  # noqa: B023
                cluster[other].sh("ip link set eth0 up")
            else:
                job.login.sh(f"scontrol requeue {job.id}")
        ranks_of_attempt(len(troubles))
        desk.write("allowed", "300")
        assert job.wait().fact("JobState") == "COMPLETED", job.log
        assert set(re.findall(r"weights \w+", job.log)) == calm and len(calm) == 1
        history = json.loads(desk.run("show", "train", "--json", on=job.login).out)
        assert len(history["attempts"]) > len(troubles) and history["requeues"] >= 1
