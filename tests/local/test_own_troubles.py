"""What goes wrong around muster itself does not touch the job: its stderr, its home folder, its memory."""

import os
import sys

import pytest
from harness import MUSTER, need, need_programs

# A mount whose server never answers.
STALLED = 'mkdir -p nfs/home; exec 7<>/dev/fuse; mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 dead "$PWD/nfs/home"'


@pytest.mark.parametrize("kind", ["full", "broken"])
def test_a_job_runs_and_keeps_its_code_though_stderr_takes_nothing(desk, kind):
    desk.write("t.py", "import sys; print('ran'); print('noise', file=sys.stderr); sys.exit(7)")
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "wb") as full, open(writer, "wb") as broken:
        assert desk.run("run", "t.py", stderr=full if kind == "full" else broken, code=7).out == "ran\n"


def test_a_stalled_home_folder_costs_the_record_and_not_the_job(desk):
    need(os.geteuid() == 0 and os.path.exists("/dev/fuse"), "a stalled mount needs root and /dev/fuse")
    need_programs("unshare", "mount")
    desk.write("t.py", "import os, numpy\nprint('ran')\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'")
    line = f"{STALLED}; HOME=$PWD/nfs/home/me {MUSTER} run --max-restarts 1 t.py 7>&-"
    job = desk.spawn(
        "unshare", "-m", "bash", "-ec", line, env=dict.fromkeys(["XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"])
    )
    assert job.wait(0, timeout=60).lines == ["ran", "ran"]


def test_a_finished_attempt_is_freed_without_the_garbage_collector(desk):
    counting = """
        import gc, sys
        from muster.cli import main
        gc.disable()
        gc.freeze = lambda: None
        main("run", "--nproc-per-node", "2", "--max-restarts", "30", "--max-backoff", "0", "t.py")
        print(sum(type(each).__name__ in ("Ranks", "Output", "Reader", "RankLog") for each in gc.get_objects()))
    """
    desk.write("t.py", "import sys; sys.stderr.write('an unfinished line'); sys.exit(1)")
    job = desk.spawn(sys.executable, desk.write("counting.py", counting)).wait(0)
    assert "Restarting (30 of 30)" in job.err
    assert int(job.out) <= 11  # those of one attempt
