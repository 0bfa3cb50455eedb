"""`--ray-driver` with no Ray running: muster brings a cluster up, and takes it down."""

import json
import signal
import sys
from pathlib import Path

import pytest
from harness import MUSTER, Cluster

PROGRAM = """
    import json, os, signal, socket, sys, time, ray
    ray.init()

    @ray.remote
    def look():
        return socket.gethostname(), os.environ["HOME"], os.environ.get("RANK"), os.environ.get("MASTER_PORT")

    def ask():
        return sorted(ray.get([look.options(resources={f"node:{ip}": 0.01}).remote() for ip in addresses]))

    def save(*_):
        sys.exit(print("saved with", len(ask())))

    addresses = [node["NodeManagerAddress"] for node in ray.nodes()]
    signal.signal(signal.SIGTERM, save)
    found = {"workers": ask(), "addresses": sorted(addresses), "resources": ray.cluster_resources()}
    print(json.dumps({**found, "environ": dict(os.environ), "host": socket.gethostname()}))
    while sys.argv[1:] and not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    if sys.argv[1:]:
        raise ValueError("the reward is NaN")
"""


@pytest.fixture
def slurm_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.getbasetemp(), 2, ["slurmctld", "munged"]) as cluster:
        cluster.do("slurm")
        yield cluster


def start(desk, cluster, *options, argument=(), on="node1"):
    job = desk.start("run", "--ray-driver", *options, desk.write("rl.py", PROGRAM), *argument, on=cluster[on])
    return job, job.wait_for('"workers"', timeout=200).reports[0]


def assert_taken_down(desk, cluster):
    desk.assert_nothing_is_left()
    assert not list(cluster.state.glob("node*/tmp/muster-ray-*"))


