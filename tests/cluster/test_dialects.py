"""The same command goes to the real peer and to muster, and the ranks must not be able to tell."""

import re

from harness import BIN
from peers import PROBE, free_port, seen


def test_over_pdsh_ranks_get_every_variable_that_the_real_deepspeed_gives(desk, cluster):
    desk.write("probe.py", PROBE)
    desk.write("hosts", "node1 slots=4\nnode2 slots=2\nnode3 slots=2\n")
    desk.write(".deepspeed_env", "TEAM=two words\nCOUNTS=8(x2)\nWHERE=$HOME/data\n")
    desk.write("activate", "export ACTIVATED=yes\n")
    port = free_port()
    argv = f"-H hosts -i node3@node1:1,3 --master_port {port} --venv_script {desk.folder}/activate probe.py a"
    names = r"RANK|LOCAL_.*|WORLD_SIZE|CROSS_.*|MASTER_.*|CUDA_V.*|PYTHONPATH|UCX_TLS|TEAM|COUNTS|WHERE|ACTIVATED"

    def run(*launcher):
        desk.spawn(*launcher, *argv.split(), on=cluster["node2"], env={"UCX_TLS": "tcp"}).wait(0, timeout=200)
        return [
            (rank["host"], rank["argv"], {k: v for k, v in rank["env"].items() if re.fullmatch(names, k)})
            for rank in seen(desk)
        ]

    theirs = run(BIN / "deepspeed")
    assert run(BIN / "muster", "deepspeed") == theirs
    assert [host for host, _, env in theirs if env["COUNTS"] == "8(x2)"] == ["node1", "node1", "node3", "node3"]
