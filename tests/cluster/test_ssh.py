"""Jobs over real sshd and pdsh."""

import signal
import sys

import pytest
from harness import BIN
from programs import ALL_REDUCE, COUNT_SIGNALS, DAEMON, REPORT, SLEEP

both = pytest.mark.parametrize("backend", ["ssh", "pdsh"])


def places(job):
    return [(report["host"], int(report["LOCAL_RANK"])) for report in job.reports]


@both
def test_uneven_hosts_train_in_file_order_from_a_machine_that_is_not_among_them(desk, cluster, backend):
    hostfile = desk.write("hosts", "root@node3 slots=2\nnode2\n")
    job = desk.run(
        "run", "--backend", backend, "--hostfile", hostfile, desk.write("a.py", ALL_REDUCE), on=cluster["node1"]
    )
    assert places(job) == [("node3", 0), ("node3", 1), ("node2", 0)]
    assert {(report["sum"], report["MASTER_ADDR"]) for report in job.reports} == {(6, "10.77.0.3")}
    assert [report["CROSS_RANK"] + report["LOCAL_SIZE"] for report in job.reports] == ["02", "02", "11"]


@both
def test_the_environment_travels_as_data_and_never_on_a_command_line(desk, cluster, backend):
    odd = "a 'b' $(id) %h\nc-hush"
    env = {"NCCL_DEBUG": odd, "HF_TOKEN": "hush", "OWN": "mine", "LEFT": "here", "CUDA_VISIBLE_DEVICES": "5,3"}
    env["PATH"] = f"/first:{desk.env['PATH']}"
    script = desk.write("r.py", REPORT + SLEEP)
    options = ["--backend", backend, "--hosts", "node1,node2", "--env", "OWN", "--env", f"SET={odd}"]
    job = desk.start("run", *options, script, on=cluster["node1"], env=env).wait_for("up ", 3)
    here, _, there = job.reports
    assert (there["NCCL_DEBUG"], there["SET"], there["HF_TOKEN"], there["OWN"]) == (odd, odd, "hush", "mine")
    assert "LEFT" not in there and "CUDA_VISIBLE_DEVICES" not in there and here["CUDA_VISIBLE_DEVICES"] == "5,3"
    assert there["cwd"] == str(desk.folder) and there["PATH"].startswith(f"{BIN}:/first:")
    assert desk.processes("hush") == desk.processes("--env SET=")  # only what the user typed


def test_an_alias_a_banner_and_a_given_port_work(desk, own_cluster):
    (own_cluster.home / ".ssh").mkdir()
    (own_cluster.home / ".ssh/config").write_text("Host trainer\n  HostName node2\n")
    (own_cluster.home / ".bashrc").write_text("echo Welcome; printf 'no newline'; echo careful >&2")
    for backend in ("ssh", "pdsh"):
        options = ["--backend", backend, "--hosts", "trainer,node3", "--master-port", 65535, "--quiet"]
        job = desk.run("run", *options, desk.write("r.py", REPORT), on=own_cluster["node1"])
        assert places(job) == [("node2", 0), ("node3", 0)] and job.reports[1]["MASTER_PORT"] == "65535"
        assert len(job.lines) == 2 and not job.err


def test_discovery_survives_a_loopback_name_a_decoy_bridge_and_a_crashing_hostname(desk, own_cluster):
    own_cluster.do("quirk", "all", "loopback", "docker0")
    desk.write("crash", "#!/bin/sh\nkill -SEGV $$")
    for host in ("node1", "node2"):
        own_cluster[host].sh(f"mount --bind {desk.folder}/crash $(command -v hostname)")
    job = desk.run(
        "run", "--hosts", "node1,node2", "--master-port", 29500, desk.write("a.py", ALL_REDUCE), on=own_cluster["node1"]
    )
    assert {(r["sum"], r["MASTER_ADDR"], r["GLOO_SOCKET_IFNAME"]) for r in job.reports} == {(3, "10.77.0.1", "eth0")}


def test_hosts_with_ipv6_alone_and_no_names_train(desk, own_cluster):
    for index in (1, 2, 3):
        own_cluster[f"node{index}"].sh(
            f"ip addr add fd77::{index}/64 dev eth0 nodad; ip -4 addr flush eth0; ip -4 addr flush lo; : >/etc/hosts"
        )
    desk.write("a.py", ALL_REDUCE)
    job = desk.run("run", "--backend", "pdsh", "--hosts", "fd77::2,[fd77::3]:2", "a.py", on=own_cluster["node1"])
    assert {(report["sum"], report["MASTER_ADDR"]) for report in job.reports} == {(6, "fd77::2")}


