"""Real Slurm, on hosts whose names resolve to loopback and that have a decoy docker0."""

import json
import re
import sys

import pytest
from harness import Batch, until
from programs import ALL_REDUCE, COUNT_SIGNALS, MPI_WORLD, REPORT, SLEEP, brief


@pytest.fixture
def login(slurm_cluster):
    yield (host := slurm_cluster["node1"])
    host.sh("squeue -ho %A | xargs -r scancel")


@pytest.fixture
def sh(desk, login):
    desk.write("r.py", brief(REPORT))
    return lambda line, **more: desk.spawn("sh", "-c", line, on=login, **more)


def test_one_line_in_a_batch_script_trains_on_all_that_was_granted(desk, login):
    desk.write("a.py", brief(ALL_REDUCE))
    job = Batch(desk, login, "-N2 -n4 -c2 --gpus-per-task=1 --export=NONE", "muster run a.py").wait()
    reports = [json.loads(line) for line in job.log.splitlines() if line.startswith("{")]
    assert job.fact("ExitCode") == "0:0" and len(reports) == 4, job.log
    assert {(r["sum"], r["CUDA_VISIBLE_DEVICES"], r["SLURM_CPUS_ON_NODE"]) for r in reports} == {(10, "0,1", "4")}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("salloc -N3 muster run --nnodes 2 r.py", "node1:0 node2:0"),
        ("salloc -N3 muster run --hosts node3:2,node2 r.py", "node2:0 node3:0 node3:1"),
        ("salloc -N1 --gpus-per-node=2 : -N2 muster run r.py", "node1:0 node1:1 node2:0 node3:0"),
        ("salloc -N2 muster torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node1 r.py", "node1:0 node1:1 node2:0 node2:1"),
        ("salloc -N2 muster torchrun --nproc-per-node 2 r.py", "node1:0 node1:1"),
        ("salloc -N2 muster deepspeed --launcher slurm -H hosts r.py", "node1:0 node1:1 node2:0 node2:1"),
        ("muster run --backend slurm --hosts node3:2,node2 r.py", "node3:0 node3:1 node2:0"),
        ("srun -N2 --gpus-per-node=2 muster run r.py", "node1:0 node1:1 node2:0 node2:1"),
        ("srun -N2 -n3 -m cyclic muster run r.py", "node1:0 node2:0 node1:1"),
        ("salloc -N3 srun -N2 -n2 -w node2,node3 muster run r.py", "node2:0 node3:0"),
        ("srun -n2 -N1 muster run r.py : -N2 muster run r.py", "node1:0 node1:1 node2:0 node3:0"),
        ("srun -N2 muster torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node1:29500 r.py", "node1:0 node1:1 node2:0 node2:1"),
        ("srun -N2 sh -c 'muster torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr node1 r.py'", "node1:0 node2:0"),
        ("srun -N2 muster torchrun --nnodes 2 --nproc-per-node 2 r.py", "node1:0 node1:1 node2:0 node2:1"),
        ("srun -N2 --ntasks-per-node=2 muster deepspeed r.py", "node1:0 node1:1 node2:0 node2:1"),
    ],
)  # fmt: skip
def test_each_shape_of_job_is_one_world_with_its_master_where_rank_0_runs(desk, sh, line, expected):
    desk.write("hosts", "node1 slots=2\nnode2 slots=2")
    job = sh(line).wait(0)
    assert job.layout == expected.split()
    assert [(int(r["RANK"]), int(r["WORLD_SIZE"])) for r in job.reports] == [
        (n, len(job.reports)) for n in range(len(job.reports))
    ]
    (master,) = {report["MASTER_ADDR"] for report in job.reports}
    assert master in (expected[:5], f"10.77.0.{expected[4]}") or (
        "node2" not in expected and master in ("127.0.0.1", "localhost")
    )


def test_standalone_commands_under_srun_stay_apart(sh):
    job = sh("srun -N2 muster torchrun --standalone r.py").wait(0)
    assert [report["WORLD_SIZE"] for report in job.reports] == ["1", "1"] and "a job of its own" in job.err


def test_it_works_from_the_shell_of_srun_pty(desk, sh):
    desk.write("in_pty.py", "import pty, sys; pty.spawn(sys.argv[1:])")
    typed = b"muster run r.py >log; exit\n"
    sh(f"{sys.executable} in_pty.py srun -N2 --pty bash --norc", input=typed).wait(0)
    assert sorted(json.loads(line)["host"] for line in (desk.folder / "log").read_text().splitlines()) == [
        "node1",
        "node2",
    ]


