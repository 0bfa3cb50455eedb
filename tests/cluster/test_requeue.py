"""A batch job that loses nodes, is requeued, waits and is stopped: on Slurm 24.11 and, with --sites, on 22.05."""

import json
import re

import pytest
from harness import Batch, Cluster, installed, until
from programs import COUNT_SIGNALS

# Says where it runs, and ends well once there is a file `enough`.
TRAIN = """
import os, socket, time
print("up", socket.gethostname(), "requeues", os.environ.get("SLURM_RESTART_COUNT", 0))
while not os.path.exists("enough"): time.sleep(0.05)
"""
APPEND = "--open-mode=append"


class Site:
    """A user at the login node, node1."""

    def __init__(self, desk, cluster):
        self.desk, self.cluster, self.login = desk, cluster, cluster["node1"]
        desk.write("t.py", TRAIN)
        desk.write("c.py", COUNT_SIGNALS)

    def muster(self, line, **settings):
        return self.desk.run(*line.split(), on=self.login, **settings)

    def sbatch(self, options, line):
        return Batch(self.desk, self.login, f"{APPEND} {options}", line)

    def submit(self, line):
        job = Batch.__new__(Batch)
        job.desk, job.login = self.desk, self.login
        job.id = self.muster(f"submit -o log {APPEND} {line}").out.strip()
        return job

    def ps(self):
        return [(job["scheduler_job"], job["state"]) for job in json.loads(self.muster("ps --json").out)]

    def kill_muster_on(self, node):
        """To the other nodes that is a lost node, and Slurm thinks it healthy."""
        found = [each for each in self.desk.processes("muster") if self.cluster[node].holds(each)]
        agents = [each for each in found if re.search(r"agent\.remote|bin/muster run", " ".join(each.cmdline()))]
        max((each for each in agents if "srun" not in each.name()), key=lambda each: each.create_time()).kill()

    def wait_until_pending(self, job):
        until(lambda: job.fact("JobState") in ("PENDING", "FAILED", "CANCELLED", "TIMEOUT"), lambda: job.log, 200)
        assert job.fact("JobState") == "PENDING", job.log
        until(lambda: not self.desk.processes("t.py"))

    def start_again(self, job):
        self.wait_until_pending(job)
        job.hurry()


@pytest.fixture(params=["newer_cluster", pytest.param("slurm_cluster", marks=pytest.mark.sites)])
def slurm(request, desk):
    yield (site := Site(desk, request.getfixturevalue(request.param)))
    site.login.sh("squeue -ho %F | xargs -r scancel")
    until(lambda: not site.login.sh("squeue -h"))


@pytest.fixture(params=["24.11", "22.05"])
def own_slurm(request, desk, tmp_path_factory):
    """Four hosts, for a test that takes some away."""
    env = {"LAB_OVER": str(installed("newer"))} if request.param == "24.11" else {}
    with Cluster(tmp_path_factory.getbasetemp(), 4, ["slurmctld", "munged"], **env) as cluster:
        cluster.do("slurm")
        yield Site(desk, cluster)


def test_a_submitted_job_that_loses_a_node_runs_elsewhere_and_is_one_history(desk, slurm):
    job = slurm.submit("--name week --hosts node2,node3 --hold t.py")
    assert slurm.ps() == [(job.id, "queued")]
    following = desk.start("logs", "week", "-f", "--timestamps", on=slurm.login)
    slurm.login.sh(f"scontrol release {job.id}")
    job.wait_for("up ", 2)
    slurm.kill_muster_on("node3")
    slurm.wait_until_pending(job)
    assert (job.fact("ExcNodeList"), job.fact("ReqNodeList")) == ("node3", "node2")
    assert slurm.ps() == [(job.id, "queued")] and "nothing to remove" in slurm.muster("clean --all").out
    desk.write("enough", "")
    slurm.start_again(job)
    assert job.wait().fact("ExitCode") == "0:0", job.log
    lines = following.wait(0).out.splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} up", line) for line in lines)
    assert [sorted(line[27:] for line in half) for half in (lines[:2], lines[2:])] == [
        ["node2 requeues 0", "node3 requeues 0"],
        ["node1 requeues 1", "node2 requeues 1"],
    ]
    assert slurm.ps() == [(job.id, "done")]
    shown = slurm.muster(f"show {job.id}").out
    story = r"attempt 0: .* on node\[2-3\].*\n  lost node3(?s:.*)\nrequeued, away from node3; waited .*\nattempt 1: "
    assert re.search(story, shown) and shown.splitlines()[-1].startswith("time lost: ")
    slurm.muster("run --backend local --name week t.py")
    assert len(json.loads(slurm.muster("show week --json").out)["attempts"]) == 1


