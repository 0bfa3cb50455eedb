"""A job runs the code as it was at the command, whatever becomes of the files."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time

import pytest
from harness import MUSTER, until
from peers import free_port

# The first attempt waits for the test to make its edits, and fails.
PAUSE = """
import os, time
if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and __name__ == "__main__":
    print("waiting")
    while not os.path.exists("go"): time.sleep(0.02)
    os._exit(1)
"""
STARTS = pytest.mark.parametrize("start", [[], ["--cold"]], ids=["warm", "cold"])


def write(desk, files):
    for name, text in files.items():
        desk.write(name, text)


def edit_all(desk):
    """Every `= 1` becomes `= 200`, a few lines further down."""
    for path in desk.folder.rglob("*.py"):
        if "site-packages" not in path.parts and path.is_file():
            path.write_text("# edited\n\n" + path.read_text().replace("= 1", "= 200"))


def after(desk, edit, *arguments, code=0, cwd=None, **settings):
    """The job, once it has restarted after the edit."""
    cwd = cwd or desk.folder
    job = desk.start("run", "--max-restarts", "1", *arguments, cwd=cwd, **settings).wait_for("waiting")
    edit(desk)
    (cwd / "go").touch()
    return job.wait(code)


def results(job):
    return [line for line in job.out.splitlines() if line != "waiting"]


def git(desk, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
    return subprocess.check_output(command, cwd=desk.folder, text=True).strip()


def packs(desk):
    return list(desk.folder.glob(".state/muster/code/*.pack"))


EVERY_WAY = {
    "model.py": "RATE = 1\ndef double():\n    rate = 1\n    return 2 * rate\n",
    "pkg/__init__.py": "",
    "pkg/tool.py": "RATE = 1\nif __name__ == '__main__': print('module', RATE)",
    "space/deep/leaf.py": "RATE = 1",
    "plugins/__init__.py": "",
    "plugins/old.py": "",
    "my-scripts/eval.py": "import sys\nRATE = 1\nprint('script', RATE, sys.argv[1:], __name__)",
    "by_path.py": "RATE = 1",
    "train.py": PAUSE
    + """
import importlib.util, inspect, multiprocessing, pkgutil, runpy, subprocess, sys
RATE = 1
def worker(method):
    import model
    print(method, RATE, model.RATE, flush=True)
