"""Any job can be inspected, live or afterwards."""

import json
import signal

import pytest
from harness import until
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


@pytest.mark.slow
def test_a_job_submitted_to_ray_is_listed_and_can_be_stopped_where_its_record_is_not_shared(desk, own_cluster):
    own_cluster.do("ray")
    laptop = {"on": own_cluster["node2"]}  # the cluster's jobs keep their records in another folder than the desk's

    def states(**env):
        return [job["state"] for job in json.loads(desk.run("ps", "--json", env=env, **laptop).out)]

    line = ["submit", "--ray-address", "http://node1:8265", "--nnodes", 1, "--nproc-per-node", 1]
    desk.write("s.py", f"import time; open('{desk.folder}/up', 'w'); time.sleep(600)")
    job = desk.run(*line, "s.py", **laptop).out.strip()
    assert states() in (["queued"], ["running"]) and states(RAY_AUTH_TOKEN="wrong") == ["unknown"]
    until((desk.folder / "up").exists)
    assert "is cancelled" in desk.run("stop", job, **laptop).out and states() == ["stopped"]
    until(lambda: not desk.processes("s.py"))

    # With the folder shared, the submission and the start are one run.
    shared = {"XDG_STATE_HOME": None}
    job = desk.run(*line, "--name", "near", "--wait", desk.write("t.py", "print('trained')"), env=shared, **laptop)
    shown = json.loads(desk.run("show", "near", "--json", env=shared, **laptop).out)
    assert shown["state"] == "done" and shown["scheduler_job"] in job.err and shown["time_lost"]["waiting"] > 0
    assert states(**shared) == ["stopped", "done"]