@pytest.mark.parametrize(("hostname", "expected"), [(None, "['10.77.0.2']"), ("kill -SEGV $$", "['127.0.0.1']")])
def test_hostname_i_is_asked_where_sockets_tell_nothing(desk, cluster, hostname, expected):
    script = """
    import psutil
    from muster.system import address
    def forbidden():
        raise PermissionError
    psutil.net_if_addrs = forbidden
    print(address.candidates([]))
    """
    if hostname:
        desk.write("bin/hostname", f"#!/bin/sh\n{hostname}")
    env = {"PATH": f"{desk.folder}/bin:{desk.env['PATH']}"}
    assert desk.spawn(sys.executable, desk.write("c.py", script), on=cluster["node2"], env=env).wait(0).lines == [
        expected
    ]


@pytest.mark.parametrize(
    ("hidden", "words"),
    [
        ("script", "there is no script"),
        ("folder", "cannot enter the working folder"),
        ("python", "Every node needs"),
        ("muster", "Install muster there"),
    ],
)
def test_a_node_that_lacks_something_is_named_before_any_rank_starts(desk, own_cluster, hidden, words):
    import muster

    desk.write("work/code/r.py", "print('started')")
    folder = {"script": desk.folder / "work/code", "folder": desk.folder, "python": BIN, "muster": muster.__path__[0]}
    own_cluster["node3"].sh(f"mount -t tmpfs none {folder[hidden]}")
    arguments = "--live-code", "--hosts", "node[1-3]", "code/r.py"  # or the node would be sent the script
    job = desk.run("run", *arguments, on=own_cluster["node1"], cwd=desk.folder / "work", code=None)
    assert job.code and job.verdict.startswith("node3: ") and words in job.verdict and not job.out


@both
def test_a_host_that_refuses_ends_the_job_with_sshs_own_words(desk, own_cluster, backend):
    own_cluster["node3"].sh(
        "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c tcp dport 22 reject with tcp reset'"
    )
    job = desk.run(
        "run", "--backend", backend, "--hosts", "node[1-3]", desk.write("s.py", SLEEP), on=own_cluster["node1"], code=1
    )
    assert job.verdict.startswith("node3: ") and "port 22: Connection refused" in job.verdict and not job.out
    alone = desk.run("run", "--backend", backend, "--hosts", "node3", "s.py", on=own_cluster["node1"], code=1)
    assert "ssh exited with code 255" in alone.verdict


def test_a_host_that_hangs_at_login_is_named_within_the_join_timeout(desk, own_cluster):
    (own_cluster.home / ".bashrc").write_text('[ "$HOSTNAME" != node2 ] || cat >/dev/null')
    for hosts in ("node2,node3", "node3,node2"):
        job = desk.run(
            "run", "--hosts", hosts, "--join-timeout", 4, desk.write("s.py", SLEEP), on=own_cluster["node1"], code=1
        )
        assert "node2" in job.verdict and "4 s" in job.verdict and "node3" not in job.verdict


@both
def test_signals_reach_remote_ranks_once(desk, cluster, backend):
    job = desk.start(
        "run", "--backend", backend, "--hosts", "node[2-3]", desk.write("c.py", COUNT_SIGNALS), on=cluster["node1"]
    )
    job.wait_for("up", 2).signal(signal.SIGUSR1).wait_for("got SIGUSR1", 2).signal(signal.SIGINT).wait(130)
    assert [job.out.count(words) for words in ("got SIGUSR1", "got SIGINT", "saved")] == [2, 2, 2]


@pytest.mark.parametrize(
    ("backend", "victim"),
    [
        *(("ssh", victim) for victim in ("driver", "ssh", "agent 0", "agent 1", "server")),
        *(("pdsh", victim) for victim in ("driver", "pdsh", "ssh")),
    ],
)
def test_nothing_survives_sigkill_of_any_part(desk, cluster, backend, victim):
    options = ["--backend", backend, "--hosts", "node[2-3]", "--grace", 0.5]
    job = desk.start("run", *options, desk.write("d.py", DAEMON), 600, on=cluster["node1"]).wait_for("up", 2)
    host = "node2" if victim == "agent 0" else "node3"
    if victim == "driver":
        target = job.muster()
    elif victim in ("ssh", "pdsh"):
        target = next(
            each
            for each in desk.processes(host if backend == "ssh" else "")
            if each.name().startswith(victim) and each.name() != "sshd"
        )
    else:
        there = filter(cluster[host].holds, desk.processes("boot.py" if victim == "server" else "agent.remote"))
        target = min(there, key=lambda process: process.pid)
    target.kill()
    assert job.wait().code
    desk.assert_nothing_is_left()
    assert victim == "driver" or (victim if backend == "pdsh" else host) in job.verdict


