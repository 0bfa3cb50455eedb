"""muster.launch, muster.discover, and the installed package."""

import sys

import pytest
from harness import ROOT
from programs import python


def test_the_callers_own_classes_can_be_pickled_in_a_rank_and_come_back_as_they_were(desk):
    script = """
    import dataclasses, pickle
    @dataclasses.dataclass
    class Config:
        size: int
    def train(config):
        return pickle.loads(pickle.dumps(config)), os.environ["A"]
    print(muster.launch(train, [Config(3)], env={"A": 1}) == [(Config(3), "1")])
    """
    assert python(desk, script).wait(0).out == "True\n"


def test_launch_raises_the_ranks_own_exception_with_its_traceback(desk):
    script = """
    import time
    class BadShard(Exception): pass
    def train():
        if os.environ["RANK"] == "1":
            raise BadShard(7)
        time.sleep(600)
    try:
        muster.launch(train, nproc_per_node=2)
    except BadShard as error:
        print(error.args, error.__cause__)
    """
    out = python(desk, script).wait(0).out
    assert out.startswith("(7,) on rank 1:") and "raise BadShard(7)" in out


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("os.abort", "SIGABRT"),
        ("os._exit, [0]", "before the function had returned"),
        ("print, nproc=2", "Did you mean nproc_per_node"),
    ],
)
def test_any_other_failure_is_a_muster_error(desk, call, words):
    script = f"try: muster.launch({call})\nexcept muster.MusterError as error: print(error)"
    assert words in python(desk, script).wait(0).out


def test_launch_works_as_in_a_notebook(desk):
    """There: no source file, an event loop that is running, and a sys.stdout that is no file."""
    cell = """
import asyncio, contextlib, io, muster
async def cell():
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        results = muster.launch(lambda: print("é") or 4, nproc_per_node=2)
    print(results, shown.getvalue().split(), muster.discover().world_size)
asyncio.run(cell())
"""
    assert desk.spawn(sys.executable, "-c", cell).wait(0).out == "[4, 4] ['é', 'é'] 1\n"


@pytest.mark.parametrize("number", [2, 9])
def test_the_ranks_end_with_their_caller(desk, number):
    job = python(desk, "import time; muster.launch(lambda: print('up') or time.sleep(600))").wait_for("up")
    job.process.send_signal(number)
    job.wait(-number)
    desk.assert_nothing_is_left()


def test_discover_under_muster_reads_what_is_set(desk):
    script = desk.write("d.py", "import muster; me = muster.discover(); print(me.rank, me.world_size)")
    assert desk.run("run", "--nproc-per-node", 2, script).lines == ["0 2", "1 2"]


def test_a_wheel_installed_elsewhere_runs_a_job_and_finds_its_profiles(desk):
    build = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site-packages",
    ]
    desk.spawn(*build, ROOT).wait(0)
    script = desk.write("w.py", "import muster; print(muster.__file__)")
    command, env = [sys.executable, "-m", "muster", "run"], {"PYTHONPATH": str(desk.folder / "site-packages")}
    assert desk.spawn(*command, script, env=env).wait(0).out.startswith(str(desk.folder))
    plan = (
        desk.spawn(*command, "--profile", "perlmutter", "--backend", "local", "--dry-run", script, env=env).wait(0).out
    )
    assert f"{desk.folder}/site-packages/muster/configs/perlmutter.toml" in plan


def test_launch_runs_inside_the_profiles_wrapper_on_one_host_too(desk):
    desk.write("muster.toml", 'wrapper = "env CONTAINER=yes"')
    script = 'print(muster.launch(lambda: os.environ.get("CONTAINER"), nproc_per_node=2))'
    assert python(desk, script).wait(0).out == "['yes', 'yes']\n"


def test_a_list_of_arguments_stays_a_list(desk):
    desk.write("bin/ssh", '#!/bin/sh\nprintf "%s\\n" "$@" >argv')
    script = 'muster.launch(print, hosts=["a"], ssh_args=["-p", "2222", "-o", "A=b, c"])'
    python(desk, script, env={"PATH": f"{desk.folder}/bin:{desk.env['PATH']}"}).wait(1)
    assert (desk.folder / "argv").read_text().splitlines()[:4] == ["-p", "2222", "-o", "A=b, c"]
