"""The driver's decisions, as lists of events: no process and no clock."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.control.state import ProtocolError
from muster.frontend import driver_state as d
from muster.frontend.verdict import describe
from muster.job.launch import Driven, Launch, Rendezvous
from muster.job.spec import JobSpec, NodeRange, Program, Supervision
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, Outcome, Reason
from muster.protocol.timeouts import HEARTBEAT, Timeouts

SUCCESS = Outcome(Reason.SUCCEEDED, 0)
STOP = m.StopJob(Outcome(Reason.STOP_COMMAND, 143), 15)


def lost_node_0(kind):
    return m.NodeEnded(Outcome.of(Reason.COORDINATOR_LOST, Failure(kind, "n0", summary="gone")))


class Bench:
    def __init__(self, nnodes=(3, 3), replaces_nodes=False, spares=0, **supervision):
        rendezvous = Rendezvous(
            "key", NodeRange(*nnodes), names=[f"n{node}" for node in range(nnodes[1])], spares=spares
        )
        spec = JobSpec(Program(["t.py"]), supervision=Supervision(**supervision))
        self.launch = Launch(spec, rendezvous=rendezvous, driven=Driven("login", {}, {}, replaces_nodes=replaces_nodes))
        self.state, self.now, self.actions = d.DriverState(self.launch, "ssh", 0), 0.0, []
        self.send(d.Connected(range(nnodes[1])))

    def send(self, *events):
        actions = [action for event in events for action in self.state.receive(event, self.now)]
        self.actions += actions
        return actions

    def wait(self, seconds, talking=()):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            self.send(*(d.FromNode(node, m.Heartbeat()) for node in talking))
            self.actions += self.state.tick(self.now)

    def run(self):
        self.send(*(d.FromNode(node, m.Heartbeat()) for node in self.state.alive.copy()))
        self.send(d.FromNode(0, m.AttemptStarted(0, "n0:1", [])))
        return self

    def disconnect(self, node, code=255, stderr=""):
        return self.send(d.Disconnected(node, f"ssh exited with code {code}", code, stderr))


def test_the_driver_hangs_up_only_when_every_nodes_last_output_is_in():
    bench = Bench().run()
    assert bench.send(*(d.FromNode(node, m.JobEnded(SUCCESS)) for node in (0, 1))) == []
    for _ in range(3):
        bench.wait(30)
        bench.send(d.Output())
    assert d.HangUp() not in bench.actions
    assert bench.send(d.FromNode(2, m.JobEnded(SUCCESS))) == [d.HangUp()]
    for node in range(3):
        bench.disconnect(node, 0)
    assert (bench.state.phase, bench.state.outcome) == (d.Phase.OVER, SUCCESS)


def test_hosts_that_fail_alike_are_named_together_with_the_cure_for_their_exit_code():
    bench = Bench()
    bench.send(d.FromNode(0, m.Heartbeat()))
    bench.disconnect(1, 127, "no python")
    bench.disconnect(2, 127, "no python")
    bench.wait(0.3)
    outcome = bench.state.outcome
    assert (outcome.code, outcome.failure.kind, outcome.failure.host) == (1, FailureKind.NODE_UNREACHED, "n1")
    assert describe(outcome).startswith(
        "n[1-2]: muster did not start there: ssh exited with code 127.\n  no python\nEvery"
    )


def test_an_elastic_job_goes_on_while_enough_nodes_are_left_and_node_0_is_among_them():
    bench = Bench((2, 3)).run()
    shown, told = bench.disconnect(2)
    assert told == d.Send(m.Missed(2, "n2"), 0)
    assert shown.message.outcome.failure.host == "n2"
    bench.disconnect(1)
    bench.wait(0.3, talking=[0])
    assert bench.actions[-1].message.outcome.failure.host == "n1"
    assert isinstance(bench.actions[-1].message, m.StopJob)


def test_the_end_does_not_wait_for_a_node_that_only_the_coordinator_has_seen_go():
    bench = Bench((2, 3), spares=1).run()
    loss = Outcome.of(Reason.NODE_LOST, Failure(FailureKind.NODE_LOST, "n1"))
    bench.send(d.FromNode(0, m.Restarting(loss, 0, is_free=True)))
    assert bench.send(*(d.FromNode(node, m.JobEnded(SUCCESS)) for node in (0, 2))) == [d.HangUp()]


def test_a_stuck_reader_makes_nobody_silent():
    bench = Bench().run()
    for _ in range(5):
        bench.wait(20)
        bench.send(d.NotListening())
    assert bench.state.alive == {0, 1, 2}
    bench.wait(40, talking=[0, 1])
    assert bench.state.troubles[2].failure.kind is FailureKind.NODE_SILENT


@pytest.mark.parametrize(("kind", "must_wait"), [(FailureKind.NODE_LOST, False), (FailureKind.NODE_SILENT, True)])
def test_agents_are_started_again_only_when_a_node_0_that_may_be_cut_off_has_killed_its_ranks(kind, must_wait):
    bench = Bench((2, 2), replaces_nodes=True, max_restarts=1).run()
    bench.send(d.Disconnected(0, "Ray lost the actor", None, ""), d.FromNode(1, lost_node_0(kind)))
    delay, survivors, _ = bench.state.relaunch()
    assert not survivors
    assert delay > Timeouts.of(bench.launch).driver + HEARTBEAT if must_wait else delay == 0
    assert describe(bench.state.outcome).startswith("n0: Ray lost the actor.\nTo keep")


def test_without_node_0_the_others_keep_their_places_and_the_history_goes_on():
    bench = Bench((3, 6), spares=3).run()
    history = Outcome(Reason.RANK_FAILED, 1, restarts=2, blamed=["n1"])
    seats = [m.PlannedNode(f"n{node}", [], {}, node) for node in (0, 3, 2)]
    bench.send(d.FromNode(0, m.Restarting(history, 5, True)), d.FromNode(0, m.AttemptStarted(3, "n0:1", seats)))
    bench.disconnect(0)
    bench.send(*(d.FromNode(node, lost_node_0(FailureKind.NODE_LOST)) for node in range(1, 6)))
    delay, nodes, order = bench.state.relaunch()
    assert (delay, [nodes[at] for at in order]) == (0, [4, 3, 2, 5])
    assert (bench.state.attempts, bench.state.outcome.restarts, bench.state.outcome.blamed) == (4, 2, ["n1", "n0"])


def test_a_final_exit_code_is_final_though_a_node_was_lost_too():
    bench = Bench((2, 2), replaces_nodes=True, max_restarts=5, no_restart_on=[42]).run()
    bench.disconnect(1)
    bench.send(d.FromNode(0, m.JobEnded(Outcome.of(Reason.RANK_FAILED, Failure(FailureKind.EXIT, "n0", 0, 42)))))
    assert (bench.state.outcome.code, bench.state.relaunch()) == (42, None)


@pytest.mark.parametrize("nnodes", [(2, 2), (1, 2)])
@pytest.mark.parametrize("replaces_nodes", [False, True])
def test_whoever_knows_most_about_a_silence_gives_up_first(nnodes, replaces_nodes):
    launch = Bench(nnodes, replaces_nodes, max_restarts=1).launch
    timeouts = Timeouts.of(launch)
    assert list(timeouts) == sorted(timeouts)
    assert timeouts.coordinator + HEARTBEAT < timeouts.node or not launch.outlives_nodes


def test_an_event_that_the_table_lacks_is_an_error():
    assert d.TRANSITIONS.keys() == set(d.Phase)
    with pytest.raises(ProtocolError):
        Bench().state.receive(d.Timer.STALL, 0)


EVENTS = {
    "heartbeat": lambda node: d.FromNode(node, m.Heartbeat()),
    "started": lambda node: d.FromNode(0, m.AttemptStarted(0, "n0:1", [])),
    "output": lambda node: d.Output(),
    "succeeded": lambda node: d.FromNode(node, m.JobEnded(SUCCESS)),
    "lost node 0": lambda node: d.FromNode(node, lost_node_0(FailureKind.NODE_LOST)),
    "disconnected": lambda node: d.Disconnected(node, "ssh exited with code 255", 255, ""),
    "stop": lambda node: d.FromUser(STOP),
    "kill": lambda node: d.FromUser(replace(STOP, signal=9)),
    "resume": lambda node: d.FromUser(m.Resume()),
    "not listening": lambda node: d.NotListening(),
}


@settings(max_examples=400)
@given(
    st.sampled_from([(3, 3), (2, 3), (1, 3)]),
    st.lists(st.tuples(st.sampled_from([*EVENTS, "wait"]), st.integers(0, 2)), max_size=30),
)
def test_any_history_ends_when_all_falls_silent_and_with_0_only_on_the_coordinators_word(nnodes, history):
    bench = Bench(nnodes, replaces_nodes=True, max_restarts=1)

    def tick():
        bench.now = bench.state.deadline
        bench.actions += bench.state.tick(bench.now)

    heard_success = False
    for name, node in history:
        if name != "wait":
            heard_success |= name == "succeeded" and node in bench.state.alive
            bench.send(EVENTS[name](node))
        elif bench.state.phase is not d.Phase.OVER:
            tick()
    since = bench.now
    while bench.state.phase is not d.Phase.OVER:
        tick()
        assert bench.now - since < 120
    outcome = bench.state.outcome
    assert bench.actions.count(d.HangUp()) == 1
    assert heard_success if outcome.code == 0 else describe(outcome)
    assert not bench.state.relaunch() or (outcome.code and not bench.state.stop_requested)