@pytest.mark.parametrize(
    ("line", "lost"),
    [
        ("srun muster run", "node3"),
        pytest.param("srun muster run", "node2", marks=pytest.mark.slow),
        pytest.param("muster run", "node3", marks=pytest.mark.slow),
        pytest.param("muster run", "node2", marks=pytest.mark.slow),
    ],
)
def test_requeues_are_bounded_and_the_scripts_next_line_waits_for_the_end(slurm, line, lost):
    script = f"{line} --max-requeues 1 t.py\necho went on with $?"
    job = slurm.sbatch("-N2 -w node2,node3", script).wait_for("up ", 2)
    slurm.kill_muster_on(lost)
    slurm.start_again(job)
    assert job.fact("ExcNodeList") == lost and "went on" not in job.log
    assert f"up {lost} requeues 1" not in job.wait_for("requeues 1", 2).log
    slurm.kill_muster_on("node2" if lost == "node3" else "node3")
    job.wait()
    assert job.fact("Restarts") == "1" and "has had its 1 requeue" in job.log
    assert re.search(r"went on with [1-9]", job.log)


@pytest.mark.slow
def test_a_job_that_ends_for_a_blamed_node_is_requeued_away_from_it(desk, slurm):
    job = slurm.sbatch("-N2 -w node2,node3", "muster run --health-check '[ $(hostname) != node3 ]' t.py")
    until(lambda: job.fact("ExcNodeList") == "node3", lambda: job.log)
    desk.write("enough", "")
    slurm.start_again(job)
    assert (job.wait().fact("ExitCode"), job.fact("Restarts")) == ("0:0", "1")
    assert re.search(r"(?s)no ranks: .*node3.*requeued, away from node3.*attempt 0", slurm.muster("show").out)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["node2", "node1"])
def test_a_submitted_job_gets_its_spare_and_shows_each_attempts_step(desk, slurm, lost):
    desk.write("p.py", "print('step 7')" + TRAIN)
    job = slurm.submit("--nnodes 2 --spares 1 --progress step.([0-9]+) p.py").wait_for("up ", 2)
    until(lambda: json.loads(slurm.muster("ps --json").out)[0]["step"] == 7)
    slurm.kill_muster_on(lost)
    job.wait_for("up node3", 1)
    desk.write("enough", "")
    assert (job.wait().fact("ExitCode"), job.fact("Restarts")) == ("0:0", "0"), job.log
    first, second = json.loads(slurm.muster("show --json").out)["attempts"]
    assert (first["failure"]["host"], first["step"], second["step"]) == (lost, 7, 7)


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "expected"), [("node1", ["node1", "(null)"]), ("node2", ["(null)", "node2"])])
def test_a_heterogeneous_job_excludes_the_node_in_its_component(slurm, lost, expected):
    job = slurm.sbatch("-N1 : -N1", "muster run t.py").wait_for("up ", 2)
    slurm.kill_muster_on(lost)
    slurm.wait_until_pending(job)
    assert re.findall(r"ExcNodeList=(\S+)", slurm.login.sh(f"scontrol show job {job.id}")) == expected, job.log
    assert "is cancelled" in slurm.muster("stop t").out


@pytest.mark.slow
def test_a_node_that_nothing_can_replace_is_not_excluded_and_stop_cancels_the_wait(slurm):
    job = slurm.sbatch("-N2 --exclude node1", "muster run t.py").wait_for("up ", 2)
    slurm.kill_muster_on("node3")
    slurm.wait_until_pending(job)
    assert job.fact("ExcNodeList") == "node1" and "no other node can take the place of node3" in job.log
    assert "is cancelled" in slurm.muster("stop t").out
    assert job.fact("JobState") == "CANCELLED" and slurm.ps() == [(job.id, "failed")]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["--no-requeue", "salloc", "exception", "the step is cancelled", "--max-requeues 0"])
