"""`muster run` on one host: what ranks are given, and what a mistake gets."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
from harness import BIN, MUSTER, ROOT, need
from programs import ALL_REDUCE, AWKWARD_ARGUMENTS, REPORT


def test_the_example_trains_on_four_ranks_with_a_falling_loss(desk):
    job = desk.run("run", "--nproc-per-node", 4, ROOT / "examples/train.py", "--steps", 50)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)  \(4 ranks\)", job.out)]
    assert len(losses) == 3 and losses[-1] < losses[0] * 0.7


def test_ranks_get_the_variables_of_both_peers(desk):
    job = desk.run("run", "--nproc-per-node", 3, desk.write("r.py", REPORT), env={"OMP_NUM_THREADS": None, "RANK": "9"})
    assert len(job.reports) == 3
    for rank, report in enumerate(job.reports):
        expected = dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank))
        expected |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "ROLE_WORLD_SIZE"], "3")
        expected |= dict.fromkeys(["GROUP_RANK", "CROSS_RANK", "TORCHELASTIC_RESTART_COUNT"], "0")
        expected |= dict.fromkeys(["GROUP_WORLD_SIZE", "CROSS_SIZE", "OMP_NUM_THREADS"], "1")
        expected |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": "False"}
        assert {name: report.get(name) for name in expected} == expected


@pytest.mark.parametrize("how", [["r.py"], ["-m", "r"], ["--no-python", sys.executable, "r.py"], ["--", "r.py"]])
def test_arguments_reach_the_script_byte_for_byte(desk, how):
    desk.write("r.py", REPORT)
    assert desk.run("run", *how, *AWKWARD_ARGUMENTS).reports[0]["argv"] == AWKWARD_ARGUMENTS


def test_python_m_muster_is_the_same_command(desk):
    desk.write("argparse.py", "raise SystemExit('a file of the user stood in for a module')")
    assert desk.spawn(sys.executable, "-m", "muster", "run", desk.write("own/r.py", REPORT)).wait(0).reports


def test_another_interpreter_needs_no_muster_and_its_bin_comes_first(desk):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", desk.folder / "other"], check=True)
    script = desk.write("r.py", "import importlib.util as u; assert not u.find_spec('muster')\n" + REPORT)
    (report,) = desk.run("run", "--python", "other/bin/python", script).reports
    assert report["python"] == str(desk.folder / "other/bin/python")
    assert report["PATH"].split(":")[0] == str(desk.folder / "other/bin")


def test_a_system_folder_is_never_moved_up_the_path(desk):
    need(os.path.exists("/usr/bin/python3"), "this needs the system's own Python")
    python, path = "/usr/bin/python3", f"/first:{BIN}:/usr/bin"
    (report,) = desk.run("run", "--python", python, desk.write("r.py", REPORT), env={"PATH": path}).reports
    assert report["PATH"] == path


@pytest.mark.parametrize(
    ("variable", "value", "ranks"),
    [
        ("CUDA_VISIBLE_DEVICES", "7,2,0", 3),
        ("CUDA_VISIBLE_DEVICES", "GPU-8f2c,MIG-GPU-11aa/1/0", 2),
        ("CUDA_VISIBLE_DEVICES", "1,-1,2", 1),
        ("CUDA_VISIBLE_DEVICES", "", 1),
        ("ROCR_VISIBLE_DEVICES", "3,1", 2),
        ("ZE_AFFINITY_MASK", "0.0,0.1", 2),
    ],
)
def test_each_granted_device_gets_a_rank_and_the_list_is_untouched(desk, variable, value, ranks):
    job = desk.run("run", desk.write("r.py", REPORT), env={"CUDA_VISIBLE_DEVICES": None, variable: value})
    assert [report[variable] for report in job.reports] == [value] * ranks


def test_two_jobs_at_once_do_not_collide_though_port_29500_is_taken(desk):
    with socket.socket() as squatter:
        squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        squatter.bind(("127.0.0.1", 29500))
        squatter.listen()
        script = desk.write("a.py", ALL_REDUCE)
        jobs = [desk.start("run", "--nproc-per-node", count, script) for count in (2, 3)]
        assert [[report["sum"] for report in job.wait(0).reports] for job in jobs] == [[3] * 2, [6] * 3]


def test_a_port_that_was_asked_for_and_is_taken_is_named(desk):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        job = desk.run("run", "--master-port", port, desk.write("r.py", REPORT), code=2)
    assert f"cannot listen on port {port}: another program has it" in job.verdict and not job.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "nope.py"], "there is no script nope.py"),
        (["run", "python3", "r.py"], "Leave out `python3`"),
        (["run"], "nothing to run"),
        (["r.py"], "Did you mean `muster run r.py`"),
        (["run", "--nproc-per-nod", "2", "r.py"], "Did you mean --nproc-per-node?"),
        (["run", "--nproc", "2", "r.py"], "Did you mean --nproc-per-node?"),
        (["prebuild", "--dry-run"], "See `muster prebuild --help`"),
        (["run", "--nproc-per-node", "two", "r.py"], "is not a number"),
        (["run", "r.sh"], "is a shell script"),
        (["run", "--interface", "none9", "r.py"], "no interface none9"),
        (["submit", "--backend", "slurm", "python3", "r.py"], "Leave out `python3`"),
        (["run", "--nproc-per-node", "0", "r.py"], "from 1 to 4096"),
        (["run", "--nproc-per-node", "gpu", "r.py"], "no GPU is visible"),
        (["run", "--grace", "soon", "r.py"], "not a time"),
        (["run", "--python", "/no/python", "r.py"], "there is no interpreter /no/python"),
        (["run", "--python", "/bin/false", "r.py"], "exited with code 1 before any rank"),
        (["run", "--no-python", "./r.py"], "there is no program ./r.py"),
        (["run", "--hostfile", "none", "r.py"], "cannot read the hostfile none"),
        (["run", "--hostfile", "hosts", "r.py"], "hosts, line 2"),
        (["run", "--hosts", "n[1-999999999]", "r.py"], "more than 100,000 hosts"),
        (["run", "--nnodes", "2", "r.py"], "only this host is known"),
        (["run", "--backend", "slurm", "r.py"], "inside an allocation"),
        (["run", "--env", "NOT_SET_ANYWHERE", "r.py"], "not set"),
        (["run", "--stdin-rank", "5", "r.py"], "--stdin-rank is 5"),
        (["run", "--log-dir", "/proc/none", "r.py"], "/proc/none"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(desk, arguments, words):
    desk.write("r.py", REPORT)
    desk.write("r.sh", "#!/usr/bin/env bash\npython r.py")
    desk.write("hosts", "a slots=2\nb slots=two\n")
    job = desk.run(*arguments, code=None, env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.code in (1, 2) and words in job.verdict and job.err.count(words) == 1
    assert "Traceback" not in job.err and not job.out


def test_a_dry_run_shows_the_plan_and_starts_nothing(desk):
    script = desk.write("t.py", "open('ran', 'w'); import torch")
    arguments = ["--hosts", "me@a:2,b[08-09]:1", "--env", "HF_TOKEN=hush-hush", "--dry-run"]
    text = desk.run("run", *arguments, script).out
    plan = json.loads(desk.run("run", *arguments, "--json", script).out)
    assert [(node["host"], node["ranks"]) for node in plan["nodes"]] == [("a", [0, 1]), ("b08", [2]), ("b09", [3])]
    assert plan["preload"] == ["torch"] and all(command in text for command in plan["commands"])
    assert " me@a " in plan["commands"][0] and "hush" not in text and not (desk.folder / "ran").exists()


def test_many_ranks_start_under_a_low_limit_on_open_files_which_they_keep(desk):
    script = desk.write("l.py", "import resource as r; print(r.getrlimit(r.RLIMIT_NOFILE)[0])")
    job = desk.spawn("sh", "-c", f"ulimit -Sn 128; muster run --nproc-per-node 150 {script}").wait(0)
    assert job.lines == ["128"] * 150


def test_a_job_runs_with_its_standard_streams_closed(desk):
    desk.spawn("sh", "-c", f"muster run {desk.write('t.py', 'print(1); open(chr(120), chr(119))')} <&- >&- 2>&-").wait(
        0
    )
    assert (desk.folder / "x").exists()


def test_every_help_text_has_an_example(desk):
    from muster.cli import COMMANDS

    for command in [[], *([name] for name in COMMANDS)]:
        assert "example:\n  " in desk.run(*command, "--help").out, command


def test_a_profiles_variable_can_build_on_one_that_is_typed(desk):
    desk.write("muster.toml", '[env]\nOUT = "$RUN_ROOT/out"')
    assert desk.run("run", "--env", "RUN_ROOT=/scratch", "--no-python", "printenv", "OUT").out == "/scratch/out\n"


def test_the_plan_sees_the_first_folder_of_pythonpath_however_muster_is_started(desk):
    desk.write("lib/model.py", "import torch")
    line = ["run", "--dry-run", "--json", desk.write("t.py", "import model")]
    for muster in ([MUSTER], [sys.executable, "-m", "muster"]):
        plan = desk.spawn(*muster, *line, env={"PYTHONPATH": str(desk.folder / "lib")}).wait(0)
        assert "torch" in json.loads(plan.out)["preload"]


def test_a_lightning_script_whose_devices_do_not_fit_is_told_what_to_pass(desk):
    desk.write(
        "f.py", "from lightning.fabric import Fabric\nFabric(accelerator='cpu', devices=4, num_nodes=2).launch()"
    )
    verdict = desk.run("run", "--nproc-per-node", 2, "f.py", code=1).verdict
    assert "devices=2, num_nodes=1" in verdict.splitlines()[-1]
