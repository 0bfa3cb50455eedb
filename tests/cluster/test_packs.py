"""Imports from a network file system. Each launch has a new mount of scripts/slowfs, as a new node would."""

import compileall
import json
import os
import shutil
import sys
import time
from collections import Counter

import pytest
from harness import MUSTER, ROOT, need, need_programs, until

from muster.forkserver.packed_imports import SETTLED_NS

MODULES = 40
SCRIPT = """
    import importlib, json, pkgutil, traceback
    import lib, lib.inner
    found = {"file": lib.inner.__file__, "cached": lib.inner.__cached__, "loader": type(lib.__loader__).__name__}
    found["data"] = pkgutil.get_data("lib", "data.txt").decode()
    found["sum"] = sum(importlib.import_module(f"lib.m{index}").VALUE for index in range(40))
    for name in ("edited", "upgraded", "removed", "shadowed", "lib.added", "lib.becomes_package", "uncompiled", "spaces.part"):
        try:
            found[name] = importlib.import_module(name).VALUE
        except ImportError:
            found[name] = None
    try:
        import lib.raises
    except ZeroDivisionError:
        found["traceback"] = traceback.format_exc()
    print(json.dumps(found))
"""


class Share:
    """A folder of libraries, ahead of the real ones."""

    def __init__(self, desk, server):
        self.desk, self.site, self.counts = desk, desk.folder / "share/site-packages", server / "counts"
        self.packs = desk.folder / ".cache/muster/packs"
        self.env = {"PYTHONPATH": str(self.site), "PYTHONDONTWRITEBYTECODE": "1", "TRACE": "1"}

    def install(self, files):
        for name, text in files.items():
            self.desk.write(f"share/site-packages/{name}", text)
            if name.endswith(".py") and name != "uncompiled.py":
                compileall.compile_file(self.site / name, quiet=2, force=True)

    def settle(self):
        changed = max(path.stat().st_ctime_ns for path in [self.site, *self.site.rglob("*")])
        until(lambda: time.time_ns() - changed > SETTLED_NS)

    def start(self, *command, env=None, counts=None, folders=None):
        mount = [ROOT / "scripts/slowfs", 0, counts or self.counts, folders or self.site.parent]
        return self.desk.spawn(*mount, *command, env=self.env | (env or {}))

    def run(self, *options, **settings):
        return self.start(MUSTER, "run", *options, "job.py", **settings).wait(0)

    def plain(self):
        return self.desk.spawn(sys.executable, "job.py", env=self.env).wait(0).reports

    def opened(self):
        """The Python files that the last launch opened, by name."""
        lines = map(str.split, self.counts.with_suffix(".trace").read_text().splitlines())
        return Counter(os.path.basename(path) for _, kind, path in lines if kind == "open" and ".py" in path)

    @property
    def pack(self):
        (path,) = self.packs.glob("*/*")
        return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not os.path.exists("/dev/fuse"):
        pytest.skip("this needs FUSE")
    need(os.geteuid() == 0, "mounting needs root")
    need_programs("fusermount3", "pkg-config", "cc")
    return tmp_path_factory.mktemp("slowfs")


@pytest.fixture
def share(desk, server):
    return Share(desk, server)


@pytest.fixture
def libraries(share):
    names = ("edited", "upgraded/__init__", "removed", "shadowed", "lib/becomes_package", "uncompiled", "spaces/part")
    share.install({f"{name}.py": "VALUE = 1" for name in (*names, *(f"lib/m{index}" for index in range(MODULES)))})
    share.install({"lib/__init__.py": "", "lib/inner/__init__.py": "", "lib/raises.py": "1 / 0", "lib/data.txt": "one"})
    share.desk.write("job.py", SCRIPT)
    share.settle()
    return share


