"""--each and --watch on several hosts, and sweeps in Slurm's queue."""

import json
import os
import re

import pytest
from harness import Batch

SAY = "import os, sys; print('x' * 50_000, 'run', sys.argv[1], os.environ['RANK'])"


def test_each_hosts_output_goes_into_the_record_of_its_run(desk, cluster):
    desk.run("run", "--hosts", "node[1-3]", "--each", "n=0,1,2", desk.write("s.py", SAY), "{n}", on=cluster["node1"])
    for n in "012":
        said = re.findall(r"run (\d \d)", desk.run("logs", f"s,n={n}", on=cluster["node1"]).out)
        assert sorted(said) == [f"{n} {rank}" for rank in range(3)]


def test_under_srun_all_tasks_take_the_runs_together(desk, slurm_cluster):
    script = desk.write("s.py", "import sys; print('run', sys.argv[1]); exit(int(sys.argv[1]))")
    job = Batch(desk, slurm_cluster["node1"], "-N2", f"srun muster run --each n=0,5,0 {script} {{n}}").wait()
    assert (job.fact("ExitCode"), job.log.count("run 0\n"), job.log.count("2 of 3 runs succeeded")) == ("5:0", 4, 1)


def test_a_submitted_sweep_is_one_array_and_the_first_failure_goes_by_the_table(desk, slurm_cluster):
    login = slurm_cluster["node1"]
    script = desk.write("s.py", "import sys, time; time.sleep(2 * (sys.argv[1] == '7')); exit(int(sys.argv[1]))")
    job = desk.run("submit", "--wait", "--each", "n=0,7,3", "--array", "%2", script, "{n}", on=login, code=7)
    (array,) = re.findall(r"submitted Slurm job (\d+)", job.err)
    assert re.search(rf"0 +{array}_0 +done\n +7 +{array}_1 +failed with code 7\n +3 +{array}_2 +failed", job.verdict)
    listed = json.loads(desk.run("ps", "--json", on=login).out)
    assert sorted((each["scheduler_job"], each["name"]) for each in listed) == [
        (f"{array}_{at}", f"s,n={n}") for at, n in enumerate("073")
    ]


@pytest.mark.parametrize("way", ["muster run --hosts node[1-3]", "salloc -N3 muster run", "salloc -N3 srun muster run"])
def test_every_host_runs_each_save(desk, slurm_cluster, way):
    desk.write("large.py", f"DATA = '{os.urandom(400_000).hex()}'")  # it takes several pieces
    desk.write("s.py", "import large; print('version 0')")
    job = desk.spawn(*way.split(), "--watch", "s.py", on=slurm_cluster["node1"]).wait_for("waiting for the next save")
    for version in (1, 2):
        desk.write("s.py", f"import large; print('version {version}')")
        job.wait_for("waiting for the next save", version + 1)
    desk.run("stop", on=slurm_cluster["node1"])
    assert job.wait(143).lines == [f"version {version}" for version in range(3) for _ in range(3)]