def test_these_end_without_a_requeue(desk, slurm, case):
    if case == "salloc":
        job = desk.spawn("salloc", "-N2", "muster", "run", "t.py", on=slurm.login).wait_for("up ", 2)
        slurm.kill_muster_on("node2")
        assert "requeue" not in job.wait(1).err
        return
    desk.write("raises.py", "print('up '); 1 / 0")
    arguments = {"exception": "raises.py", "--max-requeues 0": f"{case} t.py"}.get(case, "t.py")
    job = slurm.sbatch("-N2 " + case * (case == "--no-requeue"), f"muster run {arguments}")
    if case == "the step is cancelled":
        slurm.login.sh(f"scancel --signal=KILL {job.wait_for('up ', 2).id}.0")
    elif case != "exception":
        job.wait_for("up ", 2)
        slurm.kill_muster_on("node2")
    assert (job.wait().fact("JobState"), job.fact("Restarts")) == ("FAILED", "0") and "requeue " not in job.log


@pytest.mark.parametrize(
    ("signal", "how"),
    [
        ("TERM", "scancel"),
        ("USR2", "stop"),
        pytest.param("TERM", "stop", marks=pytest.mark.slow),
        pytest.param("USR2", "scancel", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_or_cancelled_job_does_not_come_back(desk, slurm, signal, how):
    """After USR2 the ranks are saving, until the test lets them go."""
    script = "import signal\nfor each in (15, 12): signal.signal(each, lambda *_: print('saving'))" + TRAIN
    desk.env["MUSTER_DEBUG"] = "1"  # the trace shows when the request to stop has arrived
    job = slurm.submit(f"--requeue-on {signal} {desk.write('s.py', script)}").wait_for("requeues 0", 1)
    if signal == "USR2":
        slurm.login.sh(f"scancel --signal=USR2 {job.id}")
        job.wait_for("saving", 1)
    if how == "scancel":
        slurm.login.sh(f"scancel {job.id}")
    else:
        desk.start("stop", job.id, on=slurm.login)
        until(lambda: "stop_command" in job.log.lower(), lambda: job.log)
    job.wait_for("saving", 1)
    desk.write("enough", "")
    assert job.wait().fact("Restarts") == "0" and "requeueing" not in job.log
    assert slurm.ps() == [(job.id, "stopped")]


@pytest.mark.slow
def test_the_term_of_the_time_limit_requeues(slurm):
    job = slurm.submit("--requeue-on TERM --signal=USR1@1 --time 1 c.py")
    slurm.wait_until_pending(job.wait_for("up ", 1))
    assert job.fact("Restarts") == "1" and "saved" in job.log


@pytest.mark.slow
def test_a_script_that_requeues_itself_is_one_history_beside_the_scripts_other_commands(desk, slurm):
    own = "import os\nif 'SLURM_RESTART_COUNT' not in os.environ: os.system('scontrol requeue $SLURM_JOB_ID')"
    desk.write("own.py", f"print('start', flush=True)\n{own}{TRAIN}")
    desk.write("prepare.py", "open('prepared', 'w')")
    script = "[ -e prepared ] || muster run prepare.py\nmuster run --requeue-on TERM own.py $RANDOM"
    job = slurm.sbatch("-N1", script)
    job.wait_for("start", 1)
    until(lambda: job.fact("JobState") == "PENDING" and not desk.processes("own.py"), lambda: job.log)
    assert slurm.ps() == [(job.id, "done"), (job.id, "queued")]
    desk.write("enough", "")
    slurm.start_again(job)
    assert job.wait().fact("Restarts") == "1" and slurm.ps() == [(job.id, "done")] * 2
    assert slurm.muster("logs own").out.count("start") == 2


def test_the_tasks_of_an_array_are_told_apart_and_those_that_wait_can_be_stopped(desk, slurm):
    desk.write("a.py", "import os; print('task', os.environ['SLURM_ARRAY_TASK_ID'])" + COUNT_SIGNALS)
    array = slurm.submit("--array 0-4%2 a.py").wait_for("up ", 2).id
    assert sorted(slurm.ps()) == [(f"{array}_0", "running"), (f"{array}_1", "running"), (f"{array}_[2-4]", "queued")]
    assert slurm.muster(f"logs {array}_1").out.startswith("task 1\n")
    assert f"{array}_0" in slurm.muster(f"show {array}", code=2).verdict
    slurm.muster(f"stop {array}_3")
    assert slurm.login.sh("squeue -rht PD -o %K").split() == ["2", "4"]
    slurm.muster(f"stop {array}")
    until(lambda: not slurm.login.sh("squeue -h"))
    assert sorted(slurm.ps()) == [(f"{array}_0", "stopped"), (f"{array}_1", "stopped")]


def test_a_queued_job_can_be_stopped_and_one_that_scancel_removed_is_not_queued(slurm):
    first, second = (slurm.submit(f"--name {name} --hold t.py") for name in ("held", "a|long" * 20))
    assert "is cancelled" in slurm.muster("stop --kill held", env={"SQUEUE_PARTITION": "none"}).out
    assert (first.fact("JobState"), second.fact("JobState")) == ("CANCELLED", "PENDING")
    assert slurm.ps()[1] == (second.id, "queued")
    slurm.login.sh(f"scancel {second.id}")
    assert slurm.ps() == [(first.id, "stopped"), (second.id, "ended")]


@pytest.mark.slow
def test_a_job_that_a_task_of_an_array_has_submitted_is_not_taken_for_that_task(desk, slurm):
    desk.write("inner.sh", "#!/bin/sh\nmuster run --requeue-on USR1 c.py SIGUSR1")
    line = f"SLURM_RESTART_COUNT=3 sbatch --parsable -o log {APPEND} inner.sh >inner; sleep 600"
    outer = slurm.sbatch("--array 4", line).wait_for("up ", 1)
    inner = (desk.folder / "inner").read_text().strip()
    until(lambda: slurm.ps() == [(inner, "running")])
    slurm.login.sh(f"scancel --signal=USR1 {inner}")
    until(lambda: f"{inner}:PD" in slurm.login.sh("squeue -ho %A:%t"), lambda: outer.log)
    assert outer.fact("Restarts") == "0" and slurm.ps() == [(inner, "queued")]


def test_submit_gets_the_most_nodes_of_a_range_and_keeps_them_alive(desk, slurm):
    desk.write("enough", "")
    job = slurm.submit("--nnodes 2:3 --nproc-per-node 1 t.py").wait()
    assert job.log.count("up ") == 3
    assert {"--nodes=2-3", "--no-kill"} <= set(slurm.muster("submit --dry-run --nnodes 2:3 t.py").out.split())
    assert "--no-kill" not in slurm.muster("submit --dry-run --nnodes 2 t.py").out


@pytest.mark.slow
def test_an_elastic_job_outlives_a_node_that_slurm_gives_up_and_is_requeued_below_its_least(desk, own_slurm):
    job = own_slurm.submit("--nnodes 2:3 --exclude node4 t.py").wait_for("up ", 3)
    own_slurm.login.sh("scontrol update node=node3 state=down reason=test")
    job.wait_for("up ", 5)
    assert (job.fact("JobState"), job.fact("Restarts")) == ("RUNNING", "0")
    own_slurm.login.sh("scontrol update node=node2 state=down reason=test")
    own_slurm.wait_until_pending(job)
    own_slurm.login.sh("for each in 2 3; do scontrol update node=node$each state=resume || :; done")
    desk.write("enough", "")
    own_slurm.start_again(job)
    assert job.wait().fact("ExitCode") == "0:0", job.log


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--no-kill"])
def test_a_job_is_requeued_once_when_slurm_misses_the_node_first(desk, own_slurm, options):
    job = own_slurm.sbatch(f"-N2 --exclude node1 {options}", "muster run t.py").wait_for("up ", 2)
    own_slurm.login.sh("scontrol update node=node3 state=down reason=test")
    own_slurm.wait_until_pending(job)
    assert own_slurm.ps() == [(job.id, "queued")]
    desk.write("enough", "")
    own_slurm.start_again(job)
    assert (job.wait().fact("ExitCode"), job.fact("Restarts")) == ("0:0", "1"), job.log
    assert own_slurm.ps() == [(job.id, "done")]


@pytest.mark.slow
@pytest.mark.parametrize("line", ["muster run", "srun muster run"])
@pytest.mark.parametrize("lost", ["node3", "node2"], ids=["another", "the one with the script"])
def test_a_node_that_is_cut_off_for_a_while_is_added_to_the_users_exclusions(desk, own_slurm, line, lost):
    job = own_slurm.sbatch("-N2 --exclude node1", f"{line} t.py\necho went on").wait_for("up ", 2)
    own_slurm.cluster[lost].sh("ip link set eth0 down")
    until(lambda: "scontrol failed" in job.log or job.fact("Restarts") == "1", lambda: job.log, 200)
    own_slurm.cluster[lost].sh("ip link set eth0 up")
    desk.write("enough", "")
    own_slurm.start_again(job)
    assert job.fact("ExcNodeList") == {"node2": "node[1-2]", "node3": "node[1,3]"}[lost], job.log
    assert (job.wait().fact("ExitCode"), job.fact("Restarts")) == ("0:0", "1"), job.log
    assert job.log.count("went on") == 1 and "up node4 requeues 1" in job.log
    assert own_slurm.ps() == [(job.id, "done")]
