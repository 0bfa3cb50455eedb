"""Jobs whose size changes."""

import signal

from harness import until
from peers import PLACE
from programs import DIARY, assert_no_two_attempts_overlap

TRAIN = """
    import json, os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    print(f"world of {int(total)}, restart {os.environ['TORCHELASTIC_RESTART_COUNT']}")
    while True:
        dist.all_reduce(done := torch.tensor(int(os.path.exists("done"))))
        if done:
            break
        time.sleep(0.05)
    dist.destroy_process_group()
"""


def test_a_job_grows_when_a_node_comes_and_goes_on_when_one_is_killed_or_cut_off(desk, own_cluster):
    desk.write("train.py", TRAIN)
    line = "torchrun --nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint node1 --rdzv-conf last_call_timeout=0 train.py"
    first = desk.start(*line.split(), on=own_cluster["node1"]).wait_for("world of 1")
    second = desk.start(*line.split(), on=own_cluster["node2"]).wait_for("world of 2")
    first.wait_for("world of 2")
    third = desk.start(*line.split(), on=own_cluster["node3"]).wait_for("world of 3")
    first.wait_for("world of 3")
    third.signal(signal.SIGKILL)
    first.wait_for("world of 2", count=2)
    own_cluster["node2"].sh("ip link set eth0 down")
    first.wait_for("world of 1", count=2)
    desk.write("done", "")
    assert first.wait(0).out.splitlines() == [f"world of {size}, restart 0" for size in (1, 2, 3, 2, 1)]
    assert "lost node3" in first.err and "lost node2" in first.err
    assert "lost node 0" in second.wait(1).verdict


def test_over_ssh_an_elastic_job_goes_on_without_a_host_that_dies(desk, cluster):
    desk.write("place.py", PLACE)
    job = desk.start(*["run", "--hosts", "node[1-3]", "--nnodes", "2:3", "place.py", "done"], on=cluster["node1"])
    job.wait_for('"WORLD_SIZE": "3"', count=3)
    (agent,) = (each for each in desk.processes("agent.remote") if cluster["node2"].holds(each))
    agent.kill()
    job.wait_for('"WORLD_SIZE": "2"', count=2)
    desk.write("done", "")
    assert [r["host"] for r in job.wait(0).reports if r["WORLD_SIZE"] == "2"][-2:] == ["node1", "node3"]


def test_over_ssh_an_elastic_job_starts_without_a_host_that_dies_while_it_prepares(desk, cluster):
    desk.write("place.py", PLACE)
    desk.write(
        "slow.py",
        "import os, time\ndef build():\n    open(os.uname()[1], 'w')\n    while not os.path.exists('go'): time.sleep(0.05)",
    )
    desk.write("muster.toml", '[[extension]]\nname = "slow"\ncallable = "slow:build"')
    job = desk.start(*["run", "--hosts", "node[1-3]", "--nnodes", "2:3", "place.py"], on=cluster["node1"])
    until(lambda: len(list(desk.folder.glob("node?"))) == 3, "the builds to begin")
    (agent,) = (each for each in desk.processes(".remote") if cluster["node3"].holds(each))
    agent.kill()
    job.wait_for("node3")
    desk.write("go", "")
    assert [(report["host"], report["WORLD_SIZE"]) for report in job.wait(0).reports] == [
        ("node1", "2"),
        ("node2", "2"),
    ]


def test_a_node_that_is_cut_off_has_killed_its_ranks_before_the_others_go_on(desk, own_cluster):
    desk.write("slow", "1")
    line = [
        "run",
        "--nnodes",
        "1:2",
        "--master-addr",
        "node1",
        desk.write("diary.py", DIARY.replace("range(100", "range(9999")),
    ]
    first, second = (
        desk.start(*line[:-1], "--node-rank", at, line[-1], on=own_cluster[f"node{at + 1}"]) for at in range(2)
    )
    second.wait_for("world of 2")
    own_cluster["node2"].sh("ip link set eth0 down")
    first.wait_for("world of 1")
    assert "lost node 0" in second.wait(1).verdict
    desk.write("done", "")
    first.wait(0)
    assert_no_two_attempts_overlap(desk)
