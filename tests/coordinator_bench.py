"""Plays the agents for a coordinator's state machine."""

from muster.control.state import Gone, JobState
from muster.job.launch import Launch, Rendezvous
from muster.job.spec import JobSpec, NodeRange, Program, Supervision
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, Outcome, Reason

TERM = m.StopJob(Outcome(Reason.SIGNALLED, 143, signal=15), 15, from_outside=True)


class Bench:
    """Agent N is on host nN, and has two ranks."""

    def __init__(self, nnodes=(2, 2), way="by hand", spares=0, has_checks=False, **supervision):
        self.nnodes, self.way, self.now, self.heard = NodeRange(*nnodes), way, 0.0, []
        rendezvous = Rendezvous(
            "key", self.nnodes, None if way == "endpoint" else 0, by_hand=way != "driven", spares=spares
        )
        self.has_checks = has_checks
        spec = JobSpec(Program(["t.py"]), supervision=Supervision(**supervision))
        self.job = JobState(Launch(spec, rendezvous=rendezvous), 0, lambda: ("127.0.0.1", 20000))

    def send(self, agent, event):
        return self.note(self.job.receive(agent, event, self.now))

    def wait(self, seconds):
        self.now += seconds
        return self.note(self.job.tick(self.now))

    def note(self, outbox):
        self.heard += outbox
        return outbox

    def join(self, *agents):
        for agent in agents:
            self.send(
                agent, m.Join(str(agent), f"n{agent}", None if self.way == "endpoint" else agent, 2, *self.nnodes)
            )
        return self

    def arrive(self, *agents):
        for agent in agents:
            self.join(agent).send(agent, m.Prepared({}, self.has_checks))
        return self

    def cannot_prepare(self, agent):
        return self.send(agent, m.NotPrepared(Failure(FailureKind.NODE_NOT_READY, f"n{agent}", None, 2, "no script")))

    def fail(self, agent, code=1, kind=FailureKind.EXCEPTION, line=None):
        """Unless `line` is given, each exception is raised at another."""
        traceback = f'File "t.py", line {line or self.job.number + 100}, in step'
        failure = Failure(kind, f"n{agent}", self.job.attempt.ranks[agent][0], code, f"KeyError: {self.now}", traceback)
        return self.send(agent, m.Failed(self.job.number, failure))

    def leave(self, agent, grace=0):
        return self.send(agent, m.Leaving(Failure(FailureKind.NODE_LOST, f"n{agent}"), grace))

    def lose(self, agent):
        self.leave(agent)
        self.send(agent, Gone())

    def empty(self, *agents, **reach):
        for agent in agents or sorted(self.job.attempt.pending):
            self.send(agent, m.Stopped(self.job.number, [], **reach))

    def all(self, kind, to=0):
        return [message for agent, message in self.heard if agent == to and isinstance(message, kind)]

    @property
    def outcome(self):
        (ended,) = self.all(m.JobEnded)
        return ended.outcome

    @property
    def world_sizes(self):
        return [start.assignment.placement.world_size for start in self.all(m.StartRanks)]

    @property
    def layouts(self):
        """For each attempt, the numbers of its hosts in rank order."""
        return ["".join(node.host[1:] for node in started.nodes) for started in self.all(m.AttemptStarted)]
