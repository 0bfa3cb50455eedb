"""The benchmarks. docs/benchmarks.md gives their method and their current results."""

import argparse
import asyncio
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import chart
import psutil
from front_doors import accelerate
from measure import ROOT, Bench, family
from new_node import compiled, network
from supervision import edit_loop, floor, inside, spare, sweep
from swarm import free_port, swarm

ZERO = f"{ROOT}/examples/ds_zero2_offload.py --deepspeed_config {ROOT}/examples/ds_zero2_offload.json"


def launchers(ranks: int, script: str) -> dict[str, str]:
    loop = (
        f"export WORLD_SIZE={ranks} MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + RANDOM % 9000)) OMP_NUM_THREADS=1; "
        f"for rank in $(seq 0 {ranks - 1}); do RANK=$rank LOCAL_RANK=$rank python -u {script} & all+=($!); done; "
        'for pid in "${all[@]}"; do wait $pid || exit; done'
    )
    return {
        "muster run": f"muster run --nproc-per-node {ranks} {script}",
        "muster torchrun": f"muster torchrun --nproc-per-node {ranks} {script}",
        "muster deepspeed": f"muster deepspeed --num_gpus {ranks} {script}",
        "torchrun": f"torchrun --nproc-per-node {ranks} {script}",
        "shell loop": loop,
        "torchrun, fork mode": f"torchrun --nproc-per-node {ranks} --run-path --start-method fork {script}",
    }


def start(bench: Bench) -> None:
    cores = len(os.sched_getaffinity(0))
    for job, ranks, script in (
        ("8 ranks, empty script", 8, "empty.py"),
        ("8 ranks, Gloo init and all_reduce", 8, "all_reduce.py"),
        ("8 ranks, one DDP step with AdamW", 8, "ddp_step.py"),
        ("8 ranks, importing deepspeed and Trainer", 8, "frameworks.py"),
        (f"one rank per core ({cores}), all_reduce", cores, "all_reduce.py"),
    ):
        bench.race(job, launchers(ranks, script), cpu=True)


def first_step(bench: Bench) -> None:
    """As the DDP job of `start`, but the clock stops when every rank has made its step."""
    for ranks in (8, len(os.sched_getaffinity(0))):
        lines = {
            name: f"export TYPED_AT=$(date +%s.%N); {line}" for name, line in launchers(ranks, "ddp_step.py").items()
        }
        bench.race(f"{ranks} ranks, from the command to the first DDP step", lines)
    for name, script in (("Trainer, with datasets", "trainer_step.py"), ("Lightning", "lightning_step.py")):
        lines = {name: f"export TYPED_AT=$(date +%s.%N); {line}" for name, line in launchers(8, script).items()}
        bench.race(f"8 ranks, to the first step of {name}", {each: lines[each] for each in ("muster run", "torchrun")})


def restart(bench: Bench) -> None:
    # Without this variable, torchrun's restart trips over the keys of the attempt before.
    env = f"DEATH={bench.folder}/death TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    lines = launchers(8, "--max-restarts 1 restart.py")
    names = ("muster run", "muster torchrun", "torchrun", "torchrun, fork mode")
    bench.race("8 ranks, from a death to the next all_reduce", {name: f"{env} {lines[name]}" for name in names})


def frozen(bench: Bench) -> None:
    for number in range(5000):
        (package := bench.folder / f"project/package{number // 20}").mkdir(parents=True, exist_ok=True)
        (package / f"module{number}.py").write_text(f"SIZE = {number}\n" * 1000)
    (bench.folder / "project/empty.py").touch()
    for job, prefix in (("empty script", ""), ("empty script among 5,000 files", f"cd {bench.folder}/project; ")):
        bench.race(job, {line: f"{prefix}{line} empty.py" for line in ("muster run --live-code", "muster run")})


def memory(bench: Bench) -> None:
    print("PSS of all processes of the DDP job")
    for name in ("muster run", "torchrun"):
        with bench.running(f"env LINGER=1 {launchers(8, 'ddp_step.py')[name]}", 8) as job:
            print(f"  {name:<34}{family(job, lambda each: each.memory_full_info().pss) / 2**20:8.0f} MiB")


def output(bench: Bench) -> None:
    count = "| wc -l | grep -qx 4000000"
    lines = {
        "muster run": f"muster run --nproc-per-node 4 chatter.py {count}",
        "muster run --label": f"muster run --label --nproc-per-node 4 chatter.py {count}",
        "torchrun --tee": f"torchrun --nproc-per-node 4 --tee 3 --log-dir {bench.folder}/tee chatter.py | wc -l",
    }
    bench.race("4 ranks printing 400 MB", lines)


