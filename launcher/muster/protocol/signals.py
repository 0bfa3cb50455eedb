"""Turns the signals that a muster process receives into requests."""

import asyncio
import signal
import time
from collections.abc import Callable

from muster.job.spec import Supervision
from muster.protocol import messages as m
from muster.protocol.endings import Outcome, Reason
from muster.words import exit_status

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_ONE_KEYSTROKE = 0.05  # a wrapper such as `timeout` repeats the Ctrl-C that we also had from the terminal


def watched_signals(supervision: Supervision) -> list[int]:
    """All that muster may get on behalf of the ranks."""
    numbers = {*supervision.stop_signals, *PASSED_ON, signal.SIGTERM, supervision.requeue_on or signal.SIGTERM}
    return [int(number) for number in numbers]


def watch_signals(
    supervision: Supervision, stop: Callable[[m.StopJob], None], pass_on: Callable[[int], None], host: str | None = None
) -> None:
    """`host` is ours, where the user sits at another."""
    loop = asyncio.get_running_loop()
    first_at: float | None = None

    def on_stop(number: int) -> None:
        nonlocal first_at
        outcome = Outcome(Reason.SIGNALLED, exit_status(-number), signal=number, host=host)
        if first_at is None:
            first_at = time.monotonic()
            stop(m.StopJob(outcome, number, from_outside=True))
        elif number == signal.SIGINT and time.monotonic() - first_at > _ONE_KEYSTROKE:
            stop(m.StopJob(outcome, int(signal.SIGKILL)))

    for number in PASSED_ON:
        loop.add_signal_handler(number, pass_on, int(number))
    for each in filter(None, [*supervision.stop_signals, supervision.requeue_on]):
        if not (each == signal.SIGHUP and signal.getsignal(each) == signal.SIG_IGN):  # nohup
            loop.add_signal_handler(each, on_stop, int(each))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT, and children inherit that
