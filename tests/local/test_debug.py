"""MUSTER_DEBUG=1."""

import re

from peers import free_port

LEAKY = """
import os, sys
print(len(sys.stdin.read()))
if os.environ["RANK"] == "0":
    raise SystemExit(os.environ["HF_TOKEN"])
"""


def test_the_trace_has_every_message_is_kept_in_the_record_and_holds_no_secret(desk):
    env = {"MUSTER_DEBUG": "1", "MUSTER_TOKEN": "the-jobs-key", "HF_TOKEN": "hf_abcdefghij"}
    line = ["run", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--env", "PLAIN=a-value"]
    script = [desk.write("leaky.py", LEAKY), "--password=an-argument"]
    nodes = [desk.start(*line, "--node-rank", at, *script, env=env, input=b"typed-input") for at in range(2)]
    traces = [re.findall(r"(?m)^muster: (debug \d\d:\d\d:\d\d\.\d{3} .*)", node.wait(1).err) for node in nodes]
    for event in ("Join", "Prepared", "StartRanks", "Spawn", "Raised", "Failed", "StopRanks", "Stopped", "JobEnded"):
        assert any(f": {event}(" in line for line in traces[0]), event
    assert any("from the coordinator: StartRanks(" in line for line in traces[1])
    for private in ("the-jobs-key", "hf_abcdefghij", "a-value", "an-argument", "typed-input"):
        assert private not in "".join(traces[0] + traces[1])
    assert desk.run("logs", "--debug").out.splitlines() in traces


def test_without_it_there_is_no_trace(desk):
    assert "debug" not in desk.run("run", desk.write("t.py", ""), env={"MUSTER_DEBUG": "0"}).err
    assert "MUSTER_DEBUG=1" in desk.run("logs", "--debug", code=1).verdict
