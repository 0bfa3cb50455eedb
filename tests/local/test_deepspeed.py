"""What `muster deepspeed` does beyond, or on purpose unlike, the real one. test_dialects.py has the rest."""

import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from peers import PLACE, PROBE, seen
from programs import variables


@given(st.lists(st.sampled_from(["a", " ", "$V", "${V}", "\\$", '\\"', "\\\\", "\\n", "'", "#", "(", "$U"])))
def test_a_value_in_double_quotes_means_what_it_means_to_bash(pieces):
    line = f'A="{"".join(pieces)}"'
    said = subprocess.check_output(["/bin/bash", "-c", f'{line}; printf %s "$A"'], env={"V": "v"}, text=True)
    assert variables(line, V="v") == {"A": said}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-H typo", "cannot read the hostfile typo"),
        ("-H hosts -i node9", "there is no host node9 among node[1-2]"),
        ("-H hosts -i node1:2", "node1 has no slot 2: it has 0-1"),
        ("-H hosts -i node1:0-1", "is not HOST or HOST:SLOT,SLOT"),
        ("-H hosts -i node1 -e node2", "cannot be combined"),
        ("-H hosts -i node1 --num_gpus 1", "Leave out --num_nodes and --num_gpus"),
        ("-H hosts -e node1@node2", "leaves no slot"),
        ("-H hosts --num_nodes 3", "has only node[1-2]"),
        ("-H hosts --no_ssh", "Give --node_rank"),
        ("-H hosts --no_ssh --node_rank 2", "Count node ranks from 0"),
        ("--num_nodes 2", "only this host is known"),
        ("--launcher rsh", "is not one of pdsh"),
        ("--bind_cores_to_rank --bind_core_list 3-1", "not a list of cores"),
        ("--enable_each_rank_log x.py", "cannot write the logs"),
    ],
)
def test_a_bad_command_line_is_refused_with_its_cause(desk, line, said):
    desk.write("x.py", "print('ran')")
    desk.write("hosts", "node1 slots=2\nnode2 slots=2\n")
    job = desk.run("deepspeed", *line.split(), "x.py", code=None)
    assert job.code and said in job.verdict and "Traceback" not in job.err and not job.out


@pytest.mark.parametrize(
    ("granted", "options", "visible"),
    [("6,4,5", "--num_gpus 2", "6,4"), ("GPU-b,GPU-a", "", "GPU-b,GPU-a"), ("4,5", "-i localhost:1", "5")],
)
def test_ranks_stay_within_the_granted_gpus(desk, granted, options, visible):
    desk.write("probe.py", PROBE)
    desk.run("deepspeed", *options.split(), "probe.py", env={"CUDA_VISIBLE_DEVICES": granted})
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in seen(desk)] == [visible] * len(visible.split(","))
    job = desk.run("deepspeed", "--num_gpus", 4, "probe.py", env={"CUDA_VISIBLE_DEVICES": granted}, code=2)
    assert "GPUs are granted" in job.verdict


def test_the_file_here_wins_over_the_one_at_home_and_an_option_over_both(desk):
    desk.write("probe.py", PROBE)
    desk.write("home/site.env", "A=home\nB=home\nC=home\n")
    desk.write("site.env", "B=here\nC=here\n")
    env = {"HOME": str(desk.folder / "home"), "DS_ENV_FILE": "site.env"}
    desk.run("deepspeed", "--num_gpus", 1, "--env", "C=typed", "probe.py", env=env)
    assert [rank["env"][name] for rank in seen(desk) for name in "ABC"] == ["home", "here", "typed"]


def test_a_value_reaches_the_ranks_byte_for_byte_in_an_ascii_locale(desk):
    (desk.folder / ".deepspeed_env").write_bytes("WHO=Zoë\n".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    job = desk.run("deepspeed", "--num_gpus=1", "--no_python", "--no_local_rank", "printenv", "WHO", env=env)
    assert job.out == "Zoë\n"


def test_the_saved_pid_stops_the_job_and_its_file_goes_with_it(desk):
    desk.write("place.py", PLACE)
    job = desk.start("deepspeed", "--save_pid", "place.py", "never").wait_for("RANK")
    with open(path := f"/tmp/{job.process.pid}.deepspeed") as file:
        os.kill(int(file.read()), signal.SIGTERM)
    assert job.wait(143).out.startswith(f"launcher pid: {job.process.pid}\n") and not os.path.exists(path)
