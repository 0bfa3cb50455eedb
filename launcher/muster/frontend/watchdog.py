"""A program that ends the driver's transports if the driver is killed, which it learns by the end of its stdin.

Each line there is the id of a process that has been started, or, with a minus sign, of one that has ended.
"""

import os
import sys

_SIGTERM = 15  # importing `signal` would take as long as all the rest


def main() -> None:
    running: set[int] = set()
    for number in map(int, sys.stdin):
        if number > 0:
            running.add(number)
        else:
            running.discard(-number)
    for pid in running:
        try:  # noqa: SIM105
            os.kill(pid, _SIGTERM)
        except ProcessLookupError:
            pass


if __name__ == "__main__":
    main()
