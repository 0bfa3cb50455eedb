"""What is frozen at a command, and what the search for it leaves alone."""

import os
import sys
import threading
import time

from hypothesis import given
from hypothesis import strategies as st

from muster.frozen import pack, walk
from muster.frozen.command import Freeze
from muster.job.spec import JobSpec, Program


def frozen_files(desk, script="t.py", home="/nonexistent", cwd=""):
    spec = JobSpec(Program([script], cwd=str(desk.folder / cwd)))
    packed = Freeze(spec, {"HOME": str(home)}).frozen.pack
    return {os.path.relpath(path, desk.folder) for path, _ in pack.files_in(packed)}


def make(desk, *names):
    for name in names:
        desk.write(name, "")


def test_only_the_projects_own_source_is_taken(desk):
    own = {"t.py", "a/b/c/deep.py", "my-tools/x.py", "wandb_utils/x.py", "sub/x.py", "vendored/__init__.py"}
    make(desk, *own, "sub/.git", "vendored/.git/HEAD", "last.pt", "data/x.json", ".venv/x.py", "wandb/run/code/t.py")
    make(desk, "env/pyvenv.cfg", "env/bin/x.py", "conda/conda-meta/a", "conda/x.py", "other/.git/HEAD", "other/x.py")
    (desk.folder / "table.py").write_bytes(b"#" * (5 << 20))
    os.mkfifo(desk.folder / "pipe.py")
    for name, target in {"loop": "loop", "loop.py": "loop.py", "dangling.py": "nothing", "a/up": ".."}.items():
        os.symlink(target, desk.folder / name)
    assert frozen_files(desk) == own


def test_the_repository_is_frozen_when_the_command_is_given_deep_inside_it(desk):
    make(desk, ".git/HEAD", "runs/a/t.py", "src/model.py")
    assert frozen_files(desk, cwd="runs/a") == {"runs/a/t.py", "src/model.py"}


def test_of_the_home_folder_only_what_the_script_imports_is_taken(desk):
    make(desk, "beside.py", "pkg/__init__.py", "pkg/more/x.py", "needed/x.py", "unrelated/x.py")
    desk.write("t.py", "def main():\n    from pkg import tool")
    desk.write("pkg/tool.py", "import needed.x")
    expected = {"t.py", "beside.py", "pkg/__init__.py", "pkg/tool.py", "pkg/more/x.py", "needed/x.py"}
    assert frozen_files(desk, home=desk.folder) == expected


def test_data_is_barely_looked_at_and_hides_no_source(desk, monkeypatch):
    make(desk, "t.py", "zoo/nets/x.py", *(f"src/p{n}/x.py" for n in range(300)))
    for n in range(500):
        os.makedirs(desk.folder / f"classes/n{n}")
    os.mkdir(desk.folder / "flat")
    for n in range(6000):
        os.mknod(desk.folder / f"flat/{n}.jpg")
    plain, opened, entries = os.scandir, [], []

    class Counted:
        def __init__(self, folder):
            opened.append(folder)
            self.listing = plain(folder)

        def __enter__(self):
            return (entries.append(entry) or entry for entry in self.listing)

        def __exit__(self, *_):
            self.listing.close()

    monkeypatch.setattr(os, "scandir", Counted)
    assert len(frozen_files(desk)) == 302
    assert sum("classes" in folder for folder in opened) < 100
    assert sum(entry.name.endswith(".jpg") for entry in entries) < 2100


def test_a_module_among_a_crowd_of_files_is_found_by_its_import(desk):
    for n in range(6000):
        os.mknod(desk.folder / f"slurm-{n}.out")
    make(desk, *(modules := {f"m{n}.py" for n in range(20)}))
    desk.write("t.py", "\n".join(f"import {name[:-3]}" for name in modules))
    assert frozen_files(desk) == {"t.py", *modules}


def test_a_folder_that_a_module_puts_on_the_path_is_frozen_before_anything_runs(desk):
    make(desk, "lib/x.py", "unused/x.py")
    desk.write("project/t.py", "import paths")
    desk.write(
        "project/paths.py", "import sys\nfrom pathlib import Path\nsys.path += [str(Path(__file__).parents[1] / 'lib')]"
    )
    assert frozen_files(desk, cwd="project") == {"project/t.py", "project/paths.py", "lib/x.py"}


def test_files_that_each_take_a_round_trip_are_read_side_by_side(desk, monkeypatch):
    make(desk, "t.py", *(f"m{n}.py" for n in range(60)))
    plain, readers = walk._read, set()

    def slow(path):
        readers.add(threading.get_ident())
        time.sleep(0.005)
        return plain(path)

    monkeypatch.setattr(walk, "_read", slow)
    assert len(frozen_files(desk)) == 61 and len(readers) > 2


names = st.text(st.characters(codec=sys.getfilesystemencoding(), exclude_characters="/\0"), min_size=1, max_size=5)


@given(st.dictionaries(names.map("/{}".format), st.dictionaries(names, st.binary(max_size=20), max_size=3), max_size=3))
def test_a_pack_gives_back_its_files_and_does_not_depend_on_their_order(folders):
    packed = pack.make(folders, {}, {})
    files = {f"{folder}/{name}": text for folder, texts in folders.items() for name, text in texts.items()}
    assert dict(pack.files_in(packed)) == files
    assert packed == pack.make(
        {name: dict(reversed(texts.items())) for name, texts in reversed(folders.items())}, {}, {}
    )
