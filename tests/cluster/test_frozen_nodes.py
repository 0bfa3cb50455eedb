"""Frozen code on other hosts, in Slurm's queue, and through a requeue."""

import os
from contextlib import contextmanager

import pytest
from harness import Batch, until

SCRIPT = "import model, os\nprint('rate', model.RATE, os.environ.get('SITE'))\n"


@contextmanager
def own_disks(desk, cluster):
    """node2 and node3 share no store with node1, and have an older copy of the project."""
    project, store = desk.folder / "project", desk.folder / ".state"
    store.mkdir(exist_ok=True)
    for name in ("node2", "node3"):
        cluster[name].sh(f"mount -t tmpfs none {store}; mount -t tmpfs none {project}")
        cluster[name].sh(f"echo RATE = 0 > {project}/model.py")
    try:
        yield project
    finally:
        for name in ("node2", "node3"):
            cluster[name].sh(f"umount -l {store} {project}")


def write_project(desk, size):
    desk.write("project/t.py", SCRIPT)
    desk.write("project/model.py", f"RATE = 1  # {os.urandom(size // 2).hex()}")


@pytest.mark.parametrize(
    ("backend", "size"),
    [
        ("ssh", 0),
        ("ssh", 1 << 20),
        ("slurm", 1 << 20),
        ("mpi", 1 << 20),
        pytest.param("pdsh", 1 << 20, marks=pytest.mark.slow),
    ],
)
def test_hosts_with_disks_of_their_own_run_the_drivers_code(desk, slurm_cluster, backend, size):
    write_project(desk, size)
    with own_disks(desk, slurm_cluster) as project:
        arguments = "--backend", backend, "--hosts", "node2,node3", "t.py"
        job = desk.run("run", *arguments, on=slurm_cluster["node1"], cwd=project)
    assert job.lines == ["rate 1 None"] * 2


def test_a_submitted_job_runs_the_code_profile_and_hostfile_of_its_command(desk, slurm_cluster):
    def submit():
        options = "--backend", "slurm", "--hold", "--hostfile", "hosts", "-o", "%j.log"
        return desk.run("submit", *options, "t.py", "sweep.yaml", on=login).out.strip()

    def log_of(job):
        login.sh(f"scontrol release {job}")
        until(lambda: not login.sh(f"squeue -h -j {job}"))
        return (desk.folder / f"{job}.log").read_text()

    login = slurm_cluster["node1"]
    files = {"t.py": SCRIPT, "model.py": "RATE = 1", "muster.toml": "[env]\nSITE = 'a'", "hosts": "node2\nnode3"}
    for name, text in (files | {"sweep.yaml": "lr: 1"}).items():
        desk.write(name, text)
    first, second = submit(), submit()
    for name in files:
        (desk.folder / name).unlink()
    desk.write("sweep.yaml", "lr: 2")
    desk.run("clean", "--all", on=login)
    assert "frozen 2" in desk.run("show", first, on=login).out
    log = log_of(first)
    assert log.count("rate 1 a") == 2 and log.count("not frozen: sweep.yaml") == 1, log

    for name, text in (files | {"model.py": "RATE = 200"}).items():
        desk.write(name, text)
    for path in desk.folder.glob(".state/muster/code/*.pack"):
        path.unlink()
    assert "Submit it again" in (log := log_of(second)) and "rate" not in log

    login.sh(f"scancel {submit()}")
    assert "removed the frozen code" in desk.run("clean", on=login).out


@pytest.mark.parametrize("start", ["", pytest.param("srun", marks=pytest.mark.slow)])
def test_a_requeued_batch_script_runs_the_code_of_its_first_start(desk, slurm_cluster, start):
    login = slurm_cluster["node1"]
    desk.write("t.py", SCRIPT + "import time\nif 'SLURM_RESTART_COUNT' not in os.environ: time.sleep(600)")
    desk.write("model.py", "RATE = 1")
    line = f"{start} muster run first.py && {start} muster run t.py"
    desk.write("first.py", "import model\nprint('first', model.RATE)")
    batch = Batch(desk, login, "-N2 --requeue --open-mode=append", line).wait_for("rate 1", 2)
    desk.write("model.py", "RATE = 200")
    desk.run("clean", "--all", on=login)
    login.sh(f"scontrol requeue {batch.id}")
    until(lambda: batch.fact("JobState") == "PENDING")
    batch.hurry()
    assert batch.wait().log.count("rate 1") == batch.log.count("first 1") == 4, batch.log