def test_a_cluster_comes_up_on_the_hosts_guarded_and_silent_and_goes_down_with_the_program(desk, own_cluster):
    own_cluster.do("quirk", "all", "loopback", "docker0")
    options = ("--hosts", "node2,node3", "--cpus-per-node", "1")
    job, seen = start(desk, own_cluster, *options, argument=["go"])
    home = str(own_cluster.home)
    assert (seen["host"], seen["addresses"]) == ("node2", ["10.77.0.2", "10.77.0.3"])
    assert seen["workers"] == [["node2", home, None, None], ["node3", home, None, None]]
    assert seen["resources"]["CPU"] == 2
    assert json.loads(desk.run("show", "--json").out)["command"] == ["rl.py", "go"]
    assert "RANK" not in seen["environ"]

    address, token = seen["environ"]["RAY_ADDRESS"], seen["environ"]["RAY_AUTH_TOKEN"]
    assert not desk.processes(token)
    stranger = {"RAY_AUTH_TOKEN": "another"}
    refused = desk.run(
        "run", "--ray-address", address, "--nproc-per-node", 1, "rl.py", on=own_cluster["node2"], env=stranger, code=2
    )
    assert "did not accept" in refused.verdict

    # With these, the one process that would call out has no reason to, and nowhere to report to.
    (dashboard,) = desk.processes("dashboard/dashboard.py")
    environ = dashboard.environ()
    assert (environ["RAY_USAGE_STATS_ENABLED"], environ["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "")
    assert environ["HOME"] != home
    assert Path(f"/proc/{dashboard.pid}/root{environ['HOME']}/ray_bootstrap_config.yaml").exists()

    desk.write("go", "")
    assert job.wait(1).verdict.endswith("ValueError: the reward is NaN")
    assert job.err.count("muster: rank 0 on node2 failed") == 1
    assert_taken_down(desk, own_cluster)


def test_a_cluster_on_this_host_alone_keeps_to_loopback_and_outlives_the_programs_grace(desk, cluster):
    job, seen = start(desk, cluster, "--cpus-per-node", "1", argument=["never"])
    assert seen["addresses"] == ["127.0.0.1"]
    job.signal(signal.SIGTERM).wait(143)
    assert "saved with 1" in job.out
    assert_taken_down(desk, cluster)


@pytest.mark.slow
def test_a_cluster_comes_up_on_the_slurm_allocation_with_what_was_granted(desk, slurm_cluster):
    grant = ("salloc", "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2", "--gres=gpu:1")
    job = desk.spawn(*grant, MUSTER, "run", "--ray-driver", desk.write("rl.py", PROGRAM), on=slurm_cluster["node1"])
    (seen,) = job.wait(0, timeout=200).reports
    assert [worker[0] for worker in seen["workers"]] == ["node1", "node2"]
    assert (seen["resources"]["CPU"], seen["resources"]["GPU"]) == (4, 2)
    assert_taken_down(desk, slurm_cluster)


@pytest.mark.slow
def test_every_node_serves_until_the_stopped_program_has_saved(desk, cluster):
    job, _ = start(desk, cluster, "--hosts", "node1,node2", argument=["never"])
    job.signal(signal.SIGTERM).wait(143)
    assert "saved with 2" in job.out
    assert_taken_down(desk, cluster)


@pytest.mark.slow
@pytest.mark.parametrize(("host", "name"), [("node2", "raylet"), ("node1", "raylet"), ("node1", "gcs_server")])
def test_the_death_of_a_ray_process_ends_the_job_and_is_named(desk, own_cluster, host, name):
    job, _ = start(desk, own_cluster, "--hosts", "node1,node2", "--grace", "2", argument=["never"])
    (victim,) = [each for each in desk.processes(name) if each.name() == name and own_cluster[host].holds(each)]
    victim.kill()
    assert job.wait(1).verdict.startswith(f"Ray's {name} on {host} was killed by SIGKILL.")


@pytest.mark.slow
def test_no_ray_process_survives_sigkill_of_muster(desk, own_cluster):
    job, _ = start(desk, own_cluster, "--hosts", "node1,node2", argument=["never"])
    assert len([each for each in desk.processes("raylet") if each.name() == "raylet"]) == 2
    job.signal(signal.SIGKILL).wait()
    desk.assert_nothing_is_left()


@pytest.mark.slow
def test_a_task_that_ran_out_of_memory_is_named_as_such(desk, cluster):
    script = """
        import time, ray
        ray.init()
        @ray.remote(max_retries=0)
        def load():
            time.sleep(600)
        ray.get(load.remote())
    """
    full = ("--env", "RAY_memory_usage_threshold=0.001", "--env", "RAY_min_memory_free_bytes=-1")
    job = desk.run("run", "--ray-driver", *full, desk.write("a.py", script), on=cluster["node1"], code=1)
    assert "The first death: the task load ran out of memory on node1" in job.verdict


def test_a_mistyped_script_is_refused_before_ray_is_started(desk, cluster):
    job = desk.run("run", "--ray-driver", "--hosts", "node1,node2", "typo.py", on=cluster["node1"], code=2)
    assert job.verdict.startswith("there is no script typo.py")
    assert "Ray is up" not in job.err
    assert_taken_down(desk, cluster)


def test_the_ray_backend_never_starts_a_cluster(desk, cluster):
    job = desk.run("run", "--backend", "ray", desk.write("a.py", ""), on=cluster["node1"], code=2)
    assert "no Ray cluster is running on this host" in job.verdict


@pytest.mark.parametrize("command", [["run", "--ray-driver"], ["run"], ["submit"]])
def test_without_ray_installed_the_extra_is_named(desk, cluster, command):
    hidden = "import sys; sys.modules['ray'] = None; from muster.cli import main; sys.exit(main())"
    arguments = (*command, "--ray-address", "node1:6379", desk.write("a.py", ""))
    job = desk.spawn(sys.executable, "-c", hidden, *arguments, on=cluster["node1"])
    assert "ray[default]" in job.wait(2).verdict


@pytest.mark.parametrize("command", [["run", "--ray-driver"], ["submit", "--ray-address", "http://node1:8265"]])
def test_a_dry_run_shows_no_secret_and_starts_nothing(desk, cluster, command):
    options = ("--dry-run", "--json", "--env", "KEY=hush")
    job = desk.run(*command, *options, desk.write("a.py", "open('ran', 'w')"), on=cluster["node1"])
    assert "KEY" in json.loads(job.out)["variables"]
    assert "hush" not in job.out
    assert not (desk.folder / "ran").exists()
