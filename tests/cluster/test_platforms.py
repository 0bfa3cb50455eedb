"""Platforms that start one process on each node. None of them can run here, so their variables are faked."""

import pytest
import yaml
from harness import MUSTER, ROOT, until
from programs import ALL_REDUCE, REPORT, SLEEP, brief

# {n} is the node's place; node3 is the first.
PLATFORMS = [
    "PET_NNODES=2 PET_NODE_RANK={n} PET_MASTER_ADDR=node3 PET_MASTER_PORT=29500 muster run",
    "PET_NNODES=2 PET_RDZV_ENDPOINT=node3:29400 muster run",
    "WORLD_SIZE=2 RANK={n} MASTER_ADDR=node3 MASTER_PORT=23456 muster run",
    "WORLD_SIZE=2 NODE_RANK={n} MASTER_ADDR=node3 muster run",
    "SKYPILOT_NUM_NODES=2 SKYPILOT_NODE_RANK={n} SKYPILOT_NODE_IPS='10.77.0.3\n10.77.0.2' muster run",
    """SM_HOSTS='["node3","node2"]' SM_CURRENT_HOST=$(hostname) muster run""",
    "FLUX_JOB_NNODES=2 FLUX_JOB_SIZE=2 FLUX_TASK_RANK={n} FLUX_TASK_LOCAL_ID=0 muster run --master-addr node3",
    "AZUREML_RUN_ID=r WORLD_SIZE=2 RANK={n} NODE_RANK={n} LOCAL_RANK=0 MASTER_ADDR=node3 muster run",
    "SKYPILOT_NUM_NODES=2 SKYPILOT_NODE_RANK={n} SKYPILOT_NODE_IPS=10.77.0.3 muster deepspeed",
]


@pytest.mark.parametrize("line", PLATFORMS)
def test_the_nodes_of_a_platform_are_one_job_with_a_rank_for_each_gpu(desk, cluster, line):
    desk.write("r.py", brief(REPORT))
    jobs = [
        desk.spawn("sh", "-c", f"{line.format(n=n)} r.py", on=cluster[host], env={"CUDA_VISIBLE_DEVICES": "0,1"})
        for n, host in enumerate(["node3", "node2"])
    ]
    found = [(r["host"], r["RANK"], r["WORLD_SIZE"]) for job in jobs for r in job.wait(0).reports]
    assert found == [("node3", "0", "4"), ("node3", "1", "4"), ("node2", "2", "4"), ("node2", "3", "4")]


def as_pod(*command):
    """As pid 1, with a /dev/termination-log that is the file `termination-log` here."""
    script = "mount -t tmpfs pod /mnt && cp -a /dev/null /dev/urandom /dev/fd /mnt && mkdir /mnt/shm"
    script += ' && ln -s "$PWD/termination-log" /mnt && mount --move /mnt /dev && exec "$@"'
    return "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script, "pod", *command


def test_the_shipped_indexed_job_trains_once_its_name_resolves(desk, own_cluster):
    service, job = yaml.safe_load_all((ROOT / "configs/indexed-job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    assert service["spec"]["clusterIP"] == "None" and pod["subdomain"] == service["metadata"]["name"]
    assert job["spec"]["completionMode"] == "Indexed" and job["spec"]["completions"] == job["spec"]["parallelism"] == 2
    desk.write("train.py", brief(ALL_REDUCE))
    command, first = pod["containers"][0]["command"], f"{job['metadata']['name']}-0.{pod['subdomain']}"
    pods = {
        host: desk.spawn(*as_pod(*command), on=own_cluster[host], env={"JOB_COMPLETION_INDEX": index})
        for host, index in (("node2", "0"), ("node1", "1"))
    }
    pods["node1"].wait_for("does not resolve")
    for host in pods:
        own_cluster[host].sh(f"echo 10.77.0.2 {first} >> /etc/hosts")
    assert [(r["RANK"], r["sum"]) for pod in pods.values() for r in pod.wait(0).reports] == [("0", 3), ("1", 3)]


def test_a_pod_leaves_the_cause_in_its_termination_log(desk, cluster):
    desk.write("termination-log", "")
    desk.write("f.py", "raise ValueError('x' * 9000 + ' bad shard')")
    desk.spawn(*as_pod(MUSTER, "run", "f.py"), on=cluster["node1"]).wait(1)
    log = (desk.folder / "termination-log").read_text()
    assert log.startswith("rank 0 on node1") and len(log) <= 4096


def test_as_pid_1_muster_reaps_strangers_and_still_obeys_term(desk, cluster):
    job = desk.spawn(*as_pod(MUSTER, "run", desk.write("s.py", SLEEP)), on=cluster["node1"]).wait_for("up")
    init = job.muster()
    desk.spawn("nsenter", "--pid", "--target", init.pid, "sh", "-c", "sleep 1 &").wait(0)
    (stranger,) = until(lambda: [child for child in init.children() if child.name() == "sleep"])
    until(lambda: not stranger.is_running(), "the orphan to be reaped", timeout=10)
    job.signal(15).wait(143)
