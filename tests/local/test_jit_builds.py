"""A small torch extension through real jobs, with the real compiler and ninja."""

import json
import os
import signal
import stat

import pytest
from harness import TORCH, until
from jit_support import BY_SOURCES, SOURCE, add_tiny_extension, bare_venv


@pytest.fixture
def site(site):
    return add_tiny_extension(site)


def compiling(site):
    until(lambda: site.log.read_text(), "the compiler")


def test_two_jobs_build_an_extension_once_and_ranks_and_new_nodes_compile_nothing(site):
    site.write("muster.toml", BY_SOURCES)
    jobs = [site.start("run", "--nproc-per-node", 2, "train.py") for _ in range(2)]
    assert [job.wait(0).lines for job in jobs] == [["42", "42"]] * 2
    assert site.compiled() == ["tiny.cpp"]
    assert sum("built tiny in" in job.err for job in jobs) == 1
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (site.local, site.cache)} == {0o700}

    site.new_node()
    for path in site.cache.rglob("*"):
        os.utime(path)  # as a file system that does not keep exact times
    job = site.run("run", "train.py")
    assert (job.lines, site.log.read_text()) == (["42"], "")
    assert "building" not in job.err

    site.write("tiny.cpp", SOURCE.replace("42", "43"))
    os.utime(site.folder / "tiny.cpp", (0, 0))  # ninja alone would take it for unchanged
    assert site.run("run", "train.py").lines == ["43"]
    assert site.compiled() == ["tiny.cpp"]


def test_what_a_rank_built_is_on_the_next_node_unless_the_compiler_differs(site):
    site.run("run", "train.py")
    assert site.compiled() == ["tiny.cpp by a rank"]
    site.write("show.py", "import os\nprint(os.listdir(os.environ['TORCH_EXTENSIONS_DIR']))")

    site.new_node()
    assert site.run("run", "train.py").lines == ["42"]
    assert site.compiled() == []
    assert "'tiny'" in site.run("run", "show.py", "--deepspeed").out

    site.tool("c++", "echo c++ 99.1")
    assert "'tiny'" not in site.run("run", "show.py", "--deepspeed").out


def test_a_build_killed_in_any_way_leaves_no_process_and_the_next_run_succeeds(site):
    site.write("muster.toml", '[[extension]]\nname = "ours"\ncallable = "kernels:tiny"\n')
    site.hold.touch()
    for victim, number in [("muster", signal.SIGKILL), ("muster", signal.SIGINT), ("tasks.py", signal.SIGKILL)]:
        job = site.start("run", "nothing.py")
        compiling(site)
        (job.muster() if victim == "muster" else site.processes(victim)[0]).send_signal(number)
        assert job.wait().code != 0
        site.assert_nothing_is_left()
        assert site.compiled() == ["tiny.cpp"]
        assert "Traceback" not in job.err
    site.hold.unlink()
    assert site.run("run", "train.py").lines == ["42"]
    assert site.compiled() == ["tiny.cpp"]


@pytest.mark.skipif(TORCH >= (2, 14), reason="this torch holds a kernel lock, which ends with its owner")
def test_ranks_that_wait_for_another_jobs_build_go_on_when_that_job_is_killed(site):
    site.hold.touch()
    builder = site.start("run", "train.py")
    compiling(site)
    site.write(
        "wait.py",
        """
        import kernels
        from torch.utils.file_baton import FileBaton
        wait = FileBaton.wait
        FileBaton.wait = lambda baton: (print("waiting"), wait(baton))
        print(kernels.tiny().answer())
        """,
    )
    waiter = site.start("run", "wait.py").wait_for("waiting")
    builder.signal(signal.SIGTERM).wait()
    site.hold.unlink()
    assert waiter.wait(0).lines == ["42", "waiting"]
    assert "finishing the build of tiny" in waiter.err


