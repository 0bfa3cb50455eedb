"""Any job can be inspected, live or afterwards."""

import json
import os
import re
import shutil
import signal
import socket
import sys
import time
from datetime import datetime

import pytest
from harness import BIN, MUSTER, ROOT, until
from programs import COUNT_SIGNALS, DAEMON, SLEEP


def jobs(desk, **settings):
    return json.loads(desk.run("ps", "--all", "--json", **settings).out)


def folder_of(desk):
    (folder,) = (desk.folder / ".state/muster/jobs").glob("[!.]*")
    return folder


def test_a_record_holds_the_plan_the_timings_the_cause_and_each_ranks_output(desk):
    script = """
    import os, sys, time
    print("out", rank := os.environ["RANK"]); open("up" + rank, "w")
    while rank == "0" or not os.path.exists("up0"): time.sleep(0.01)
    ballast = bytearray(100 << 20); ballast[::4096] = bytes(25600)
    sys.exit("no data")
    """
    desk.run("run", "--nproc-per-node", 2, "--name", "first", desk.write("t.py", script), code=1)
    desk.run("run", desk.write("second.py", ""))
    first, second = jobs(desk)
    assert [(job["name"], job["state"], job["code"]) for job in (first, second)] == [
        ("first", "failed", 1),
        ("second", "done", 0),
    ]
    assert second["id"] in desk.run("show").out
    shown = desk.run("show", first["id"][:6]).out
    assert "2 ranks on" in shown and "import 0." in shown and "no data" in shown.rpartition("cause:")[2]
    idle, heavy = json.loads(desk.run("show", "first", "--json").out)["attempts"][0]["usage"]
    assert idle["peak_bytes"] < 100 << 20 < heavy["peak_bytes"] and heavy["cpu_seconds"] > 0
    logs = desk.run("logs", "first", "--rank", 1)
    assert (logs.out, logs.err) == ("out 1\n", "no data\n")


def test_logs_follow_a_running_job_and_stop_leaves_it_time_to_save(desk):
    job = desk.start("run", "--name", "long", desk.write("c.py", COUNT_SIGNALS)).wait_for("up")
    desk.run("run", desk.write("later.py", ""))
    following = desk.start("logs", "long", "-f").wait_for("up 0")
    assert "(long) has ended with code 143" in desk.run("stop").out
    assert following.wait(0).out == job.wait(143).out == "up 0\ngot SIGTERM 0\nsaved 0\n"
    assert jobs(desk)[0]["state"] == "stopped" and "not running" in desk.run("stop", "long", code=1).verdict


def test_stop_takes_a_schedulers_id_and_never_guesses_between_jobs(desk):
    script = desk.write("c.py", COUNT_SIGNALS)
    first, second = (desk.start("run", script, env={"PBS_JOBID": number}).wait_for("up") for number in ("7", "8"))
    for words in (["c"], []):
        assert "several running jobs" in desk.run("stop", *words, code=2).verdict
    for digit in "01234569":
        assert "there is no job" in desk.run("stop", digit, code=1).verdict
    desk.run("stop", 7)
    assert (first.wait().code, second.code) == (143, None)
    desk.run("stop")


def test_a_record_is_private_and_holds_no_secret(desk):
    script = desk.write("t.py", "import os; print(os.environ['HF_TOKEN']); raise OSError(os.environ['MY_API_KEY'])")
    job = desk.run(
        "run", "--env", "MY_API_KEY=hush-hush-2", script, "hush-hush-1", env={"HF_TOKEN": "hush-hush-1"}, code=1
    )
    assert job.out == "hush-hush-1\n"
    for path in [folder_of(desk), *folder_of(desk).iterdir()]:
        assert not path.stat().st_mode & 0o077 and (path.is_dir() or b"hush" not in path.read_bytes())


def test_only_the_holder_of_the_records_key_reaches_the_job(desk):
    job = desk.start("run", desk.write("s.py", SLEEP)).wait_for("up")
    path = folder_of(desk) / "job.json"
    until(lambda: "ranks" in path.read_text())
    record = json.loads(path.read_text())
    assert record["contact"]["key"] not in desk.run("show", "--json").out
    with socket.create_connection(("127.0.0.1", record["contact"]["port"])) as stranger:
        stranger.sendall(b'["Halt",{"signal":9,"code":1}]\n' * 10)
    path.write_text(json.dumps(record | {"contact": record["contact"] | {"key": "guess"}}))
    assert "does not answer" in desk.run("stop", code=1).verdict and job.code is None


