"""Batch scripts as users write them, on Slurm 24.11 and, with --sites, on 22.05. Each host has 4 CPUs and 2 GPUs."""

import re
import sys

import pytest
from harness import BIN, Batch, reports_in, until
from programs import COUNT_SIGNALS, MPI_WORLD, REPORT, brief

OF_A_TASK = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK"]
# sbatch's options, and the GPUs that they get on each node.
SHAPES = {
    "-N2 --gres=gpu:2": [2, 2],
    "-N2 --gpus-per-node=2": [2, 2],
    "-N2 --ntasks-per-node=2 --gpus-per-task=1": [2, 2],
    "-n3 --gpus-per-task=1": [2, 1],
    "-N2 --gpus=4": [2, 2],
    "-N2 --gpus=3": [2, 1],
    "--gpus=4 --ntasks-per-gpu=1": [2, 2],
    "-n4 --ntasks-per-gpu=1": [2, 2],
    "-N2 --exclusive": [2, 2],
    "-N2 --gpus-per-socket=1 --sockets-per-node=2 --ntasks-per-node=2": [2, 2],
}


@pytest.fixture(params=["newer_cluster", pytest.param("slurm_cluster", marks=pytest.mark.sites)])
def login(request, desk):
    desk.write("r.py", brief(REPORT, *OF_A_TASK))
    yield (host := request.getfixturevalue(request.param)["node1"])
    host.sh("squeue -ho %A | xargs -r scancel")


@pytest.fixture
def sh(desk, login):
    return lambda line, **more: desk.spawn("bash", "-c", line, on=login, **more)


def gpus_in_use(reports):
    """How many on each node, the most first, after a check that they make one world with a GPU for each rank."""
    assert [(int(r["RANK"]), int(r["WORLD_SIZE"])) for r in reports] == [(n, len(reports)) for n in range(len(reports))]
    used = {(r["host"], r["CUDA_VISIBLE_DEVICES"].split(",")[int(r["LOCAL_RANK"])]) for r in reports}
    assert len(used) == len(reports)
    hosts = [host for host, _ in used]
    return sorted(map(hosts.count, set(hosts)), reverse=True)


def test_the_newer_cluster_runs_the_newer_programs(newer_cluster):
    assert re.search(r"(?s)24\.11.*Open MPI\) 5\.", newer_cluster["node2"].sh("srun --version; mpirun --version"))


@pytest.mark.parametrize("options", SHAPES)
def test_every_granted_gpu_gets_a_rank(desk, login, options):
    job = Batch(desk, login, options, "muster run r.py").wait()
    assert gpus_in_use(job.reports) == SHAPES[options] and job.fact("ExitCode") == "0:0", job.log


@pytest.mark.parametrize("options", SHAPES)
def test_with_srun_in_front_every_gpu_gets_a_rank_or_none_starts(desk, login, options):
    job = Batch(desk, login, options, "srun muster run r.py").wait()
    if re.search("per-task|per-gpu|per-socket|exclusive", options) and not job.reports:
        assert job.fact("ExitCode") != "0:0" and re.search("--gpus-per-node|srun: error: Unable to create", job.log)
    else:
        assert gpus_in_use(job.reports) == SHAPES[options], job.log


@pytest.mark.parametrize("options", ["-N2 --gres=gpu:2", "-n3 --gpus-per-task=1", "-N2 --gpus=3", "-N2 --exclusive"])
def test_every_gpu_is_used_without_scontrol_too(desk, login, options):
    job = Batch(desk, login, options, f"mkdir bin; ln -s /usr/bin/srun bin; PATH={BIN}:$PWD/bin muster run r.py").wait()
    assert gpus_in_use(job.reports) == SHAPES[options], job.log


def test_a_part_of_the_job_has_the_gpus_of_its_nodes(desk, login):
    assert gpus_in_use(Batch(desk, login, "-N2 --gpus=4", "muster run --nnodes 1 r.py").wait().reports) == [2]


def test_without_srun_a_job_of_several_nodes_does_not_train_on_one(desk, login):
    job = Batch(desk, login, "-N2 --gpus-per-node=2", f"PATH={BIN} muster run r.py").wait()
    assert job.fact("ExitCode") == "2:0" and "no srun on PATH" in job.log and not job.reports


