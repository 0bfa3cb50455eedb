"""The key, the private folders, and the cache's bound."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import BIN
from jit_support import Site

from muster.errors import MusterError
from muster.extensions import cache, folders

NINJA = str(BIN / "ninja")


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(site.home / ".cache"))
    monkeypatch.setenv("TMPDIR", site.env["TMPDIR"])
    return site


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
    assert folders.cache_root(site.env | {"TMPDIR": str(site.folder)}).startswith(f"{site.folder}/muster-builds-")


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
    assert cache.prune() == {}

    monkeypatch.setenv("MUSTER_CACHE_SIZE", "2.5 MiB")
    assert cache.prune(dry_run=True) == cache.prune() != {}
    assert sorted(Path(entry.path).name[0] for entry in cache.entries()) == list("aabbc")
    cache.prune(everything=True)
    assert [entry.path for entry in cache.entries()] == [f"{site.local}/{'c' * 16}"]
    os.close(held)

    monkeypatch.setenv("MUSTER_CACHE_SIZE", "plenty")
    with pytest.raises(MusterError, match="500M or 5G"):
        cache.prune()
