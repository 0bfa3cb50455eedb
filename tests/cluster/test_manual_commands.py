"""Types the manual's commands into a shell, on four real hosts with sshd, Slurm and MPI.

The manual's gpu01 and so on become the cluster's hosts. test_ray.py types those of docs/ray.md.
"""

import re
import shlex
import shutil

import pytest
from harness import ROOT, Cluster, until

NODES = [f"node{number}" for number in (1, 2, 3, 4)]
# Each rank signs in with a file, so that a world can be counted wherever its output goes.
TRAIN = """
    import os, sys, tempfile, time
    job = "{MASTER_PORT}-{WORLD_SIZE}".format_map(os.environ)
    tempfile.mkstemp(f"-{job}-{os.environ['RANK']}", "rank", "ranks")
    print("training")
    time.sleep(600 * ("--long" in sys.argv))
"""


@pytest.fixture(scope="module")
def manual_cluster(tmp_path_factory):
    programs = ["pdsh", "slurmctld", "munged", "mpirun.openmpi"]
    with Cluster(tmp_path_factory.getbasetemp(), 4, programs) as cluster:
        cluster.env |= {"LAB_CPUS": "8", "LAB_GPUS": "8"}
        cluster.do("slurm")
        yield cluster


class Reader:
    def __init__(self, desk, cluster):
        self.desk, self.cluster = desk, cluster
        shutil.copytree(ROOT / "examples", desk.folder / "examples")
        (desk.folder / "ranks").mkdir()
        desk.write("train.py", TRAIN)
        desk.write("hosts", "node1 slots=4\nnode2 slots=4")
        desk.write("ds.json", "{}")
        desk.write("muster.toml", "no-prebuild = true")
        desk.write("mpi-hosts", "".join(f"{node} slots=8\n" for node in NODES))
        desk.env |= {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
        }

    def type(self, line, on="node1", **settings):
        return self.desk.spawn("bash", "-ec", line, on=self.cluster[on], **settings)

    def world(self, *jobs):
        """The size of the one whole world that these commands made."""
        for job in jobs:
            job.wait(0)
        signed = [path.name.split("-")[1:] for path in (self.desk.folder / "ranks").iterdir()]
        for path in (self.desk.folder / "ranks").iterdir():
            path.unlink()
        assert len({(port, size) for port, size, _ in signed}) <= 1
        assert sorted(int(rank) for *_, rank in signed) == list(range(int(signed[0][1]) if signed else 0))
        return len(signed)

    def each(self, lines, prefix="", **settings):
        return [self.world(self.type(prefix + line, **settings)) for line in lines]


@pytest.fixture
def reader(desk, manual_cluster):
    return Reader(desk, manual_cluster)


def blocks(page):
    """The lines of each shell example. A test unpacks them all, so one that is added cannot go untried."""
    text = re.sub(r"gpu\[0?1-0?[48]\]", "node[1-4]", (ROOT / page).read_text()).replace("gpu0", "node")
    return [block.splitlines() for block in re.findall(r"(?ms)^```sh\n(.*?)^```", text)]


def test_the_readme_and_your_own_hosts(reader):
    (_set_up, (*first, stacks)), (hosts,), (plan,) = map(blocks, ["README.md", "docs/hosts.md", "docs/warm-start.md"])
    assert reader.each(first + hosts + plan) == [1, 4, 8, 8, 1, 4, 8, 0, 0]
    assert "is not running (done)" in reader.type(stacks).wait(1).verdict


def test_moving_from_torchrun_and_deepspeed(reader):
    moved, mixed, variables, shims = blocks("docs/migrating.md")
    assert reader.each(moved + mixed) == [8, 6, 32, 1, 0]

    reader.desk.write(".deepspeed_env", "\n".join(variables))
    shown = reader.type("muster deepspeed --no_python --no_local_rank printenv SLURM_TASKS_PER_NODE PATTERN")
    assert shown.wait(0).out == "8(x2)\n$kept as it is\n"

    reader.desk.write("bin/llamafactory-cli", "#!/bin/sh\nexec torchrun --nproc-per-node 2 train.py")
    assert reader.world(reader.type("\n".join(["PATH=$PATH:$PWD/bin", *shims]))) == 2
    assert "ranks on node1" in reader.type("muster show").wait(0).out.partition("plan     2 ")[2]


def test_mpi(reader):
    driven, joined = blocks("docs/mpi.md")
    assert reader.each(driven) == [4]
    assert reader.each(joined, env={"OMPI_MCA_orte_default_hostfile": "mpi-hosts"}) == [4, 32]


def test_joined_jobs_and_restarts(reader):
    in_order, at_endpoint, restarts, shaken, (by_hand, over_ssh) = blocks("docs/restarts.md")
    assert reader.world(*(reader.type(line, on=line.split()[-1]) for line in in_order)) == 2
    for line in at_endpoint:
        assert reader.world(*(reader.type(line, on=node) for node in NODES)) == 4
    assert reader.world(*(reader.type(by_hand, on=node) for node in NODES[:2])) == 2
    assert reader.each([*restarts, over_ssh]) == [1, 4]
    calm, restarted = (reader.type(line).wait(0) for line in shaken)
    assert "Restarting" in restarted.err and calm.out.splitlines()[-1] == restarted.out.splitlines()[-1]


def test_slurm(reader):
    batch, under_srun, requeued, (queued, followed) = blocks("docs/slurm.md")
    reader.desk.write("train.sbatch", "\n".join(batch))
    reader.desk.write("requeued.sbatch", "\n".join(["#!/bin/bash", *requeued]))
    assert reader.each(["train.sbatch", "requeued.sbatch"], "sbatch --wait ") == [16, 1]
    assert reader.each(map(shlex.quote, under_srun), "salloc --nodes=4 --exclusive --gpus-per-node=8 sh -c ") == [
        32,
        32,
        32,
    ]
    submitted = reader.type(queued).wait(0)
    until(lambda: "JobState=COMPLETED" in reader.cluster["node1"].sh(f"scontrol show job {int(submitted.out)}"))
    assert [reader.world(submitted), *reader.each([followed])] == [32, 2]


def test_when_a_job_hangs_or_dies(reader):
    (ps, show, logs, stacks, stop), watched, (traced, trace) = blocks("docs/troubleshooting.md")
    assert reader.each([*watched, traced]) == [1, 1] and reader.type(trace).wait(0).out
    job = reader.type("muster run --hosts node[1-4] train.py --long").wait_for("training", 4)
    following = reader.type(logs).wait_for("training")
    for line, words in ((ps, "running"), (show, "4 ranks on node[1-4]"), (stacks, "ranks 0-3"), (stop, "code 143")):
        assert words in reader.type(line).wait(0).out
    assert (job.wait().code, following.wait(0).out) == (143, "training\n")
