"""Programs that start torchrun, deepspeed or accelerate by name."""

import os
import subprocess
import sys
import sysconfig

from harness import BIN, ROOT

WHO = "import os, shutil, sys\nprint('MUSTER_JOB_ID' in os.environ, shutil.which('torchrun'), sys.argv[1:])"


def with_shims(desk, line, code=0):
    folder = desk.folder / "my shim's"
    return folder, desk.spawn("sh", "-c", f'eval "$(muster shims "$0")"; {line}', folder).wait(code)


def test_all_commands_reach_muster_and_stay_ahead_on_a_ranks_path(desk):
    desk.write("own/who.py", WHO)
    desk.write("argparse.py", "raise SystemExit('a file of the user stood in for a module')")
    folder, job = with_shims(
        desk, "torchrun own/who.py 'a b'; deepspeed --num_gpus 1 own/who.py; accelerate launch own/who.py c"
    )
    assert job.out.splitlines() == [f"True {folder}/torchrun {argv}" for argv in (["a b"], ["--local_rank=0"], ["c"])]


def test_a_hand_over_from_a_shim_runs_the_real_torchrun(desk):
    desk.write("who.py", WHO)
    _, job = with_shims(desk, "TMPDIR=$PWD torchrun --event-log-handler console who.py")
    assert job.out.startswith("False ") and f"handing over to {BIN}/torchrun" in job.err


def test_a_muster_that_lives_apart_uses_the_peers_interpreter_and_finds_the_peer_behind_the_shims(desk):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", desk.folder / "apart"], check=True)
    python = desk.folder / "apart/bin/python"
    env = {"PYTHONPATH": f"{ROOT}/launcher:{sysconfig.get_path('purelib')}", "PATH": f"{desk.folder}/shims:{BIN}"}
    desk.write("x.py", "import sys\nprint(sys.prefix)")
    desk.spawn(python, "-m", "muster", "shims", "shims", env=env).wait(0)
    assert desk.spawn("shims/torchrun", "x.py", env=env).wait(0).out == f"{sys.prefix}\n"
    handed = ["shims/deepspeed", "--dry-run", "--autotuning", "run", "x.py"]
    assert desk.spawn(*handed, env=env).wait(0).out == f"{BIN}/deepspeed --autotuning run x.py\n"
    assert "is not on PATH" in desk.spawn(*handed, env=env | {"PATH": "shims"}).wait(127).verdict


def test_shims_can_be_written_again_but_never_over_other_files(desk):
    for _ in range(2):
        desk.run("shims", "ours")
    assert sorted(os.listdir(desk.folder / "ours")) == [".muster-shims", "accelerate", "deepspeed", "torchrun"]
    desk.write("bin/torchrun", "real")
    assert "a folder of their own" in desk.run("shims", "bin", code=2).verdict
    assert (desk.folder / "bin/torchrun").read_text() == "real"
