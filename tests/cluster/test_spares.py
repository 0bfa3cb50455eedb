"""Spares, and the loss of node 0, on real hosts."""

import json
import os
import pty
import signal

import pytest
from harness import Batch, until

PLACE = """
import json, os, socket, time
seen = {name: os.environ[name] for name in ("RANK", "GROUP_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT")}
print(json.dumps(seen | {"host": socket.gethostname()}))
while not os.path.exists("done"):
    time.sleep(0.05)
"""
SUM = """
import os, socket, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print(f"rank {dist.get_rank()} of {int(total)} on {socket.gethostname()}, restart {os.environ['TORCHELASTIC_RESTART_COUNT']}")
while not (done := torch.tensor(int(os.path.exists("done"))), dist.all_reduce(done), time.sleep(0.05))[0]:
    pass
dist.destroy_process_group()
"""


def kill_agent(desk, host):
    (agent,) = (each for each in desk.processes(".remote") if host.holds(each) and "python" in each.name())
    agent.kill()


def places(job):
    return sorted((report["RANK"], report["host"]) for report in job.reports)


@pytest.mark.parametrize("backend", ["ssh", "pdsh"])
@pytest.mark.parametrize("lost", [1, 2])
def test_a_spare_takes_the_ranks_of_a_node_that_dies_and_node_0_is_no_exception(desk, cluster, backend, lost):
    script = desk.write("s.py", SUM if backend == "ssh" else PLACE)
    job = desk.start("run", "--backend", backend, "--hosts", "node[1-3]", "--spares", 1, script, on=cluster["node3"])
    until(lambda: len(job.lines) == 2, job.__repr__)
    kill_agent(desk, cluster[f"node{lost}"])
    until(lambda: len(job.lines) == 4, job.__repr__)
    desk.write("done", "")
    assert job.wait(0).verdict.endswith(f"--exclude=node{lost}")
    expected = sorted([("0", "node1"), ("1", "node2"), (str(lost - 1), "node3"), (str(2 - lost), f"node{3 - lost}")])
    if backend == "ssh":
        assert job.lines == [f"rank {rank} of 2 on {host}, restart 0" for rank, host in expected]
    else:
        assert places(job) == expected
    attempts = json.loads(desk.run("show", "--json", on=cluster["node3"]).out)["attempts"]
    assert [attempt["number"] for attempt in attempts] == [0, 1]


def test_a_node_that_fails_its_check_is_replaced_even_if_it_is_node_0(desk, cluster):
    check = '[ "$(hostname)" != node1 ] || { echo "Xid 79"; exit 3; }'
    desk.write("done", "")
    options = ["--hosts", "node[1-3]", "--health-check", check, desk.write("s.py", SUM)]
    job = desk.run("run", "--spares", 1, *options, on=cluster["node1"])
    assert job.lines == ["rank 0 of 2 on node3, restart 0", "rank 1 of 2 on node2, restart 0"]
    assert "Xid 79" in job.err and job.verdict.endswith("--exclude=node1")
    job = desk.run("run", *options[:-1], desk.write("p.py", PLACE), on=cluster["node1"], code=1)
    assert job.verdict.startswith("node1: the health check exited with code 3:\n  Xid 79") and not job.out
    job = desk.run("run", "--spares", 1, "--hosts", "node[1-3]", "--health-check", "nvidia-smj", "p.py", on=cluster["node1"], code=1)  # fmt: skip
    assert "the check itself" in job.verdict and "--exclude" not in job.err


@pytest.mark.parametrize("way", ["--master-addr node1 --node-rank {}", "--rdzv-endpoint node1"])
def test_in_a_joined_job_a_spare_stands_in_or_ends_with_0(desk, cluster, way):
    def start(node, host):
        options = f"--nnodes 2 --spares 2 {way.format(node)}".split()
        return desk.start("run", *options, desk.write("s.py", PLACE), on=cluster[host])

    first, second = start(0, "node1"), start(1, "node2")
    second.wait_for("RANK")
    third = start(2, "node3").wait_for("standing by")
    second.signal(signal.SIGKILL)
    third.wait_for('"RANK": "1"')
    unused = start(3, "node3").wait_for("standing by")
    desk.write("done", "")
    assert [places(job.wait(0)) for job in (first, third, unused)] == [[("0", "node1")] * 2, [("1", "node3")], []]


