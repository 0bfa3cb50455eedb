"""`muster stop`."""

import argparse
import json
import signal

from muster.cli.parser import Parser
from muster.errors import MusterError
from muster.frontend.control_socket import ask_job
from muster.protocol import messages as m
from muster.protocol.endings import Outcome, Reason
from muster.records import runs, store
from muster.schedulers import queues
from muster.schedulers.base import Ticket
from muster.words import exit_status, printable


def main(argv: list[str]) -> int:
    parser = Parser(
        "stop", "Give every rank TERM, and wait until the job has ended; or cancel a queued job.", "muster stop train"
    )
    parser.add_job_argument()
    parser.add_argument("--kill", action="store_true", help="give KILL at once, with no grace")
    parser.add_argument("--json", action="store_true", help="print as JSON")
    given = parser.parse_args(argv)
    found = runs.matching(given.job)
    active = [run for run in found if run.is_active] or found[-1:]
    run, ticket = active[-1], active[-1].last.ticket
    if len(active) > 1:
        are_tasks = len({each.label for each in active}) == len(active)
        if not (ticket and are_tasks and given.job == (ticket.array or ticket.job)):
            kind = "running" if all(each.state() == "running" for each in active) else "running or queued"
            raise MusterError(f"several {kind} jobs could be meant:{runs.listing(active)}\nGive the id of one.")
        _cancel(run, ticket._replace(job=given.job), given)  # all at once, so that no task starts in another's place
    elif ticket and (run.state() == "queued" or (run.is_active and not run.starts)):
        _cancel(run, ticket._replace(job=run.task_named(given.job) or ticket.job), given)
    else:
        _stop(run, given)
    return 0


def _cancel(run: runs.Run, ticket: Ticket, given: argparse.Namespace) -> None:
    """Through the scheduler, since no muster of the job runs that we could ask."""
    queues.cancel(ticket, given.kill)
    if run.last.is_submission and run.last.ticket == ticket and not run.tasks:
        run.last.close_submission(code=exit_status(-signal.SIGTERM), halted=True, reason=Reason.STOP_COMMAND.value)
    said = printable(f"{ticket.scheduler} job {ticket.job} ({run.last.job['name']}) is cancelled")
    print(json.dumps({"id": run.id, "code": None, "cancelled": ticket.job}) if given.json else said)


def _stop(run: runs.Run, given: argparse.Namespace) -> None:
    number = int(signal.SIGKILL if given.kill else signal.SIGTERM)
    request = m.StopJob(Outcome(Reason.STOP_COMMAND, exit_status(-number)), number)
    ended = ask_job(run.last, request, lambda message: isinstance(message, m.JobEnded), timeout=None)[-1]
    assert isinstance(ended, m.JobEnded)
    queues.forget_answers()
    if (record := store.open_record(run.last.id)) and record.ticket and record.state() == "queued":
        queues.cancel(record.ticket)  # its requeue was under way already
    said = printable(f"job {run.id} ({run.last.job['name']}) has ended with code {ended.outcome.code}")
    print(json.dumps({"id": run.id, "code": ended.outcome.code}) if given.json else said)
