"""Two attempts never run at once, and Ctrl-Z pauses a whole job."""

import signal
import time

import psutil
import pytest
from harness import until
from peers import free_port
from programs import DIARY, assert_no_two_attempts_overlap, diary


def start_nodes(desk, count, *options):
    """They take node ranks in order, and run an attempt together."""
    line = ["run", "--master-addr", "127.0.0.1", "--master-port", free_port(), *options]
    nodes = [desk.start(*line, "--node-rank", at, desk.write("diary.py", DIARY)) for at in range(count)]
    for node in nodes:
        node.wait_for(f"world of {count}")
    return nodes


def ranks_of(node):
    return [each for each in node.muster().children(recursive=True) if each.ppid() != node.muster().pid]


def finish(desk, *nodes):
    desk.write("done", "")
    for node in nodes:
        node.wait(0)
    assert_no_two_attempts_overlap(desk)


def test_an_elastic_job_starts_again_only_when_a_stopped_node_has_saved(desk):
    desk.write("slow", "1")
    first, second, third = start_nodes(desk, 3, "--nnodes", "2:3")
    second.signal(signal.SIGTERM).wait(143)
    first.wait_for("world of 2")
    assert "saved" in second.out
    finish(desk, first, third)


def test_the_ranks_of_a_node_whose_muster_is_stalled_die_before_the_others_go_on(desk):
    first, second, third = start_nodes(desk, 3, "--nnodes", "2:3")
    second.signal(signal.SIGSTOP)
    first.wait_for("world of 2")
    second.signal(signal.SIGCONT).wait(1)
    assert "lost node 0" in second.verdict
    finish(desk, first, third)


@pytest.mark.parametrize(
    ("nnodes", "suspended", "seconds"),
    [("1:2", 1, 18), ("2", 0, 4), *(pytest.param("2", node, 45, marks=pytest.mark.slow) for node in (0, 1))],
)
def test_ctrl_z_stops_every_rank_and_the_job_goes_on_after_fg_however_late(desk, nnodes, suspended, seconds):
    nodes = start_nodes(desk, 2, "--nnodes", nnodes, "--hang-timeout", 3)
    ranks = [rank for node in nodes for rank in ranks_of(node)]
    nodes[suspended].signal(signal.SIGTSTP)
    frozen = [*ranks, nodes[suspended].muster()]
    until(lambda: {each.status() for each in frozen} == {psutil.STATUS_STOPPED}, "all to stop")
    time.sleep(seconds)  # past the hang timeout, and in the longer cases past the heartbeats'
    entries = len(diary(desk))
    nodes[suspended].signal(signal.SIGCONT)
    until(lambda: {pid for _, _, pid in diary(desk)[entries:]} == {rank.pid for rank in ranks}, "all to go on")
    finish(desk, *nodes)
    assert [node.out.count("world of") for node in nodes] == [1, 1]


def test_the_ranks_of_a_suspended_node_that_is_killed_never_wake(desk):
    first, second = start_nodes(desk, 2, "--nnodes", "1:2")
    (rank,) = ranks_of(second)
    second.signal(signal.SIGTSTP)
    first.wait_for("is suspended")
    until(lambda: rank.status() == psutil.STATUS_STOPPED)
    second.signal(signal.SIGKILL)
    first.wait_for("world of 1")
    finish(desk, first)
