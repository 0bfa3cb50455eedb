"""Turns the signals that a muster process receives into requests."""

import asyncio
import signal
import time
from collections.abc import Callable

from muster.job.spec import JobSpec, Supervision
from muster.protocol import messages as m
from muster.protocol.endings import Outcome, Reason
from muster.words import exit_status, numbered, signal_name

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_ONE_KEYSTROKE = 0.05  # a wrapper such as `timeout` repeats the Ctrl-C that we also had from the terminal


def watched_signals(supervision: Supervision) -> list[int]:
    """All that muster may get on behalf of the ranks."""
    numbers = {*supervision.stop_signals, *PASSED_ON, signal.SIGTERM, supervision.requeue_on or signal.SIGTERM}
    return [int(number) for number in numbers]


def ignored_signals(supervision: Supervision) -> list[int]:
    """Slurm sends its warning to the ranks as well, and they must live to get the signal that stands for it."""
    return [int(supervision.requeue_on)] if supervision.requeue_on and supervision.save_on else []


def unsaved(spec: JobSpec, ended: m.AttemptEnded) -> str | None:
    """A warning, if ranks died of the signal that told them to save. Such a job starts from nothing at each requeue."""
    warning, outcome = spec.supervision.requeue_on, ended.outcome
    if not warning or outcome.reason is not Reason.SIGNALLED or outcome.signal != warning:
        return None
    number = spec.supervision.save_on or warning
    if not (killed := [each.rank for each in ended.usage if exit_status(each.code) == exit_status(-number)]):
        return None
    name = signal_name(number)
    text = f"{name} killed {numbered('rank', killed)} for want of a handler, so nothing was saved"
    if len(killed) < len(ended.usage):
        text += " there"
    if spec.program.kind == "program":
        text += ", unless by a child of the program"
    if number == signal.SIGTERM:
        return f"{text}. Have the script write a checkpoint on {name}."
    return f"{text}. If the script saves on SIGTERM, give --requeue-on {signal_name(warning).removeprefix('SIG')}:TERM."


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
            for_ranks = supervision.save_on if number == supervision.requeue_on else None
            stop(m.StopJob(outcome, for_ranks or number, from_outside=True))
        elif number == signal.SIGINT and time.monotonic() - first_at > _ONE_KEYSTROKE:
            stop(m.StopJob(outcome, int(signal.SIGKILL)))

    for number in PASSED_ON:
        loop.add_signal_handler(number, pass_on, int(number))
    for each in filter(None, [*supervision.stop_signals, supervision.requeue_on]):
        if not (each == signal.SIGHUP and signal.getsignal(each) == signal.SIG_IGN):  # nohup
            loop.add_signal_handler(each, on_stop, int(each))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT, and children inherit that