def test_the_users_own_folder_is_built_in_and_rebuilt_when_the_key_changes(site):
    site.write("muster.toml", BY_SOURCES)
    site.env["TORCH_EXTENSIONS_DIR"] = str(own := site.folder / "own")
    report = json.loads(site.run("prebuild", "--json").out)
    assert [(node["folder"], node["extensions"]) for node in report["nodes"]] == [(str(own), ["tiny"])]
    assert site.compiled() == ["tiny.cpp"]
    assert not list(site.cache.rglob("tiny.so"))

    site.run("prebuild")
    assert site.compiled() == []
    site.run("prebuild", env={"CRAY_CPU_TARGET": "x86-milan"})  # which no compile command shows
    assert site.compiled() == ["tiny.cpp"]

    own.chmod(0o777)
    assert f"chmod go-w {own}" in site.run("prebuild", code=1).verdict


def test_a_false_ninja_stops_a_job_that_asked_for_a_build_and_only_warns_another(site):
    site.python, _ = bare_venv(site.folder / "venv", torch_cuda="12.8")
    site.tool("ninja", "echo must run as root")
    run = ["run", "--python", site.python, f"--env=PATH={site.bin}:/usr/bin:/bin", "nothing.py"]
    assert "ninja" not in site.run(*run).err
    assert "must run as root" in site.run(*run, "--deepspeed").err
    site.write("muster.toml", BY_SOURCES)
    assert "pip install --force-reinstall ninja" in site.run(*run, code=1).verdict


def test_a_job_without_extensions_or_with_no_prebuild_gets_no_folder(site):
    site.write("show.py", "import os\nprint(os.environ.get('TORCH_EXTENSIONS_DIR'))")
    site.write("data.json", "{}")
    assert site.run("run", "show.py", "data.json").lines == ["None"]
    site.write("muster.toml", BY_SOURCES)
    assert site.run("run", "--no-prebuild", "show.py", "--deepspeed").lines == ["None"]
    assert not site.local.exists() and {path.name for path in site.cache.glob("*")} <= {"links"}


@pytest.mark.slow
def test_an_inline_pybind_extension_is_compiled_on_one_node_only(site):
    site.write(
        "inline.py",
        """
        import torch
        from torch.utils.cpp_extension import load_inline
        source = "torch::Tensor twice(torch::Tensor x) { return x + x; }"
        print(load_inline("inline", source, functions=["twice"]).twice(torch.tensor(21)).item())
        """,
    )
    assert site.run("run", "inline.py").lines == ["42"]
    assert site.compiled() == ["main.cpp by a rank"]
    site.spawn("rm", "-r", site.local).wait(0)
    assert site.run("run", "inline.py").lines == ["42"]
    assert site.compiled() == []


def test_two_agents_on_one_node_build_once(site):
    site.write("muster.toml", BY_SOURCES)
    join = ["run", "--nnodes", 2, "--master-addr", "127.0.0.1", "--name", os.urandom(4).hex()]
    tasks = [site.start(*join, "--node-rank", rank, "train.py") for rank in range(2)]
    assert [task.wait(0).lines for task in tasks] == [["42"]] * 2
    assert site.compiled() == ["tiny.cpp"]


def test_a_build_outlives_a_fork_server_that_is_replaced_while_it_runs(site):
    site.write(
        "slow.py",
        "import os, time\ndef build():\n    open('building', 'w')\n    while not os.path.exists('imported'): time.sleep(0.05)\n    time.sleep(1)",
    )
    site.write("muster.toml", '[[extension]]\nname = "slow"\ncallable = "slow:build"')
    late = "import os, time\nwhile not os.path.exists('building'): time.sleep(0.05)\nopen('imported', 'w')\nRANK = os.environ['LOCAL_RANK']"
    site.write("site-packages/reads_rank/__init__.py", late)
    script = site.write("t.py", "import reads_rank; print(reads_rank.RANK)")
    job = site.run(
        "run",
        "--preload",
        "reads_rank",
        "--nproc-per-node",
        2,
        script,
        env={"PYTHONPATH": str(site.folder / "site-packages")},
    )
    assert job.lines == ["0", "1"]
