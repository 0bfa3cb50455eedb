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
    import os, signal, sys, tempfile, time
    signal.signal(signal.SIGUSR1, lambda *_: print("saving"))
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
        desk.write("fsdp.yaml", "distributed_type: FSDP\nnum_processes: 4")
        desk.write("run.sh", "torchrun --nproc-per-node 3 train.py")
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

    def batch(self, lines):
        self.desk.write("job.sbatch", "\n".join(["#!/bin/bash", *lines]))
        return self.world(self.type("sbatch --wait job.sbatch"))


@pytest.fixture
def reader(desk, manual_cluster):
    return Reader(desk, manual_cluster)


def blocks(page):
    """The lines of each shell example. A test unpacks them all, so one that is added cannot go untried."""
    text = re.sub(r"gpu\[0?1-0?[489]\]", "node[1-4]", (ROOT / page).read_text()).replace("gpu0", "node")
    return [block.splitlines() for block in re.findall(r"(?ms)^```sh\n(.*?)^```", text)]


def test_the_readme_and_your_own_hosts(reader):
    (_set_up, in_front, batch), (hosts,), (plan,) = map(blocks, ["README.md", "docs/hosts.md", "docs/warm-start.md"])
    assert reader.each(in_front + hosts + plan) == [8, 8, 4, 3, 4, 1, 4, 8, 0, 0]
    assert reader.batch(batch) == 32


def test_moving_from_other_launchers(reader):
    moved, mixed, variables, batch, beneath, shims = blocks("docs/migrating.md")
    assert reader.each(moved + mixed) == [8, 6, 4, 8, 32, 1, 0]
    assert reader.batch(batch) == 32

    reader.desk.write(".deepspeed_env", "\n".join(variables))
    shown = reader.type("muster deepspeed --no_python --no_local_rank printenv SLURM_TASKS_PER_NODE PATTERN")
    assert shown.wait(0).out == "8(x2)\n$kept as it is\n"

    reader.desk.write("bin/llamafactory-cli", "#!/bin/sh\nexec torchrun --nproc-per-node 2 train.py")
    assert reader.each(beneath[1:], "PATH=$PATH:$PWD/bin ") == [2, 3]  # trl has tests of its own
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
    batch, under_srun, elastic, requeued, (queued, followed) = blocks("docs/slurm.md")
    assert [reader.batch(batch), reader.batch(elastic), reader.batch(requeued)] == [16, 4, 1]
    assert reader.each(map(shlex.quote, under_srun), "salloc --nodes=4 --exclusive --gpus-per-node=8 sh -c ") == [
        32,
        32,
        32,
    ]
    submitted = reader.type(queued).wait(0)
    until(lambda: "JobState=COMPLETED" in reader.cluster["node1"].sh(f"scontrol show job {int(submitted.out)}"))
    assert [reader.world(submitted), *reader.each([followed])] == [32, 2]


def test_when_a_job_hangs_or_dies(reader):
    watched, (traced, trace) = blocks("docs/troubleshooting.md")
    assert reader.each([*watched, traced]) == [1, 1] and reader.type(trace).wait(0).out


def test_looking_inside_and_the_history(reader):
    (ps, show, logs, top, stacks, signal, stop), (wrapped,) = blocks("docs/looking-inside.md")
    ((stamped,),) = blocks("docs/history.md")
    job = reader.type("muster run --hosts node[1-4] train.py --long").wait_for("training", 4)
    following, all_ranks = reader.type(logs).wait_for("training"), reader.type(stamped).wait_for("training", 4)
    for line, words in ((ps, "running"), (show, "4 ranks on node[1-4]"), (top, "node4"), (stacks, "ranks 0-3")):
        assert words in reader.type(line).wait(0).out
    reader.type(signal).wait(0)
    job.wait_for("saving", 4)
    assert "code 143" in reader.type(stop).wait(0).out
    assert (job.wait().code, following.wait(0).out) == (143, "training\nsaving\n")
    assert len(re.findall(r"(?m)^.*\d\d:\d\d:\d\d.*training$", all_ranks.wait(0).out)) == 4

    reader.desk.write("bin/nsys", '#!/bin/sh\ntouch "$3"; shift 3; exec "$@"')
    reader.type("PATH=$PATH:$PWD/bin " + wrapped.replace("run", "run --nproc-per-node 9", 1)).wait(0)
    assert sorted(path.name for path in reader.desk.folder.glob("rank[0-9]*")) == ["rank0", "rank8"]


def test_spares_frozen_code_and_many_runs(reader):
    (spared,), (frozen,) = blocks("docs/unattended.md"), blocks("docs/frozen-code.md")
    assert reader.each(spared + frozen) == [3, 1, 1]
    (watched,), (swept,) = blocks("docs/many-runs.md")
    assert "4 of 4 runs succeeded" in reader.type(swept).wait(0).err
    job = reader.type(f"exec {watched}").wait_for("training")
    reader.desk.write("train.py", "print('edited')")
    job.wait_for("edited")
