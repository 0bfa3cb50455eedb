"""Ranks that save when a scheduler signals every process of the job."""

import signal
from contextlib import suppress

import psutil
import pytest
from programs import COUNT_SIGNALS, SLEEP
from saving_programs import SAVES_ON_TERM


def signal_everyone(job, number):
    muster = job.muster()
    for process in [*muster.children(recursive=True), muster]:
        with suppress(psutil.Error):
            process.send_signal(number)


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("job.py fork spawn", signal.SIGTERM),
        pytest.param("job.py forkserver", signal.SIGTERM, marks=pytest.mark.slow),
        ("--requeue-on USR1:TERM job.py fork", signal.SIGUSR1),
        pytest.param("--cold --requeue-on USR1:TERM job.py fork spawn", signal.SIGUSR1, marks=pytest.mark.slow),
        pytest.param("--no-python python job.py fork spawn", signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_dataloader_workers_outlive_a_signal_to_every_process_and_end_with_their_rank(desk, line, number):
    desk.write("job.py", SAVES_ON_TERM)
    job = desk.start("run", "--nproc-per-node", 1, "--grace", 60, *line.split()).wait_for("up 0")
    signal_everyone(job, number)
    assert job.wait(128 + number).lines == ["saved after TERM", "up 0"], job
    assert "nothing was saved" not in job.err and "grace" not in job.err and "Traceback" not in job.err


@pytest.mark.parametrize("context", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_the_workers_of_a_rank_that_was_killed_do_not_hold_up_the_restart(desk, context):
    desk.write(
        "job.py",
        """
        import os, sys, time, torch
        class Stuck(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return time.sleep(index * 600) or 0
        if __name__ == "__main__":
            next(batches := iter(torch.utils.data.DataLoader(Stuck(), num_workers=1, multiprocessing_context=sys.argv[1])))
            os.kill(os.getpid(), 9)
        """,
    )
    assert "grace" not in desk.run("run", "--nproc-per-node", 1, "--grace", 60, "job.py", context, code=137).err


@pytest.mark.parametrize("everyone", [False, True])
def test_the_warning_becomes_one_term_for_each_rank(desk, everyone):
    script = COUNT_SIGNALS.replace(", signal.SIGUSR1, signal.SIGUSR2", "")
    job = desk.start("run", "--nproc-per-node", 2, "--requeue-on", "usr1:SIGTERM", desk.write("c.py", script))
    job.wait_for("up ", 2)
    signal_everyone(job, signal.SIGUSR1) if everyone else job.signal(signal.SIGUSR1)
    assert job.wait(138).lines == ["got SIGTERM 0", "got SIGTERM 1", "saved 0", "saved 1", "up 0", "up 1"]
    assert job.verdict == "stopped by SIGUSR1." and "nothing was saved" not in job.err


@pytest.mark.parametrize(
    ("signals", "words"),
    [
        ("USR1", "SIGUSR1 killed ranks 0-1 for want of a handler, so nothing was saved. If the script saves on SIGTERM, give --requeue-on USR1:TERM."),
        ("USR1:TERM", "SIGTERM killed ranks 0-1 for want of a handler, so nothing was saved. Have the script write"),
    ],
)  # fmt: skip
def test_muster_says_so_when_the_warning_kills_the_ranks(desk, signals, words):
    job = desk.start("run", "--quiet", "--nproc-per-node", 2, "--requeue-on", signals, desk.write("s.py", SLEEP))
    signal_everyone(job.wait_for("up ", 2), signal.SIGUSR1)
    assert words in job.wait(138).err


def test_a_pair_of_signals_that_cannot_work_is_refused(desk):
    for signals, words in {
        "TERM:USR1": "TERM cannot be turned",
        "USR1:": "not a signal",
        "USR1:KILL": "caught",
    }.items():
        assert words in desk.run("run", "--requeue-on", signals, "s.py", code=2).err
