"""Launch commands in the shapes that well-known projects give them, with one word in front."""

import json
import re

import pytest
from harness import Batch, reports_in, until
from programs import MPI_WORLD, REPORT, brief

slow = pytest.mark.slow
SHARED = "distributed_type: MULTI_GPU\nmachine_rank: 0\nmain_process_ip: node3\n"
TWO_BY_TWO = "node1:0 node1:1 node2:0 node2:1"
TRAIN = """
import json, os, socket, torch
from accelerate import Accelerator
torch.manual_seed(0)
accelerator, model = Accelerator(), torch.nn.Linear(4, 1)
data = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=2)
model, optimizer, data = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), data)
losses = []
for batch in data:
    accelerator.backward(loss := model(batch).square().mean())
    optimizer.step()
    losses.append(loss.item())
os.write(1, json.dumps({"rank": accelerator.process_index, "world": accelerator.num_processes, "losses": losses}).encode() + b"\\n")
accelerator.wait_for_everyone()
accelerator.end_training()
"""


@pytest.fixture
def login(slurm_cluster):
    yield (host := slurm_cluster["node1"])
    host.sh("squeue -ho %A | xargs -r scancel")


@pytest.fixture
def sh(desk, login):
    desk.write("r.py", brief(REPORT))
    return lambda line, **more: desk.spawn("bash", "-c", line, on=login, **more)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("salloc -N2 --gpus-per-node=2 LAUNCH --multi_gpu", TWO_BY_TWO),
        ("srun -N2 LAUNCH --multi_gpu --num_machines 2 --num_processes 4 --rdzv_backend c10d --main_process_ip node1 --main_process_port 29511", TWO_BY_TWO),
        ("srun -N2 --gpus-per-node=2 LAUNCH --config_file shared.yaml", TWO_BY_TWO),
        pytest.param("salloc -N3 LAUNCH --config_file shared.yaml --num_machines 2 --num_processes 4", TWO_BY_TWO, marks=slow),
        pytest.param("salloc -N2 LAUNCH --config_file one.yaml", "node1:0 node1:1", marks=slow),
        pytest.param("salloc -N3 --gpus-per-node=2 LAUNCH --use_deepspeed --num_processes 4", TWO_BY_TWO, marks=slow),
        pytest.param("salloc -N2 --gpus-per-node=2 env ACCELERATE_USE_CPU=1 LAUNCH", TWO_BY_TWO, marks=slow),
        pytest.param("srun -N2 --ntasks-per-node=2 LAUNCH --use_fsdp", TWO_BY_TWO, marks=slow),
        pytest.param("srun -N2 sh -c 'LAUNCH --multi_gpu --num_processes 2 --machine_rank $SLURM_PROCID $0'", "node1:0 node2:0", marks=slow),
        pytest.param("srun -N2 sh -c 'LAUNCH --multi_gpu --num_processes 2 --main_process_ip node2 --machine_rank $((1 - SLURM_PROCID)) $0'", "node2:0 node1:0", marks=slow),
        pytest.param("LAUNCH --hosts node[1-2]:2 --use_fsdp", TWO_BY_TWO, marks=slow),
        pytest.param("salloc -N2 muster exec srun accelerate launch --multi_gpu --num_processes 4", TWO_BY_TWO, marks=slow),
    ],
)  # fmt: skip
def test_accelerate_needs_no_machine_rank_address_port_or_total(desk, sh, line, expected):
    desk.write("shared.yaml", SHARED)
    desk.write("one.yaml", f"{SHARED}num_machines: 1\nnum_processes: 2")
    desk.write(
        "r.py",
        REPORT.replace(
            "os.environ,", "{k: v for k, v in os.environ.items() if re.match('.*RANK$|WORLD|ACCELERATE_MIX', k)},"
        ).replace("json, ", "json, re, ", 1),
    )
    job = sh(f"{line.replace('LAUNCH', 'muster accelerate launch --mixed_precision fp16')} r.py").wait(0)
    assert job.layout == expected.split() and "nothing was launched" not in job.err
    assert [(int(r["RANK"]), int(r["WORLD_SIZE"])) for r in job.reports] == [
        (n, len(job.reports)) for n in range(len(job.reports))
    ]
    assert {r["ACCELERATE_MIXED_PRECISION"] for r in job.reports} == {"fp16" if "LAUNCH" in line else "no"}


@slow
def test_losses_on_two_nodes_equal_those_of_accelerate_alone(desk, sh):
    desk.write("t.py", TRAIN)
    env = {"ACCELERATE_USE_CPU": "1"}
    theirs = sh("GLOO_SOCKET_IFNAME=lo accelerate launch --multi_gpu --num_processes 2 t.py", env=env).wait(0).reports
    ours = sh("srun -N2 muster accelerate launch --multi_gpu t.py", env=env).wait(0).reports
    assert ours == theirs and [report["world"] for report in ours] == [2, 2]


def test_accelerates_deepspeed_over_pdsh_gets_this_launchs_values_and_no_file_is_written(desk, cluster):
    desk.write("hosts", "node2 slots=1\nnode3 slots=1")
    desk.write(
        ".deepspeed_env", before := "ACCELERATE_GRADIENT_CLIPPING=0.5\nACCELERATE_DEEPSPEED_ZERO_STAGE=3\nOWN=kept\n"
    )
    options = (
        "--use_deepspeed --num_machines 2 --num_processes 2 --machine_rank 0 --deepspeed_hostfile hosts --zero_stage 2"
    )
    env = {"NOTE": "${x:-y} a$b", "HF_TOKEN": "hf_example", "PYTHONPATH": "/nowhere"}
    job = desk.run(
        "exec", "accelerate", "launch", *options.split(), desk.write("r.py", REPORT), env=env, on=cluster["node1"]
    )
    assert job.layout == ["node2:0", "node3:0"] and (desk.folder / ".deepspeed_env").read_text() == before
    for report in job.reports:
        assert (report["NOTE"], report["OWN"], report["ACCELERATE_DEEPSPEED_ZERO_STAGE"]) == (env["NOTE"], "kept", "2")
        assert "ACCELERATE_GRADIENT_CLIPPING" not in report and report["PYTHONPATH"] == f"/nowhere:{desk.folder}"


