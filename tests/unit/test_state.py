"""The coordinator's decisions, as lists of events: no socket and no clock."""

import math
import signal

import pytest
from coordinator_bench import TERM, Bench
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.control.state import FINALIZE_TIMEOUT, SILENCE, TRANSITIONS, Gone, Phase, ProtocolError
from muster.job.plan import Offer, place
from muster.protocol import messages as m
from muster.protocol.channel import MAX_MESSAGE
from muster.protocol.endings import Failure, FailureKind, RankState, Reason, Stack


def test_a_failure_stops_every_node_at_once_and_nothing_restarts_until_all_are_empty():
    bench = Bench(max_restarts=1).arrive(0, 1)
    assert bench.fail(1) == [(agent, m.StopRanks(signal.SIGTERM, False, [2])) for agent in (0, 1)]
    bench.empty(0)
    assert len(bench.all(m.StartRanks)) == 1
    bench.empty()
    assert bench.all(m.StartRanks)[1].assignment.restarts == 1
    assert bench.send(0, m.Failed(0, Failure(FailureKind.EXIT, "n0", 0, 9))) == []  # from the attempt before


def test_a_consequence_that_comes_first_does_not_get_the_blame():
    bench = Bench().arrive(0, 1)
    assert bench.fail(0, kind=FailureKind.PEER_GONE) == []
    bench.fail(1, -9, FailureKind.SIGNAL)
    bench.empty()
    assert (bench.outcome.code, bench.outcome.failure.rank) == (137, 2)


def test_ranks_that_a_schedulers_term_killed_first_cause_no_restart():
    bench = Bench(max_restarts=3).arrive(0, 1)
    bench.fail(1, -15, FailureKind.SIGNAL)
    bench.send(0, TERM)
    bench.empty()
    assert bench.outcome == TERM.outcome


def test_no_attempt_starts_beside_a_node_that_never_empties_and_that_is_no_success():
    bench = Bench((1, 2)).arrive(0)
    bench.wait(6)
    bench.arrive(1).wait(100)
    assert bench.world_sizes == [2]
    assert (bench.outcome.code, bench.outcome.failure.kind) == (1, FailureKind.UNKILLABLE)


def test_a_long_silence_is_reported_once_and_kills_nothing():
    bench = Bench((1, 1)).arrive(0)
    for _ in range(3):
        bench.wait(SILENCE + 5)
        bench.send(0, m.Stacks([Stack("n0", 0, RankState.RUNNING, ["t.py:1 in load"])]))
        bench.send(0, m.Heartbeat(progress=True))
    (silent,) = bench.all(m.Silent)
    assert silent.stacks[0].example.frames == ["t.py:1 in load"]
    assert bench.job.phase is Phase.RUN


def test_a_build_is_not_a_hang():
    bench = Bench((1, 1), hang_timeout=10).arrive(0)
    for building, phase in ((True, Phase.RUN), (False, Phase.STOP)):
        assert bench.wait(13) == [(0, m.AskStacks(native=True, for_diagnosis=True))]
        bench.send(0, m.Stacks([Stack("n0", 0, RankState.RUNNING, ["t.py:1 in load"])], building))
        assert bench.job.phase is phase


def test_mpi_finalize_is_a_hang_only_when_no_rank_is_left_to_wait_for():
    bench = Bench().arrive(0, 1)
    for agent, state in ((1, RankState.RUNNING), (0, RankState.IN_MPI_FINALIZE)):
        assert bench.job.phase is Phase.RUN
        bench.send(agent, m.Finalizing(0))
        bench.wait(FINALIZE_TIMEOUT)
        bench.send(0, m.Stacks([Stack("n0", 0, state)]))
        bench.send(1, m.Stacks([Stack("n1", 2, RankState.IN_MPI_FINALIZE)]))
    bench.empty()
    assert (bench.outcome.code, bench.outcome.failure.kind) == (124, FailureKind.MPI_FINALIZE)


