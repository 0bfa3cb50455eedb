"""The key, the private folders, and the cache's bound."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import BIN
from jit_support import Site

from muster.errors import MusterError
from muster.extensions import cache, folders, machine
from muster.system import cgroup

NINJA = str(BIN / "ninja")


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(site.home / ".cache"))
    monkeypatch.setenv("TMPDIR", site.env["TMPDIR"])
    return site


def test_the_key_changes_with_the_cpu_the_gpus_torch_the_compiler_and_flags_and_with_nothing_else(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(machine, "CPUINFO", tmp_path / "cpuinfo")

    def key(flags="avx2", mhz=2400, gpu="8.0", torch="2.8", compiler="12.2", **environ):
        machine.CPUINFO.write_text(f"processor\t: 0\ncpu MHz\t\t: {mhz}\nflags\t\t: fpu {flags}\n\nprocessor\t: 1\n")
        return machine.build_key({"torch": {"__version__": torch}, "compiler": {"says": compiler}}, [gpu], environ)

    assert key() == key(mhz=3100, SLURM_JOB_ID="7", HOSTNAME="other")
    changes = [{"flags": "avx2 avx512f"}, {"gpu": "9.0"}, {"torch": "2.9"}, {"compiler": "13.1"}, {"CPATH": "/x"}]
    assert len({key(), *(key(**change) for change in changes)}) == 1 + len(changes)


def test_compilers_stay_within_the_granted_cpus_and_memory(tmp_path, monkeypatch):
    assert machine.compiler_slots({"MAX_JOBS": "1"}, None) == machine.compiler_slots({}, 1) == 1
    assert machine.compiler_slots({"MAX_JOBS": "999"}, None) <= len(os.sched_getaffinity(0))
    limits = {
        "job/memory.max": 6 << 30,
        "job/step/memory.max": "max",
        "job/step/cpu.max": "400000 100000",
        "cpu,cpuacct/old/cpu.cfs_quota_us": 500000,
        "cpu,cpuacct/old/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    for name, value in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    for membership, cpus in (("0::/job/step\n", 4), ("0::/job/step\n3:cpu,cpuacct:/old\n", 5)):
        (tmp_path / "membership").write_text(membership)
        assert (cgroup.memory_limit(), cgroup.cpu_limit()) == (6 << 30, cpus)
    (tmp_path / "job/memory.max").write_text(str(3 << 30))
    assert machine.compiler_slots({}, None) == 1


@pytest.mark.parametrize("flaw", ["writable", "foreign", "foreign link"])
def test_a_folder_that_someone_else_can_write_is_never_used(site, flaw):
    if flaw != "writable" and os.geteuid():
        pytest.skip("needs root, to make another user's files")
    for folder in (site.local, site.cache):
        folder.parent.mkdir(parents=True, exist_ok=True)
        if flaw == "foreign link":
            folder.symlink_to(site.home)
        else:
            folder.mkdir()
        folder.chmod(0o777) if flaw == "writable" else os.lchown(folder, 4321, 4321)
        assert not folders.make_private(str(folder))
    assert folders.cache_root({"TMPDIR": str(site.folder)}).startswith(f"{site.folder}/muster-builds-")


def build(folder, size=1000):
    folder.mkdir(parents=True)
    rule = f"rule fill\n  command = head -c {size} /dev/zero >$out\nbuild {folder.name}.so: fill\n"
    (folder / "build.ninja").write_text(rule)
    subprocess.run([NINJA], cwd=folder, check=True, capture_output=True)


def test_only_finished_builds_are_kept_and_a_damaged_entry_is_never_restored(tmp_path):
    node, store, other = tmp_path / "node", tmp_path / "store", tmp_path / "other"
    for name in ("done", "damaged", "locked", "outdated"):
        build(node / name)
    (node / "locked/lock").touch(0o755)
    (node / "done/lock").touch()  # as torch 2.14 leaves it
    (node / "outdated/.ninja_log").unlink()
    assert cache.publish(str(node), str(store), NINJA)
    assert not cache.publish(str(node), str(store), NINJA)

    (damaged,) = store.glob("damaged@*/damaged.so")
    damaged.write_text("cut short")
    for folder, entry in cache.restorable(str(other), str(store), []).items():
        cache.restore(entry, folder)
    assert os.listdir(other) == ["done"] and cache.is_finished(f"{other}/done", NINJA)
    assert not damaged.exists()  # so that the next good build takes its place


def test_pruning_takes_the_least_recently_used_and_never_a_folder_in_use(site, monkeypatch):
    for root in (site.cache, site.local):
        for age, key in enumerate("abc"):
            build(root / (key * 16) / "op", 1 << 20)
            os.utime(root / (key * 16), (1000 - age, 1000 - age))
    held = folders.hold(f"{site.local}/{'c' * 16}")
    assert [(entry.name, entry.size >> 20) for entry in cache.entries()] == [("op", 1)] * 6
    assert cache.prune() == []

    monkeypatch.setenv("MUSTER_CACHE_SIZE", "2.5 MiB")
    assert cache.prune(dry_run=True) == cache.prune() != []
    assert sorted(Path(entry.path).name[0] for entry in cache.entries()) == list("aabbc")
    cache.prune(everything=True)
    assert [entry.path for entry in cache.entries()] == [f"{site.local}/{'c' * 16}"]
    os.close(held)

    monkeypatch.setenv("MUSTER_CACHE_SIZE", "plenty")
    with pytest.raises(MusterError, match="500M or 5G"):
        cache.prune()