def test_a_killed_job_reads_as_killed_and_clean_ends_what_a_double_kill_left(desk):
    other = desk.start("run", desk.write("s.py", SLEEP)).wait_for("up")
    before = set(desk.processes())
    job = desk.start("run", desk.write("d.py", DAEMON), 600).wait_for("up")
    until(lambda: desk.run("logs", "d").out == "up 0\n")
    assert "still running" in desk.run("clean", "d", code=1).verdict
    both = [job.muster(), *job.muster().children()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in both:
            process.send_signal(number)
    job.wait(-9)
    until(lambda: len(set(desk.processes()) - before) == 1, "the daemon alone")
    assert [each["state"] for each in jobs(desk)] == ["running", "killed"]
    assert "would remove process" in desk.run("clean", "d", "--dry-run").out
    assert "removed process" in desk.run("clean").out
    until(lambda: set(desk.processes()) == before)
    assert other.code is None


def test_output_is_bounded_and_keeps_its_start_and_its_end(desk):
    script = "import time\nfor line in range(600):\n    print(line, 'x' * 100_000); time.sleep(0.001)"
    desk.run("run", "--log-dir", "logs", desk.write("t.py", script))
    assert sum(path.stat().st_size for path in folder_of(desk).iterdir()) < 30 << 20
    logs = desk.run("logs")
    assert logs.out.startswith("0 x") and "\n599 x" in logs.out and "left out" in logs.err
    assert sum(path.stat().st_size for path in (desk.folder / "logs").rglob("*.log")) > 60_000_000


def test_old_records_are_pruned_but_never_a_log_dir(desk):
    desk.run("run", "--log-dir", "logs", desk.write("t.py", "print(1)"))
    long_ago = (time.time() - 31 * 86400,) * 2
    for path in desk.folder.rglob("*"):
        os.utime(path, long_ago)
    old = folder_of(desk)
    desk.run("run", desk.write("s.py", "import time; time.sleep(0.5)"))
    assert not old.exists() and len(jobs(desk)) == 1 and list((desk.folder / "logs").rglob("stdout.log"))


def test_a_record_of_format_1_opens(desk):
    shutil.copytree(ROOT / "tests/records/1", desk.folder / ".state/muster/jobs")
    desk.write(".state/muster/jobs/torn/job.json", '{"format": 1, "id')
    assert [(job["name"], job["state"], job["ranks"]) for job in jobs(desk)] == [("train", "failed", 2)]
    assert "ValueError: bad shard" in desk.run("show").out and desk.run("logs", "--rank", 1).out == "step 1\n"
    stamped = desk.run("logs", "--timestamps")
    assert stamped.out == "step 1\nstep 0\n" and "kept no times" in stamped.err and "bad shard" in stamped.err


def test_the_records_of_a_requeued_job_in_format_2_open_as_one_run_without_slurm(desk):
    shutil.copytree(ROOT / "tests/records/2", desk.folder / ".state/muster/jobs")
    desk.env |= {"PATH": str(BIN), "TZ": "UTC"}
    assert [(job["id"], job["scheduler_job"], job["state"], job["requeues"]) for job in jobs(desk)] == [
        ("f6d00792", "12", "done", 1)
    ]
    shown = desk.run("show", 12).out
    assert [line for line in shown.splitlines() if line.startswith(("attempt", "requeued", "time lost"))] == [
        "attempt 0: 2027-01-04 12:32:41 on node[1-2], for 2.4s",
        "requeued; waited 4.3s",
        "attempt 1: 2027-01-04 12:32:48 on node[1-2], for 6.0s",
        "attempt 2: 2027-01-04 12:32:54 on node[1-2], for 0.0s",
        "time lost: 10.1s of 14.6s (0.7s to starts, 4.0s to hangs, 5.4s to waiting)",
    ]
    assert desk.run("logs", "train", "--rank", 1, "--timestamps", "--label").out.splitlines() == [
        "2027-01-04 12:32:41.617 [1] step 1",
        "2027-01-04 12:32:43.630 [1] saved",
        "2027-01-04 12:32:48.637 [1] step 2",
        "2027-01-04 12:32:54.663 [1] step 2",
    ]


def test_each_line_carries_the_time_of_its_writing(desk):
    """It is written after the script has read the clock, and before the job has ended."""
    desk.run("run", desk.write("t.py", "import time; print(f'{time.time()}\\nsecond')"))
    ended = time.time()
    first, second = re.findall(r"(?m)^(\S+ \S+) (\S+)$", desk.run("logs", "--timestamps").out)
    assert float(first[1]) - 0.002 < datetime.fromisoformat(first[0]).timestamp() < ended and second[1] == "second"


@pytest.mark.parametrize(
    ("deed", "options", "kind", "code"),
    [
        ("1 / 0", [], "exception", 1),
        ("sys.exit(42)", [], "exit", 42),
        ("os.kill(os.getpid(), 9)", [], "signal", 137),
        ("os.kill(os.getppid(), 9)", ["--nproc-per-node", 1], "fork_server_died", 1),
        ("time.sleep(600)", ["--hang-timeout", 1], "hang", 124),
    ],
)
def test_show_gives_the_failure_as_fields(desk, deed, options, kind, code):
    desk.write("t.py", f"import os, sys, time\nif int(os.environ['RANK']) + 1 == int(os.environ['WORLD_SIZE']): {deed}")
    desk.run("run", "--nproc-per-node", 3, *options, "t.py", code=code)
    job = json.loads(desk.run("show", "--json").out)
    assert job["failure"] == {"kind": kind, "rank": job["ranks"] - 1, "host": os.uname().nodename, "code": code}
    assert (job["state"], job["attempts"][0]["failure"]) == ("failed", job["failure"])


def test_a_job_that_cannot_start_its_ranks_has_failed_and_was_not_stopped(desk):
    desk.write("t.py", "import pathlib, shutil; shutil.rmtree('logs'); pathlib.Path('logs').touch(); exit(3)")
    desk.run("run", "--log-dir", "logs", "--max-restarts", 1, "t.py", code=1)
    job = json.loads(desk.run("show", "--json").out)
    assert (job["state"], job["failure"]["kind"]) == ("failed", "node_not_ready")


@pytest.mark.parametrize(
    ("name", "encoding", "shown"),
    [
        (b"a\x1b[2Jb", "utf-8", "a\\x1b[2Jb"),
        (b"caf\xe9", "utf-8", "caf\\xe9"),
        ("日本".encode(), "latin-1", "\\u65e5\\u672c"),
    ],
)
def test_ps_and_show_print_any_name_and_command_as_text(desk, name, encoding, shown):
    desk.write("t.py", "import sys; sys.exit(sys.argv[1])")
    desk.run("run", "--name", name, "t.py", "\x1b]0;x\a\x9b\r", code=1)
    for command in ("ps", "show"):
        text = desk.run(command, env={"PYTHONIOENCODING": encoding}).out
        assert shown in text
        assert "\\x1b]0;x\\x07\\x9b" in text
        assert text.replace("\n", "").isprintable()


def test_a_count_of_tokens_stays_in_the_log(desk):
    env = {"TOKENS_PER_STEP": "16777216", "HF_TOKEN": "hf_abcdefghij"}
    desk.run("run", "--no-python", "echo", "seen 16777216 tokens with hf_abcdefghij", env=env)
    assert desk.run("logs").out == "seen 16777216 tokens with [secret]\n"


def test_clean_reports_only_what_it_did_remove(desk):
    desk.run("run", desk.write("t.py", ""))
    if os.geteuid() == 0:
        line = f"mount --bind -o ro .state .state && {MUSTER} clean --all"
        job = desk.spawn("unshare", "-m", "sh", "-c", line, env={"TMPDIR": str(desk.folder)})
    else:
        (desk.folder / ".state/muster/jobs").chmod(0o500)
        job = desk.start("clean", "--all", env={"TMPDIR": str(desk.folder)})
    assert "removed the record" not in job.wait(1).out
    assert "cannot remove:\n  the record of job" in job.verdict


def test_clean_spares_what_has_only_inherited_the_id_of_an_ended_job(desk):
    desk.run("run", desk.write("t.py", "import json, os; print(json.dumps(dict(os.environ)))"))
    inherited = {name: value for name, value in desk.jobs[-1].reports[0].items() if name.startswith("MUSTER_")}
    second = desk.start("run", desk.write("s.py", SLEEP), env=inherited).wait_for("up")
    beating = "import muster, time; muster.heartbeat(); print('up', flush=True); time.sleep(600)"
    batch_job = desk.spawn(sys.executable, "-c", beating, env=inherited | {"SLURM_JOB_ID": "8"}).wait_for("up")
    stray = desk.spawn("sleep", 600, env=inherited)
    assert desk.run("clean").out.count("removed process") == 1
    stray.wait(-9)
    assert (second.code, batch_job.code) == (None, None)


@pytest.mark.parametrize("setting", ['[env]\nHF_TOKEN = "hf_${MINE}"', 'setup = ["export HF_TOKEN=hf_$MINE"]'])
@pytest.mark.parametrize("how", [[], ["--cold"]])
def test_a_secret_that_a_profile_makes_on_the_node_is_kept_out_of_the_record(desk, setting, how):
    desk.write("muster.toml", setting)
    desk.write("t.py", "import os; print(token := os.environ['HF_TOKEN'], os.environ['MAX_TOKENS']); exit(token)")
    env = {"MINE": "abcdefghij", "MAX_TOKENS": "10000000", "MUSTER_DEBUG": "1"}
    assert desk.run("run", *how, "t.py", env=env, code=1).out == "hf_abcdefghij 10000000\n"
    assert desk.run("logs").out == "[secret] 10000000\n"
    assert not [path for path in (desk.folder / ".state").rglob("*.*") if b"abcdefghij" in path.read_bytes()]
