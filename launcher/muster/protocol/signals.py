"""Turns the signals that a muster process receives into requests."""

import asyncio
import signal
import time
from collections.abc import Callable

from muster.job.spec import JobSpec
from muster.protocol import messages as m
from muster.words import signal_name

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_ONE_KEYSTROKE = 0.05  # a wrapper such as `timeout` repeats the Ctrl-C that we also had from the terminal


def watch_signals(
    spec: JobSpec, halt: Callable[[m.Halt], None], pass_on: Callable[[int], None], where: str = ""
) -> None:
    loop = asyncio.get_running_loop()
    first_at: float | None = None

    def on_stop(number: int) -> None:
        nonlocal first_at
        text = f"stopped by {signal_name(number)}{where}."
        if first_at is None:
            first_at = time.monotonic()
            halt(m.Halt(number, 128 + number, text, from_outside=True))
        elif number == signal.SIGINT and time.monotonic() - first_at > _ONE_KEYSTROKE:
            halt(m.Halt(int(signal.SIGKILL), 128 + number, text))

    for number in PASSED_ON:
        loop.add_signal_handler(number, pass_on, int(number))
    for stop in filter(None, [*spec.stop_signals, spec.requeue_on]):
        if not (stop == signal.SIGHUP and signal.getsignal(stop) == signal.SIG_IGN):  # nohup
            loop.add_signal_handler(stop, on_stop, int(stop))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT, and children inherit that
