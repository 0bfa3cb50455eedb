"""Real Open MPI and MPICH. Other launchers, PBS and LSF cannot run here, so their variables are faked."""

import glob
import json
import os

import pytest
from harness import MUSTER
from programs import ALL_REDUCE, COUNT_SIGNALS, MPI_WORLD, REPORT, brief

OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe -H"
MPICH = "mpiexec.mpich -hosts"


@pytest.fixture
def sh(desk, mpi_cluster):
    desk.write("r.py", brief(REPORT))
    desk.write("m.py", brief(MPI_WORLD))
    return lambda line, **more: desk.spawn("sh", "-c", line.replace("muster", MUSTER), on=mpi_cluster["node1"], **more)


@pytest.fixture
def with_mpich(desk):
    """The variables under which mpi4py loads MPICH."""
    os.symlink(glob.glob("/usr/lib/*/libmpich.so.12")[0], desk.folder / "libmpi.so.12")
    return {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(desk.folder)}


@pytest.mark.parametrize("mpirun", [OPEN_MPI, MPICH])
def test_tasks_join_by_node_or_by_rank_even_with_a_broken_mpi4py(desk, sh, mpirun):
    desk.write("mpi4py/__init__.py", "import os; os.abort()")
    job = sh(f"{mpirun} node3:1,node2:1 -n 2 muster run --nproc-per-node 2 r.py").wait(0)
    assert job.layout == ["node3:0", "node3:1", "node2:0", "node2:1"]
    assert {report["cpus"] for report in job.reports} == {len(os.sched_getaffinity(0))}
    # DeepSpeed asserts that Open MPI's local rank, if there is one, is the rank's own.
    assert not any(name.startswith(("OMPI_COMM", "PMI")) for report in job.reports for name in report)
    job = sh(f"{mpirun} node1:2,node3:1 -n 3 muster run r.py").wait(0)
    assert job.layout == ["node1:0", "node1:1", "node3:0"] and job.reports[2]["MASTER_ADDR"] == "10.77.0.1"


@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
def test_a_driven_job_keeps_the_hosts_order_and_pins_no_rank(desk, sh, flavour):
    job = sh(f"muster run --backend mpi --mpi-flavour {flavour} --hosts node2:2,node1:1 r.py").wait(0)
    assert job.layout == ["node2:0", "node2:1", "node1:0"]
    assert {report["cpus"] for report in job.reports} == {len(os.sched_getaffinity(0))}


@pytest.mark.parametrize("launcher", ["openmpi", "mpich"])
def test_deepspeeds_launchers_map_onto_mpi_and_term_leaves_time_to_save(desk, sh, launcher):
    desk.write("hosts", "node2 slots=1\nnode3 slots=1")
    job = sh(f"exec muster deepspeed --launcher {launcher} -H hosts {desk.write('c.py', COUNT_SIGNALS)}")
    job.wait_for("up", 2).signal(15).wait(143)
    assert job.out.count("got SIGTERM") == job.out.count("saved") == 2


@pytest.mark.parametrize("library", ["openmpi", "mpich"])
@pytest.mark.parametrize("joined", [False, True])
def test_comm_world_is_the_job(desk, sh, with_mpich, library, joined):
    mpirun = MPICH if library == "mpich" else OPEN_MPI
    line = f"{mpirun} node2:2,node3:1 -n 3 muster run m.py" if joined else "muster run --hosts node2:2,node3 m.py"
    job = sh(line, env=with_mpich if library == "mpich" else {}).wait(0)
    assert [(r["mpi"], r["LOCAL_RANK"]) for r in job.reports] == [([0, 3, 3], "0"), ([1, 3, 3], "1"), ([2, 3, 3], "0")]


def test_an_mpi_rank_that_raises_is_the_cause(desk, sh):
    desk.write("f.py", "from mpi4py import MPI\nassert MPI.COMM_WORLD.rank != 1, 'bad shard'\nMPI.COMM_WORLD.barrier()")
    job = sh("muster run --nproc-per-node 3 f.py").wait(1)
    assert job.verdict.startswith("rank 1 on node1") and "bad shard" in job.verdict


