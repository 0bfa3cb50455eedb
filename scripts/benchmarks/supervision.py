"""Looking inside a job, and getting it past a failure."""

import json
import os
import shutil
import statistics
import subprocess
import time

from measure import Bench


def inside(bench: Bench) -> None:
    for slow, expected in ((37, [37]), (-1, [])):
        with bench.running(f"env SLOW={slow} muster run --nproc-per-node 64 paced.py", 64):
            seconds, right = [], 0
            for _ in range(runs := bench.runs * 3):
                start = time.perf_counter()
                right += json.loads(subprocess.check_output(["muster", "top", "--json"]))["slow"] == expected
                seconds.append(time.perf_counter() - start)
        print(f"top --json, 64 ranks, slow {expected}: {statistics.median(seconds):.2f} s, right {right} of {runs}")
    job = "muster run --nproc-per-node 2 busy.py"
    viewer = "(sleep 2; script -qec 'muster top' /dev/null >/dev/null) &"
    bench.race("2 ranks that fill both cores", {"unwatched": job, "under muster top": f"{viewer} {job}"})
    moment = f"{bench.folder}/timeout"
    since = f"echo seconds $(awk -v now=$(date +%s.%N) '{{ print now - $1 }}' {moment})"
    line = f"MOMENT={moment} muster run --nproc-per-node 4 late.py 2>&1 | grep -q 'rank 2 .* never arrived' && {since}"
    bench.race("from a collective's timeout to the verdict", {"muster run": line})


def spare(bench: Bench) -> None:
    death = f"DEATH=$(mktemp -up {bench.folder})"
    torchrun = (
        f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 timeout 60 {shutil.which('torchrun')} --nnodes 2 --nproc-per-node 1 "
        "--max-restarts 1 --rdzv-backend c10d --rdzv-endpoint node2 lose_node.py"
    )

    def on(hosts: str, victim: str) -> str:
        """node4 comes last, so it is the one that waits."""
        each = f'sleep $((n == 4 ? 5 : 0)); ssh node$n "cd $PWD; DEATH=$DEATH VICTIM={victim} {torchrun}" &'
        return f"{death}; for n in {hosts}; do {each} done; wait"

    muster = f"muster run --hosts node[2-4] --spares 1 --env {death}"
    lines = {
        "muster run --spares 1": f"{muster} --env VICTIM=node3 lose_node.py",
        "the same, losing node 0": f"{muster} --env VICTIM=node2 lose_node.py",
        "torchrun, losing only a rank": on("2 3", "rank"),
        "torchrun, a third node waiting": on("2 3 4", "node3"),
    }
    with bench.cluster(4):
        bench.race("2 nodes x 1 rank, from a node's death to the next all_reduce", lines)


def edit_loop(bench: Bench) -> None:
    ranks, script = len(os.sched_getaffinity(0)), bench.folder / "edited/train.py"
    script.parent.mkdir(exist_ok=True)
    text = "import deepspeed\nfrom transformers import Trainer\nprint('up', {})\n"
    script.write_text(text.format(0))
    whole = {name: f"{name} --nproc-per-node {ranks} {script}" for name in ("muster run", "torchrun")}
    bench.race(title := f"{ranks} ranks, deepspeed and Trainer, the whole command", whole)
    with bench.running(f"muster run --watch --nproc-per-node {ranks} {script}", ranks) as job:
        seconds = []
        for edit in range(1, bench.runs * 3):
            time.sleep(3)
            start = time.perf_counter()
            script.write_text(text.format(edit))
            for _ in range(ranks):
                while job.stdout.readline() != b"up %d\n" % edit:
                    assert job.poll() is None
            seconds.append(time.perf_counter() - start)
    median, peer = statistics.median(seconds), bench.chart[title]["torchrun"]
    print(f"  {'--watch, from a save to the result':<34}{median:8.3f} s; torchrun takes {peer / median:.1f}x that")


def sweep(bench: Bench) -> None:
    ranks, seeds = len(os.sched_getaffinity(0)), [str(seed) for seed in range(12)]
    job = f"--nproc-per-node {ranks} ddp_step.py"
    lines = {
        "muster run --each": f"muster run --each seed={','.join(seeds)} {job} {{seed}}",
        "a loop of torchrun": f"for seed in {' '.join(seeds)}; do torchrun {job} $seed || exit; done",
    }
    bench.race(f"12 runs of one DDP step, {ranks} ranks", lines, runs=1)


def floor(bench: Bench) -> None:
    ranks = len(os.sched_getaffinity(0))
    lines = {
        "one import, with no exit": "OMP_NUM_THREADS=1 python -c 'import os, torch, torch._dynamo; os._exit(0)'",
        "one import, and its exit": "OMP_NUM_THREADS=1 python -c 'import torch, torch._dynamo'",
        "muster run": f"muster run --nproc-per-node {ranks} ddp_step.py",
        "torchrun": f"torchrun --nproc-per-node {ranks} ddp_step.py",
    }
    bench.race(f"{ranks} ranks, the whole job of one DDP step", lines, runs=bench.runs * 2)
