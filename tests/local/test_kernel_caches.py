"""The caches of Inductor and Triton, carried between nodes. A node is a new TMPDIR and HOME beside the same cache.

Triton does not run without a GPU, so the quick tests write the files that it and Inductor would.
"""

import getpass
import json
import shutil
import signal
import zipfile

import pytest
from harness import ROOT, until

from muster.caches import bundles
from muster.extensions import machine

SCRIPT = """
    import getpass, json, os, pathlib, sys, tempfile, time
    inductor = pathlib.Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    triton = pathlib.Path(os.environ.get("TRITON_CACHE_DIR") or pathlib.Path.home() / ".triton/cache")
    found = {str(path.relative_to(top)): path.read_bytes()[:200].decode("latin1") for top in (inductor, triton) for path in top.rglob("*") if path.is_file()}
    print(json.dumps(found))
    if "compile" in sys.argv:
        library = pathlib.Path("/bin/sh").read_bytes()
        for path, data in {
            inductor / "ab/whole.so": library,
            inductor / "ab/code.py": b"code",
            inductor / "fxgraph/cd/graph/entry": b"graph",
            inductor / "precompiled_headers/whole.h.gch": b"gpch+014",
            triton / "KERNEL/add.cubin": b"cubin",
            triton / "KERNEL/__grp__add.json": json.dumps({"add.cubin": f"{triton}/KERNEL/add.cubin"}).encode(),
            # None of these is to travel.
            inductor / "ab/cut.so": library[:-99],
            inductor / "ab/.1.2.tmp": b"half",
            inductor / "locks/a.lock": b"lock",
            inductor / "dynamo/code_state.pkl": b"shapes",
            inductor / "precompiled_headers/cut.h.gch": b"gpcWrite",
            triton / "UNFINISHED/add.ttir": b"ir",
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    if "linger" in sys.argv:
        time.sleep(600)
"""
CARRIED = {"ab/whole.so", "ab/code.py", "fxgraph/cd/graph/entry", "precompiled_headers/whole.h.gch"}
CARRIED |= {"KERNEL/add.cubin", "KERNEL/__grp__add.json"}


def node(desk, name, **env):
    (folder := desk.folder / name).mkdir(exist_ok=True)
    unset = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME"))
    return unset | {"TMPDIR": str(folder), "HOME": str(folder), "OMP_NUM_THREADS": "1"} | env


def found_on(desk, name, *arguments, **env):
    desk.write("job.py", SCRIPT)
    return desk.run("run", "job.py", *arguments, env=node(desk, name, **env)).reports[0]


def published(desk):
    return sorted(desk.folder.glob(".cache/muster/kernels/*/*.zip"))


def members(desk):
    return [name for path in published(desk) for name in zipfile.ZipFile(path).namelist()]


def test_what_a_killed_job_compiled_reaches_nodes_of_the_same_kind_only(desk):
    desk.write("job.py", SCRIPT)
    job = desk.start("run", "job.py", "compile", "linger", env=node(desk, "a"))
    until(lambda: len(members(desk)) >= len(CARRIED))
    job.signal(signal.SIGKILL).wait()

    found = found_on(desk, "b", "compile")
    assert set(found) == CARRIED
    assert json.loads(found["KERNEL/__grp__add.json"]) == {
        "add.cubin": f"{desk.folder}/b/.triton/cache/KERNEL/add.cubin"
    }
    assert len(members(desk)) == len(CARRIED)  # nothing was published twice

    desk.write("other/torch/version.py", "__version__ = '9'")
    assert found_on(desk, "c", PYTHONPATH=str(desk.folder / "other")) == {}
    assert found_on(desk, "d", OMP_NUM_THREADS="2") == {}
    own = {"TORCHINDUCTOR_CACHE_DIR": str(desk.folder / "mine"), "TRITON_CACHE_DIR": str(desk.folder / "mine too")}
    assert found_on(desk, "e", **own) == {}
    assert [*(desk.folder / "e").rglob("*.so")] == []


def test_another_cpu_or_gpu_has_another_key(monkeypatch, tmp_path):
    keys = [bundles.machine_key("/usr/bin/python3", {})]
    (tmp_path / "cpuinfo").write_text("model name : other\nflags : sse2\n")
    monkeypatch.setattr(machine, "CPUINFO", tmp_path / "cpuinfo")
    keys.append(bundles.machine_key("/usr/bin/python3", {}))
    monkeypatch.setattr(machine, "gpu_architectures", lambda _: ["1.0"])
    assert len({*keys, bundles.machine_key("/usr/bin/python3", {})}) == 3


def test_kernels_are_not_taken_from_a_damaged_file_or_by_way_of_an_open_folder(desk):
    (open_to_all := desk.folder / f"a/torchinductor_{getpass.getuser()}").mkdir(parents=True)
    open_to_all.chmod(0o777)
    found_on(desk, "a", "compile")
    assert {name.partition("/")[0] for name in members(desk)} == {"triton"}

    (bundle,) = published(desk)
    bundle.write_bytes(bundle.read_bytes().replace(b"add.cubin", b"add.cubim", 1))
    assert found_on(desk, "b", "compile") == {}
    assert set(found_on(desk, "c")) == CARRIED
    bundle.parent.chmod(0o777)
    assert found_on(desk, "d") == {}


def test_compiled_kernels_are_kept_within_the_bound_and_cleaned(desk):
    found_on(desk, "a", "compile", MUSTER_CACHE_SIZE="1K")
    assert published(desk) == []
    found_on(desk, "b", "compile")
    assert "the compiled kernels" not in desk.run("clean").out
    assert "would remove the compiled kernels" in desk.run("clean", "--all", "--dry-run").out
    assert published(desk)
    desk.run("clean", env={"MUSTER_CACHE_SIZE": "1K"})
    assert published(desk) == []


def test_a_warm_rank_can_pickle_what_inductor_makes_its_keys_of(desk):
    """pickle looks for it in each of sys.modules in turn, and `torch.classes` raises if it comes too early."""
    desk.write("job.py", "import pickle, torch; pickle.dumps(torch.contiguous_format)")
    assert "cold" not in desk.run("run", "job.py").err


@pytest.mark.slow
def test_a_new_node_compiles_nothing_and_gets_the_same_bits(desk):
    shutil.copy(ROOT / "scripts/benchmarks/jobs/compiled_step.py", desk.folder / "job.py")
    desk.write("cxx/g++", f'#!/bin/sh\necho "$*" >> "$TMPDIR/calls"\nexec {shutil.which("g++")} "$@"\n')

    def run(name):
        job = desk.run("run", "job.py", env=node(desk, name, CXX=f"{desk.folder}/cxx/g++"))
        calls = (desk.folder / name / "calls").read_text().splitlines()
        return job.out, [call for call in calls if " -o " in call and " -E " not in call]

    fresh, calls = run("a")
    assert "loss" in fresh and calls
    assert run("b") == (fresh, [])
    # The carried header serves a kernel that is new.
    (desk.folder / "job.py").write_text((desk.folder / "job.py").read_text().replace("GELU", "Tanh"))
    _, calls = run("c")
    assert calls and not any("c++-header" in call for call in calls)
