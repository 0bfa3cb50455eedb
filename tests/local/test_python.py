"""`muster python`."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.cli.commands.run import make_parser
from muster.cli.dialects.python import read
from muster.errors import MusterError

FLAGS = "import os, sys\nprint(os.environ.get('RANK'), __debug__, sys.warnoptions, sys._xoptions, sys.argv[1:])"
SPAWN = """
import os, torch.distributed as dist, torch.multiprocessing as mp
def work(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    print("joined", rank, flush=True)
    dist.barrier()
if __name__ == "__main__":
    mp.spawn(work, (os.environ["PORT"],), nprocs=2)
"""
PIECES = ["-u", "-O", "-uO", "-B", "-Wignore", "-W error", "-uW default", "-X utf8", "-bXa=b"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(PIECES), max_size=4), st.sampled_from(["t.py", "-m t", "-mt", "-Omt", "-- t.py"]))
def test_a_command_line_is_read_as_python_reads_it(tmp_path_factory, pieces, target):
    (folder := tmp_path_factory.mktemp("read")).joinpath("t.py").write_text(
        "import sys; print(sys.flags, sys.warnoptions, sys._xoptions, sys.argv[1:], __spec__ is None)"
    )
    argv = " ".join([*pieces, target, "-u -m x"]).split()
    _, flags, how, command = read(argv, make_parser())
    said = [
        subprocess.check_output([sys.executable, *each], cwd=folder)
        for each in (argv, [*flags, *how.split(), *command])
    ]
    assert said[0] == said[1]


@given(st.lists(st.text("-umcWXO=n ", max_size=4), max_size=5))
def test_any_words_are_read_or_refused(words):
    try:
        assert "-u" not in read(words, make_parser()).flags
    except MusterError as error:
        assert "python --help" in str(error)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python3 -uO -Werror -X utf8 --nproc-per-node 2 t.py -u", [f"{rank} False ['error'] {{'utf8': True}} ['-u']" for rank in "01"]),
        ("python -O --cold -um t", ["0 False [] {} []"]),
        ("python -X importtime t.py", ["0 True [] {'importtime': True} []"]),
        ("python -OS t.py", ["0 False [] {} []"]),
        ("python -O -m torch.distributed.run --nproc-per-node 2 t.py a", [f"{rank} False [] {{}} ['a']" for rank in "01"]),
        ("python -m torch.distributed.launch --nproc_per_node=2 t.py a", [f"{rank} True [] {{}} ['--local-rank={rank}', 'a']" for rank in "01"]),
        ("python -S -m torch.distributed.launch t.py a", ["0 True [] {} ['--local-rank=0', 'a']"]),
        ("python -m torch.distributed.launch --use_env t.py a", ["0 True [] {} ['a']"]),
        ("python -m deepspeed.launcher.runner --num_gpus 1 t.py", ["0 True [] {} ['--local_rank=0']"]),
        ("python -O -m accelerate.commands.launch t.py", ["None False [] {} []"]),
        ("python -c __import__('t') a", ["0 True [] {} ['a']"]),
    ],
)  # fmt: skip
def test_flags_and_arguments_reach_the_ranks(desk, line, expected):
    desk.write("t.py", FLAGS)
    assert desk.run(*line.split()).lines == expected


def test_flags_hold_for_preloaded_modules_and_break_nothing_of_musters(desk):
    desk.write("t.py", "import numpy\nprint(numpy.load.__doc__)")
    job = desk.run("python", "-OO", "-Werror", "-Xdev", "-bb", "--name", "flags", "t.py", env={"MUSTER_DEBUG": "1"})
    assert job.out == "None\n" and "preloaded=[numpy]" in job.err and "Warning" not in job.err


def test_a_hand_over_keeps_the_module_and_the_flags(desk):
    line = "-O -m torch.distributed.launch --rdzv-backend etcd t.py"
    assert desk.run("python", "--dry-run", *line.split()).out.partition(" ")[2] == f"{line}\n"


def test_a_script_that_spawns_runs_once_and_muster_run_says_what_to_type(desk):
    desk.write("t.py", "import os\nprint(os.environ.get('RANK'))\ndef main():\n    mp.spawn(print)")
    env = {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert (job := desk.run("python", "t.py", env=env)).out == "None\n" and "starts its own ranks" in job.err
    assert desk.run("python", "--nproc-per-node", "2", "t.py", env=env).lines == ["0", "1"]
    assert "type `muster python t.py`" in desk.run("run", "t.py", env=env).err


@pytest.mark.slow
def test_a_real_spawn_trains_once_and_a_second_copy_is_named_as_the_cause(desk):
    desk.write("t.py", SPAWN)
    env = {"CUDA_VISIBLE_DEVICES": "0,1", "PORT": "19731"}
    assert desk.run("python", "t.py", env=env).out.count("joined") == 2
    desk.write("t.py", SPAWN.replace("dist.barrier()", "__import__('time').sleep(60)"))
    assert "The script starts its own ranks" in desk.run("run", "t.py", env=env, code=1).verdict
