"""Ranks, submitted jobs, stale groups and Ray-driving programs, on one real Ray cluster of three nodes.

Each node claims 4 CPUs and 2 GPUs. The GPUs are only numbers in CUDA_VISIBLE_DEVICES.
"""

import contextlib
import json
import re
import shlex
import signal
import sys
import zipfile

import psutil
import pytest
from harness import BIN, MUSTER, ROOT, Cluster, installed, until

HEAD, DASHBOARD = "10.77.0.1:6379", "http://node1:8265"
ON_RAY = ("run", "--backend", "ray")

REPORT = """
    import json, os, signal, socket, sys
    blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    print(json.dumps({**os.environ, "host": socket.gethostname(), "blocked": blocked, "argv": sys.argv[1:]}))
"""
# Ends when the file named by its argument is there.
HOLD = """
    import os, signal, socket, sys, time
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(print("got", number)))
    print("holding", socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"])
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""
# The first attempt makes a named group and dies. Ray tries again.
TRAP = """
    import os, signal, sys, ray
    from ray.util.placement_group import placement_group

    def train():
        placement_group([{"CPU": 1}], name="pool_0").wait(60)
        if not os.path.exists(mark):
            open(mark, "w").close()
            print("loading the shard", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return os.environ.get("HOOKED")

    @ray.remote(max_restarts=1, max_task_retries=1)
    class Runner:
        def train(self):
            return train()

    def own_hook():
        os.environ["HOOKED"] = "own hook"

    mark = os.path.abspath("died")
    ray.init(runtime_env={"worker_process_setup_hook": own_hook} if "hook" in sys.argv else None)
    if "actor" in sys.argv:
        runner = Runner.remote()
        print("trained with", ray.get(runner.train.remote()))
    else:
        print("trained with", ray.get(ray.remote(resources={"node:10.77.0.2": 0.01})(train).remote()))
"""


@pytest.fixture(scope="module", params=["installed", pytest.param("oldest", marks=pytest.mark.sites)])
def ray_cluster(request, tmp_path_factory):
    env = {"PYTHONPATH": str(installed("ray"))} if request.param == "oldest" else {}
    with Cluster(tmp_path_factory.getbasetemp(), 3, **env) as cluster:
        cluster.do("ray")
        yield cluster


class Head:
    """Runs commands on the head, and asks the dashboard, which muster does not use, what is there."""

    def __init__(self, desk, cluster):
        self.desk, self.cluster, self.host = desk, cluster, cluster["node1"]
        desk.env.pop("OMP_NUM_THREADS", None)
        desk.write("report.py", REPORT)
        desk.write("hold.py", HOLD)

    def start(self, *arguments, **settings):
        return self.desk.start(*arguments, on=self.host, **settings)

    def run(self, *arguments, **settings):
        return self.desk.run(*arguments, on=self.host, **settings)

    def ray(self, *arguments):
        return self.desk.spawn(BIN / "ray", *arguments, on=self.host)

    def python(self, source):
        return self.desk.spawn(sys.executable, "-uc", source, on=self.host)

    def leave_groups(self, namespace, names, then=""):
        return self.python(
            f"import ray, time; ray.init('{HEAD}', namespace={namespace!r})\n"
            f"for name in {names!r}: ray.util.placement_group([{{'CPU': 0.01}}], name=name, lifetime='detached')\n"
            f"print('job', ray.get_runtime_context().get_job_id()); {then}"
        )

    def rows(self, table):
        source = (
            "import os, urllib.request as u; token = open(os.path.expanduser('~/.ray/auth_token')).read().strip();"
            f"url = '{DASHBOARD}/api/v0/{table}?limit=1000'; headers = {{'Authorization': 'Bearer ' + token}};"
            "print(u.urlopen(u.Request(url, headers=headers)).read().decode())"
        )
        return json.loads(self.host.sh(shlex.join([sys.executable, "-c", source])))["data"]["result"]["result"]

    def groups(self):
        return sorted(row["name"] for row in self.rows("placement_groups") if row["state"] != "REMOVED")

    def wait_for_nodes(self, count):
        until(lambda: [row["state"] for row in self.rows("nodes")].count("ALIVE") == count, f"{count} nodes")

    def assert_all_is_gone(self):
        until(lambda: not self.groups(), self.groups)
        until(lambda: {row["state"] for row in self.rows("actors")} <= {"DEAD"}, "the end of the actors")
        self.desk.assert_nothing_is_left()


@pytest.fixture
def head(desk, ray_cluster):
    return Head(desk, ray_cluster)


def test_the_commands_of_the_manual_run(head):
    """Their sizes are cut to this cluster's, and a stand-in takes verl's place."""
    head.desk.write("train.py", "print('training')")
    head.desk.write("trainer.py", "import ray; ray.init(); print('training')")
    head.desk.write("verl/trainer/main_ppo.py", "import ray; ray.init(); print('training')")
    text = (ROOT / "docs/ray.md").read_text().replace("//head:", "//node1:").replace(" ...", "")
    text = text.replace("--nproc-per-node 8 --cpus-per-node 64", "--nproc-per-node 2 --cpus-per-node 4")
    lines = re.findall(r"(?m)(?:^    |\| `)((?:muster|ray job) (?:run|submit|clean) [^`\n]*)", text)
    assert len(lines) >= 12
    for line in lines:
        job = head.desk.spawn("sh", "-c", line, on=head.host, env={"HF_TOKEN": "x"}).wait(0)
        if "submit" in line and "--wait" not in line and "ray job" not in line:
            job = head.ray("job", "logs", "--address", DASHBOARD, "--follow", job.out.strip()).wait(0)
        assert "group" not in job.out if " clean " in line else "training" in job.out, job
    head.assert_all_is_gone()


def with_argument(word):
    return [each for each in psutil.process_iter(["cmdline"]) if str(word) in (each.info["cmdline"] or ())]


# Ranks.


def test_an_unchanged_script_all_reduces_over_two_nodes_and_leaves_nothing(head):
    script = """
        import json, socket, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
        print(json.dumps({"rank": dist.get_rank(), "total": total.item(), "host": socket.gethostname()}))
        dist.destroy_process_group()
    """
    job = head.run("run", "--ray-address", HEAD, "--nnodes", "2", head.desk.write("sum.py", script))
    assert [report["total"] for report in job.reports] == [10] * 4
    assert len({report["host"] for report in job.reports}) == 2
    assert len(job.lines) == 4
    assert all(line.startswith("muster: ") for line in job.err.splitlines())
    head.assert_all_is_gone()


def test_ranks_see_only_their_granted_gpus_and_nothing_of_rays_own_settings(head):
    one_gpu = (*ON_RAY, "--nproc-per-node", "1")
    holder = head.start(*one_gpu, "hold.py", "go").wait_for("holding", 3)
    assert head.groups() == ["hold"]
    job = head.run(*one_gpu, "report.py", env={"CUDA_VISIBLE_DEVICES": "5,6", "NCCL_DEBUG": "WARN"})
    assert sorted(report["host"] for report in job.reports) == ["node1", "node2", "node3"]
    for report in job.reports:
        taken = re.search(rf"holding {report['host']} (.*)", holder.out)[1]
        assert sorted([taken, report["CUDA_VISIBLE_DEVICES"]]) == ["0", "1"]
        assert (report["NCCL_DEBUG"], report["blocked"]) == ("WARN", [])
        assert not report.keys() & {"OMP_NUM_THREADS", "PYTHONBREAKPOINT", "RAY_JOB_ID"}
    head.desk.write("go", "")
    holder.wait(0)


def test_much_input_and_output_pass_through_unharmed(head):
    data = b"".join(b"line %d \xff\n" % number for number in range(300_000))
    assert head.run(*ON_RAY, "--nnodes", "1", "--nproc-per-node", "1", "--no-python", "cat", input=data).bytes == data


def test_a_failure_is_restarted_and_then_named_as_the_root_cause(head):
    script = """
        import os, time
        if os.environ["RANK"] == "3":
            raise ValueError("bad batch in attempt " + os.environ["TORCHELASTIC_RESTART_COUNT"])
        time.sleep(600)
    """
    job = head.run(*ON_RAY, "--nnodes", "2", "--max-restarts", "1", head.desk.write("a.py", script), code=1)
    assert re.match(r"rank 3 on node\d failed:.*bad batch in attempt 1", job.verdict, re.DOTALL)
    head.assert_all_is_gone()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_driver_is_interrupted_or_killed(head, number):
    job = head.start(*ON_RAY, "--nnodes", "2", "hold.py", "never").wait_for("holding", 4)
    job.signal(number).wait()
    if number == signal.SIGINT:
        assert (job.code, job.out.count("got 2")) == (130, 4)
    head.assert_all_is_gone()


def test_a_pending_job_says_what_is_asked_and_what_is_free_and_starts_when_it_can(head):
    holder = head.start(*ON_RAY, "--nnodes", "2", "hold.py", "go").wait_for("holding", 4)
    job = head.start(*ON_RAY, "--nnodes", "2", "--cpus-per-node", "3", "report.py")
    job.wait_for("waiting for Ray to grant 2 nodes with 3 CPUs and 2 GPUs. Free now: ")
    assert not job.out
    head.desk.write("go", "")
    holder.wait(0)
    assert len(job.wait(0).reports) == 4


def test_a_request_that_can_never_fit_is_refused_unless_the_cluster_can_grow(head):
    verdict = head.run(*ON_RAY, "--nnodes", "4", "report.py", code=2).verdict
    assert re.search(r"asked +4 nodes with 2 CPUs and 2 GPUs\n +in all +3 nodes with 4 CPUs and 2 GPUs", verdict)
    assert "free now" in verdict

    # This is how an autoscaler tells the cluster its limits.
    gcs = f"import ray._raylet as r; gcs = r.GcsClient(address='{HEAD}')\n"
    head.python(
        f"{gcs}from ray.core.generated.autoscaler_pb2 import ClusterConfig; config = ClusterConfig()\n"
        "config.node_group_configs.add(name='gpu', max_count=1, resources={'CPU': 4, 'GPU': 2})\n"
        "gcs.report_cluster_config(config.SerializeToString())"
    ).wait(0)
    try:
        assert "may be added  1 node" in head.run(*ON_RAY, "--nnodes", "5", "report.py", code=2).verdict
        job = head.start(*ON_RAY, "--nnodes", "4", "report.py").wait_for("It may add nodes.")
        job.signal(signal.SIGINT).wait(130)
    finally:
        key = "r.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY.encode(), False, r.GCS_AUTOSCALER_STATE_NAMESPACE.encode()"
        head.python(f"{gcs}gcs.internal_kv_del({key})").wait(0)
    head.assert_all_is_gone()


@pytest.mark.parametrize(
    ("command", "env", "words"),
    [
        (["run", "--ray-address", "node1:1"], {}, "no Ray cluster answers at node1:1"),
        (["run", "--ray-address", "node1:8265"], {}, "not the address of a Ray head"),
        (["run", "--ray-address", DASHBOARD], {}, "use `muster submit`"),
        (ON_RAY, {"RAY_ADDRESS": "local"}, "'local' is no Ray address"),
        (ON_RAY, {"RAY_AUTH_TOKEN": "wrong"}, "did not accept this host's token"),
        (["submit", "--ray-address", DASHBOARD], {"RAY_AUTH_TOKEN": "wrong"}, "did not accept this host's token"),
    ],
)
def test_a_wrong_address_or_token_is_explained(head, command, env, words):
    if "RAY_AUTH_TOKEN" in env and "PYTHONPATH" in head.cluster.env:
        pytest.skip("the oldest Ray asks for no token unless told to")
    job = head.run(*command, "report.py", env=env, code=2)
    assert words in job.verdict
    assert all(line.startswith("muster: ") for line in job.err.splitlines())


@pytest.mark.parametrize("command", [("run", "--ray-address", HEAD), ("submit", "--ray-address", DASHBOARD)])
def test_a_ray_that_is_too_old_is_refused_in_one_line(head, command):
    head.desk.write("old/ray/__init__.py", "__version__ = '2.53.0'")
    job = head.run(*command, "report.py", env={"PYTHONPATH": "old"}, code=2)
    assert "Ray 2.57 or later, and this is 2.53.0" in job.err.splitlines()[-1] and "Traceback" not in job.err


# Submitted jobs.


def test_a_ray_job_picks_the_backend_and_runs_in_its_shipped_folder_and_environment(head):
    head.desk.write("project/settings.py", "VALUE = 7")
    head.desk.write("project/train.py", REPORT + "    import settings; print('value', settings.VALUE)\n")
    environment = json.dumps({"env_vars": {"FROM_ENV": "yes"}})
    submit = ("job", "submit", "--address", DASHBOARD, "--working-dir", "project", "--runtime-env-json", environment)
    job = head.ray(*submit, "--", "muster", "run", "--nnodes", "2", "--nproc-per-node", "1", "train.py").wait(0)
    assert "backend ray: this is a Ray job" in job.out
    assert job.out.count("value 7") == len({report["host"] for report in job.reports}) == 2
    for report in job.reports:
        assert (report["FROM_ENV"], report["blocked"]) == ("yes", [])
        assert report["CUDA_VISIBLE_DEVICES"] in ("0", "1")
        assert "working_dir_files" in report["PWD"]
        assert "OMP_NUM_THREADS" not in report


def test_submit_with_wait_follows_the_output_keeps_text_as_text_and_returns_the_code(head):
    head.desk.write("train.py", REPORT + "    sys.exit(7)\n")
    text = "a b; $(id) ${HOME} 'q'"
    options = ("--ray-address", DASHBOARD, "--wait", "--nnodes", "1", "--nproc-per-node", "1", "--env", "SECRET")
    job = head.run("submit", *options, "train.py", text, "--env", "x", env={"SECRET": f"hush {text}"}, code=7)
    (report,) = job.reports
    assert job.out.startswith("{")
    assert (report["argv"], report["SECRET"]) == ([text, "--env", "x"], f"hush {text}")
    assert "MUSTER_SUBMITTED" not in report
    (entrypoint,) = [row["entrypoint"] for row in head.rows("jobs") if f"job {row['submission_id']}\n" in job.err]
    assert "hush" not in entrypoint and "hush" not in json.dumps([{**row, "message": ""} for row in head.rows("jobs")])


def test_gpus_that_the_entrypoint_holds_are_not_waited_for(head):
    submit = ("job", "submit", "--address", DASHBOARD, "--entrypoint-num-gpus", "2", "--")
    job = head.ray(*submit, "muster", "run", head.desk.folder / "report.py").wait(1)
    assert "--entrypoint-num-gpus" in job.out and not job.reports


def test_submit_prints_the_id_and_ray_job_stop_lets_the_ranks_end_and_leaves_nothing(head):
    folder = head.desk.folder
    script = f"""
        import os, signal, sys, time
        note = lambda what: open("{folder}/" + what + os.environ["RANK"], "w").close()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(note("saved")))
        note("started")
        time.sleep(600)
    """
    command = ("--nnodes", "2", head.desk.write("a.py", script), folder)
    identity = head.run("submit", "--backend", "ray", "--ray-address", DASHBOARD, *command).out.strip()
    until(lambda: len(list(folder.glob("started*"))) == 4, "the ranks")
    assert with_argument(folder)
    head.ray("job", "stop", "--address", DASHBOARD, identity).wait(0)
    head.assert_all_is_gone()
    until(lambda: not with_argument(folder), "the end of the ranks")
    assert len(list(folder.glob("saved*"))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--nnodes", "1"], ["--ray-driver"]])
def test_a_job_runs_with_the_packages_of_its_runtime_environment(head, options):
    wheel = head.desk.folder / "extra-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("extra.py", "print('has extra')")
        archive.writestr("extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
        archive.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("extra-1.dist-info/RECORD", "")
    head.desk.write("project/a.py", "import extra")
    environment = {"working_dir": "project", "pip": ["--no-index", str(wheel)]}
    submit = ("job", "submit", "--address", DASHBOARD, "--runtime-env-json", json.dumps(environment))
    assert "has extra" in head.ray(*submit, "--", "muster", "run", *options, "a.py").wait(0, timeout=220).out


# Stale groups.


def test_stale_groups_are_removed_however_many_and_only_if_they_are_ours_or_named(head):
    pools = [f"pool_{number}" for number in range(120)]
    for maker in [head.leave_groups("muster", ["report", "old"]), head.leave_groups("rl", [*pools, "report"])]:
        maker.wait(0)
    until(lambda: {row["status"] for row in head.rows("jobs")} <= {"SUCCEEDED", "FAILED", "STOPPED"})
    named = ("--ray-address", HEAD, "--ray-namespace", "rl", "--clean-group")

    listed = head.run("clean", *named, "pool_*", "--dry-run")
    assert (listed.out + listed.err).count("the placement group 'pool_") == 120
    assert len(head.groups()) == 123

    job = head.run("run", *named, "pool_*", "--nnodes", "1", "report.py")
    assert job.err.count("muster: removed the placement group 'pool_") == 120
    assert "removed the placement group 'report' in namespace 'muster'" in job.err
    assert head.groups() == ["old", "report"]

    advice = head.run("clean", "--ray-address", HEAD).verdict
    assert head.groups() == ["report"] and "'report' in namespace 'rl'" in advice
    head.run(*shlex.split(advice.split("`")[1])[1:])
    assert head.groups() == []


def test_a_live_jobs_group_is_never_removed_but_waited_for_and_its_job_named(head):
    holder = head.leave_groups("muster", ["report"], then="time.sleep(600)").wait_for("job ")
    its_job = re.search(r"^job (\w+)", holder.out, re.MULTILINE)[1]
    job = head.run(*ON_RAY, "--join-timeout", "0.5", "--clean-group", "*", "report.py", code=1)
    assert f"held by the running Ray job {its_job}" in job.verdict
    assert head.groups() == ["report"]

    job = head.start(*ON_RAY, "--nnodes", "1", "report.py").wait_for("waiting up to 75 s")
    psutil.Process(holder.process.pid).children()[0].kill()
    assert "removed the placement group 'report'" in job.wait(0).err


def test_launches_that_race_for_one_name_take_turns(head):
    script = """
        import os, time
        os.mkdir("turn")
        time.sleep(0.5)
        os.rmdir("turn")
    """
    command = (*ON_RAY, "--nnodes", "1", "--nproc-per-node", "1", head.desk.write("a.py", script))
    for job in [head.start(*command) for _ in range(2)]:
        job.wait(0)
    head.assert_all_is_gone()


# Programs that drive Ray.


@pytest.mark.parametrize("kind", ["task", pytest.param("actor", marks=pytest.mark.slow)])
def test_the_first_death_is_named_and_the_name_clash_is_called_its_consequence(head, kind):
    job = head.run("run", "--ray-driver", head.desk.write("rl.py", TRAP), kind, code=1)
    last = job.verdict.partition("The first death: ")[2]
    assert last.startswith("the task train died on node2" if kind == "task" else "the task Runner.train died")
    assert re.search(r"Ray's exit detail: \w+", last)
    assert "loading the shard" in last
    assert "\"name 'pool_0' already exists\" is a consequence of the retry" in last
    head.assert_all_is_gone()


@pytest.mark.parametrize("kind", ["task", pytest.param("actor", marks=pytest.mark.slow)])
def test_under_clean_group_the_retry_reclaims_its_group_and_goes_through(head, kind):
    job = head.run("run", "--ray-driver", "--clean-group", "pool_*", head.desk.write("rl.py", TRAP), kind, "hook")
    assert job.out.count("trained with own hook") == 1
    assert (head.desk.folder / "died").exists()


@pytest.mark.slow
def test_the_retry_reclaims_its_group_in_a_submitted_job_too(head):
    head.desk.write("rl.py", TRAP.replace('os.path.abspath("died")', f'"{head.desk.folder}/died"'))
    options = ("--ray-address", DASHBOARD, "--wait", "--ray-driver", "--clean-group", "pool_*")
    assert "trained with" in head.run("submit", *options, "rl.py").out


@pytest.mark.slow
def test_a_group_that_another_task_of_the_program_holds_is_not_reclaimed(head):
    script = """
        import ray
        ray.init()
        @ray.remote(max_calls=1)
        def reserve():
            ray.util.placement_group([{"CPU": 1}], name="pool_0")
        ray.get(reserve.remote())
        ray.get(reserve.remote())
    """
    job = head.run("run", "--ray-driver", "--clean-group", "pool_*", head.desk.write("a.py", script), code=1)
    assert "already exists" in job.verdict
    assert "first death" not in job.verdict


@pytest.mark.slow
def test_a_restarted_program_does_not_meet_the_detached_group_of_its_last_run(head):
    script = """
        import os, ray
        ray.init(namespace="rl")
        group = ray.util.placement_group([{"CPU": 1}], name="pool_0", lifetime="detached")
        if not os.path.exists("again"):
            os.mkdir("again")
            raise ValueError("first run")
        ray.util.remove_placement_group(group)
    """
    options = ("--ray-driver", "--max-restarts", "1", "--ray-namespace", "rl", "--clean-group", "pool_*")
    assert "removed the placement group" in head.run("run", *options, head.desk.write("a.py", script)).err


def test_a_programs_workers_get_its_variables_and_its_groups_go_in_any_namespace(head):
    script = """
        import os, ray
        ray.init(namespace="its [own]", runtime_env={"env_vars": {"BOTH": "the program's"}})
        ray.util.placement_group([{"CPU": 0.01}], name="pool_0", lifetime="detached")
        ray.util.placement_group([{"CPU": 0.01}], name="kept", lifetime="detached")
        print(ray.get(ray.remote(lambda: [os.environ.get(name) for name in ("PLAIN", "DOLLAR", "BOTH")]).remote()))
        raise ValueError
    """
    head.leave_groups("its [own]", ["pool_0"]).wait(0)
    variables = ("--env", "PLAIN=a b", "--env", "DOLLAR=$HOME", "--env", "BOTH=ours")
    job = head.run(
        "run", "--ray-driver", "--clean-group", "pool_*", *variables, head.desk.write("a.py", script), code=1
    )
    assert str(["a b", "$HOME", "the program's"]) in job.out
    assert head.groups() == ["kept"] and "'kept' in namespace 'its [own]'" in job.verdict
    head.run("clean", "--ray-namespace", "*", "--clean-group", "kept", env={"RAY_ADDRESS": DASHBOARD})
    assert head.groups() == []


@pytest.mark.parametrize("how", [ON_RAY, ("submit", "--ray-address", DASHBOARD)])
def test_a_program_that_drives_ray_is_not_started_on_every_gpu(head, how):
    assert "Give --ray-driver" in head.run(*how, ROOT / "examples/ray_train_all_reduce.py", code=2).verdict


@pytest.mark.slow
def test_a_submitted_sweep_is_a_ray_job_for_each_run(head):
    script = head.desk.write("s.py", "import sys; print('run', sys.argv[1]); exit(int(sys.argv[1]))")
    options = ("--ray-address", DASHBOARD, "--nnodes", "1", "--nproc-per-node", "1", "--each", "n=0,7,3")
    job = head.run("submit", "--wait", *options, script, "{n}", code=7)
    assert re.findall(r"(?m)^run (\d)$", job.out) == ["0", "7", "3"] and "1 of 3 runs succeeded" in job.verdict


# Lost nodes.


@contextlib.contextmanager
def without_ray(cluster, name, number, options="", env=""):
    """End Ray on that host, and start it again afterwards."""
    host = cluster[name]
    raylets = [each for each in psutil.process_iter(["name"]) if each.info["name"] == "raylet"]
    (raylet,) = [each for each in raylets if f"--gcs-address={HEAD}" in each.cmdline() and host.holds(each)]
    raylet.send_signal(number)
    try:
        yield
    finally:
        host.sh(
            f"env -i {env} HOME=$HOME PYTHONPATH=$PYTHONPATH PATH={BIN}:/usr/bin:/bin RAY_USAGE_STATS_ENABLED=0 ray start --address={HEAD} "
            f"--node-ip-address=10.77.0.{name[-1]} --num-cpus=4 --num-gpus=2 --object-store-memory=100000000 "
            f"{options} >/dev/null 2>&1"
        )


def start_on_two_nodes(head, *options):
    """The job, and one of its nodes that is not the head."""
    command = (*ON_RAY, "--nnodes", "2", "--nproc-per-node", "1", *options, "hold.py", "go")
    job = head.start(*command).wait_for("holding", 2)
    return job, max(re.findall(r"holding (\w+)", job.out))


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_lost_node_is_replaced_with_max_restarts(head, number):
    job, lost = start_on_two_nodes(head, "--max-restarts", "1")
    with without_ray(head.cluster, lost, number):
        job.wait_for("holding", 4)
        head.desk.write("go", "")
        job.wait(0)
        assert {*re.findall(r"holding (\w+)", job.out)[2:], lost} == {"node1", "node2", "node3"}
        assert lost in job.err
        assert "Restarting (1 of 1)" in job.err
        head.assert_all_is_gone()


@pytest.mark.slow
@pytest.mark.parametrize("seat", [0, 1])
def test_a_spare_stands_in_for_a_node_whose_agent_dies(head, seat):
    job, _ = start_on_two_nodes(head, "--spares", "1")
    training = set(re.findall(r"holding (\w+)", job.out))
    (agent,) = (each for each in head.desk.processes("agent.remote") if each.cmdline()[-1] == str(seat))
    (lost,) = (name for name in training if head.cluster[name].holds(agent))
    agent.kill()
    job.wait_for("holding", 4)
    head.desk.write("go", "")
    assert set(re.findall(r"holding (\w+)", job.wait(0).out)[2:]) == {"node1", "node2", "node3"} - {lost}
    assert job.verdict.endswith(f"--exclude={lost}")
    head.assert_all_is_gone()


@pytest.mark.slow
def test_a_cluster_whose_nodes_an_autoscaler_has_started_may_grow_and_is_waited_for(head):
    with without_ray(head.cluster, "node3", signal.SIGTERM, env="RAY_NODE_TYPE_NAME=gpu-group"):
        head.wait_for_nodes(2)
    try:
        head.start(*ON_RAY, "--nnodes", "4", "report.py").wait_for("It may add nodes.").signal(signal.SIGINT).wait(130)
    finally:
        with without_ray(head.cluster, "node3", signal.SIGTERM):
            head.wait_for_nodes(2)


@pytest.mark.slow
def test_each_node_runs_in_its_own_copy_of_the_shipped_folder(head):
    with without_ray(head.cluster, "node3", signal.SIGTERM, "--temp-dir=/tmp/elsewhere"):
        head.wait_for_nodes(2)
    job = head.run("submit", "--ray-address", DASHBOARD, "--wait", "--nproc-per-node", "1", "report.py")
    assert {report["host"]: report["PWD"].split("/")[2] for report in job.reports} == {
        "node1": "ray", "node2": "ray", "node3": "elsewhere",
    }  # fmt: skip


@pytest.mark.slow
def test_a_node_that_died_under_a_programs_task_is_named_as_the_first_death(head):
    script = """
        import os, time, ray
        ray.init()
        @ray.remote(resources={"node:10.77.0.2": 0.01}, max_retries=0)
        def rollout(mark):
            os.mkdir(mark)
            time.sleep(600)
        ray.get(rollout.remote(os.path.abspath("started")))
    """
    job = head.start("run", "--ray-driver", head.desk.write("a.py", script))
    until((head.desk.folder / "started").exists, "the task")
    with without_ray(head.cluster, "node2", signal.SIGKILL):
        assert "The first death: Ray lost node2, and the task rollout with it." in job.wait(1).verdict
        head.wait_for_nodes(2)


def test_a_lost_node_ends_the_job_and_a_host_outside_the_cluster_cannot_drive(head):
    job, lost = start_on_two_nodes(head)
    with without_ray(head.cluster, lost, signal.SIGKILL):
        assert lost in job.wait(1).verdict
        head.desk.assert_nothing_is_left()
        outside = head.desk.spawn(MUSTER, "run", "--ray-address", HEAD, "report.py", on=head.cluster[lost])
        assert "this host is not a node of the Ray cluster" in outside.wait(2).verdict