def test_the_next_launch_opens_no_module_and_yet_sees_every_change(libraries):
    share, site = libraries, libraries.site
    expected = share.plain()
    assert share.run().reports == expected
    assert len(share.opened()) > MODULES
    made = share.pack.read_bytes()
    for options in ([], ["--cold"]):
        assert share.run(*options).reports == expected
        assert set(share.opened()) == {"raises.py"}  # for the traceback
    assert share.pack.read_bytes() == made

    before = (site / "edited.py").stat()
    (site / "edited.py").write_text("VALUE = 2")  # in place, with the same size and time
    os.utime(site / "edited.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    compileall.compile_file(site / "edited.py", quiet=2, force=True)
    (site / "uncompiled.py").write_text("VALUE = 2")
    (site / "lib/m0.py").write_text("VALUE = 1001")  # and its bytecode is left as it was
    shutil.rmtree(site / "upgraded")
    (site / "removed.py").unlink()
    new = (
        "upgraded/__init__",
        "shadowed/__init__",
        "lib/added",
        "lib/becomes_package/__init__",
        "spaces/part/__init__",
    )
    share.install({f"{name}.py": "VALUE = 2" for name in new} | {"lib/data.txt": "two"})
    (expected,) = share.plain()
    assert (expected["removed"], expected["sum"]) == (None, 1000 + MODULES)
    assert list(expected.values()).count(2) == 7
    assert share.run().reports == [expected]
    share.settle()  # so that their youth is not all that tells
    for _ in range(2):
        assert share.run().reports == [expected]
    assert set(share.opened()) == {"raises.py", f"m0.{sys.implementation.cache_tag}.pyc"}


def test_a_node_that_remembers_a_files_attributes_sees_an_edit_from_another_host(libraries):
    share = libraries
    share.run()
    job = share.start(
        "sh", "-c", f"{MUSTER} run job.py && until test -e go; do sleep 0.02; done && {MUSTER} run job.py"
    )
    job.wait_for('"traceback"')
    # Beneath the mount, which would answer `stat` from its cache for 30 s.
    for index in range(MODULES):
        (share.site / f"lib/m{index}.py").write_text("VALUE = 10")
    share.desk.write("go", "")
    assert [report["sum"] for report in job.wait(0).reports] == [MODULES, 10 * MODULES]


def test_a_pack_that_is_damaged_or_that_others_can_write_is_not_used(libraries):
    share, expected = libraries, libraries.plain()
    nodes = [share.start(MUSTER, "run", "job.py", counts=share.counts.with_name(f"node{node}")) for node in range(3)]
    assert [node.wait(0).reports for node in nodes] == [expected] * 3
    whole = share.pack.read_bytes()
    assert b"VALUE = 1" in whole
    for damaged in (
        whole[:14] + b"\xff" * 8 + whole[22:],
        whole[:-99] + bytes(99),
        whole[:-999],
        whole.replace(b"VALUE = 1", b"VALUE = 9"),
    ):
        share.pack.write_bytes(damaged)
        assert share.run().reports == expected
        assert share.pack.read_bytes() != damaged
    share.run()
    assert len(share.opened()) == 1

    for path, mode in ((share.pack, 0o666), (share.packs, 0o777)):
        path.chmod(mode)
        assert share.run().reports == expected
        assert len(share.opened()) > MODULES
    share.packs.chmod(0o700)
    share.run(env={"MUSTER_NO_PACK": "1"})
    assert len(share.opened()) > MODULES

    assert "removed the pack of imports" in share.desk.run("clean", "--all").out
    assert share.desk.run("run", "job.py", env=share.env).reports == expected  # from the local disk
    assert list(share.packs.iterdir()) == []


def test_musters_own_imports_are_packed_too(share):
    shutil.copytree(ROOT / "launcher/muster", share.site / "muster", ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(share.site, quiet=2)
    share.desk.write("job.py", "")
    share.settle()
    share.run()
    first = len(share.opened())
    share.run()
    assert len(share.opened()) < first / 4

    # A little that is new is added at the end, where it disturbs no node that is reading.
    before = share.pack.read_bytes()
    share.desk.write("job.py", "import muster.api.discover")
    share.run()
    assert len(after := share.pack.read_bytes()) > len(before) and after[99 : len(before)] == before[99:]
    share.run()
    assert not any(name.startswith("discover") for name in share.opened())


def test_a_rank_that_notes_its_imports_can_still_start_cold(share):
    share.install({"early.py": "import os; os.environ['OMP_NUM_THREADS'] = '3'"})
    share.desk.write("job.py", "import early, numpy; print('once')")
    share.settle()
    job = share.run()
    assert job.out == "once\n"
    assert "ranks start cold: OMP_NUM_THREADS is set before the import" in job.err


@pytest.mark.slow
def test_a_ddp_step_and_transformers_make_few_requests_and_stay_warm(share):
    def launch():
        job = share.run("--nproc-per-node", "2", folders=sys.prefix)
        assert "cold" not in job.err and "not preloaded" not in job.err
        return job, int(share.counts.read_text().split()[1])

    shutil.copy(ROOT / "scripts/benchmarks/jobs/ddp_step.py", share.desk.folder / "job.py")
    assert launch()[1] > 8000
    assert launch()[1] <= 4000

    share.desk.write("job.py", """
        import json, transformers
        print(json.dumps({"classes": sorted(transformers._class_to_module.items())}))
    """)  # fmt: skip
    expected = json.dumps(share.plain() * 2)
    for _ in range(2):
        assert json.dumps(launch()[0].reports) == expected
    assert len(share.opened()) < 200
