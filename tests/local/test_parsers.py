"""Host lists, hostfiles, profiles and messages: the right value, or a clear refusal, whatever comes."""

import asyncio
import json
import socket

import psutil
import pytest
from harness import until
from programs import REPORT

from muster.protocol.channel import MAX_MESSAGE, Channel

PROFILE = """
nproc_per_node = 3
grace = "1m"
setup = ["export FROM_SETUP=$(echo ran)", "echo noise"]
wrapper = "env 'WRAPPED=a b'"
[env]
GREETING = "$FROM_SETUP on $$HOST; `id`"
BOTH = "profile"
"""


@pytest.mark.parametrize("where", ["here", "far"])
def test_a_profile_sets_options_variables_and_a_wrapper_and_the_command_line_wins(desk, request, where):
    desk.write("muster.toml", PROFILE)
    on = request.getfixturevalue("cluster")["node1"] if where == "far" else None
    arguments = ["run", *["--hosts", "node2"] * bool(on), "--nproc-per-node", 2, "--env", "BOTH=typed"]
    job = desk.run(*arguments, desk.write("r.py", REPORT), on=on)
    assert [(r["GREETING"], r["BOTH"], r["WRAPPED"]) for r in job.reports] == [
        ("ran on $HOST; `id`", "typed", "a b")
    ] * 2
    sources = json.loads(desk.run(*arguments, "--dry-run", "--json", "r.py").out)["sources"]
    assert (sources["grace"], sources["nproc-per-node"]) == (str(desk.folder / "muster.toml"), "the command line")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("watch = true", "line 1: watch: that would hold for every command"),
        ("cold = true\nnproc-per-nod = 2", "line 2: nproc-per-nod: there is no such key. Did you mean nproc-per-node?"),
        ("cold = 'yes'", "true or false"),
        ("grace = ", "not TOML"),
        ("backend = 'pbs'", "not one of"),
        ("setup = 'module_load cuda'", "line 1: module_load: command not found"),
        ("setup = ['true', 'test -d /none', 'true']", "failed: test -d /none"),
        ("[env]\nA = 'a'\nmax_restarts = 2", "line 3: max_restarts: under [env]"),
        ("[env]\nA = 'a'\nB = true", "line 3: B: 'True' should be"),
        ("[env]\nHF_HOME = '$NOT_SET/hf'", "under $NOT_SET, which is not set"),
    ],
)
def test_a_mistake_in_a_profile_is_named(desk, text, words):
    job = desk.run("run", desk.write("r.py", ""), env={"MUSTER_PROFILE": desk.write("site.toml", text)}, code=2)
    assert words in job.verdict


def test_garbage_silence_and_a_giant_message_do_not_disturb_a_job(desk):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["run", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    first = desk.start(*arguments, "--node-rank", 0, desk.write("r.py", REPORT), env={"MUSTER_TOKEN": "key"})
    until(lambda: any(each.laddr.port == port for each in psutil.Process(first.process.pid).net_connections()))

    async def pester():
        for payload in (b"x" * (MAX_MESSAGE + 2), b"not json\n", b'["Join",{"token":1}]\n'):
            channel = await Channel.dial("127.0.0.1", port, "key")
            channel.send(payload)
            while await channel.receive():
                pass

    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as loud:
        loud.sendall(b"GET / HTTP/1.1\r\n\r\n")
        asyncio.run(asyncio.wait_for(pester(), 60))
        desk.run(*arguments, "--node-rank", 1, "r.py", env={"MUSTER_TOKEN": "key"})
        assert first.wait(0).reports[0]["WORLD_SIZE"] == "2" and "Traceback" not in first.err
