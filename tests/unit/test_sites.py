"""What muster makes of the variables, texts and options of sites that cannot run here."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from programs import spec_of, variables

from muster import backends
from muster.backends.slurm import controller, sbatch_options
from muster.errors import MusterError
from muster.job import devices, hosts
from muster.schedulers import slurm
from muster.session.resolve import resolve
from muster.system.secrets import is_secret

POD = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "a"}
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[1-2]"}


@pytest.fixture
def program(tmp_path):
    """Makes one that prints a text, and returns the variables under which it is found."""

    def make(name, text=""):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'")
        (tmp_path / name).chmod(0o755)
        return {"PATH": str(tmp_path)}

    return make


def command_of(line, environ):
    launch = resolve(spec_of(line), environ)
    return launch, backends.named(launch.backend)(launch, environ).describe()[0]


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": "1"}, "Give --master-addr"),
        ({"FLUX_JOB_NNODES": "2", "FLUX_JOB_SIZE": "2", "FLUX_TASK_RANK": "1"}, "Give --master-addr"),
        ({"FLUX_JOB_NNODES": "2", "FLUX_JOB_SIZE": "4", "FLUX_TASK_RANK": "1"}, "several processes on a node"),
        ({"PET_NNODES": "2", "PET_MASTER_ADDR": "a"}, "Give --node-rank"),
        ({"SM_HOSTS": '["a", "b"]', "SM_CURRENT_HOST": "c"}, "cannot read the variables of SageMaker"),
        (POD | {"RANK": "one"}, "cannot read the variables"),
    ],
)
def test_a_platform_that_says_too_little_is_refused_and_not_run_alone(environ, words):
    with pytest.raises(MusterError, match=words):
        resolve(spec_of("run"), environ)


@pytest.mark.parametrize(
    ("line", "environ", "expected"),
    [
        ("run", POD, ("joined", 2, 1)),
        ("run --nnodes 3 --node-rank 2", POD, ("joined", 3, 2)),
        ("run --backend local", POD, ("local", 1, 0)),
        ("run", POD | {"LOCAL_RANK": "1"}, ("local", 1, 0)),
        ("run", POD | SLURM, ("slurm", 2, 0)),
        ("run", {"JOB_COMPLETION_INDEX": "1"}, ("local", 1, 0)),
    ],
)
def test_what_is_typed_wins_over_a_platform_and_a_rank_is_no_pod(program, line, environ, expected):
    launch = resolve(spec_of(line), environ | program("srun"))
    assert (launch.backend, launch.rendezvous.nnodes.max, launch.rendezvous.node_rank) == expected


@pytest.mark.parametrize(("has_jsm", "expected"), [(True, "b c"), (False, "a b c")])
def test_lsfs_launch_node_is_left_out_under_jsm_only(program, has_jsm, expected):
    environ = {"LSB_JOBID": "5", "LSB_MCPU_HOSTS": "a 1 b 4 c 4"} | program("jsrun" if has_jsm else "other")
    launch = resolve(spec_of("run"), environ)
    assert [host.name for host in launch.hosts] == expected.split()
    assert any("launch node" in warning for warning in launch.warnings) == has_jsm


def test_pals_is_told_not_to_copy_the_interpreter(program):
    environ = program("mpiexec", "mpiexec version 1.2.12 revision d3dd612f9372 built Apr 12 2023")
    assert " --no-transfer " in command_of("run --backend mpi --hosts a,b", environ)[1]


def test_under_pyxis_the_images_interpreter_runs_and_the_import_may_take_its_time(program):
    line = "run --launcher-args=--container-image=x.sqsh --python /opt/bin/python"
    launch, command = command_of(line, SLURM | program("srun"))
    assert " /opt/bin/python -c " in command and launch.rendezvous.join_timeout == float("inf")


def test_the_gpus_of_each_node_are_read_from_scontrol_for_this_task_of_an_array_alone(program):
    record = "JobId={} ArrayJobId=7\n   JOB_GRES=gpu:9\n     Nodes=gpu1 CPU_IDs=0 Mem=0 GRES={}\n     Nodes=gpu[2-3] CPU_IDs=0 Mem=0 GRES={}\n"
    text = record.format(7, "gpu:a100:2(IDX:0-1),gpu:h100:1(IDX:3),nic:4", "gpu:4(IDX:0-3)") + record.format(8, "", "")
    assert slurm.granted_gpus(SLURM | program("scontrol", text)) == {"gpu1": 3, "gpu2": 4, "gpu3": 4}


@pytest.mark.parametrize(("hierarchy", "count"), [("", 4), ("FLAT", 4), ("COMPOSITE", 2)])
def test_intel_gpus_are_counted_by_tile_as_torch_counts_them(tmp_path, monkeypatch, hierarchy, count):
    for tile in ("xe/tile0", "xe/tile1", "i915/drm/card1/gt/gt0", "i915/drm/card1/gt/gt1"):
        (tmp_path / tile).mkdir(parents=True)
    cards = {"0x8086": [str(card) for card in tmp_path.iterdir()]}
    monkeypatch.setattr(devices, "_render_nodes", lambda vendor: cards.get(vendor, []))
    monkeypatch.setattr(devices.nvidia, "count", lambda: 0)
    assert len(devices.granted({"ZE_FLAT_DEVICE_HIERARCHY": hierarchy})[1]) == count


@pytest.mark.parametrize(
    ("line", "takes_one"),
    [
        ("--x11 train.py data.py", False),
        ("--x11 train", False),
        ("--some-plugin train.py data.py", False),
        ("--some-plugin 3 -- train", True),
        ("--comment a.py train.py", True),
        ("--part main train.py", True),
        ("-H train", False),
        ("-t 5 train", True),
        ("-t5 train", False),
    ],
)
def test_a_switch_of_sbatch_never_swallows_the_script(line, takes_one):
    option, *rest = line.split()
    assert sbatch_options.takes_value(option, rest) == takes_one


def test_an_unknown_switch_before_a_word_that_may_be_the_script_is_refused():
    with pytest.raises(MusterError, match="--some-plugin=train"):
        sbatch_options.takes_value("--some-plugin", ["train", "data"])


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999))
def test_a_time_with_units_is_as_long_for_slurm(days, hours, minutes):
    _, converted = sbatch_options.with_slurm_times(["-t", f"{days}d{hours}H{minutes}m"])
    d, h, m, s = map(int, converted.replace("-", ":").split(":"))
    assert ((d * 24 + h) * 60 + m, s) == ((days * 24 + hours) * 60 + minutes, 0) and h < 24 and m < 60


def test_slurms_own_times_and_other_values_stay():
    options = ["--time", "90", "--time=1-2", "-t2:00:00", "--comment", "2h"]
    assert sbatch_options.with_slurm_times(options) == options


@given(st.text(st.characters(exclude_categories=["C", "Z"], include_characters=" "), min_size=1).map(str.strip))
def test_no_name_or_path_of_a_job_passes_for_its_state(text):
    record = f"JobId=7 JobName={text} JobState=FAILED\n   JobState=RUNNING Reason=None\n   StdOut=/a b/{text}\n"
    (facts,) = controller.parse(record)
    assert (facts["JobState"], facts["StdOut"]) == ("RUNNING", f"/a b/{text}")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("HF_TOKEN", "hf_abcdefghij", True),
        ("API_TOKEN", "1234567890", True),
        ("AWS_SECRET_ACCESS_KEY", "/abcd/EFGH+ijkl", True),
        ("MAX_TOKENS", "10000000", False),
        ("TOKEN_FILE", "/data/corpus", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/gcp/key.json", False),
    ],
)
def test_counts_and_paths_are_no_secrets(name, value, expected):
    assert is_secret(name, value) == expected


def test_a_bare_number_is_no_host(tmp_path):
    (path := tmp_path / "hosts").write_text("# slots\ngpu01,8\n")
    with pytest.raises(MusterError, match=r"line 2: '8' is a number"):
        hosts.read_hostfile(str(path))


def test_two_settings_on_a_line_are_refused_but_a_value_may_have_spaces():
    with pytest.raises(MusterError, match="line 1: this may be two settings"):
        variables("export V=1 W=2")
    assert variables("XLA_FLAGS=--a=1 --b=2") == {"XLA_FLAGS": "--a=1 --b=2"}
