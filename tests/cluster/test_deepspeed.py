"""What `muster deepspeed` does beyond, or on purpose unlike, the real one. test_dialects.py has the rest."""

import json

import pytest
from peers import PROBE, seen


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
