"""Scripts that several test files run. None but ALL_REDUCE imports torch, which keeps the tests quick."""

import itertools
import sys
import textwrap

from muster.cli.commands import run
from muster.cli.dialects import deepspeed, deepspeed_env, torchrun, torchrun_options
from muster.forkserver.scratch import memory_file
from muster.job import environment

REPORT = """
import json, os, socket, sys
seen = {"argv": sys.argv[1:], "host": socket.gethostname(), "cwd": os.getcwd(), "python": sys.executable}
print(json.dumps({**os.environ, **seen, "cpus": len(os.sched_getaffinity(0))}))
"""

ALL_REDUCE = """
import json, os, socket
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(total)
print(json.dumps({**os.environ, "host": socket.gethostname(), "sum": total.item()}))
dist.destroy_process_group()
"""

MPI_WORLD = """
import json, os, time
from mpi4py import MPI
world = MPI.COMM_WORLD
print(json.dumps({**os.environ, "mpi": [world.rank, world.size, world.allreduce(1)]}))
# MPICH 4.0 over UCX deadlocks in MPI_Finalize if one rank enters it while another still has traffic under way.
world.barrier()
time.sleep(0.3)
"""

SLEEP = """
import os, time
print("up", os.environ["RANK"])
time.sleep(600)
"""

# Says each signal that it gets. After TERM or INT it takes a second, as if to write a checkpoint.
COUNT_SIGNALS = """
import os, signal, sys, time
got = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: got.append(signal.Signals(number).name))
print("up", os.environ["RANK"])
end = None
while end is None or time.time() < end:
    while got:
        print("got", (name := got.pop(0)), os.environ["RANK"])
        if name in ("SIGTERM", "SIGINT", *sys.argv[1:]):
            end = end or time.time() + 1
    time.sleep(0.02)
print("saved", os.environ["RANK"])
"""

# Leaves a grandchild in a session of its own, deaf to TERM and holding our pipes.
DAEMON = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not (child := os.fork()):
    os.setsid()
    if not os.fork():
        time.sleep(600)
    os._exit(0)
os.waitpid(child, 0)
print("up", os.environ["RANK"])
time.sleep(float(sys.argv[1]))
"""

AWKWARD_ARGUMENTS = [
    *("", "a b", "it's", '"q"', "$x", "$$", "${local_rank}", "`id`", "%h", "%%", "one\ntwo", "\\", ";", ":", "*"),
    *("--", "--nproc-per-node", "3", "--n", "-m", "--help", "é", "\udcff"),
]


def brief(script, *more):
    """The same report in under 1 KiB. In a joined job, srun and mpirun mix longer lines of different tasks."""
    wanted = (
        "RANK|LOCAL_RANK|WORLD_SIZE|MASTER_ADDR|CUDA_VISIBLE_DEVICES|SLURM_CPUS_ON_NODE|OMPI_COMM_WORLD_RANK|PMI_RANK"
    )
    return script.replace(
        "**os.environ", f"**{{k: v for k, v in os.environ.items() if k in {[*wanted.split('|'), *more]}}}"
    )


def python(desk, script, **settings):
    return desk.spawn(
        sys.executable, desk.write("main.py", "import muster, os\n" + textwrap.dedent(script)), **settings
    )


STRAGGLER = """
import datetime, os, sys, time
import torch.distributed as dist
def read_next_shard():
    print("reading")
    while not os.path.exists("go"):
        time.sleep(0.05)
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=float(sys.argv[1])))
if dist.get_rank() == 2:
    read_next_shard()
dist.barrier(group)
dist.destroy_process_group()
"""


def spec_of(line):
    command, *argv = [*line.split(), "train.py"]
    if command == "torchrun":
        _, given, script = torchrun_options.parse(argv)
        return torchrun.make_spec(given, script)
    if command == "deepspeed":
        return deepspeed.make_spec(*deepspeed.parse(argv)[1:])
    return run.make_spec(*run.make_parser().split(argv))


def variables(content, **environ):
    with open(memory_file("env"), "wb", buffering=0) as file:
        file.write(content.encode())
        templates = deepspeed_env.read(f"/proc/self/fd/{file.fileno()}")
    for name, template in templates.items():
        environ[name] = environment.expand(template, environ)
    return {name: environ[name] for name in templates}


def assert_one_world(job):
    """Ranks saw different samples, yet end with the same weights, which are not those they began with."""
    first, second = job.reports
    assert (first["rank"], second["rank"], first["world"], second["world"]) == (0, 1, 2, 2)
    assert first["samples"] and not set(first["samples"]) & set(second["samples"])
    assert first["after"] == second["after"] != first["before"]


# Notes in a shared file that it is alive. The rank named in the file `slow` takes two seconds to save.
DIARY = """
import os, pathlib, signal, sys, time
def note():
    with open("diary", "a") as file:
        file.write(f"{os.environ['MASTER_PORT']} {os.environ['RANK']} {os.getpid()}\\n")
    print(end=".")
    time.sleep(0.02)
def save(*_):
    for _ in range(100 if os.path.exists("slow") and open("slow").read() == os.environ["RANK"] else 0):
        note()
    print("saved")
    sys.exit()
signal.signal(signal.SIGTERM, save)
note()
print("world of", os.environ["WORLD_SIZE"])
while not os.path.exists("done"):
    note()
"""


def diary(desk):
    """(attempt, rank, pid) for each note. An attempt is known by the port of its store."""
    return [tuple(map(int, line.split())) for line in (desk.folder / "diary").read_text().split("\n")[:-1]]


def assert_no_two_attempts_overlap(desk):
    attempts = [attempt for attempt, _ in itertools.groupby(attempt for attempt, _, _ in diary(desk))]
    assert len(attempts) == len(set(attempts)), attempts