def test_a_launcher_of_another_mpi_is_refused_and_not_run_as_worlds_of_one(sh):
    job = sh(f"{MPICH} node2,node3 -n 2 muster run m.py").wait()
    assert job.code and "MPI_COMM_WORLD has 1 of the job's 2 ranks" in job.verdict and not job.reports


def test_mpi4py_finds_rank_0_where_mpirun_does_not_say(desk, sh):
    job = sh(
        f"{OPEN_MPI} node3,node2 -n 2 env -u OMPI_MCA_orte_node_regex -u OMPI_MCA_orte_hnp_uri muster run r.py"
    ).wait(0)
    assert [report["MASTER_ADDR"] for report in job.reports] == ["10.77.0.3"] * 2


def test_deepspeed_never_reaches_its_own_discovery(desk, sh):
    script = "import deepspeed\ndeepspeed.comm.comm.mpi_discovery = None\n__import__('sys').modules['deepspeed.comm.torch'].build_shm_op = lambda: None\n"
    desk.write("d.py", script + "deepspeed.init_distributed('gloo')\nprint(deepspeed.comm.get_world_size())")
    assert sh(f"{OPEN_MPI} node2 -n 1 muster run --no-prebuild --nproc-per-node 2 d.py").wait(0).lines.count("2") == 2


def test_mpirun_inside_a_slurm_job_is_believed_over_slurm(desk, slurm_cluster):
    desk.write("a.py", brief(ALL_REDUCE))
    mpirun = "mpirun.openmpi --allow-run-as-root --mca oob_tcp_if_include eth0"
    job = desk.spawn(
        "sh", "-c", f"salloc -N2 --ntasks-per-node=2 {mpirun} {MUSTER} run a.py", on=slurm_cluster["node1"]
    )
    assert job.wait(0).layout == ["node1:0", "node1:1", "node2:0", "node2:1"] and job.reports[0]["sum"] == 10


@pytest.mark.parametrize(
    "variables",
    [
        "PALS_RANKID={rank} PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1 PALS_APID=a1 PBS_NODEFILE=nodes",
        "MV2_COMM_WORLD_RANK={rank} MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=0 MV2_COMM_WORLD_LOCAL_SIZE=1 LSB_MCPU_HOSTS='node3 4 node2 4'",
        "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 LSB_HOSTS='node3 node3 node2'",
    ],
)  # fmt: skip
def test_tasks_of_other_launchers_join(desk, mpi_cluster, variables):
    desk.write("nodes", "node3\nnode2\n")
    line = f"{variables} muster run {desk.write('r.py', REPORT)}"
    jobs = [
        desk.spawn("sh", "-c", line.format(rank=rank), on=mpi_cluster[host])
        for rank, host in enumerate(["node3", "node2"])
    ]
    assert [(r["RANK"], r["MASTER_ADDR"]) for job in jobs for r in job.wait(0).reports] == [
        ("0", "10.77.0.3"),
        ("1", "10.77.0.3"),
    ]


def test_the_hosts_of_a_pbs_job_are_used(desk, sh):
    desk.write("nodes", "node3\nnode3\nnode2\nnode2\n")
    assert sh("PBS_NODEFILE=nodes muster run r.py").wait(0).layout == ["node3:0", "node2:0"]


@pytest.mark.parametrize("ending", ["ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).pause)", "hold(); MPI.Finalize()"])
def test_ranks_that_are_stuck_in_mpi_finalize_are_said_to_be(desk, sh, ending):
    """MPICH's own deadlock comes only now and then, so here the ranks are held at the same two places."""
    script = f"""
        import ctypes, time
        from mpi4py import MPI
        def hold():
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: time.sleep(600)), 1)
        print("trained")
        {ending}
    """
    job = sh(f"muster run --hosts node2,node3 --hang-timeout 4 {desk.write('f.py', script)}").wait(124)
    assert job.verdict.startswith("the job hung in MPI_Finalize: ranks 0-1 on node[2-3]")
    assert json.loads(desk.run("show", "--json").out)["failure"]["kind"] == "mpi_finalize"
