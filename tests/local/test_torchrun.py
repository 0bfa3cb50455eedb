"""What `muster torchrun` does beyond, or on purpose unlike, the real one. test_dialects.py has the rest."""

import json
import os
import pty
import signal
import sys

import pytest
from harness import BIN
from programs import SLEEP


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--nproc-per-node 2", "nothing to run"),
        ("--nproc-per-nod3 2 x.py", "Did you mean --nproc-per-node?"),
        ("--master 1 x.py", "--master could mean --master-addr, --master-port"),
        ("--nnodes 3:2 x.py", "--nnodes: '2' is not a whole number from 3"),
        ("--master-port 65536 x.py", "from 0 to 65535"),
        ("-m --no-python x.py", "Give one of them"),
        ("-r 0:4 x.py", "a map of local ranks"),
        ("--rdzv-conf is_host x.py", "KEY=VALUE"),
        ("--rdzv-backend c10d --rdzv-conf is_host=maybe x.py", "is_host: 'maybe' is not one of"),
        ("--rdzv-backend c10d --rdzv-endpoint a:b x.py", "--rdzv-endpoint: 'b' is not a whole number"),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --nnodes 2 x.py", "port 0 is for one node only"),
        ("--standalone --nnodes 2 x.py", "--standalone is for one node"),
        ("--nnodes 2 --node-rank 2 x.py", "Count node ranks from 0"),
        ("--log-dir x.py x.py", "cannot write the logs"),
        ("--rdzv-backend etcd --label x.py", "the real torchrun has no --label"),
    ],
)
def test_a_bad_command_line_is_refused_with_its_cause(desk, line, said):
    desk.write("x.py", "print('ran')")
    job = desk.run("torchrun", *line.split(), code=None)
    assert job.code and said in job.verdict and "Traceback" not in job.err and not job.out


def test_a_bad_pet_variable_is_named_unless_an_option_overrides_it(desk):
    desk.write("x.py", "")
    assert "PET_NNODES: 'two'" in desk.run("torchrun", "x.py", env={"PET_NNODES": "two"}, code=2).verdict
    desk.run("torchrun", "--nnodes", 1, "x.py", env={"PET_NNODES": "two"})


def test_a_redirected_stream_is_no_terminal_even_when_ours_is(desk):
    desk.write("x.py", "import os\nprint(os.isatty(1), os.isatty(2))")
    ours, theirs = pty.openpty()
    desk.run("torchrun", "-r", 1, "--log-dir", "logs", "x.py", stdout=theirs, stderr=theirs)
    os.close(ours), os.close(theirs)
    assert [path.read_text() for path in desk.folder.glob("logs/*/*/0/*")] == ["False True\n"]


def test_each_restart_has_its_own_logs_and_the_cause_is_shown_though_redirected(desk):
    desk.write("x.py", "import os\nraise KeyError(os.environ['TORCHELASTIC_RESTART_COUNT'])")
    job = desk.run(*["torchrun", "--max-restarts", "1", "-r", "3", "--log-dir", "logs", "x.py"], code=1)
    assert "KeyError: '1'" in job.verdict
    for attempt in "01":
        (log,) = desk.folder.glob(f"logs/*/attempt_{attempt}/0/stderr.log")
        assert log.read_text().endswith(f"KeyError: '{attempt}'\n")


def test_the_prefix_of_teed_lines_can_name_the_host(desk):
    options = ["--tee", 1, "--log-dir", "logs", "--log-line-prefix-template", "${hostname}:${rank}: "]
    assert desk.run("torchrun", *options, desk.write("x.py", "print(1)")).out == f"{os.uname().nodename}:0: 1\n"


def test_a_temporary_log_folder_stays_only_if_it_holds_something(desk):
    desk.write("x.py", "print(1)")
    env = {"TMPDIR": str(desk.folder)}
    desk.run("torchrun", "--nproc-per-node", 2, "x.py", env=env)
    assert not list(desk.folder.glob("torchelastic_*"))
    killed = desk.start("torchrun", "--nproc-per-node", 2, desk.write("sleep.py", SLEEP), env=env).wait_for("up", 2)
    assert list(desk.folder.glob("torchelastic_*"))
    killed.signal(signal.SIGKILL)
    desk.assert_nothing_is_left()
    assert not list(desk.folder.glob("torchelastic_*"))
    desk.run("torchrun", "-r", 1, "x.py", env=env)
    assert [path.read_text() for path in desk.folder.glob("torchelastic_*/*/attempt_0/0/stdout.log")] == ["1\n"]


def test_run_path_outranks_no_python_and_python_exec(desk):
    desk.write("x.py", "import sys\nprint(__name__, sys.argv[1:])")
    job = desk.run("torchrun", "--run-path", "--no-python", "x.py", "$local_rank", env={"PYTHON_EXEC": "false"})
    assert job.out == "__main__ ['0']\n"


def test_python_exec_chooses_the_interpreter(desk):
    desk.write("x.py", "import sys\nprint(sys.executable)")
    (python := desk.folder / "python3").symlink_to(os.path.realpath(sys.executable))
    assert desk.run("torchrun", "x.py", env={"PYTHON_EXEC": str(python)}).out == f"{python}\n"


def test_a_listed_signal_stops_the_job_and_a_rank_that_lingers_is_killed_at_the_timeout(desk):
    desk.write(
        "x.py", "import signal, time\nsignal.signal(10, lambda *_: print('got it'))\nprint('up')\ntime.sleep(600)"
    )
    job = desk.start(*["torchrun", "--signals-to-handle", "SIGTERM,SIGUSR1", "--shutdown-timeout", "2", "x.py"])
    job.wait_for("up").signal(signal.SIGUSR1).wait(128 + signal.SIGUSR1)
    assert job.out == "up\ngot it\n" and "the grace of 2 s" in job.err


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("torchrun --rdzv-backend etcd-v2 --rdzv-endpoint localhost:2379", {}),
        ("torchrun", {"PET_RDZV_BACKEND": "plugged"}),
        ("torchrun --rdzv-backend c10d --rdzv-conf store_type=file", {}),
        ("torchrun --logs-specs custom", {}),
        ("torchrun --event-log-handler console", {}),
        ("torchrun --nproc-per-node npu", {}),
        ("deepspeed --autotuning tune", {}),
    ],
)
def test_what_muster_does_not_do_goes_to_the_real_command_with_one_line_saying_so(desk, line, env):
    peer, *options = line.split()
    job = desk.run(peer, "--dry-run", "--json", *options, "x.py", "--dry-run", env=env)
    assert json.loads(job.out)["commands"] == [" ".join([str(BIN / peer), *options, "x.py", "--dry-run"])]
    assert len(job.err.splitlines()) == 1 and "handing over" in job.err


@pytest.mark.parametrize("dialect", ["torchrun", "deepspeed"])
def test_a_dialect_imports_nothing_heavy(desk, dialect):
    desk.write("x.py", "")
    job = desk.spawn(sys.executable, "-X", "importtime", BIN / "muster", dialect, "x.py").wait(0)
    imported = {line.rpartition("|")[2].strip() for line in job.err.splitlines()}
    assert "asyncio" in imported and not imported & {"torch", "deepspeed", "numpy", "rich", "ClusterShell"}
