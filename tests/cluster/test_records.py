"""Any job can be inspected, live or afterwards."""

import signal

import pytest
from programs import DAEMON


def test_clean_searches_the_hosts_of_a_job(desk, cluster):
    job = desk.start("run", "--hosts", "node2", desk.write("d.py", DAEMON), 600, on=cluster["node1"]).wait_for("up")
    (agent,) = filter(cluster["node2"].holds, desk.processes("agent.remote"))
    both = [agent, *agent.children()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in both:
            process.send_signal(number)
    job.wait(1)
    assert "on node2" in desk.run("clean", "d", on=cluster["node1"]).out


@pytest.mark.parametrize("mount", ["size=4k", "ro"])
def test_a_full_or_read_only_disk_never_fails_the_job(desk, own_cluster, mount):
    own_cluster["node1"].sh("mkdir /tmp/small; mount -t tmpfs -o %s none /tmp/small" % mount)  # noqa: UP031
    env = dict.fromkeys(["XDG_STATE_HOME", "XDG_CACHE_HOME"], "/tmp/small")
    job = desk.run("run", "--quiet", desk.write("t.py", "print('x' * 99999)"), on=own_cluster["node1"], env=env)
    assert len(job.out) == 100000 and not job.err
    desk.run("ps", on=own_cluster["node1"], env=env)
