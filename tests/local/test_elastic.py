"""Jobs whose size changes."""

import signal

from harness import until
from peers import PLACE, free_port


def test_below_its_least_size_a_job_waits_and_a_spare_node_stands_by_until_it_is_needed(desk):
    desk.write("place.py", PLACE)
    line = f"run --nnodes 2:3 --rdzv-endpoint localhost:{free_port()} place.py done".split()
    first = desk.start(*line).wait_for("waiting for 1 more of 2 nodes")
    others = [desk.start(*line) for _ in range(2)]
    first.wait_for('"WORLD_SIZE": "3"')
    spare = desk.start(*line).wait_for("standing by")
    others[0].signal(signal.SIGTERM).wait(143)
    spare.wait_for('"WORLD_SIZE": "3"')
    for job in (others[1], spare):
        job.signal(signal.SIGTERM).wait(143)
    first.wait_for("waiting for 1 more of 2 nodes", count=2)
    last = desk.start(*line).wait_for('"WORLD_SIZE": "2"')
    desk.write("done", "")
    assert first.wait(0).reports and last.wait(0).reports[0]["TORCHELASTIC_RESTART_COUNT"] == "0"


def test_a_ranks_own_failure_ends_an_elastic_job_like_any_other(desk):
    desk.write("fail.py", "import os, sys, time\nos.environ['RANK'] == '1' and sys.exit(9)\ntime.sleep(600)\n")
    line = f"run --nnodes 1:2 --rdzv-endpoint localhost:{free_port()} fail.py".split()
    for job in [desk.start(*line) for _ in range(2)]:
        assert job.wait(9).verdict.startswith("rank 1") and "no node on another host can join" in job.err


def test_a_node_that_cannot_prepare_is_never_started_and_the_job_goes_on_without_it(desk):
    desk.write("place.py", PLACE)
    line = f"torchrun --nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()}".split()
    first = desk.start(*line, "--rdzv-conf", "last_call_timeout=1.9", "place.py", "done").wait_for("loopback")
    until(
        lambda: any(
            each.status == "LISTEN" and each.laddr.ip != "127.0.0.1" for each in first.muster().net_connections()
        )
    )
    broken = desk.start(*line, "missing.py").wait(2)
    assert "there is no script missing.py" in broken.verdict
    assert "Traceback" not in broken.err
    desk.write("done", "")
    assert [report["WORLD_SIZE"] for report in first.wait(0).reports] == ["1"]


def test_the_loss_of_a_node_does_not_undo_a_final_exit_code_and_quiet_hides_neither(desk):
    script = """
        import os, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: print("stopping"))
        print("world of", os.environ["WORLD_SIZE"])
        while not (os.path.exists("fail") and os.environ["RANK"] == "0"):
            time.sleep(0.02)
        sys.exit(42)
    """
    line = f"run --quiet --grace 3 --nnodes 1:3 --master-addr 127.0.0.1 --master-port {free_port()} --no-restart-on 42".split()
    nodes = [desk.start(*line, "--node-rank", at, desk.write("t.py", script)) for at in range(3)]
    nodes[1].wait_for("world of 3")  # and so has its handler
    nodes[2].wait_for("world of 3").signal(signal.SIGKILL)
    nodes[1].wait_for("world of 2")
    assert "going on without it" in nodes[0].err
    desk.write("fail", "")
    nodes[1].wait_for("stopping", 2).signal(signal.SIGKILL)
    assert nodes[0].wait(42).verdict.startswith("rank 0")
    assert "world of 1" not in nodes[0].out
