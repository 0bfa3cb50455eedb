"""The coordinator's decisions, as lists of events: no socket and no clock."""

import signal

from hypothesis import given, settings
from hypothesis import strategies as st

from muster.control.state import SILENCE, Job, Phase
from muster.job.launch import Launch, Rendezvous
from muster.job.plan import Offer, place
from muster.job.spec import JobSpec
from muster.protocol import messages as m

PEER_GONE = "RuntimeError: gloo: Connection closed by peer"


class Bench:
    def __init__(self, size=(2, 2), **spec):
        self.size, self.now, self.heard = size, 0.0, []
        self.job = Job(Launch(JobSpec(["t.py"], nnodes=size, **spec), Rendezvous("key", size, by_hand=True)), 0)

    def send(self, agent, message):
        return self.note(self.job.receive(agent, message, self.now))

    def wait(self, seconds):
        self.now += seconds
        return self.note(self.job.tick(self.now))

    def note(self, outbox):
        self.heard += outbox
        return outbox

    def arrive(self, *agents):
        for agent in agents:
            self.send(agent, m.Join(str(agent), f"n{agent}", agent, 2, *self.size))
            self.send(agent, m.Prepared({}))
        return self

    def fail(self, agent, code=1, summary="ValueError"):
        return self.send(agent, m.Failed(self.job.number, m.Failure(f"n{agent}", 2 * agent, code, summary, summary)))

    def empty(self):
        for agent in sorted(self.job.attempt.pending):
            self.send(agent, m.Stopped(self.job.number, []))

    def all(self, kind, to=0):
        return [message for agent, message in self.heard if agent == to and isinstance(message, kind)]


def test_a_failure_stops_every_node_at_once_and_nothing_restarts_until_all_are_empty():
    bench = Bench(max_restarts=1).arrive(0, 1)
    assert bench.fail(1) == [(agent, m.Stop(signal.SIGTERM, False, [2])) for agent in (0, 1)]
    bench.send(0, m.Stopped(0, []))
    assert len(bench.all(m.Start)) == 1
    bench.empty()
    assert bench.all(m.Start)[1].placement.restarts == 1
    assert bench.send(0, m.Failed(0, m.Failure("n0", 0, 9))) == []  # from the attempt before


def test_a_consequence_that_comes_first_does_not_get_the_blame():
    bench = Bench().arrive(0, 1)
    assert bench.fail(0, summary=PEER_GONE) == []
    bench.fail(1, code=-9, summary="")
    bench.empty()
    assert (bench.all(m.Finished)[0].code, bench.all(m.Finished)[0].rank) == (137, 2)


def test_ranks_that_a_schedulers_term_killed_first_cause_no_restart():
    bench = Bench(max_restarts=3).arrive(0, 1)
    bench.fail(1, code=-15, summary="")
    bench.send(0, m.Halt(15, 143, "stopped"))
    bench.empty()
    assert [(end.code, end.text) for end in bench.all(m.Finished)] == [(143, "stopped")]


def test_a_rewind_teaches_every_node_and_a_node_that_never_empties_is_no_success():
    bench = Bench().arrive(0, 1)
    lesson = m.Rewind(0, ["torch"], "why")
    assert (0, lesson) in bench.send(1, lesson)
    bench.wait(100)
    assert [end.code for end in bench.all(m.Finished)] == [1]


def test_a_long_silence_is_reported_once_and_kills_nothing():
    bench = Bench((1, 1)).arrive(0)
    for _ in range(3):
        bench.wait(SILENCE + 5)
        bench.send(0, m.Stacks([m.Stack("n0", 0, ["t.py:1 in load"])]))
        bench.send(0, m.Heartbeat(progress=True))
    (notice,) = bench.all(m.Notice)
    assert "is in load" in notice.text and bench.job.phase is Phase.RUN


def test_a_build_is_not_a_hang():
    bench = Bench((1, 1), hang_timeout=10).arrive(0)
    for building, phase in ((True, Phase.RUN), (False, Phase.STOP)):
        assert bench.wait(13) == [(0, m.AskStacks(native=True))]
        bench.send(0, m.Stacks([m.Stack("n0", 0, ["t.py:1 in load"])], building))
        assert bench.job.phase is phase


EVENTS = [
    "arrive",
    "fail",
    "consequence",
    "done",
    "rewind",
    "stopped",
    "lose",
    "halt",
    "ask",
    "answer",
    "problem",
    "wait",
]


@settings(max_examples=600)
@given(
    st.sampled_from([(1, 1), (3, 3), (2, 3), (1, 2)]),
    st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 2)), max_size=40),
    st.booleans(),
)
def test_any_history_keeps_the_rules_and_can_be_ended(size, events, all_there):
    bench = Bench(size, max_restarts=2, hang_timeout=50).arrive(*range(size[1] if all_there else 1))
    job, busy, seen = bench.job, set(), 0
    halted = False
    for event, agent in [("wait", 0), *events, ("halt", 0), ("wait", 3)]:
        match event:
            case "arrive":
                bench.arrive(agent)
            case "fail" | "consequence":
                bench.fail(agent, summary=PEER_GONE if event == "consequence" else "ValueError")
            case "done" | "rewind":
                bench.send(agent, (m.Done if event == "done" else m.Rewind)(job.number))
            case "stopped" if job.phase is Phase.STOP:
                busy.discard(agent)
                bench.send(agent, m.Stopped(job.number, []))
            case "lose" if agent:
                busy.discard(agent)
                bench.note(job.lose(agent, "gone", bench.now))
            case "halt":
                halted = True
                bench.send(0, m.Halt(15, 143))
            case "ask" | "answer":
                bench.send(agent, m.AskStacks() if event == "ask" else m.Stacks([]))
            case "problem" if agent not in job.members:
                bench.send(agent, m.Join("p", "bad", agent, 1, *size))
                bench.send(agent, m.Prepared({}, "no script", 2))
            case "wait":
                bench.wait([0, 1, 20, 1000][agent])
        starts = {to: each.placement for to, each in bench.heard[seen:] if isinstance(each, m.Start)}
        seen = len(bench.heard)
        if starts:
            assert not busy and not halted and size[0] <= len(starts) <= size[1] and job.restarts <= 2
            assert sorted(rank for each in starts.values() for rank in each.ranks) == list(range(2 * len(starts)))
            busy = set(starts)
    assert job.phase is Phase.OVER and len(bench.all(m.Finished)) == 1


@given(st.lists(st.builds(Offer, st.sampled_from("abc"), st.integers(1, 4), st.sampled_from("xy")), min_size=1))
def test_a_plan_numbers_the_ranks_of_each_node_and_role_without_gaps(offers):
    pairs = list(zip(offers, place(offers), strict=True))
    for group, first, size in (("node", "first_local_rank", "local_size"), ("role", "first_role_rank", "role_size")):
        for name in {getattr(offer, group) for offer in offers}:
            shares = [share for offer, share in pairs if getattr(offer, group) == name]
            numbers = [getattr(share, first) + slot for share in shares for slot in range(share.slots)]
            assert numbers == list(range(getattr(shares[0], size)))