def test_a_partition_is_named_and_both_sides_end_their_ranks(desk, own_cluster):
    """Three jobs sit out the one wait: the cut-off host is a follower, node 0, and the only node."""
    script = desk.write("s.py", SLEEP)
    layouts = ["node2,node3", "node3,node2", "node3"]
    jobs = [desk.start("run", "--hosts", hosts, script, on=own_cluster["node1"]) for hosts in layouts]
    for job, hosts in zip(jobs, layouts, strict=True):
        job.wait_for("up", hosts.count("node"))
    own_cluster["node3"].sh("ip link set eth0 down")
    for job in jobs:
        assert "node3" in job.wait(1).verdict.splitlines()[0]
    desk.assert_nothing_is_left(timeout=30)


def test_the_trace_comes_from_every_node_and_holds_no_input(desk, cluster):
    desk.write("t.py", "import sys; sys.stdin.read()")
    env = {"MUSTER_DEBUG": "1"}
    job = desk.run(
        "run", "--hosts", "node[2-3]", "--stdin-rank", 1, "t.py", on=cluster["node1"], env=env, input=b"private"
    )
    for words in ("node1: driver, in RUNNING", "node2: coordinator, in RUN", "node3: from the coordinator: Input("):
        assert words in job.err
    assert "cHJpdmF0ZQ" not in job.err  # as it travels
    assert "node3: from the fork server: Exited(" in desk.run("logs", "--debug").out


@both
def test_a_shared_connection_of_one_job_does_not_take_another_down(desk, own_cluster, backend):
    (own_cluster.home / ".ssh").mkdir()
    (own_cluster.home / ".ssh/config").write_text("ControlMaster auto\nControlPath /tmp/%C\n")
    desk.write("w.py", "import os, sys, time\nprint('up')\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.05)")
    line = ("run", "--backend", backend, "--hosts", "node2", "w.py")
    jobs = {name: desk.start(*line, name, on=own_cluster["node1"]).wait_for("up") for name in ("first", "second")}
    for name, job in jobs.items():
        desk.write(name, "")
        job.wait(0)


@both
def test_connections_that_a_busy_jump_host_drops_are_tried_again(desk, own_cluster, backend):
    desk.write("sshd_config", "Include /etc/ssh/sshd_config\nMaxStartups 1\nPidFile none")
    sshd = ("/usr/sbin/sshd", "-De", "-p", 2222, "-f", desk.folder / "sshd_config")
    jump = desk.spawn(*sshd, on=own_cluster["node3"]).wait_for("listening")
    (own_cluster.home / ".ssh").mkdir()
    (own_cluster.home / ".ssh/config").write_text("Host alias*\n  HostName node2\n")
    options = ("--backend", backend, "--ssh-args", "-J node3:2222", "--hosts", "alias[1-4]", "--nproc-per-node", 1)
    job = desk.run("run", *options, desk.write("r.py", REPORT), on=own_cluster["node1"])
    assert len(job.reports) == 4 and "MaxStartups" in jump.err


@pytest.mark.parametrize(
    ("options", "expected"), [([], ["own", "ours"]), (["--env", "NCCL_SOCKET_IFNAME"], ["ours"] * 2)]
)
def test_a_node_keeps_its_own_interface_unless_one_is_typed(desk, own_cluster, options, expected):
    (own_cluster.home / ".bashrc").write_text('[ "$HOSTNAME" != node2 ] || export NCCL_SOCKET_IFNAME=own')
    line = ("run", *options, "--hosts", "node2,node3", desk.write("r.py", REPORT))
    job = desk.run(*line, on=own_cluster["node1"], env={"NCCL_SOCKET_IFNAME": "ours"})
    assert [report["NCCL_SOCKET_IFNAME"] for report in job.reports] == expected


def test_an_activated_environment_is_the_interpreter_on_every_node(desk, cluster):
    desk.spawn(sys.executable, "-m", "venv", "--without-pip", "ve").wait(0)
    desk.write("r.py", REPORT)
    for how in ("r.py", "--no-python python r.py"):
        line = f". ve/bin/activate; muster run --hosts node1,node2 {how}"
        reports = desk.spawn("sh", "-c", line, on=cluster["node1"]).wait(0).reports
        assert [report["python"].rpartition("/")[0] for report in reports] == [f"{desk.folder}/ve/bin"] * 2


def test_a_value_of_this_launch_beats_a_stale_deepspeed_env_on_every_node(desk, cluster):
    desk.write(".deepspeed_env", "NCCL_DEBUG=WARN\nFROM_FILE=WARN\nMINE=/first:$MINE\nSTALE=old")
    desk.write("hosts", "node2 slots=1\nnode3 slots=1")
    env = {"NCCL_DEBUG": "INFO", "MINE": "/second", "STALE": "new"}
    job = desk.run("deepspeed", "-H", "hosts", desk.write("r.py", REPORT), on=cluster["node1"], env=env)
    found = [(r["NCCL_DEBUG"], r["FROM_FILE"], r["STALE"], r["MINE"].partition(":")[0]) for r in job.reports]
    assert found == [("INFO", "WARN", "new", "/first")] * 2 and "NCCL_DEBUG" in job.err