def hosts(bench: Bench) -> None:
    (hostfile := bench.folder / "hostfile").write_text("node1 slots=2\nnode2 slots=2\n")
    # deepspeed sends no PATH along, and would not find ninja.
    (variables := bench.folder / "variables").write_text(f"PATH={os.environ['PATH']}\n")
    deepspeed = f"DS_ENV_FILE={variables} deepspeed -H {hostfile}"
    with bench.cluster(2):
        lines = {
            "muster run, pdsh": f"muster run --backend pdsh --hostfile {hostfile} all_reduce.py",
            "muster run, ssh": f"muster run --hostfile {hostfile} all_reduce.py",
            "muster deepspeed": f"muster deepspeed -H {hostfile} all_reduce.py",
            "deepspeed": f"{deepspeed} all_reduce.py",
        }
        bench.race("2 hosts x 2 ranks over pdsh, all_reduce", lines)


def slurm(bench: Bench) -> None:
    step, torchrun = "salloc -N2 -c2 srun", "torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d"
    bare = "RANK=$SLURM_PROCID WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=$((20000 + SLURM_JOB_ID)) OMP_NUM_THREADS=1"
    muster, mpirun = f"{shutil.which('muster')} run", "mpirun.openmpi --allow-run-as-root -H"
    lines = {
        "muster run": "salloc -N2 -c2 muster run --nproc-per-node 2",
        "srun muster run": f"{step} muster run --nproc-per-node 2",
        "srun muster run, task per rank": "salloc -N2 -n4 srun muster run",
        "srun muster torchrun": f"{step} muster {torchrun} --rdzv-endpoint node1",
        "muster run --backend mpi": "muster run --backend mpi --hosts node[1-2]:2",
        "mpirun muster run": f"{mpirun} node1,node2 {muster} --nproc-per-node 2",
        "mpirun muster run, task per rank": f"{mpirun} node1:2,node2:2 {muster}",
        "srun torchrun": f"{step} {torchrun} --rdzv-endpoint node1",
        "bare srun": f"salloc -N2 -n4 srun sh -c '{bare} exec python $0'",
    }
    with bench.cluster(2, "slurm"):
        bench.race(
            "2 nodes x 2 ranks on Slurm and MPI, all_reduce", {n: f"{line} all_reduce.py" for n, line in lines.items()}
        )


def cold_build(bench: Bench) -> None:
    fresh = f"$(mktemp -dp {bench.folder})"
    lines = {
        "muster run": f"XDG_CACHE_HOME={fresh} TMPDIR={fresh} muster run --nproc-per-node 2 {ZERO}",
        "deepspeed": f"TORCH_EXTENSIONS_DIR={fresh} deepspeed --num_gpus 2 {ZERO}",
    }
    bench.race("ZeRO-2 with CPU offload, one host, cold cache", lines, runs=1)


def warm_build(bench: Bench) -> None:
    (hostfile := bench.folder / "hostfile").write_text("node1 slots=2\nnode2 slots=2\n")
    (variables := bench.folder / "variables").write_text(f"PATH={os.environ['PATH']}\n")
    lines = {
        "muster run": f"muster run --hostfile {hostfile} {ZERO}",
        "deepspeed": f"DS_ENV_FILE={variables} deepspeed -H {hostfile} {ZERO}",
    }
    with bench.cluster(2):
        bench.seconds(f"({lines['muster run']}; {lines['deepspeed']}) || :")
        bench.race("ZeRO-2 with CPU offload, 2 hosts x 2 ranks, warm cache", lines)


def ray(bench: Bench) -> None:
    lines = {
        "muster run": "muster run --ray-address 10.77.0.1:6379 --nnodes 2 --nproc-per-node 2 all_reduce.py",
        "TorchTrainer": f"RAY_ADDRESS=10.77.0.1:6379 python {ROOT}/examples/ray_train_all_reduce.py",
    }
    with bench.cluster(2, "ray"):
        bench.race("2 nodes x 2 ranks on Ray, all_reduce", lines)


