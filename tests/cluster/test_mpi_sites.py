"""Open MPI 4.1 and 5.0.7 as sites set them up; with --sites, also Intel MPI, MVAPICH and Open MPI 5.0.11."""

import os

import pytest
from harness import MUSTER, installed
from programs import MPI_WORLD, REPORT, brief

ALL_CPUS = len(os.sched_getaffinity(0))
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
CHOICES = {"slurm_cluster": "OMPI_MCA_oob_tcp_if_include", "newer_cluster": "PRTE_MCA_prte_if_include"}


@pytest.fixture(params=CHOICES)
def open_mpi(request, desk):
    """Runs a line on hosts that have a decoy docker0. $CHOICE is the variable that names mpirun's interface."""
    desk.write("r.py", brief(REPORT))
    host, env = request.getfixturevalue(request.param)["node1"], AS_ROOT | {"CHOICE": CHOICES[request.param]}
    return lambda line: desk.spawn("bash", "-c", line.replace("muster", MUSTER), on=host, env=env)


def test_a_task_for_each_node_does_not_pin_its_ranks_to_one_core(open_mpi):
    job = open_mpi("env $CHOICE=eth0 mpirun --map-by ppr:1:node -H node2,node3 muster run --nproc-per-node 2 r.py")
    assert [report["cpus"] for report in job.wait(0).reports] == [ALL_CPUS] * 4


@pytest.mark.parametrize("choice", ["", "env $CHOICE=eth0"])
def test_a_driven_job_runs_with_the_users_choice_of_interface_or_with_ours(open_mpi, choice):
    job = open_mpi(f"{choice} muster run --backend mpi --hosts node3:2,node2 r.py").wait(0)
    assert job.layout == ["node3:0", "node3:1", "node2:0"] and {report["cpus"] for report in job.reports} == {ALL_CPUS}


def test_the_sites_choice_of_interface_in_a_file_holds(desk, open_mpi):
    desk.write(".openmpi/mca-params.conf", "# the site's\noob_tcp_if_include = eth0\n")
    desk.write(".prte/mca-params.conf", "prte_if_include = eth0\n")
    assert len(open_mpi("HOME=$PWD muster run --backend mpi --hosts node2,node3 r.py").wait(0).reports) == 2


def test_hosts_may_have_their_full_names(open_mpi):
    job = open_mpi("muster run --backend mpi --hosts node3.lab.example,node2.lab.example r.py")
    assert job.wait(0).layout == ["node3:0", "node2:0"]


def test_a_job_id_that_only_the_first_node_has_does_not_split_the_job(open_mpi):
    job = open_mpi("env $CHOICE=eth0 PBS_JOBID=7.pbs mpirun -H node1,node2 muster run --join-timeout 20 r.py")
    assert job.wait(0).layout == ["node1:0", "node2:0"]


def test_comm_world_is_the_job_under_open_mpi_5(desk, newer_cluster):
    desk.write("m.py", brief(MPI_WORLD))
    env = {"OMPI_MCA_btl_tcp_if_include": "eth0"}
    job = desk.run("run", "--hosts", "node2:2,node3", "m.py", on=newer_cluster["node1"], env=env)
    assert [report["mpi"] for report in job.reports] == [[0, 3, 3], [1, 3, 3], [2, 3, 3]]


def test_agents_that_are_not_where_they_were_sent_are_refused(desk, mpi_cluster):
    desk.write("bin/mpirun", '#!/bin/bash\nexec mpiexec.mpich "${@/node3:1/node2:1}"')
    line = f"PATH=$PWD/bin:$PATH muster run --backend mpi --mpi-flavour mpich --hosts node2,node3 {desk.write('r.py', REPORT)}"
    job = desk.spawn("sh", "-c", line, on=mpi_cluster["node1"]).wait(2)
    assert "node3" in job.verdict and "node2" in job.verdict and not job.reports


@pytest.fixture(params=["impi", "mvapich", "openmpi"])
def other_mpi(request, desk, cluster):
    folder = installed(request.param)
    desk.write("r.py", brief(REPORT))
    env = AS_ROOT | {"PATH": f"{folder}/bin:{desk.env['PATH']}", "FI_PROVIDER": "tcp"}
    if request.param == "impi":
        env |= {"I_MPI_ROOT": str(folder), "LD_LIBRARY_PATH": f"{folder}/lib"}
    is_open_mpi = request.param == "openmpi"
    env["MPIRUN"] = f"{folder}/bin/mpirun " + ("-H node2:2,node3:2" if is_open_mpi else "-hosts node2,node3 -ppn 2")
    return lambda line: desk.spawn("bash", "-c", line.replace("muster", MUSTER), on=cluster["node1"], env=env)


@pytest.mark.sites
@pytest.mark.parametrize(
    ("line", "layout"),
    [
        ("muster run --backend mpi --hosts node3,node2 --nproc-per-node 2", "node3:0 node3:1 node2:0 node2:1"),
        ("muster run --task-per-rank --hosts node3:2,node2:1", "node3:0 node3:1 node2:0"),
        ("$MPIRUN -n 4 muster run", "node2:0 node2:1 node3:0 node3:1"),
    ],
)
def test_other_mpis_start_a_job_and_end_it_well(other_mpi, line, layout):
    assert other_mpi(f"{line} r.py").wait(0).layout == layout.split()
