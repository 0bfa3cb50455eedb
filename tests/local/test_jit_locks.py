"""torch's real lock, held by real processes, on extensions that muster did not build."""

import asyncio
import os

import pytest
from harness import TORCH
from jit_support import BATON, add_baton_builder, builder

from muster.extensions import folders
from muster.extensions.builds import Builds
from muster.job.spec import JobSpec, Program

pytestmark = pytest.mark.skipif(TORCH >= (2, 14), reason="this torch holds a kernel lock, which ends with its owner")


@pytest.fixture
def site(site):
    return add_baton_builder(site)


def kill(job):
    job.process.kill()
    job.wait()


def test_the_lock_file_that_a_later_torch_leaves_is_no_sign_of_a_killed_build(site):
    site.write("later/torch/utils/cpp_extension.py", "from ._filelock import FileLock")
    site.build.mkdir(parents=True)
    (site.build / "lock").touch()
    site.env["PYTHONPATH"] = str(site.folder / "later")
    site.write("nothing.py", "")
    assert "lock" not in site.run("run", "nothing.py").err and (site.build / "lock").exists()


@pytest.mark.parametrize("where", ["torch's folder", "TORCH_EXTENSIONS_DIR", "the sources"])
def test_a_stale_lock_does_not_hang_a_job_and_half_written_files_go_with_it(site, where):
    if where == "TORCH_EXTENSIONS_DIR":
        site.env[where], site.build = "own", site.folder / "own/theirs"
    elif where == "the sources":
        site.build = site.folder / "model/fused_kernels/build"
        with open(site.folder / "build.py", "a") as script:
            script.write("def unused():\n    import torch.utils.cpp_extension\n")
    kill(builder(site, site.build))
    assert "cleared the lock" in site.run("run", "--cold", "build.py", site.build).err
    assert sorted(os.listdir(site.build)) == ["build.ninja", "whole.o"]


def test_a_lock_that_a_killed_rank_left_does_not_hang_the_restart(site):
    site.write(
        "crash.py",
        f"""
        import os, runpy
        os.makedirs("{site.build}", exist_ok=True)
        assert runpy.run_path("{BATON}")["FileBaton"]("{site.build}/lock").try_acquire()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
        """,
    )
    site.run("run", "--max-restarts", 1, "crash.py")


def test_a_lock_on_a_shared_file_system_is_reported_and_left(site, monkeypatch):
    kill(builder(site, site.build))
    site.write("mounts", f"/dev/a / ext4 rw 0 0\nserver:/home {site.home} nfs4 rw 0 0\n")
    monkeypatch.setattr(folders, "MOUNTS", site.folder / "mounts")
    said = []
    builds = Builds(JobSpec(Program(["build.py"])), site.env, print, said.append)
    asyncio.run(builds.prepare(frozenset()))
    asyncio.run(builds.between_attempts())
    assert len(said) == 1 and "shared file system" in said[0] and f"rm {site.build}/lock" in said[0]
    assert (site.build / "lock").exists()


def test_the_hang_watch_is_told_of_a_build_only_while_it_lives(site):
    builds = Builds(JobSpec(Program(["build.py"])), site.env, print, print)
    owner = builder(site, site.build)
    assert builds.building()
    kill(owner)
    assert not builds.building()
