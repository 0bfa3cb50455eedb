"""`muster signal`."""

import json

from muster.cli import values
from muster.cli.parser import Parser
from muster.errors import MusterError
from muster.frontend.control_socket import ask_job
from muster.protocol import messages as m
from muster.records import store as records
from muster.words import beneath, counted, printable, signal_name


def main(argv: list[str]) -> int:
    parser = Parser("signal", "Send a signal to every rank of a running job, once.", "muster signal USR1 train")
    parser.add_argument("signal", metavar="SIGNAL", type=values.signal_number, help="a name such as USR1")
    parser.add_job_argument()
    parser.add_argument("--json", action="store_true", help="print as JSON")
    given = parser.parse_args(argv)
    record, *others = records.running(given.job)
    if others:
        jobs = beneath(f"{each.id}  {printable(each.job['name'])}, on {each.job['host']}" for each in [record, *others])
        raise MusterError(f"several running jobs could be meant:{jobs}\nGive the id of one.")
    request = m.Signal(given.signal, from_outside=False)
    answer = ask_job(record, request, lambda message: isinstance(message, m.Signalled), timeout=30)[-1]
    assert isinstance(answer, m.Signalled)
    if not answer.ranks:
        raise MusterError(f"job {record.id} has no ranks at the moment, so nothing was sent. Try again.", code=1)
    said = f"sent {signal_name(given.signal)} to {counted(answer.ranks, 'rank')} of job {record.id}"
    print(json.dumps({"id": record.id, "ranks": answer.ranks}) if given.json else said)
    return 0
