"""Jobs whose command is typed on each node."""

import http.server
import socket
import sys
import threading

import pytest
from harness import until
from peers import ALL_REDUCE, PLACE, free_port


def start(desk, cluster, host, line, **settings):
    return desk.start(*line.split(), on=cluster and cluster[host], **settings)


def test_uneven_nodes_form_one_world_when_node_0_comes_last_and_calls_itself_localhost(desk, cluster):
    desk.write("sum.py", ALL_REDUCE)
    line = "torchrun --nnodes 2 --master-port 65535 --master-addr {} --node-rank {} --nproc-per-node {} sum.py"
    second = start(desk, cluster, "node1", line.format("node2", 1, 2)).wait_for("waiting for node 0")
    assert "10.77.0.2:65535" in second.err
    first = start(desk, cluster, "node2", line.format("localhost", 0, 1))
    reports = first.wait(0).reports + second.wait(0).reports
    assert [(each["host"], each["RANK"], each["LOCAL_RANK"], each["total"]) for each in reports] == [
        ("node2", "0", "0", 3),
        ("node1", "1", "0", 3),
        ("node1", "2", "1", 3),
    ]
    assert {each["MASTER_PORT"] for each in reports} == {"65535"}


@pytest.mark.parametrize(
    "command",
    [
        "torchrun --rdzv-backend c10d --rdzv-endpoint node3",
        "torchrun --rdzv-backend c10d --rdzv-endpoint 10.77.0.3:65535 --rdzv-id j",
        "run --rdzv-endpoint node3:29411",
    ],
)
def test_the_node_that_owns_the_endpoint_holds_rank_0(desk, cluster, command):
    desk.write("place.py", PLACE)
    jobs = [start(desk, cluster, f"node{n}", f"{command} --nnodes 3 place.py") for n in (1, 3, 2)]
    reports = {report["host"]: report for job in jobs for report in job.wait(0).reports}
    assert reports["node3"]["RANK"] == "0"
    assert {(each["MASTER_ADDR"], each["WORLD_SIZE"]) for each in reports.values()} == {("10.77.0.3", "3")}
    assert sorted(each["RANK"] for each in reports.values()) == ["0", "1", "2"]


def test_an_alias_that_resolves_only_later_still_finds_its_owner_despite_debians_loopback_line(desk, own_cluster):
    own_cluster.do("quirk", "all", "loopback", "docker0")
    desk.write("sum.py", ALL_REDUCE)
    line = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint head.svc sum.py"
    jobs = [start(desk, own_cluster, host, line) for host in ("node1", "node2")]
    for job, host in zip(jobs, ("node1", "node2"), strict=True):
        job.wait_for("head.svc: the name does not resolve")
        own_cluster[host].sh("echo 10.77.0.2 head.svc >> /etc/hosts")
    assert [(r["RANK"], r["total"]) for job in jobs for r in job.wait(0).reports] == [("1", 2), ("0", 2)]


def test_a_kubeflow_job_needs_its_variables_only(desk, cluster):
    desk.write("place.py", PLACE)
    pod = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_ADDR": "node2", "PET_MASTER_PORT": "23456"}
    jobs = [
        start(desk, cluster, host, "torchrun place.py", env=pod | {"PET_NODE_RANK": rank, "RANK": rank})
        for host, rank in (("node2", "0"), ("node3", "1"))
    ]
    found = [(r["RANK"], r["MASTER_ADDR"], r["MASTER_PORT"]) for job in jobs for r in job.wait(0).reports]
    assert found == [(rank, "node2", "23456") for rank in "0123"]


def test_deepspeed_without_ssh_starts_each_nodes_own_share(desk, cluster):
    desk.write("place.py", PLACE)
    desk.write("hosts", "node2 slots=1\nnode1 slots=3\n")
    line = "deepspeed -H hosts -e node1:1 --no_ssh --no_local_rank --node_rank {} place.py"
    jobs = [start(desk, cluster, "node2", line.format(0)), start(desk, cluster, "node1", line.format(1))]
    names = ("RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR", "MASTER_PORT")
    assert [" ".join(map(r.get, names)) for job in jobs for r in job.wait(0).reports] == [
        "0 0 0 10.77.0.2 29500",
        "1 0 0,2 10.77.0.2 29500",
        "2 1 0,2 10.77.0.2 29500",
    ]


def test_every_node_prints_the_root_cause_and_exits_with_its_code(desk, cluster):
    desk.write("job.py", "import os, sys, time\nos.environ['RANK'] == '2' and sys.exit(7)\ntime.sleep(600)\n")
    line = "run --nnodes 3 --master-addr node1 --node-rank {} job.py"
    for job in [start(desk, cluster, f"node{n + 1}", line.format(n)) for n in range(3)]:
        assert job.wait(7).verdict.startswith("rank 2 on node3 exited with code 7")


