"""Launches on a node that has seen nothing of the job: its environment is on the network, or it has yet to compile.

There is a rank for each core. torchrun runs once for each case, since that takes minutes in all.
"""

import os
import shlex
import statistics
import sys
from pathlib import Path

from measure import ROOT, Bench
from swarm import free_port

CORES = len(os.sched_getaffinity(0))


class Network:
    """Puts the environment and muster's cache behind scripts/slowfs, mounted anew for each run."""

    def __init__(self, bench: Bench, *more: str) -> None:
        self.bench = bench
        (cache := Path(os.environ["XDG_CACHE_HOME"])).mkdir(exist_ok=True)
        self.folders = ":".join([sys.prefix, str(cache), *more])
        bench.seconds(self.on(0, "true"))  # builds the file system

    def on(self, milliseconds: float, line: str, node: int = 0) -> str:
        counts = self.bench.folder / f"requests{node}"
        return f"{ROOT}/scripts/slowfs {milliseconds * 1000:.0f} {counts} {self.folders} bash -c {shlex.quote(line)}"

    def requests(self, node: int = 0) -> int:
        return sum(int(line.split()[1]) for line in (self.bench.folder / f"requests{node}").read_text().splitlines())

    def compare(self, job: str, milliseconds: float, lines: dict[str, str]) -> None:
        """Each ratio is to the last command, which alone is repeated."""
        results = {}
        for name, line in lines.items():
            runs = self.bench.runs if name == list(lines)[-1] else 1
            walls = [self.bench.seconds(self.on(milliseconds, line))[0] for _ in range(runs)]
            results[name] = statistics.median(walls), self.requests()
        print(f"{job}, behind {milliseconds:g} ms")
        for name, (wall, requests) in results.items():
            ratio = wall / statistics.median(walls)
            print(f"  {name:<34}{wall:8.3f} s {ratio:6.2f}x {requests:8,} requests", flush=True)


def launchers(script: str, first: bool) -> dict[str, str]:
    muster = f"muster run --nproc-per-node {CORES} {script}"
    peers = {"torchrun": f"torchrun --nproc-per-node {CORES} {script}"}
    return peers | ({"muster run, first launch": muster} if first else {}) | {"muster run": muster}


def network(bench: Bench) -> None:
    mounts = Network(bench)
    for milliseconds in (1, 0.2, 5):
        mounts.compare("one DDP step", milliseconds, launchers("ddp_step.py", first=milliseconds == 1))

    print("requests of each node, for one DDP step with a rank on each")
    for size in (1, 2, 4):
        job = f"muster run --nnodes {size} --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 1"
        nodes = [mounts.on(1, f"{job} --node-rank {node} ddp_step.py", node) for node in range(size)]
        bench.seconds(
            "".join(f"{line} & all+=($!); " for line in nodes) + 'for pid in "${all[@]}"; do wait $pid || exit; done'
        )
        print(f"  {size} nodes: {', '.join(f'{mounts.requests(node):,}' for node in range(size))}", flush=True)

    mounts.compare("importing deepspeed and Trainer", 1, launchers("frameworks.py", first=True))

    empty = "muster run empty.py"
    lines = {"MUSTER_NO_PACK=1": f"MUSTER_NO_PACK=1 {empty}", "muster run, first launch": empty, "muster run": empty}
    everything = Network(bench, sys.base_prefix, f"{ROOT}/launcher")
    everything.compare("an empty script, with Python and muster on the network too", 1, lines)


def compiled(bench: Bench) -> None:
    new_node = f"TMPDIR=$(mktemp -dp {bench.folder})"
    lines = {name: f"{new_node} {line}" for name, line in launchers("compiled_step.py", first=True).items()}
    once = {name: bench.seconds(line)[0] for name, line in lines.items() if name != "muster run"}
    wall = statistics.median(bench.seconds(lines["muster run"])[0] for _ in range(bench.runs))
    print("one step of a small torch.compile model, on a new node with a local disk")
    for name, seconds in (once | {"muster run": wall}).items():
        print(f"  {name:<34}{seconds:8.3f} s {seconds / wall:6.2f}x", flush=True)
