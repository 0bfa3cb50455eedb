"""The duties of a container's first process."""

import os
import signal
from contextlib import suppress

from muster.words import exit_status

_FROM_TERMINAL = 0x80  # SI_KERNEL


def fork_if_first() -> None:
    """As process 1, stay behind to reap orphans, such as those of `kubectl exec`, and go on in a child."""
    if os.getpid() != 1:
        return
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        received = signal.sigwaitinfo(numbers)
        if received.si_signo == signal.SIGCHLD:
            with suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == child:
                        os._exit(exit_status(os.waitstatus_to_exitcode(ended[1])))
        elif received.si_code != _FROM_TERMINAL:  # the child has had that one
            os.kill(child, received.si_signo)