def test_a_step_that_got_fewer_gpus_than_the_job_has_is_refused(desk, login):
    desk.write("bin/srun", '#!/bin/bash\nexec /usr/bin/srun "${@/--gpus-per-node=2/--gpus-per-node=1}"')
    job = Batch(desk, login, "-N2 --gpus=4", "PATH=$PWD/bin:$PATH muster run r.py").wait()
    assert job.fact("ExitCode") == "2:0" and "4 GPUs" in job.log and not job.reports, job.log


@pytest.mark.parametrize("typed", ["srun --overlap ./wrapper.sh", "./wrapper.sh", "muster run r.py"])
def test_what_is_typed_in_the_shell_of_srun_pty_is_one_job(desk, sh, typed):
    desk.write("wrapper.sh", "#!/bin/bash\nmuster run r.py\nexit\n")
    desk.write("in_pty.py", "import pty, sys; pty.spawn(sys.argv[1:])")
    line = f"{sys.executable} in_pty.py srun -N2 --gres=gpu:2 --pty bash --norc"
    sh(line, input=f"{typed} >log; exit\n".encode()).wait(0)
    assert gpus_in_use(reports_in((desk.folder / "log").read_text())) == [2, 2]


@pytest.mark.parametrize(
    "parent", ["srun -n1 -w node3 --cpu-bind=map_cpu:0", "srun -n1 -w node3 muster run --no-python"]
)
@pytest.mark.parametrize("submit", ["sbatch {} job.sh", "muster submit {} r.py"])
def test_a_job_that_a_step_or_a_rank_submits_owes_it_nothing(desk, sh, login, parent, submit):
    desk.write("job.sh", "#!/bin/sh\nmuster run r.py")
    sh(f"{parent} {submit.format('--nodes=2 --gres=gpu:2 -o log')}").wait(0)
    until(lambda: not login.sh("squeue -h"))
    reports = reports_in((desk.folder / "log").read_text())
    assert gpus_in_use(reports) == [2, 2] and {r["SLURM_NTASKS"] for r in reports} == {"4"}


def test_the_users_defaults_for_srun_do_not_reach_our_step(desk, login):
    defaults = "SRUN_OUTPUT=o-%t.log SRUN_ERROR=e.log SLURM_LABELIO=1 SLURM_STDINMODE=none SLURM_GRES=gpu:1"
    job = Batch(desk, login, "-N2 --gpus-per-node=2", f"{defaults} muster run r.py").wait()
    assert gpus_in_use(job.reports) == [2, 2], job.log


def test_the_users_defaults_for_sbatch_do_not_lose_a_variable(desk, sh):
    desk.write("t.py", "import os; print('got', os.environ['FOO'])")
    assert "got 1" in sh("SBATCH_EXPORT=NONE FOO=1 muster submit --wait --env FOO t.py").wait(0).out


def test_the_sites_mpi_plugin_holds(desk, sh):
    desk.write("m.py", brief(MPI_WORLD))
    assert "--mpi=pmix" in sh("salloc -N2 muster run --dry-run m.py").wait(0).out
    for script in ("m.py", "r.py"):
        assert "--mpi" not in sh(f"SLURM_MPI_TYPE=pmi2 salloc -N2 muster run --dry-run {script}").wait(0).out
    job = sh("SLURM_MPI_TYPE=pmi2 salloc -N2 muster run --nproc-per-node 2 r.py").wait(0)
    assert len(job.reports) == 4 and not any("PMI_RANK" in report for report in job.reports)


def test_under_crays_plugin_slurms_own_variables_count(desk, newer_cluster):
    desk.write("r.py", brief(REPORT))
    job = desk.spawn(
        "sh", "-c", "srun -N2 --ntasks-per-node=2 --mpi=cray_shasta muster run r.py", on=newer_cluster["node1"]
    )
    assert job.wait(0).layout == ["node1:0", "node1:1", "node2:0", "node2:1"]