@pytest.mark.parametrize(
    ("nodes", "named"),
    [
        (["--nnodes 3 --node-rank 0", "--nnodes 3 --node-rank 1", "--nnodes 3 --node-rank 1"], "1 was given twice"),
        (["--nnodes 2 --node-rank 0", "--nnodes 2 --node-rank 0"], "node rank 0 was given twice"),
        (["--nnodes 2 --node-rank 0", "--nnodes 3 --node-rank 1"], "node1 says 2 and node2 says 3"),
    ],
)
def test_a_mistake_in_ranks_or_size_is_named_on_every_node(desk, cluster, nodes, named):
    desk.write("place.py", PLACE)
    line = "torchrun --master-addr node1 {} place.py"
    for job in [start(desk, cluster, f"node{n}", line.format(node)) for n, node in enumerate(nodes, 1)]:
        assert named in job.wait(2).verdict and not job.out


def test_a_node_that_forgot_nnodes_does_not_train_alone(desk, cluster):
    desk.write("place.py", PLACE)
    for meet in ("--rdzv-backend c10d --rdzv-endpoint node1", "--master-addr node1 --node-rank 1"):
        assert "--nnodes is 1" in start(desk, cluster, "node2", f"torchrun {meet} place.py").wait(2).verdict


def test_a_waiting_node_says_for_whom_and_names_a_loopback_endpoint(desk, cluster):
    desk.write("place.py", PLACE)
    waits = {
        "--rdzv-backend c10d --rdzv-endpoint localhost": "localhost is a loopback address",
        "--node-rank 1": "127.0.0.1 is a loopback address",
        "--master-addr node1 --master-port 29501": "waiting for node ranks 1-2 of 3 nodes",
    }
    jobs = [start(desk, cluster, "node1", f"torchrun --nnodes 3 {meet} place.py") for meet in waits]
    for job, said in zip(jobs, waits.values(), strict=True):
        job.wait_for(said).signal(2).wait(130)


def test_a_stranger_on_the_port_is_named_whether_it_talks_keeps_silent_or_is_another_job(desk):
    desk.write("place.py", PLACE)
    web, silent, aside, rival = (free_port() for _ in range(4))
    line = "torchrun --nnodes 2 --master-port {} --node-rank {} --rdzv-id {} place.py"
    start(desk, None, None, line.format(rival, 0, "theirs"))
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", web), http.server.BaseHTTPRequestHandler) as server,
        socket.create_server(("127.0.0.1", silent)),
        socket.create_server(("127.0.0.2", aside)),
    ):
        threading.Thread(target=server.serve_forever).start()
        try:
            cases = {
                (web, 0): "something else listens there",
                (silent, 1): "says nothing",
                (aside, 0): "another program has it",
                (rival, 1): "another muster job listens there",
            }
            jobs = [start(desk, None, None, line.format(*case, "ours")) for case in cases]
            for job, said in zip(jobs, cases.values(), strict=True):
                assert said in job.wait().verdict and job.code
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("command", "first"),
    [
        ("torchrun --rdzv-backend c10d", "--rdzv-conf is_host=1"),
        ("torchrun --rdzv-backend c10d", "--node-rank 0"),
        ("run", "--node-rank 0"),
    ],
)
def test_an_endpoint_that_forwards_one_port_is_enough(desk, own_cluster, command, first):
    forward = """
        import socket, threading
        def copy(source, sink):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        server = socket.create_server(("", 29400))
        while True:
            near, far = server.accept()[0], socket.socket()
            if far.connect_ex(("node1", 29400)):
                near.close()
                continue
            for pair in ((near, far), (far, near)):
                threading.Thread(target=copy, args=pair).start()
    """
    desk.spawn(sys.executable, desk.write("forward.py", forward), on=own_cluster["node3"], cwd=desk.folder)
    line = f"{command} --nnodes 2 --rdzv-endpoint node3:29400 {{}} {desk.write('sum.py', ALL_REDUCE)}"
    second = start(desk, own_cluster, "node2", line.format("")).wait_for("give that node --node-rank 0")
    jobs = [start(desk, own_cluster, "node1", line.format(first)), second]
    assert [(r["RANK"], r["total"]) for job in jobs for r in job.wait(0).reports] == [("0", 2), ("1", 2)]


@pytest.mark.parametrize(("given", "expected"), [("", "012"), ("000", "012"), ("021", "021")])
def test_under_c10d_the_order_goes_by_name_or_by_distinct_node_ranks_and_not_by_arrival(desk, cluster, given, expected):
    line = f"torchrun --nnodes 3 --rdzv-backend c10d --rdzv-endpoint node1 {{}} {desk.write('place.py', PLACE)}"
    jobs = {}
    for n in (1, 3, 2):
        jobs[n] = start(desk, cluster, f"node{n}", line.format(f"--node-rank {given[n - 1]}" if given else ""))
        if n == 3:
            until(lambda: "ESTAB" in cluster["node3"].sh("ss -Htn dport = :29400"))
    assert "".join(jobs[n].wait(0).reports[0]["RANK"] for n in (1, 2, 3)) == expected
