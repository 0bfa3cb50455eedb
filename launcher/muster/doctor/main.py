"""The doctor's rank: checks this node, and prints its findings as one line of JSON."""

import asyncio
import json
import os
import socket

from muster.doctor import checks
from muster.extensions.child import Interpreter
from muster.system.files import which


async def examine(python: str, names: list[str], timeout: float, mpi_flavour: str | None) -> None:
    if not which(python, os.environ):  # every other check would only repeat that
        names = ["python"]
    interpreter = Interpreter(python, dict(os.environ), os.getcwd(), os.getcwd())
    known = checks.Checks(interpreter, mpi_flavour, timeout).by_name()
    findings = await asyncio.gather(*(checks.run(name, known[name], timeout) for name in names))
    print(json.dumps({"host": socket.gethostname(), "findings": findings}), flush=True)
    os._exit(0)  # Python would wait for the thread of a check that hangs


def main(request: str) -> None:
    asyncio.run(examine(**json.loads(request)))
