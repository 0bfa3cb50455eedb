"""What `muster deepspeed` does beyond, or on purpose unlike, the real one. test_dialects.py has the rest."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from peers import PLACE, PROBE, seen

from muster.cli.dialects import deepspeed, deepspeed_env, deepspeed_hosts
from muster.errors import MusterError
from muster.forkserver.scratch import memory_file
from muster.job import environment
from muster.job.hosts import Host


def variables(content, **environ):
    with open(memory_file("env"), "wb", buffering=0) as file:
        file.write(content.encode())
        templates = deepspeed_env.read(f"/proc/self/fd/{file.fileno()}")
    for name, template in templates.items():
        environ[name] = environment.expand(template, environ)
    return {name: environ[name] for name in templates}


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("\ufeff# why\r\n\r\n\texport\tA = 1 \r\n", "1"),
        ("A=8(x2)", "8(x2)"),
        ("A=two words; id & #not this", "two words; id &"),
        ("A=a#b=c", "a#b=c"),
        ("A= # nothing", ""),
        ("A=it's", "it's"),
        ('A="a # \\"b\\" $V" # c', 'a # "b" v'),
        ("A='$V `id` $(id)'", "$V `id` $(id)"),
        ('A=/x:"$V":${V}y:$UNSET', "/x:v:vy:"),
        ("A=pa$$word\\$V$1$", "pa$$word$V$1$"),
        ('A={"a": "\\"$V\\" # b"}', '{"a": "\\"v\\" # b"}'),
        ("A=$V\nB=2\nA=${A}x:$B", "vx:2"),
        ("A=^docker0,lo", "^docker0,lo"),
    ],
)
def test_a_variable_file_is_read_as_its_writer_meant_it(content, value):
    assert variables(content, V="v")["A"] == value


@pytest.mark.parametrize(
    "line",
    [
        "hunter2",
        "A='hunter2",
        'A=hunter2"',
        "A=hunter2$(id)",
        "A=${B:-hunter2}",
        "1=hunter2",
        "export A=hunter2; export B=2",
    ],
)
def test_a_line_that_cannot_be_read_is_named_and_its_value_is_not_shown(line):
    with pytest.raises(MusterError, match="line 3: ") as raised:
        variables(f"OK=1\n\n{line}\n")
    assert "hunter2" not in str(raised.value)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")))
def test_any_text_quoted_as_for_a_shell_arrives_as_it_is(text):
    assert variables(f"export A={shlex.quote(text)} # comment\r\n") == {"A": text}


@given(st.lists(st.sampled_from(["a", " ", "$V", "${V}", "\\$", '\\"', "\\\\", "\\n", "'", "#", "(", "$U"])))
def test_a_value_in_double_quotes_means_what_it_means_to_bash(pieces):
    line = f'A="{"".join(pieces)}"'
    said = subprocess.check_output(["/bin/bash", "-c", f'{line}; printf %s "$A"'], env={"V": "v"}, text=True)
    assert variables(line, V="v") == {"A": said}


@given(st.text("A=$ {}()'\"\\#`\n"))
def test_any_variable_file_is_read_or_refused_in_words(text):
    try:
        assert all(set(name) == {"A"} for name in variables(f"A={text}"))
    except MusterError as error:
        assert ", line " in str(error)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3)), min_size=1, max_size=11))
def test_include_and_exclude_split_the_slots_between_them_in_the_hostfiles_order(named):
    def chosen(option):
        given = deepspeed.parse([option, "@".join(f"{host}:{slot}" for host, slot in named), "x.py"])[1]
        hosts = deepspeed_hosts.select([Host(name, 4) for name in "cab"], given)
        return [(host.name, slot) for host in hosts for slot in host.devices]

    every = [(host, slot) for host in "cab" for slot in range(4)]
    assert chosen("-i") == [each for each in every if each in named]
    assert chosen("-e") == [each for each in every if each not in named]


@given(st.text("ab@:,01 -"))
def test_any_include_string_is_read_or_refused_in_words(text):
    try:
        assert deepspeed_hosts.select([Host("a", 2), Host("b")], deepspeed.parse([f"--include={text}", "x.py"])[1])
    except MusterError as error:
        assert str(error).endswith(".")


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
    env = {"HOME": str(desk.folder / "home"), "DS_ENV_FILE": "site.env", "A": "ours"}
    desk.run("deepspeed", "--num_gpus", 1, "--env", "C=typed", "probe.py", env=env)
    assert [rank["env"][name] for rank in seen(desk) for name in "ABC"] == ["home", "here", "typed"]


def test_a_value_reaches_the_ranks_byte_for_byte_in_an_ascii_locale(desk):
    (desk.folder / ".deepspeed_env").write_bytes("WHO=Zoë\n".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    job = desk.run("deepspeed", "--num_gpus=1", "--no_python", "--no_local_rank", "printenv", "WHO", env=env)
    assert job.out == "Zoë\n"


def test_one_remote_host_runs_there_with_its_own_variables_and_on_its_ssh_port(desk, own_cluster):
    desk.write("probe.py", PROBE)
    desk.write("hosts", "node1 slots=2\nnode3 slots=2 rack 7\n")
    desk.write(".deepspeed_env", "DIALLED=$SSH_CONNECTION\n")
    own_cluster["node3"].sh("PATH=$PATH:/usr/sbin; $(command -v sshd) -p 2222")
    argv = [
        "-H",
        "hosts",
        "-i",
        "node3:1",
        "--ssh_port",
        2222,
        "--launcher_args",
        "-t 20 -N -R ssh",
        "probe.py",
        "a 'b' %h;$x",
    ]
    desk.run("deepspeed", *argv, on=own_cluster["node1"])
    (rank,) = seen(desk)
    assert (rank["host"], rank["argv"][2:], rank["env"]["CUDA_VISIBLE_DEVICES"]) == ("node3", argv[-1:], "1")
    assert rank["env"]["DIALLED"].endswith("10.77.0.3 2222")


@pytest.mark.parametrize(
    ("options", "backend"), [("", "local"), ("--force_multi", "pdsh"), ("--force_multi --backend ssh", "ssh")]
)
def test_this_host_alone_needs_no_launcher_unless_one_is_forced(desk, cluster, options, backend):
    desk.write("x.py", "")
    desk.write("hosts", "10.77.0.2 slots=2\n")
    job = desk.run(*f"deepspeed -H hosts {options} --dry-run --json x.py".split(), on=cluster["node2"])
    assert json.loads(job.out)["backend"] == backend


@pytest.mark.parametrize(("launcher", "backend", "flavour"), [("SLURM", "slurm", None), ("impi", "mpi", "impi")])
def test_the_launchers_of_slurm_and_mpi_become_backends_and_pass_no_local_rank(
    tmp_path, monkeypatch, launcher, backend, flavour
):
    (tmp_path / "hosts").write_text("node1 slots=2\nnode2 slots=2\n")
    monkeypatch.setattr(deepspeed.run, "start", lambda spec, _: spec)
    spec = deepspeed.main(["-H", str(tmp_path / "hosts"), "--launcher", launcher, "x.py"])
    assert (spec.backend, spec.mpi_flavour, spec.local_rank_flag) == (backend, flavour, False)


def test_the_saved_pid_stops_the_job_and_its_file_goes_with_it(desk):
    desk.write("place.py", PLACE)
    job = desk.start("deepspeed", "--save_pid", "place.py", "never").wait_for("RANK")
    with open(path := f"/tmp/{job.process.pid}.deepspeed") as file:
        os.kill(int(file.read()), signal.SIGTERM)
    assert job.wait(143).out.startswith(f"launcher pid: {job.process.pid}\n") and not os.path.exists(path)