def watch(bench: Bench) -> None:
    run = (
        "from muster.cli.start import run; from muster.job.spec import *; "
        "run(JobSpec(Program(['{}']), resources=Resources(nproc_per_node=8), record={}))"
    )
    for script in ("empty.py", "all_reduce.py"):
        lines = {f"record={keep}": f'python -c "{run.format(script, keep)}"' for keep in (False, True)}
        bench.race(f"the cost of a record, 8 ranks of {script}", lines, runs=bench.runs * 5)
    lines = {"python": "OMP_NUM_THREADS=1 python -u", "muster run": "OMP_NUM_THREADS=1 muster run --hang-timeout 60"}
    bench.race("3,000 training steps", {name: f"{line} steps.py" for name, line in lines.items()}, runs=bench.runs * 2)
    with bench.running("muster run --nproc-per-node 64 idle.py", 64):
        bench.race("stacks of 64 ranks", {"muster stacks": "muster stacks | grep -q 'ranks 0-63'"})
    with bench.running("muster run --nproc-per-node 8 idle.py", 8) as job:
        ours = [job, *job.children()]
        used = -sum(sum(each.cpu_times()[:2]) for each in ours)
        time.sleep(20)
        used += sum(sum(each.cpu_times()[:2]) for each in ours)
        size = sum(each.memory_full_info().pss for each in ours) / 2**20
        print(f"watching an idle job: {used / 20:.2%} of a core, {size:.0f} MiB (PSS of agent and fork server)")


def commands(bench: Bench) -> None:
    jobs = Path(os.environ["XDG_STATE_HOME"], "muster/jobs")
    shutil.rmtree(jobs, ignore_errors=True)
    bench.seconds("muster run empty.py")
    (first,) = jobs.glob("[!.]*")
    for index in range(999):
        shutil.copytree(first, copy := jobs / f"{index:08x}")
        (copy / "job.json").write_text(json.dumps(json.loads((first / "job.json").read_text()) | {"id": copy.name}))
    words = ["--help", "run --help", "torchrun --help", "run --dry-run ddp_step.py", "ps", "ps --all", "show", "logs"]
    words += ["run --dry-run --hosts n[1-64] empty.py", "env"]
    lines = {"python -c pass": "python -c pass"} | {each[:32]: f"muster {each}" for each in words}
    bench.race("commands, with 1,000 records", lines, runs=bench.runs * 5)
    shutil.rmtree(jobs)


def scale(bench: Bench) -> None:
    lines = {
        f"{ranks} ranks": f"ulimit -Sn 1024; muster run --nproc-per-node {ranks} empty.py" for ranks in (125, 250, 500)
    }
    bench.race("many ranks on one host, empty script", lines)
    for size in (1024, 2048, 4096):
        meet = f"--nnodes {size} --node-rank 0 --master-addr 127.0.0.1 --master-port {(port := free_port())}"
        with bench.running(f"muster run {meet} --nproc-per-node 8 idle.py") as job:
            joined, stopped, held = asyncio.run(swarm(psutil.Process(job.pid), port, size))
        print(f"{size} simulated agents: join and plan {joined:.2f} s, stop {stopped:.2f} s, {held / 2**20:.0f} MiB")
    with bench.cluster(96):
        for count in (10, 40, 96):
            lines = {
                "bare pdsh": f"pdsh -R ssh -S -f 99 -w node[1-{count}] {shutil.which('python')} -c pass",
                "muster run": f"muster run --hosts node[1-{count}] empty.py",
            }
            bench.race(f"{count} hosts over ssh, empty script", lines)


SUITES = {
    f.__name__: f
    for f in (
        first_step,
        accelerate,
        start,
        restart,
        frozen,
        memory,
        output,
        hosts,
        slurm,
        network,
        compiled,
        cold_build,
        warm_build,
        ray,
        watch,
        inside,
        spare,
        edit_loop,
        sweep,
        floor,
        commands,
        scale,
    )
}
NEED_ROOT = ("network", "hosts", "slurm", "warm_build", "ray", "spare", "scale")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"some of: {', '.join(SUITES)} (default: all)")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the suites first_step, start and restart as an SVG file")
    given = parser.parse_args()
    if unknown := set(given.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_STATE_HOME=f"{folder}/state", XDG_CACHE_HOME=f"{folder}/cache")
        bench = Bench(given.runs, Path(folder))
        bench.seconds("muster run frameworks.py")  # reads the libraries into the page cache, and compiles ours
        for name in given.suites or SUITES:
            if name in NEED_ROOT and os.geteuid():
                print(f"{name}: left out, since the test cluster needs root")
            else:
                SUITES[name](bench)
    if given.chart:
        shown = ("muster run", "torchrun", "torchrun, fork mode")
        rows = {job: times for job, times in bench.chart.items() if set(shown) <= set(times)}
        given.chart.write_text(chart.draw({job: {name: times[name] for name in shown} for job, times in rows.items()}))


main()