@pytest.mark.parametrize("line", ["muster run", "srun muster run", "srun -n2 --ntasks-per-node=1 -c4 muster run"])
def test_a_rank_has_the_variables_of_a_task_of_its_own(desk, login, line):
    script = f"srun -c2 {sys.executable} r.py >plain\n{line} r.py"
    job = Batch(desk, login, "-N2 --gpus-per-node=2 --ntasks-per-node=2 -c2", script).wait()
    plain, ours = reports_in((desk.folder / "plain").read_text()), job.reports
    assert len(ours) == 4 and all(report["SLURM_PROCID"] == report["RANK"] for report in ours), job.log
    assert sorted([r[name] for name in OF_A_TASK] for r in plain) == [[r[name] for name in OF_A_TASK] for r in ours]


def test_under_srun_the_ranks_of_torchrun_keep_the_tasks_variables(sh):
    job = sh("srun -N2 muster torchrun --nnodes 2 --nproc-per-node 2 r.py").wait(0)
    assert [report["SLURM_PROCID"] for report in job.reports] == list("0011")


@pytest.mark.parametrize(
    ("options", "cpus"),
    [("--gpus-per-node 2", 2), ("--gres=gpu:2", 2), ("-G2 -N1", 2), ("--nproc-per-node 3", 3), ("--gres=gpu:2 -c1", 1)],
)
def test_submit_asks_for_a_cpu_for_each_rank_unless_told(sh, options, cpus):
    reports = sh(f"muster submit --wait {options} r.py").wait(0).reports
    assert len(reports) >= 2 and {report["SLURM_CPUS_ON_NODE"] for report in reports} == {str(cpus)}


@pytest.mark.parametrize("pattern", ["o-%N.txt", "o-%4j-%u-%x.txt", "o-%%-%A-%a-%n-%t-%s-%J.txt"])
def test_wait_follows_every_pattern_of_a_file_name(sh, pattern):
    assert len(sh(f"muster submit --wait -Q -o '{pattern}' r.py").wait(0).reports) == 1


def test_wait_shows_every_task_of_an_array_and_fails_if_one_did(desk, sh):
    desk.write("t.py", "import os; print('task', n := os.environ['SLURM_ARRAY_TASK_ID']); exit(3 * (n == '1'))")
    job = sh("muster submit --wait --array 1-3 t.py").wait(3)
    assert re.findall(r"(?m)^task (\d)$", "\n".join(job.lines)) == list("123") and "_1 failed with code 3" in job.err


def test_wait_asks_the_cluster_that_took_the_job(desk, sh):
    """A second cluster needs slurmdbd, so sbatch's answer is faked."""
    desk.write("bin/sbatch", '#!/bin/bash\necho "$(/usr/bin/sbatch "${@/#--clusters=*/--no-requeue}");other"')
    desk.write("bin/scontrol", '#!/bin/bash\n[[ $1$2 == -Mother ]] && exec /usr/bin/scontrol "${@:3}"')
    assert len(sh("PATH=$PWD/bin:$PATH muster submit --wait --clusters=other r.py").wait(0).reports) == 1


def test_a_time_with_a_unit_reaches_slurm(sh, login):
    number = int(sh("muster submit --hold --time 2h r.py").wait(0).out)
    assert "TimeLimit=02:00:00" in login.sh(f"scontrol show job {number}")


def test_requeueing_the_last_task_of_an_array_leaves_the_others(desk, login):
    desk.write("c.py", COUNT_SIGNALS)
    job = Batch(desk, login, "--array 1-3 --requeue --open-mode=append", "muster run --requeue-on USR1 c.py SIGUSR1")
    job.wait_for("up ", 3)
    login.sh(f"scancel --signal=USR1 {job.id}_3")
    until(lambda: "PD" in login.sh("squeue -ho %t"), lambda: job.log)
    assert sorted(login.sh("squeue -rho %K:%t").split()) == ["1:R", "2:R", "3:PD"]


@pytest.mark.slow
def test_tasks_wait_for_a_node_that_comes_over_a_minute_late(sh):
    job = sh("srun -N2 bash -c 'sleep $((SLURM_NODEID * 70)); muster torchrun --nnodes 2 r.py'")
    assert job.wait(0).layout == ["node1:0", "node2:0"]