def test_srun_bash_around_torch_distributed_run_with_a_late_rank_and_a_role_for_each_node(desk, login):
    desk.write(
        "r.py", "import json, os\nprint(json.dumps({k: os.environ[k] for k in ('RANK', 'ROLE_NAME', 'WORLD_SIZE')}))"
    )
    launcher = "muster python -u -m torch.distributed.run --nproc_per_node 2 --nnodes 2 --rdzv_endpoint node1:6000 --rdzv_backend c10d --max_restarts 0 --tee 3"
    line = rf'srun --wait=60 --kill-on-bad-exit=1 bash -c "{launcher} --node_rank \$SLURM_PROCID --role \$SLURMD_NODENAME: r.py"'
    job = Batch(desk, login, "-N2", line).wait()
    seen = sorted((role, json.loads(text)["RANK"]) for role, text in re.findall(r"\[(node\d):\d\]:(.*)", job.log))
    assert seen == [("node1", "0"), ("node1", "1"), ("node2", "2"), ("node2", "3")], job.log


def test_four_tasks_a_node_keep_what_their_wrapper_has_set(desk, sh):
    desk.write(
        "select_gpu",
        '#!/bin/sh\nexport RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID CUDA_VISIBLE_DEVICES=3,2,1,0\nexec "$@"',
    )
    job = sh("srun -N2 --ntasks-per-node=4 --overcommit ./select_gpu muster python r.py").wait(0)
    assert job.layout == [f"node{node}:{local}" for node in (1, 2) for local in range(4)]
    assert {(r["CUDA_VISIBLE_DEVICES"], r["WORLD_SIZE"]) for r in job.reports} == {("3,2,1,0", "8")}


def test_python_under_mpirun_is_one_mpi_world(desk, sh):
    desk.write("m.py", brief(MPI_WORLD))
    job = sh(
        "mpirun.openmpi --allow-run-as-root --mca btl_tcp_if_include 10.77.0.0/24 -H node1,node2 $(which muster) python -u m.py"
    ).wait(0)
    assert [report["mpi"] for report in job.reports] == [[0, 2, 2], [1, 2, 2]]


@slow
def test_an_mpi4py_script_may_overwrite_the_masters_address_and_port(desk, sh):
    script = """
        import os, torch, torch.distributed as dist
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        os.environ.update(MASTER_ADDR=world.bcast("10.77.0.1"), MASTER_PORT="2345")
        dist.init_process_group("gloo", rank=world.rank, world_size=world.size)
        dist.all_reduce(total := torch.ones(1))
        print("sum", total.item())
        dist.destroy_process_group()
    """
    job = sh(
        f"mpirun.openmpi --allow-run-as-root -H node1,node2 $(which muster) python3 {desk.write('m.py', script)}"
    ).wait(0)
    assert job.lines == ["sum 2.0"] * 2


def test_a_cli_that_starts_torchrun_as_a_child_works_on_every_node(desk, sh):
    desk.write(
        "cli.py",
        "import os, subprocess\nsubprocess.run(f'torchrun --nnodes 2 --node_rank {os.environ[\"SLURM_NODEID\"]} --master_addr node1 --nproc_per_node 2 r.py'.split(), check=True)",
    )
    job = sh("srun -N2 muster exec python cli.py").wait(0)
    assert job.layout == TWO_BY_TWO.split() and "nothing was launched" not in job.err


@slow
def test_a_node_rank_of_0_that_is_given_in_process_is_a_place(desk, sh):
    desk.write(
        "cli.py",
        "import os\nfrom torch.distributed.run import main\nmain(f'--nnodes 2 --node_rank {1 - int(os.environ[\"SLURM_NODEID\"])} --master_addr node2 r.py'.split())",
    )
    assert sh("srun -N2 muster exec python cli.py").wait(0).layout == ["node2:0", "node1:0"]


@slow
def test_a_job_that_is_queued_beneath_exec_is_caught_after_exec_has_ended(desk, sh, login):
    desk.write("job.sh", "#!/bin/sh\nsrun python -m torch.distributed.run --nnodes 2 r.py\necho ended")
    sh("muster exec sbatch -N2 --begin=now+2 -o log job.sh").wait(0)
    until(lambda: (desk.folder / "log").exists() and "ended" in (desk.folder / "log").read_text())
    assert [report["host"] for report in reports_in((desk.folder / "log").read_text())] == ["node1", "node2"]


@slow
def test_a_driver_of_ray_runs_once_on_the_cluster_that_is_up(desk, own_cluster):
    own_cluster.do("ray")
    desk.write(
        "rl/main.py",
        "import os, ray\ndef main():\n    ray.init()\n    print('driver', 'RANK' in os.environ, len(ray.nodes()))\nmain()",
    )
    job = desk.run(
        "python3", "-m", "rl.main", "trainer.nnodes=2", env={"CUDA_VISIBLE_DEVICES": "0,1"}, on=own_cluster["node1"]
    )
    assert job.lines == ["driver False 3"]
