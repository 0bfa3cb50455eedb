"""Spares, blame and the pace of restarts, as lists of events."""

import pytest
from coordinator_bench import TERM, Bench

from muster.control.state import Phase
from muster.frontend.verdict import describe
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, RankState, Reason, Stack


def with_spares(spares, way="driven", **settings):
    return Bench((3, 3 + spares), way, spares, max_backoff=0, **settings).arrive(*range(3 + spares))


def crash(bench, agent, kind=FailureKind.SIGNAL):
    bench.fail(agent, -11, kind)
    bench.empty()


def check(bench, faulty=(), kind=FailureKind.HEALTH_CHECK):
    for agent in sorted(bench.job.attempt.pending):
        bench.send(agent, m.Checked(Failure(kind, f"n{agent}", summary="bad") if agent in faulty else None))


@pytest.mark.parametrize("way", ["driven", "by hand"])
def test_a_spare_takes_the_lost_nodes_place_at_no_cost_until_none_is_left(way):
    bench = with_spares(2, way)
    bench.lose(3)  # idle
    assert bench.job.phase is Phase.RUN
    for agent in (1, 2):
        bench.lose(agent)
        bench.empty()
    assert bench.layouts == ["012", "042"]
    assert (bench.outcome.reason, bench.outcome.restarts) == (Reason.NODE_LOST, 0)
    assert describe(bench.outcome).endswith("--exclude=n[1-3]")


def test_the_first_nodes_train_though_a_spare_is_ready_sooner_unless_one_never_comes():
    bench = Bench((2, 3), "driven", spares=1).arrive(0, 2)
    bench.wait(30)
    assert bench.layouts == []
    assert bench.arrive(1).layouts == ["01"]
    bench = Bench((2, 3), "driven", spares=1).arrive(0, 2)
    bench.send(0, m.Missed(1, "n1"))
    assert bench.layouts == ["02"]


def test_an_unused_spare_of_a_joined_job_ends_with_0():
    bench = with_spares(1, "by hand")
    bench.fail(1)
    bench.empty()
    assert [bench.all(m.JobEnded, to=agent)[0].outcome.code for agent in range(4)] == [1, 1, 1, 0]


def test_twice_running_is_about_the_node():
    bench = with_spares(1, max_restarts=9)
    for agent in (1, 2, 1):
        crash(bench, agent)
    for kind in (FailureKind.OUT_OF_MEMORY, FailureKind.OUT_OF_MEMORY, FailureKind.EXCEPTION, FailureKind.EXCEPTION):
        crash(bench, 1, kind)
    assert set(bench.layouts) == {"012"} and bench.job.judge.blame.hosts == []
    crash(bench, 0)
    crash(bench, 0)
    assert (bench.layouts[-1], bench.job.judge.blame.hosts, bench.job.judge.restarts) == ("312", ["n0"], 8)


def test_a_crash_that_follows_the_ranks_to_the_spare_is_the_programs():
    bench = with_spares(2, max_restarts=4)
    for agent in (1, 1, 3, 3, 3, 3):
        crash(bench, agent)
    assert set(bench.layouts) == {"012", "032"}
    assert (bench.outcome.code, bench.outcome.blamed) == (139, [])


@pytest.mark.parametrize(("stuck", "blamed"), [({1}, ["n1"]), ({1, 2}, []), ({0, 1, 2}, [])])
def test_a_hang_blames_a_node_only_if_the_others_wait_for_that_one(stuck, blamed):
    bench = with_spares(1, max_restarts=9, hang_timeout=10)
    for _ in range(2):
        bench.wait(20)
        for agent in range(3):
            waits_in = "" if agent in stuck else "all_reduce"
            stack = Stack(f"n{agent}", 2 * agent, RankState.RUNNING, ["t.py:1 in step"], waits_in=waits_in)
            bench.send(agent, m.Stacks([stack]))
        bench.empty()
    assert bench.job.judge.blame.hosts == blamed


def test_a_hardware_error_or_a_failed_check_is_evidence_at_once():
    bench = with_spares(2, has_checks=True)
    crash(bench, 2, FailureKind.HARDWARE)
    check(bench)
    crash(bench, 1)
    check(bench, faulty=[0])
    crash(bench, 1)
    check(bench, faulty=[1], kind=FailureKind.NODE_UNHEALTHY)
    assert (bench.layouts, bench.outcome.restarts) == (["012", "013", "413"], 0)
    assert describe(bench.outcome).endswith("n1: bad\nTo keep the next job off the blamed nodes: --exclude=n[0-2]")


def test_a_check_that_fails_everywhere_blames_nobody():
    bench = with_spares(1, has_checks=True, max_restarts=1)
    crash(bench, 1)
    check(bench, faulty=range(4))
    assert "the check itself" in describe(bench.outcome) and not bench.outcome.blamed


def test_early_failures_back_off_and_a_stop_does_not_wait_for_that():
    bench = Bench(max_restarts=99).arrive(0, 1)
    for runs_for in (1, 1, 1, 1, 3600, 1):
        bench.wait(runs_for)
        bench.fail(1)
        bench.empty()
        if runs_for == 3600:
            bench.send(0, m.Stacks([])), bench.send(1, m.Stacks([]))
        bench.wait(bench.all(m.Restarting)[-1].delay)
    assert [each.delay for each in bench.all(m.Restarting)] == [0, 1, 2, 4, 0, 1]
    crash(bench, 1)
    assert bench.job.phase is Phase.GATHER
    bench.send(0, TERM)
    assert bench.outcome.code == 143


@pytest.mark.parametrize(
    ("reaches", "seconds", "ends"),
    [
        ([{}] * 3, 1, True),
        ([{}] * 3, 86400, False),  # a flaky read, in a job that gives no sign of how far it is
        ([{"step": 130}] * 3, 86400, True),
        ([{"step": step} for step in (130, 130, 131)], 1, False),
        ([{"collectives": count} for count in (130, 10, 10)], 1, True),  # a bad batch, from the checkpoint before it
        ([{"collectives": count} for count in (900, 800, 700)], 1, False),
        ([{"collectives": count} for count in (10, 20, 30)], 1, False),
    ],
)
def test_the_same_exception_three_times_ends_the_job_unless_it_gets_further(reaches, seconds, ends):
    bench = Bench(max_restarts=99, max_backoff=0).arrive(0, 1)
    for turn, reach in enumerate(reaches):
        bench.now += seconds
        bench.fail(turn % 2, line=7)
        bench.empty(**reach)
    assert (bench.job.phase is Phase.OVER) == ends
    assert not ends or (bench.outcome.code == 1 and "3 times running" in describe(bench.outcome))
