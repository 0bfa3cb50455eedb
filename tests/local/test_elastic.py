"""Jobs whose size changes."""

import signal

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