@pytest.mark.parametrize("way", ["endpoint", "driven"])
def test_an_elastic_job_starts_without_a_node_whose_problem_comes_during_the_last_call(way):
    bench = Bench((1, 3), way).arrive(0)
    bench.wait(4)
    bench.join(1).cannot_prepare(1)
    bench.wait(10)
    assert bench.world_sizes == [2]
    assert not bench.all(m.StartRanks, to=1)
    assert bench.all(m.NodeEnded, to=1)[0].outcome.code == 2


def test_a_job_that_needs_the_node_with_the_problem_ends_with_all_problems():
    bench = Bench((3, 3), "driven").arrive(0).join(1, 2)
    bench.cannot_prepare(2)
    bench.cannot_prepare(1)
    assert (bench.outcome.code, bench.outcome.failures[0].members.hosts) == (2, "n[1-2]")


def test_a_driven_elastic_job_outlives_a_host_that_is_lost_during_the_import_while_enough_are_left():
    bench = Bench((2, 3), "driven").join(0, 1, 2)
    bench.lose(2)
    for agent in (0, 1):
        bench.send(agent, m.Prepared({}))
    assert bench.world_sizes == [4]
    bench.lose(1)
    bench.empty()
    assert (bench.outcome.reason, bench.outcome.failure.host) == (Reason.NODE_LOST, "n1")


@pytest.mark.parametrize("limits", [{"max_restarts": 0}, {"max_restarts": 5, "no_restart_on": [42]}])
def test_the_loss_of_a_node_does_not_erase_the_failure_before_it(limits):
    bench = Bench((2, 3), "endpoint", **limits).arrive(0, 1, 2)
    bench.fail(1, 42, FailureKind.EXIT)
    bench.lose(2)
    bench.empty()
    assert (bench.outcome.code, bench.outcome.failure.rank, bench.world_sizes) == (42, 2, [6])


def test_a_node_that_leaves_is_waited_for_through_its_own_grace():
    bench = Bench((2, 3), "endpoint", grace=1).arrive(0, 1, 2)
    bench.leave(1, grace=600)
    bench.empty(0, 2)
    bench.wait(590)
    assert bench.world_sizes == [6]
    bench.send(1, Gone())
    assert bench.world_sizes == [6, 4]


def test_a_node_that_joins_a_job_that_is_over_is_told_so():
    bench = Bench((3, 3), "driven").join(1)
    bench.lose(1)
    assert bench.join(0).outcome.reason is Reason.NODE_LOST


def test_no_timeout_runs_while_a_node_is_suspended_and_ctrl_c_need_not_wait_for_it():
    bench = Bench(hang_timeout=10).arrive(0, 1)
    bench.wait(5)
    assert (0, m.Suspend()) in bench.send(1, m.Suspend())
    assert bench.wait(86400) == []
    assert (0, m.Resume()) in bench.send(1, m.Resume())
    assert bench.wait(5) == []
    assert (0, m.AskStacks(native=True, for_diagnosis=True)) in bench.wait(5)
    bench.send(1, m.Suspend())
    bench.send(0, TERM)
    bench.empty(0)
    assert bench.outcome == TERM.outcome


def test_the_stacks_of_a_large_job_come_in_pages_that_fit_the_channel():
    bench = Bench().arrive(0, 1)
    frames = [f"/a/long/path/{'x' * 80}/module.py:{line} in function" for line in range(40)]
    stacks = [Stack("n0", rank, RankState.RUNNING, frames) for rank in range(4096)]
    bench.send(1, m.AskStacks())
    for agent, answer in ((0, stacks), (1, [])):
        for page in m.Stacks.pages(answer):
            bench.send(agent, page)
    pages = bench.all(m.Stacks, to=1)
    assert [stack for page in pages for stack in page.stacks] == stacks
    assert [page.is_last for page in pages] == [False] * (len(pages) - 1) + [True]
    assert max(len(m.encode(page)) for page in pages) < MAX_MESSAGE < sum(len(m.encode(page)) for page in pages)