def test_two_steps_at_once_train_apart(desk, sh):
    desk.write("a.py", brief(ALL_REDUCE))
    job = sh(
        "salloc -N2 -n6 sh -c 'srun --overlap -n2 muster run a.py & srun --overlap -n3 muster run a.py; wait'"
    ).wait(0)
    assert sorted(report["sum"] for report in job.reports) == [3, 3, 6, 6, 6]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("srun -N2 -n4 --gpus-per-task=1 muster run r.py", "--gpus-per-node instead of --gpus-per-task"),
        ("srun -N2 -n4 muster run --nproc-per-node 3 r.py", "one task on each node, or one for each rank"),
        ("srun -N2 muster run nope.py", "node[1-2]: there is no script nope.py"),
        ("salloc -N2 muster run --nnodes 3 r.py", "the Slurm job has 2"),
        ("salloc -N2 muster torchrun --nnodes 2 --node-rank 0 --master-addr node1 --join-timeout 1 r.py", "put srun in front"),
        ("srun -N2 muster torchrun --nnodes 2 --node-rank 0 --master-addr node1 r.py", "node rank 0 was given twice"),
        ("srun -N2 --mpi=none muster run m.py", "--mpi=pmix"),
        ("muster submit --partition nowhere r.py", "nvalid partition"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(desk, sh, line, words):
    desk.write("m.py", brief(MPI_WORLD))
    job = sh(line).wait()
    assert job.code and words in job.err and not job.reports, job


@pytest.mark.parametrize("line", ["muster run", "srun muster run"])
def test_a_failure_ends_the_step_and_slurm_records_the_ranks_code(desk, login, line):
    desk.write("f.py", "import os, sys, time\nsys.exit(42) if os.environ['RANK'] == '2' else time.sleep(600)")
    job = Batch(desk, login, "-N3", f"{line} f.py").wait()
    assert job.fact("ExitCode") == "42:0" and job.log.count("rank 2 on node3 exited with code 42") == 1


@pytest.mark.parametrize("line", ["muster run", "srun muster run"])
def test_slurms_signals_reach_each_rank_once_with_time_to_save(desk, login, line):
    desk.write("c.py", COUNT_SIGNALS)
    job = Batch(desk, login, "-N2", f"{line} --nproc-per-node 2 c.py").wait_for("up ", 4)
    login.sh(f"scancel --signal=USR1 {job.id}")
    job.wait_for("got SIGUSR1", 4)
    login.sh(f"scancel {job.id}")
    job.wait_for("saved", 4).wait()
    assert [job.log.count(words) for words in ("got SIGUSR1", "got SIGTERM")] == [4, 4]


def test_requeue_on_passes_the_signal_on_waits_and_requeues(desk, login):
    desk.write("c.py", COUNT_SIGNALS)
    job = Batch(desk, login, "-N2 --requeue --open-mode=append", "muster run --requeue-on USR1 c.py SIGUSR1").wait_for(
        "up ", 2
    )
    login.sh(f"scancel --signal=USR1 {job.id}")
    until(lambda: job.fact("JobState") == "PENDING", lambda: job.log)
    assert job.log.count("saved") == job.log.count("got SIGUSR1") == 2
    job.hurry()
    assert job.fact("Restarts") == "1"


def test_a_job_can_be_inspected_and_stopped_from_the_login_node(desk, slurm_cluster, login):
    desk.write("s.py", SLEEP)
    job = Batch(desk, login, "-N2 -w node2,node3", "srun muster run --name far s.py").wait_for("up ", 2)
    assert re.search(r"far +running", desk.run("ps", on=login).out)
    assert "ranks 0-1 on node[2-3] are in <module>" in desk.run("stacks", "far", on=login).out
    desk.run("stop", "far", on=login)
    assert job.wait().fact("ExitCode") == "143:0" and desk.run("logs", on=login).lines == ["up 0", "up 1"]


def test_a_script_that_uses_mpi4py_gets_the_job_as_its_world(desk, sh):
    desk.write("m.py", brief(MPI_WORLD))
    job = sh("salloc -N2 muster run --nproc-per-node 2 m.py").wait(0)
    assert [(r["mpi"], r["LOCAL_RANK"]) for r in job.reports] == [([n, 4, 4], str(n % 2)) for n in range(4)]


def test_submit_passes_options_on_follows_the_output_and_returns_the_code(desk, login):
    desk.write("argparse.py", "raise SystemExit('a file of the user stood in for a module')")
    script = desk.write("r.py", REPORT + "import time; time.sleep(0.5); sys.exit(3)")
    options = ["--backend", "slurm", "--nnodes", 1, "--time", 7, "--exclusive", "-p", "main", "--comment=a b"]
    plan = json.loads(desk.run("submit", *options, "--dry-run", "--json", script, on=login).out)
    assert {"--time", "7", "--exclusive", "--comment=a b"} <= set(plan["command"]) and " run " in plan["script"]
    job = desk.run("submit", *options, "--wait", script, "$x 'y'\n#SBATCH -N9", "", on=login, code=3)
    assert job.reports[0]["argv"] == ["$x 'y'\n#SBATCH -N9", ""]
    lost = desk.run("submit", "--wait", "--output", "none/%j.out", script, on=login, code=None)
    assert lost.code and "left no output at" in lost.verdict and "/none/" in lost.verdict
    number = desk.run("submit", "--hold", "-t", 7, script, on=login).out.strip()
    assert "TimeLimit=00:07:00" in login.sh(f"scontrol show job {int(number)}")


def test_discover_gives_a_script_under_bare_srun_its_place(desk, sh):
    desk.write("a.py", "import muster; assert muster.discover().nodes == 2" + brief(ALL_REDUCE))
    job = sh(f"srun -N2 -n3 -m cyclic {sys.executable} a.py").wait(0)
    assert job.layout == ["node1:0", "node2:0", "node1:1"] and {report["sum"] for report in job.reports} == {6}


@pytest.mark.parametrize("export", ["", "--export=NONE", "--export=PATH"])
def test_the_value_of_env_reaches_a_queued_job_but_not_its_script(desk, sh, export):
    desk.write("t.py", "import os; print(os.environ['HF_TOKEN'][::-1])")
    line = f"muster submit {export} --env 'HF_TOKEN=hf_abc$def\"ghi'"
    assert "hf_abc" not in sh(f"{line} --dry-run t.py").wait(0).out
    job = sh(f"{line} --wait t.py").wait(0)
    assert 'ihg"fed$cba_fh' in job.out


def test_wait_outlives_an_scontrol_that_times_out(desk, sh):
    flaky = (
        "#!/bin/sh\n[ -e failed ] && exec /usr/bin/scontrol \"$@\"\ntouch failed\necho 'Socket timed out' >&2; exit 1"
    )
    desk.write("bin/scontrol", flaky)
    desk.write("t.py", "print('trained'); exit(3)")
    assert "trained" in sh("PATH=$PWD/bin:$PATH muster submit --wait t.py").wait(3).out