@pytest.mark.slow
@pytest.mark.parametrize("lost", [2, 3])
def test_an_elastic_job_outlives_any_node_that_is_cut_off(desk, own_cluster, lost):
    options = ["--nnodes", "1:2", "--hosts", "node2,node3", desk.write("s.py", SUM)]
    job = desk.start("run", *options, on=own_cluster["node1"]).wait_for("of 2", 2)
    own_cluster[f"node{lost}"].sh("ip link set eth0 down")
    job.wait_for(f"rank 0 of 1 on node{5 - lost}, restart 0")
    assert sum(own_cluster[f"node{lost}"].holds(each) for each in desk.processes("boot.py")) <= 1, "only a fork server"
    desk.write("done", "")
    assert job.wait(0).verdict.endswith(f"--exclude=node{lost}")


def test_a_rank_on_another_host_is_seen_signalled_and_debugged(desk, cluster):
    script = """
        import os, signal, time
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
        print("up")
        while not got: time.sleep(0.05)
        if (rank := int(os.environ["RANK"])) == 2: breakpoint()
        print("signals", len(got))
    """
    ours, theirs = pty.openpty()
    login = cluster["node1"]
    job = desk.start("run", "--hosts", "node[1-3]", desk.write("s.py", script), on=login, stdin=theirs).wait_for(
        "up", 3
    )
    sample = json.loads(desk.run("top", "--json", on=login).out)
    assert [row["host"] for row in sample["ranks"]] == ["node1", "node2", "node3"] and sample["slow"] == []
    desk.run("signal", "USR1", on=login)
    job.wait_for("(Pdb)")
    os.write(ours, b"p rank * 111\nc\n")
    assert "222" in job.wait(0).out and job.out.count("signals 1") == 3
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize("line", ["muster run", "srun --no-kill muster run --nnodes 2"])
def test_in_an_allocation_the_last_node_stands_by(desk, slurm_cluster, line):
    job = Batch(desk, slurm_cluster["node1"], "-N3", f"{line} --spares 1 {desk.write('s.py', PLACE)}").wait_for(
        "RANK", 2
    )
    mark = "muster run" if line.startswith("srun") else ".remote"
    (agent,) = (each for each in desk.processes(mark) if slurm_cluster["node2"].holds(each))
    agent.kill()
    job.wait_for("RANK", 4)
    desk.write("done", "")
    assert places(job.wait()) == [("0", "node1"), ("0", "node1"), ("1", "node2"), ("1", "node3")]
    assert "--exclude=node2" in job.log and (line.startswith("srun") or job.fact("JobState") == "COMPLETED")


@pytest.mark.parametrize("options", ["--spares 1", "--hosts a,b --spares 2", "--hosts a,b --nnodes 2 --spares 1"])
def test_a_job_with_too_few_nodes_for_its_spares_is_refused(desk, options):
    assert "--spares" in desk.run("run", "--dry-run", *options.split(), desk.write("s.py", ""), code=2).verdict


@pytest.mark.parametrize(
    "command",
    [
        "torchrun --nnodes 2",
        "deepspeed",
        "deepspeed --num_nodes 2",
        "accelerate launch --multi_gpu",
        "accelerate launch --multi_gpu --num_machines 2",
    ],
)
def test_no_launchers_count_of_nodes_has_the_spares_in_it(desk, command):
    options = ["--hosts", "a:2,b:2,c:2", "--spares", 1, "--dry-run"]
    plan = desk.run(*command.split(), *options, desk.write("s.py", "")).out
    assert "b: ranks 2-3" in plan and "c: a spare" in plan


def test_doctor_checks_the_spares_too(desk, cluster):
    desk.write("muster.toml", "spares = 1\nnnodes = 2")
    job = desk.start("doctor", "--hosts", "node[1-3]", "--only", "python", "--json", on=cluster["node1"]).wait(0)
    assert "node3" in job.out
