"""What muster decides, from what was typed and the variables around it."""

import dataclasses
import pickle

import pytest
from programs import spec_of

from muster.cli.commands import run
from muster.cli.dialects import deepspeed, torchrun_options
from muster.errors import MusterError
from muster.job import variables
from muster.job.dialect import DEEPSPEED, RUN, TORCHRUN, Dialect
from muster.job.spec import JobSpec, Program
from muster.session.resolve import resolve

SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[1-4]"}
TASK_3_OF_4 = {
    **SLURM,
    **{"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_PROCID": "3"},
    **{"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_LOCALID": "1", "SLURM_NODEID": "1"},
}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": "2" if "SIZE" in name else "1" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
}


@pytest.fixture
def path(tmp_path):
    (srun := tmp_path / "srun").touch(0o755)
    return {"PATH": str(srun.parent)}


@pytest.mark.parametrize(
    ("line", "environ", "backend", "nnodes", "node_rank", "join_timeout"),
    [
        ("run", {}, "local", (1, 1), 0, 60),
        ("run --hosts localhost:4", {}, "local", (1, 1), 0, 60),
        ("run --hosts a,b,c --nnodes 2", {}, "ssh", (2, 2), 0, 60),
        ("run --hosts a,b,c --nnodes 2:8 --join-timeout 5", {}, "ssh", (2, 3), 0, 5),
        ("run --nnodes 2 --node-rank 1 --master-addr a", {}, "joined", (2, 2), 1, 600),
        ("run --nnodes 2:4 --rdzv-endpoint a", {}, "joined", (2, 4), None, 600),
        ("run --ray-address a:1 --nnodes 3", {}, "ray", (3, 3), 0, 60),
        ("run", {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}, "ray", (1, 1), 0, 60),
        ("run", {"LSB_MCPU_HOSTS": "a 4 b 4"}, "mpi", (2, 2), 0, 60),
        ("run --task-per-rank --hosts a:2,b:1", {}, "mpi", (3, 3), 0, 60),
        ("run", SLURM, "slurm", (4, 4), 0, 60),
        ("run --backend local", SLURM, "local", (1, 1), 0, 60),
        ("run --hosts gpu1,other", SLURM, "ssh", (2, 2), 0, 60),
        ("run --backend slurm --hosts a,b", {}, "slurm", (2, 2), 0, float("inf")),
        ("run", TASK_3_OF_4, "srun", (4, 4), 3, 600),
        ("run", TASK_3_OF_4 | OPEN_MPI, "mpirun", (2, 2), 1, 600),
        ("torchrun", SLURM, "local", (1, 1), 0, 60),
        ("torchrun --nnodes 4 --rdzv-backend c10d --rdzv-endpoint gpu1", SLURM, "slurm", (4, 4), 0, 60),
        ("torchrun --nnodes 4 --node-rank 0", SLURM, "joined", (4, 4), 0, 60),
        ("torchrun --nnodes 4", {}, "joined", (4, 4), 0, 600),
        ("torchrun --standalone", TASK_3_OF_4, "local", (1, 1), 0, 60),
        ("deepspeed --num_nodes 2", SLURM, "slurm", (2, 2), 0, 60),
        # A rank's own command stays on its node, but a batch job that a rank has submitted is a job of its own.
        ("run", SLURM | {"MUSTER_JOB_ID": "c0ffee00", "MUSTER_SCHEDULER_JOB": "7"}, "local", (1, 1), 0, 60),
        ("run", SLURM | {"MUSTER_JOB_ID": "c0ffee00", "MUSTER_SCHEDULER_JOB": "6"}, "slurm", (4, 4), 0, 60),
        ("run", SLURM | {"MUSTER_JOB_ID": "c0ffee00"}, "slurm", (4, 4), 0, 60),
    ],
)  # fmt: skip
def test_the_launch_follows_from_the_spec_and_the_variables_and_changes_neither(
    path, line, environ, backend, nnodes, node_rank, join_timeout
):
    asked = spec_of(line), path | environ
    before = pickle.dumps(asked)
    launch = resolve(*asked)
    rendezvous = launch.rendezvous
    assert (launch.backend, rendezvous.nnodes, rendezvous.node_rank) == (backend, nnodes, node_rank)
    assert rendezvous.join_timeout == join_timeout
    assert pickle.dumps(asked) == before


@pytest.mark.parametrize(
    ("line", "environ", "words"),
    [
        ("run --nnodes 2", {}, "only this host is known"),
        ("run --nnodes 5", SLURM, "the Slurm job has 4"),
        ("run --backend ssh --task-per-rank --hosts a", {}, "cannot make MPI tasks"),
        ("run --task-per-rank --max-restarts 1", {}, "cannot restart"),
        ("run --nnodes 2 --node-rank 1", {}, "Give --master-addr"),
        ("run --nnodes 3", TASK_3_OF_4, "srun has started 2"),
        ("run", {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, "incomplete here"),
    ],
)
def test_what_cannot_be_launched_is_refused(path, line, environ, words):
    with pytest.raises(MusterError, match=words):
        resolve(spec_of(line), path | environ)


def test_each_agent_of_a_task_for_each_rank_finds_its_place_on_its_node(path):
    launch = resolve(spec_of("run --task-per-rank --hosts a:2,b:1"), path)
    assert [launch.for_agent(node_rank).local_task for node_rank in range(3)] == [(0, 2), (1, 2), (0, 1)]


def test_neither_the_spec_nor_the_launch_can_be_edited(path):
    launch = resolve(spec := spec_of("run --hosts a,b"), path)
    groups = [value for whole in (spec, launch) for value in vars(whole).values() if dataclasses.is_dataclass(value)]
    assert len(groups) > 10
    for each in (spec, launch, *groups):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(each, dataclasses.fields(each)[0].name, None)


def test_a_new_dialect_gets_only_what_it_asks_for(path):
    assert not Dialect._field_defaults
    assert RUN.variables == (TORCHRUN.variables | DEEPSPEED.variables) - {"TORCHELASTIC_SIGNALS_TO_HANDLE"}
    fourth = RUN._replace(name="fourth", variables=frozenset({"RANK"}), local_rank_flag="--local-rank")
    spec = JobSpec(Program(["train.py", "${local_rank}"]), dialect=fourth)
    assert variables.late_names(spec) == ["RANK"]
    assert variables.node_variables(resolve(spec, path), 8, {}) == {}
    assert variables.rank_command(spec, 3) == ["train.py", "--local-rank=3", "${local_rank}"]


@pytest.mark.parametrize("line", ["run --dry_run", "torchrun --dry_run --hang_timeout=5", "deepspeed --dry_run"])
def test_underscores_stand_for_dashes_in_every_option(line):
    command, *argv = [*line.split(), "train.py", "--dry_run"]
    parse = {"torchrun": torchrun_options.parse, "deepspeed": deepspeed.parse}.get(command, run.make_parser().split)
    given, script = parse(argv)[-2:]
    assert given.dry_run
    assert script == ["train.py", "--dry_run"]
