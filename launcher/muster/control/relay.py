"""Messages that the coordinator only passes on."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from muster.control.attempt import Attempt
from muster.control.roster import LEADER
from muster.protocol import messages as m

Relayed = m.Signal | m.WantStore | m.WantInput | m.Input | m.Typed | m.AskSamples | m.Samples


def relay(
    sender: int, message: Relayed, attempt: Attempt, members: Collection[int]
) -> list[tuple[Iterable[int], m.Message]]:
    """Who is to be told what."""
    match message:
        case m.Signal(from_outside=True):
            return [(members, message)]
        case m.Signal():
            reached = sum(len(attempt.ranks[agent]) for agent in attempt.hosts)
            return [(attempt.hosts, message), ([sender], m.Signalled(reached))]
        case m.WantStore():
            return [(_only(attempt.agent_of(0)), message)]
        case m.WantInput():
            attempt.stdin_reader = sender
            return [([LEADER], message)]
        case m.Input():
            return [(_only(attempt.stdin_reader), message)]
        case m.Typed(rank):
            return [(_only(attempt.agent_of(rank)), message)]
        case m.AskSamples() if attempt.hosts:
            return [(attempt.hosts, replace(message, asker=sender))]
        case m.AskSamples():
            return [([sender], m.Samples(message, 0, []))]
        case m.Samples(question):
            return [([question.asker], message)]


def _only(agent: int | None) -> list[int]:
    return [] if agent is None else [agent]