@pytest.mark.parametrize("message", [m.Stopped(0, []), m.StopRanks(15), m.Join("again", "n1", 1, 2, 2, 2)])
def test_an_event_that_the_table_lacks_is_an_error(message):
    assert TRANSITIONS.keys() == set(Phase)
    with pytest.raises(ProtocolError):
        Bench().arrive(0, 1).send(1, message)


class Cluster:
    """Agents that keep to the protocol, act at any moment, and check what the coordinator tells them."""

    def __init__(self, nnodes, way, spares, has_checks):
        self.bench = Bench(nnodes, way, spares, has_checks, max_restarts=2, no_restart_on=[42], hang_timeout=50)
        self.job, self.seen = self.bench.job, 0
        self.joined, self.reported, self.with_problem, self.left, self.asleep = set(), set(), set(), set(), set()
        self.busy, self.told_to_stop, self.said_done = set(), set(), set()  # the first: with ranks that may be alive
        self.first_real_failure, self.stop_requested = None, False
        self.told_to_check, self.seats = set(), {}

    def act(self, action, agent):
        bench, job = self.bench, self.job
        is_member = agent in self.joined and agent not in self.left
        runs = is_member and agent in self.busy and agent not in self.said_done
        if agent in self.asleep and action not in ("resume", "lose", "wait"):
            return
        match action:
            case "join" if agent not in self.joined and (bench.way != "driven" or agent < bench.nnodes.max):
                self.joined.add(agent)
                bench.join(agent)
            case "prepare" | "problem" if is_member and agent not in self.reported:
                self.reported.add(agent)
                if action == "problem":
                    self.with_problem.add(agent)
                    bench.cannot_prepare(agent)
                else:
                    bench.send(agent, m.Prepared({}, bench.has_checks))
            case "fail" | "fail for good" if runs:
                code = 42 if action == "fail for good" else 1
                self.note_failure(f"n{agent}", code)
                bench.fail(agent, code)
            case "crash" | "break" if runs:
                self.note_failure(f"n{agent}", 1)
                bench.fail(agent, kind=FailureKind.SIGNAL if action == "crash" else FailureKind.HARDWARE)
            case "sound" | "faulty" if is_member and agent in self.told_to_check:
                self.told_to_check.remove(agent)
                self.with_problem |= {agent} if action == "faulty" else set()
                fault = Failure(FailureKind.NODE_UNHEALTHY, f"n{agent}") if action == "faulty" else None
                bench.send(agent, m.Checked(fault))
            case "consequence" if runs:
                bench.fail(agent, kind=FailureKind.PEER_GONE)
            case "done" if runs:
                self.said_done.add(agent)
                bench.send(agent, m.Done(job.number))
            case "stopped" if is_member and agent in self.busy & self.told_to_stop:
                self.busy.remove(agent)
                bench.empty(agent)
            case "leave" | "lose" if agent and is_member:
                self.left.add(agent)
                self.asleep.discard(agent)
                if (agent in self.busy and job.phase in (Phase.RUN, Phase.INQUIRE)) or (
                    agent in job.attempt.hosts and job.attempt.failures
                ):
                    self.note_failure(f"n{agent}", None)
                bench.leave(agent, grace=30)
            case "gone" if agent in self.left:
                self.busy.discard(agent)
                bench.send(agent, Gone())
            case "suspend" | "resume" if is_member:
                (self.asleep.add if action == "suspend" else self.asleep.discard)(agent)
                bench.send(agent, m.Suspend() if action == "suspend" else m.Resume())
            case "stop" if is_member and agent in job.roster.members:
                self.stop_requested = True
                bench.send(agent, TERM)
            case "ask" | "answer" if is_member:
                bench.send(agent, m.AskStacks() if action == "ask" else m.Stacks([Stack("n", 0, RankState.RUNNING)]))
            case "wait":
                bench.wait([0, 1, 20, 1000][agent])
        self.check()

    def note_failure(self, host, code):
        if not (self.first_real_failure or self.stop_requested or self.job.attempt.outcome):
            self.first_real_failure = host, code

    def check(self):
        news, self.seen = self.bench.heard[self.seen :], len(self.bench.heard)
        self.told_to_stop |= {agent for agent, message in news if isinstance(message, m.StopRanks)}
        self.told_to_check |= {agent for agent, message in news if isinstance(message, m.Check)}
        starts = {agent: each.assignment for agent, each in news if isinstance(each, m.StartRanks)}
        for ended in (message for _, message in news if isinstance(message, m.AttemptEnded)):
            if self.first_real_failure and ended.outcome.failure.kind is not FailureKind.UNKILLABLE:
                host, code = self.first_real_failure
                assert ended.outcome.failure.host == host, "the first real failure is the cause"
                assert ended.outcome.code == (code or 1)
                assert code != 42 or self.job.phase is Phase.OVER
        if any(isinstance(message, m.Restarting) for _, message in news):
            self.first_real_failure = None
        if starts:
            assert not self.busy, "no two attempts overlap"
            assert not starts.keys() & self.with_problem, "a node with a problem is never started"
            assert not starts.keys() & (self.left | self.asleep)
            assert not self.stop_requested
            assert self.bench.nnodes.min <= len(starts) <= self.job.size.max
            seats = {agent: each.placement.first_rank for agent, each in starts.items()}
            if self.job.rendezvous.spares and len(seats) == len(self.seats):
                assert all(self.seats.get(agent, seat) == seat for agent, seat in seats.items()), (
                    "nodes keep their ranks"
                )
            self.seats = seats
            assert self.job.judge.restarts <= 2
            assert sorted(rank for each in starts.values() for rank in each.placement.ranks) == [
                *range(2 * len(starts))
            ]
            self.busy, self.told_to_stop, self.said_done = set(starts), set(), set()


