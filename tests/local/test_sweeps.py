"""--each."""

import json
import re
import signal

import pytest
from programs import REPORT


def test_each_combination_gets_its_values_as_typed_and_a_record_and_ids_of_its_own(desk):
    each = ["--each", r"lr=1e-4,a b/c=\1{seed}", "--each", "seed=007,2"]
    untouched = ['{"lr": 1}', "${lr}", "{other}"]
    job = desk.run("run", "--name", "t", *each, desk.write("r.py", REPORT), "--lr={lr}", "{seed}{seed}", *untouched)
    pairs = [(lr, seed) for lr in ("1e-4", r"a b/c=\1{seed}") for seed in ("007", "2")]
    assert [report["argv"] for report in job.reports] == [[f"--lr={lr}", seed * 2, *untouched] for lr, seed in pairs]
    records = json.loads(desk.run("ps", "--json").out)
    assert [(each["name"], each["state"]) for each in records] == [(f"t,lr={lr},seed={seed}", "done") for lr, seed in pairs]  # fmt: skip
    for record, report in zip(records, job.reports, strict=True):
        assert (report["MUSTER_JOB_ID"], report["TORCHELASTIC_RUN_ID"]) == (record["id"], record["name"])
    assert desk.run("logs", records[2]["name"]).reports == [job.reports[2]]


def test_a_failure_stops_no_other_run_and_each_has_its_own_restarts(desk):
    script = """
        import os, subprocess, sys
        print(sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"], os.path.exists("daemon") and os.path.exists(f"/proc/{open('daemon').read()}"))
        open("daemon", "w").write(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        exit(int(sys.argv[1]))
    """
    job = desk.run("run", "--each", "code=0,7,3,0", "--max-restarts", 1, desk.write("s.py", script), "{code}", code=7)
    assert job.out.splitlines() == [f"{pair} False" for pair in ("0 0", "7 0", "7 1", "3 0", "3 1", "0 0")]
    assert job.verdict.startswith("2 of 4 runs succeeded") and ") in " not in job.err
    assert re.findall(r"(?m)^  (\d) +\w{8}  (done|failed with code \d)", job.verdict) == [
        *(("0", "done"), ("7", "failed with code 7"), ("3", "failed with code 3"), ("0", "done"))
    ]


def test_term_ends_the_whole_sweep(desk):
    script = desk.write("s.py", "import sys, time; print('up'); time.sleep(int(sys.argv[1]))")
    job = desk.start("run", "--each", "nap=0,600,0", script, "{nap}").wait_for("up", 2).signal(signal.SIGTERM)
    assert re.findall("done|stopped  |not run", job.wait(143).verdict) == ["done", "stopped  ", "not run"]


def test_runs_share_a_warm_server_unless_a_value_is_read_at_import(desk):
    script = """
        import os, sys
        {}
        import torch
        print(torch.get_num_threads(), os.getppid(), "server" in open("/proc/self/cmdline").read().split("\\0"))
    """
    each = ["run", "--each", "threads=1,2", "s.py", "{threads}"]
    desk.write("s.py", script.format(""))
    job = desk.run(*each)
    assert len(set(job.lines)) == 1 and job.lines[0].endswith("True") and "not preloaded" not in job.err
    desk.write("s.py", script.format("os.environ['OMP_NUM_THREADS'] = sys.argv[1]"))
    assert [line[0] for line in desk.run(*each).out.splitlines()] == ["1", "2"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--each lr=1,2 s.py {rate}", "no argument uses it"),
        ("--each lr=1,2 s.py ${lr}", "no argument uses it"),
        ("--each lr=1 --each lr=2 s.py {lr}", "twice"),
        ("--each lr s.py {lr}", "such as lr=1e-4,3e-4"),
        ("--each lr=1,2 --watch s.py {lr}", "Give one of them"),
        (f"--each a={'1,' * 200}1 --each b={'1,' * 200}1 s.py {{a}}{{b}}", "past the limit"),
    ],
    ids=range(6),
)
def test_a_mistaken_sweep_is_refused(desk, line, words):
    desk.write("s.py", "")
    assert words in desk.run("run", *line.split(), code=2).verdict


@pytest.mark.parametrize(
    "command",
    [
        "torchrun --each x=a,b --nproc-per-node 2",
        "deepspeed --each x=a,b --num_gpus 2 --no_local_rank",
        "accelerate launch --each x=a,b --multi_gpu --num_processes 2",
        "python --each x=a,b -m torch.distributed.run --nproc-per-node 2",
    ],
)
def test_a_sweep_works_in_front_of_each_launcher(desk, command):
    job = desk.run(*command.split(), desk.write("r.py", REPORT), "{x}")
    assert sorted(report["argv"] for report in job.reports) == [["a"], ["a"], ["b"], ["b"]]