if __name__ == "__main__":
    import json, model, plugins, space.deep.leaf
    print("import", RATE, model.RATE, space.deep.leaf.RATE, json.dumps(0))
    print("source", inspect.getsource(model.double).split()[4])
    spec = importlib.util.spec_from_file_location("by_path", "by_path.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    print("path", module.RATE, runpy.run_path("by_path.py")["RATE"])
    print("plugins", [each.name for each in pkgutil.iter_modules(plugins.__path__)])
    for method in ("spawn", "forkserver"):
        (child := multiprocessing.get_context(method).Process(target=worker, args=[method])).start()
        child.join()
    for arguments in (["my-scripts/eval.py", "a"], ["-m", "pkg.tool"], ["-c", "import model; print('line', model.RATE)"]):
        subprocess.run([sys.executable, *arguments], check=True)
""",
}
AS_AT_THE_COMMAND = [
    *("import 1 1 1 0", "source 1", "path 1 1", "plugins ['old']", "spawn 1 1", "forkserver 1 1"),
    *("script 1 ['a'] __main__", "module 1", "line 1"),
]


@STARTS
def test_a_restart_and_all_its_children_run_the_code_of_the_command_and_nothing_new_shadows_it(desk, start):
    def edit(desk):
        edit_all(desk)
        write(desk, {"json.py": "1 / 0", "model/__init__.py": "1 / 0", "plugins/new.py": "", "pkg/tool.py": "def ("})

    write(desk, EVERY_WAY)
    job = after(desk, edit, *start, "train.py")
    assert results(job) == AS_AT_THE_COMMAND
    assert "model.py" in job.err and "--live-code" in job.err


@STARTS
def test_the_job_runs_though_a_checkout_has_removed_all_its_files(desk, start):
    def remove(desk):
        for path in desk.folder.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    write(desk, EVERY_WAY)
    assert results(after(desk, remove, *start, "train.py")) == AS_AT_THE_COMMAND


def test_live_code_runs_the_edit_and_stores_nothing(desk):
    write(
        desk, {"model.py": "RATE = 1", "t.py": PAUSE + "import model; print(model.RATE, 'MUSTER_CODE' in os.environ)"}
    )
    assert results(after(desk, edit_all, "--live-code", "t.py")) == ["200 False"]
    assert not packs(desk)


@pytest.mark.parametrize("command", ["torchrun", "deepspeed"])
def test_a_module_that_is_first_imported_long_after_an_edit_is_frozen(desk, command):
    script = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.02)\n"
    write(
        desk, {"late.py": "RATE = 1", "t.py": script + "def later():\n    import late\n    print(late.RATE)\nlater()"}
    )
    job = desk.start(command, *["--num_gpus", "1"] * (command == "deepspeed"), "t.py").wait_for("waiting")
    edit_all(desk)
    desk.write("go", "")
    assert results(job.wait(0)) == ["1"]


def test_the_modules_of_a_launched_function_are_frozen(desk):
    write(desk, {"model.py": "RATE = 1"})
    desk.write(
        "t.py",
        """
        import muster, os
        def work():
            os.system("sed -i s/1/200/ model.py")
            import model
            return model.RATE
        print(muster.launch(work))
        """,
    )
    assert desk.spawn(sys.executable, "t.py").wait(0).out == "[1]\n"


def test_a_shell_scripts_pythons_are_frozen_and_the_users_sitecustomize_still_runs(desk):
    files = {"pause.py": PAUSE, "t.py": "import sitecustomize\nRATE = 1\nprint(RATE, sitecustomize.RATE)"}
    write(desk, files | {"run.sh": "set -e\npython -u pause.py\npython t.py", "hooks/sitecustomize.py": "RATE = 1"})
    assert results(after(desk, edit_all, "--no-python", "bash", "run.sh", env={"PYTHONPATH": "hooks"})) == ["1 1"]


def test_tracebacks_show_the_frozen_lines_in_ranks_threads_and_children(desk):
    files = {f"{name}.py": f"def fail():\n    raise KeyError  # in the {name}\n" for name in ("rank", "thread")}
    script = """
import subprocess, sys, threading, rank, thread
(other := threading.Thread(target=thread.fail)).start()
other.join()
print(subprocess.call([sys.executable, "child.py"]))
rank.fail()
"""
    write(desk, files | {"child.py": "raise KeyError  # in the child", "t.py": PAUSE + script})
    job = after(desk, edit_all, "t.py", code=1)
    own, verdict = job.err.removesuffix(job.verdict + "\n"), job.verdict
    assert all(f"raise KeyError  # in the {name}" in own for name in ("rank", "thread", "child")), own
    assert "# in the rank" in verdict and "/inside/" not in job.err and results(job) == ["1"]


def test_code_outside_the_working_folder_is_frozen_however_it_is_reached(desk):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", desk.folder / "env"], check=True)
    site = sysconfig.get_path("purelib", vars={"base": "env"})
    finder = f"""
        import importlib.util, os, sys
        MAPPING: dict[str, str] = {{'mapped': '{desk.folder}/b/other_name'}}
        class Finder:
            def find_spec(name, path=None, target=None):
                if name in MAPPING and os.path.exists(file := MAPPING[name] + "/__init__.py"):
                    return importlib.util.spec_from_file_location(name, file)
        sys.meta_path.append(Finder)
        """
    late = "on_path", "inserted", "linked", "by_pth", "mapped.inner"
    places = "path/on_path", "lib/inserted", "c/__init__", "a/by_pth", "b/other_name/inner", "d/computed"
    write(desk, {f"{place}.py": "RATE = 1" for place in places} | {"b/other_name/__init__.py": ""})
    write(desk, {f"{site}/__editable___b_finder.py": finder, f"{site}/b.pth": "import __editable___b_finder"})
    write(desk, {f"{site}/a.pth": f"{desk.folder}/a\n", "project/pkg/__init__.py": ""})
    desk.write(
        "project/pkg/train.py",
        f"import os, sys\nsys.path.insert(0, '../lib')\nsys.path.append(os.environ['D'])\nimport computed\n{PAUSE}"
        f"import importlib\nprint(computed.RATE, *(importlib.import_module(name).RATE for name in {late}))",
    )
    (desk.folder / "project/linked").symlink_to("../c")

    def edit(desk):
        edit_all(desk)
        shutil.rmtree(desk.folder / "b")
        (desk.folder / "project/linked").unlink()
        (desk.folder / "project/linked").symlink_to("../a")

    arguments = "--python", desk.folder / "env/bin/python", "-m", "pkg.train"
    job = after(desk, edit, *arguments, cwd=desk.folder / "project", env={"PYTHONPATH": "../path", "D": "../d"})
    assert results(job) == ["1 1 1 1 1 1"]


@STARTS
def test_paths_and_data_are_as_under_plain_python(desk, start):
    script = """
import sys, model
print(sys.argv, sys.path, __file__, model.__file__, model.__cached__, type(model.__loader__), sys.excepthook is sys.__excepthook__)
print(open(os.path.join(os.path.dirname(__file__), "data.txt")).read(), sorted(name for name in sys.modules if "site" in name or "frozen" in name))
"""
    write(desk, {"src/t.py": PAUSE + script, "src/model.py": "", "src/data.txt": "old"})
    job = after(desk, lambda desk: desk.write("src/data.txt", "new"), *start, "src/t.py")
    assert results(job) == results(desk.spawn(sys.executable, "src/t.py").wait(0))
    assert "changed" not in job.err


def test_the_job_gets_what_it_writes_on_every_rank(desk):
    write(desk, {f"{name}.py": "RATE = 1" for name in ("written", "renamed", "reloaded", "swapped/__init__")})
    desk.write(
        "t.py",
        """
        import importlib, os, pathlib, shutil, time, reloaded
        pathlib.Path("ready" + os.environ["RANK"]).touch()
        while not (os.path.exists("ready0") and os.path.exists("ready1")): time.sleep(0.02)
        if os.environ["RANK"] == "0":
            os.mkdir("draft")
            for name in ("written.py", "fresh.py", "reloaded.py", "colorsys.py", "draft.txt", "draft/__init__.py"):
                pathlib.Path(name).write_text("RATE = 2")
            os.replace("draft.txt", "renamed.py")
            shutil.rmtree("swapped")
            os.rename("draft", "swapped")
            os.system("echo RATE = 2 > by_another.py; touch done")
        while not os.path.exists("done"): time.sleep(0.02)
        importlib.invalidate_caches()
        import by_another, colorsys, fresh, renamed, swapped, written
        print(*(each.RATE for each in (by_another, colorsys, fresh, renamed, swapped, written, importlib.reload(reloaded))))
        """,
    )
    job = desk.run("run", "--quiet", "--nproc-per-node", "2", "t.py")
    assert (job.lines, job.err) == (["2 2 2 2 2 2 2"] * 2, "")


def test_a_module_that_another_program_rewrites_is_named_once_even_under_quiet(desk):
    write(
        desk,
        {"gen.py": "RATE = 1", "t.py": "import os\nos.system('sed -i s/1/2/ gen.py')\nimport gen\nprint(gen.RATE)"},
    )
    job = desk.run("run", "--quiet", "--nproc-per-node", "2", "t.py")
    (line,) = job.err.splitlines()
    assert job.lines == ["1", "1"] and "gen.py" in line and "--live-code" in line


def test_after_the_job_plain_python_and_a_new_command_run_an_edit_that_kept_size_and_time(desk):
    def set_rate(rate):
        (model := desk.folder / "model.py").write_text(f"RATE = {rate}")
        os.utime(model, (1e9, 1e9))

    env = {"PYTHONDONTWRITEBYTECODE": None}
    desk.write("t.py", "import model\nprint(model.RATE)\n" + PAUSE)
    set_rate(1)
    assert results(after(desk, lambda _: set_rate(2), "t.py", env=env)) == ["1", "1"]
    assert list(desk.folder.glob("__pycache__/model.*.pyc"))  # or each rank would compile it at each start
    assert desk.spawn(sys.executable, "t.py", env=env).wait(0).out == "2\n"
    shutil.rmtree(desk.folder / "__pycache__")
    desk.spawn(sys.executable, "t.py", env=env).wait(0)  # this leaves a .pyc that goes by size and time
    set_rate(3)
    desk.write("t.py", "import model\nprint(model.RATE)")
    assert desk.run("run", "t.py", env=env).out == "3\n"


def test_an_edit_costs_no_new_fork_server_and_no_warm_rank(desk):
    script = f"import helper, os\nhelper.prepare()\nimport numpy\nprint(os.getppid(), helper.RATE)\n{PAUSE}"
    write(desk, {"t.py": script, "helper.py": "import platform\nRATE = 1\ndef prepare(): platform.node()"})

    def edit(desk):
        edit_all(desk)
        write(desk, {"numpy.py": "1 / 0", "pickle.py": "1 / 0"})

    job = after(desk, edit, "t.py")
    first, second = results(job)
    assert first == second and "cold" not in job.err and "preloaded" not in job.err


def test_a_restart_scans_a_module_again_that_the_job_has_rewritten(desk):
    script = "import os, settings\nprint(os.getppid(), settings.RATE)\nopen('settings.py', 'w').write('RATE = 22')\n"
    write(desk, {"settings.py": "RATE = 1", "t.py": script + PAUSE})
    (server, rate), (next_server, next_rate) = map(str.split, results(after(desk, lambda _: None, "t.py")))
    assert (rate, next_rate) == ("1", "22") and server != next_server


def test_one_line_names_changed_settings_and_packages_but_not_what_the_job_writes(desk):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", desk.folder / "env"], check=True)
    site = desk.folder / sysconfig.get_path("purelib", vars={"base": "env"})
    (site / "tool-1.0.dist-info").mkdir()
    write(desk, dict.fromkeys(["sweep.yaml", "same.yaml", "last.pt", "metrics.json"], "old"))
    desk.write("t.py", "open('metrics.json', 'w').write('new')\n" + PAUSE)

    def edit(desk):
        write(desk, {"sweep.yaml": "new", "last.pt": "new", "same.yaml": "old"})
        (site / "tool-1.0.dist-info").rename(site / "tool-2.0.dist-info")

    arguments = "t.py", "--config=sweep.yaml", "same.yaml", "--resume", "last.pt", "--out", "metrics.json"
    job = after(desk, edit, "--python", "env/bin/python", *arguments)
    assert [line for line in job.err.splitlines() if "changed" in line] == [
        "muster: changed since the command, and not frozen: sweep.yaml, tool (1.0, now 2.0)"
    ]


def test_the_store_is_private_holds_equal_code_once_and_clean_spares_a_running_jobs(desk):
    desk.write("t.py", "print(0)")
    for _ in range(2):
        desk.run("run", "t.py")
    (old,) = packs(desk)
    assert (old.stat().st_mode & 0o777, old.parent.stat().st_mode & 0o777, old.stat().st_nlink) == (0o600, 0o700, 1)
    desk.write("t.py", PAUSE)
    job = desk.start("run", "t.py").wait_for("waiting")
    until(lambda: len(packs(desk)) == 2 and "running" in desk.run("ps").out)
    assert "would remove the frozen code" in desk.run("clean", "--dry-run").out and old.exists()
    desk.run("clean", "--all")
    assert len(packs(desk)) == 1 and not old.exists()
    desk.write("go", "")
    job.wait(1)
    desk.run("clean")
    assert not packs(desk)


def test_a_job_is_frozen_even_where_there_can_be_no_store(desk):
    desk.write("t.py", PAUSE + "RATE = 1\nprint(RATE)")
    assert results(after(desk, edit_all, "t.py", env={"XDG_STATE_HOME": "/proc/none"})) == ["1"]


def test_a_command_that_a_rank_gives_freezes_for_itself(desk):
    script = (
        f"import os\nos.system('sed -i s/1/2/ eval.py; for way in -- --live-code; do {MUSTER} run $way eval.py; done')"
    )
    write(desk, {"eval.py": "print(1)", "t.py": script})
    assert desk.run("run", "t.py").lines == ["2", "2"]


def test_a_process_that_has_only_inherited_a_ranks_variables_is_live(desk):
    write(
        desk,
        {"eval.py": "RATE = 1\nprint(RATE)", "t.py": "import json, os\nprint(json.dumps(dict(os.environ)))" + PAUSE},
    )
    job = desk.start("run", "t.py").wait_for("waiting")
    edit_all(desk)
    assert desk.spawn(sys.executable, "eval.py", env=json.loads(results(job)[0])).wait(0).out == "200\n"


def test_show_gives_the_commit_and_whether_the_source_was_dirty(desk):
    def frozen():
        desk.run("run", "t.py")
        return json.loads(desk.run("show", "--json").out)["frozen"]

    desk.write("t.py", "")
    git(desk, "init", "-q")
    git(desk, "add", "t.py")
    git(desk, "commit", "-qm", "First")
    desk.write("logs/loss.txt", "")
    commit, first = git(desk, "rev-parse", "HEAD"), frozen()
    assert (first["commit"], first["dirty"]) == (commit, False)
    desk.write("untracked/new.py", "")
    assert frozen()["dirty"] and f"commit {commit[:12]}, dirty" in desk.run("show").out


@pytest.mark.parametrize("shares_store", [True, False])
def test_a_node_that_joins_late_runs_node_0s_code_or_is_refused(desk, shares_store):
    script = "import os, time\nprint('rate', __import__('model').RATE, 'of', os.environ['WORLD_SIZE'])\n"
    desk.write("model.py", "RATE = 1")  # the scan cannot see it, so the late node keeps its fork server
    desk.write("t.py", script + "while not os.path.exists('go'): time.sleep(0.02)")
    command = "torchrun", "--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    command += ("--rdzv-conf=last_call_timeout=0",)
    first = desk.start(*command, "t.py").wait_for("rate 1 of 1")
    desk.write("model.py", "RATE = 200")
    late = desk.start(*command, "t.py", env={} if shares_store else {"XDG_STATE_HOME": str(desk.folder / ".other")})
    if shares_store:
        late.wait_for("rate 1 of 2")
    else:
        assert "other code than the job was started with: model.py" in late.wait(2).err and not late.out
    desk.write("go", "")
    assert "200" not in first.wait(0).out


def test_nodes_may_have_copies_in_other_places_with_other_files_beside_them(desk):
    write(desk, {"a/t.py": "print(0)", "b/t.py": "print(0)", "b/scratch.py": ""})
    command = "run", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "t.py"
    jobs = [desk.start(*command, cwd=desk.folder / name) for name in "ab"]
    assert [job.wait(0).out for job in jobs] == ["0\n", "0\n"]


def test_every_node_gets_the_module_that_rank_0_writes_and_the_next_job_does_not_take_that_for_its_own(desk):
    script = """
        import os, time
        if os.environ["RANK"] == "0":
            exec(os.environ["WRITE"])
            open("done", "w")
        while not os.path.exists("done"): time.sleep(0.02)
        import gen
        print(gen.RATE)
        """
    write(desk, {"gen.py": "RATE = 1", "t.py": script})
    for statement in ("open('gen.py', 'w').write('RATE = 2')", "os.system('echo RATE = 3 > gen.py')"):
        command = "run", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "t.py"
        jobs = [desk.start(*command, env={"WRITE": statement}) for _ in range(2)]
        assert [job.wait(0).out for job in jobs] == ["2\n", "2\n"]
        (desk.folder / "done").unlink()


def in_slurm_job(desk, *arguments, requeues=0, started=1, code=0):
    """With the variables alone of a batch job. tests/cluster has the real one."""
    env = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(requeues), "SLURM_JOB_START_TIME": str(started)}
    return desk.run("run", "--backend", "local", *arguments, env=env, code=code)


def test_after_a_requeue_each_line_of_a_batch_script_has_the_code_and_profile_of_its_first_start(desk):
    def prepare(rate):
        write(desk, dict.fromkeys(("a.py", "b.py"), f"import os\nprint({rate}, os.environ['SITE'])"))
        desk.write("muster.toml", f"[env]\nSITE = {rate}")

    prepare(1)
    assert [in_slurm_job(desk, name).out for name in ("a.py", "b.py")] == ["1 1\n"] * 2
    desk.write("a.py", "print(2)")
    assert in_slurm_job(desk, "a.py").out == "2\n"
    prepare(3)
    later = int(time.time()) + 5
    jobs = [in_slurm_job(desk, *line, requeues=1, started=later) for line in (["a.py", "--resume"], ["a.py"], ["b.py"])]
    assert [job.out for job in jobs] == ["1 1\n", "2\n", "1 1\n"]

    assert in_slurm_job(desk, "b.py", started=later).out == "3 3\n"  # another job, with the same id
    prepare(4)
    assert in_slurm_job(desk, "b.py", requeues=1, started=later + 5).out == "3 3\n"
    assert "left no frozen code" in in_slurm_job(desk, "a.py", requeues=1, started=later + 5).err
    for pack in packs(desk):
        pack.write_bytes(pack.read_bytes()[:-1])
    assert "the files have changed" in in_slurm_job(desk, "b.py", requeues=2, started=later + 9, code=1).err


def test_a_batch_job_that_can_have_no_store_runs_and_says_what_that_costs(desk):
    desk.write("t.py", "print(0)")
    desk.env["XDG_STATE_HOME"] = "/proc/none"
    job = in_slurm_job(desk, "t.py")
    assert job.out == "0\n" and "a requeue will run the code as it is then" in job.err


@pytest.mark.slow
def test_torch_compiles_the_frozen_text_and_spawned_workers_run_it(desk):
    desk.write("model.py", "def scale(x: int):\n    rate = 1\n    return x * rate\n")
    script = """
import torch, model
class Data(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, _): return model.scale(2)
if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn")
    print(model.scale(2), torch.jit.script(model.scale)(2), int(next(iter(loader))))
"""
    desk.write("t.py", "import torch" + PAUSE + script)
    job = after(desk, edit_all, "t.py")
    assert results(job) == ["2 2 2"] and "cold" not in job.err
