"""--watch."""

import os
import signal

import pytest

WAITING = "waiting for the next save"
SCRIPT = """
import os, {library}
import model
print("run", model.RATE, "from", os.getppid(), "libtorch" in open("/proc/self/maps").read())
"""


def runs(job):
    """Each run's rate, and which fork server it came from."""
    said = [line.split() for line in job.out.splitlines() if line.startswith("run")]
    servers = list(dict.fromkeys(words[3] for words in said))
    return [(words[1], servers.index(words[3])) for words in said]


@pytest.mark.parametrize("options", [[], pytest.param(["--live-code"], marks=pytest.mark.slow)])
def test_each_save_runs_the_job_again_from_the_same_server_unless_it_needs_other_imports(desk, options):
    desk.write("model.py", "RATE = 1")
    job = desk.start("run", "--watch", *options, desk.write("t.py", SCRIPT.format(library="numpy"))).wait_for(WAITING)
    desk.write("model.py", "RATE = 20")
    job.wait_for(WAITING, 2)
    desk.write("t.py", "import numpy(")
    job.wait_for("SyntaxError").wait_for("failed with code 1").wait_for(WAITING, 3)
    desk.write("t.py.swap", SCRIPT.format(library="numpy"))
    os.rename(desk.folder / "t.py.swap", desk.folder / "t.py")
    job.wait_for(WAITING, 4)
    desk.write("t.py", SCRIPT.format(library="torch"))
    job.wait_for(WAITING, 5)
    assert runs(job) == [("1", 0), ("20", 0), ("20", 0), ("20", 1)] and job.out.endswith("True\n")
    job.signal(signal.SIGINT).wait(130)


def test_a_running_attempt_is_stopped_first_and_what_the_job_writes_starts_no_run(desk):
    script = """
        import os, shutil, signal, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print("saved {0}"), exit()))
        open("stamp.py", "w").write(f"AT = {{time.time()}}")
        os.makedirs(folder := f"runs/{{os.getpid()}}"), shutil.copy(__file__, folder)
        time.sleep(0.5)
        print("up {0}")
        time.sleep(600)
    """
    desk.write("stamp.py", "AT = 0")
    job = desk.start("run", "--watch", "--max-restarts", 3, desk.write("t.py", script.format("old"))).wait_for("up old")
    desk.write("t.py", script.format("new"))
    job.wait_for("up new")
    desk.run("stop")
    assert job.wait(143).out.splitlines() == ["up old", "saved old", "up new", "saved new"]
    assert job.err.count("running again") == 1 and "Restarting" not in job.err


def test_a_run_after_an_install_gets_the_new_package(desk):
    desk.write("lib/site-packages/fast.py", "VERSION = 1")
    script = desk.write("t.py", "import fast; print('version', fast.VERSION)")
    env = {"PYTHONPATH": str(desk.folder / "lib/site-packages")}
    job = desk.start("run", "--watch", "--preload", "fast", script, env=env).wait_for(WAITING)
    desk.write("lib/site-packages/fast.py", "VERSION = 22")
    desk.write("t.py", "import fast; print('version', fast.VERSION) ")
    assert job.wait_for(WAITING, 2).out == "version 1\nversion 22\n"
    job.signal(signal.SIGTERM).wait(143)