ACTIONS = [
    *("join", "prepare", "problem", "fail", "fail for good", "consequence", "done", "leave", "lose", "gone", "wait"),
    *("stopped", "stopped", "stopped", "suspend", "resume", "stop", "ask", "answer"),
    *("crash", "crash", "break", "sound", "sound", "faulty"),
]


@settings(max_examples=1000)
@given(
    st.sampled_from([(1, 1), (3, 3), (2, 3), (1, 3), (1, 2)]),
    st.sampled_from(["by hand", "endpoint", "driven"]),
    st.integers(0, 1),
    st.booleans(),
    st.integers(0, 3),
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), min_size=10, max_size=60),
)
def test_any_history_keeps_the_rules_and_the_job_ends_by_itself(nnodes, way, spares, has_checks, present, history):
    cluster = Cluster((nnodes[0], nnodes[1] + spares), way, spares, has_checks)
    cluster.act("join", 0)
    for agent in range(min(present, nnodes[1]) + spares):
        cluster.act("join", agent)
        cluster.act("prepare", agent)
    for action, agent in history:
        cluster.act(action, agent)
    # From here on the agents only do their duty, and nobody asks the job to stop.
    for _ in range(4):
        for action in ("resume", "prepare", "gone", "done", "stopped", "answer", "sound"):
            for agent in range(4):
                cluster.act(action, agent)
        if cluster.job.deadline < math.inf:
            cluster.act("wait", 3)
    assert cluster.job.phase is Phase.OVER, "every job ends"
    assert cluster.bench.outcome.code or cluster.said_done >= cluster.job.attempt.hosts.keys()


@given(st.lists(st.builds(Offer, st.sampled_from("abc"), st.integers(1, 4), st.sampled_from("xy")), min_size=1))
def test_a_plan_numbers_the_ranks_of_each_node_and_role_without_gaps(offers):
    pairs = list(zip(offers, place(offers), strict=True))
    for group, first, size in (
        ("node", "first_local_rank", "local_world_size"),
        ("role", "first_role_rank", "role_world_size"),
    ):
        for name in {getattr(offer, group) for offer in offers}:
            shares = [share for offer, share in pairs if getattr(offer, group) == name]
            numbers = [getattr(share, first) + slot for share in shares for slot in range(share.nproc_per_node)]
            assert numbers == list(range(getattr(shares[0], size)))
