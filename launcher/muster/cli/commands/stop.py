"""`muster stop`."""

import json
import signal

from muster.cli.parser import Parser
from muster.errors import MusterError
from muster.frontend.control_socket import ask_job
from muster.protocol import messages as m
from muster.protocol.endings import Outcome, Reason
from muster.records import store as records
from muster.words import beneath, exit_status, printable


def main(argv: list[str]) -> int:
    parser = Parser("stop", "Give every rank TERM, and wait until the job has ended.", "muster stop train")
    parser.add_job_argument()
    parser.add_argument("--kill", action="store_true", help="give KILL at once, with no grace")
    parser.add_argument("--json", action="store_true", help="print as JSON")
    given = parser.parse_args(argv)
    record, *others = records.running(given.job)
    if others:
        jobs = beneath(f"{each.id}  {printable(each.job['name'])}, on {each.job['host']}" for each in [record, *others])
        raise MusterError(f"several running jobs could be meant:{jobs}\nGive the id of one.")
    number = int(signal.SIGKILL if given.kill else signal.SIGTERM)
    request = m.StopJob(Outcome(Reason.STOP_COMMAND, exit_status(-number)), number)
    ended = ask_job(record, request, lambda message: isinstance(message, m.JobEnded), timeout=None)[-1]
    assert isinstance(ended, m.JobEnded)
    said = printable(f"job {record.id} ({record.job['name']}) has ended with code {ended.outcome.code}")
    print(json.dumps({"id": record.id, "code": ended.outcome.code}) if given.json else said)
    return 0
