"""The frontend: in a driven job it is the driver's, and otherwise it shares a process with an agent."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from muster.control.restarts import NOBODYS_FAULT
from muster.frontend.console import Console
from muster.frontend.control_socket import ControlSocket
from muster.frontend.keyboard import Keyboard
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.protocol.endings import Outcome, Reason
from muster.protocol.results import RESULT, parse_result
from muster.protocol.signals import unsaved, watch_signals
from muster.records.recorder import Recorder
from muster.schedulers import platforms
from muster.system import debug
from muster.system.secrets import Redactor
from muster.words import exit_status, fold_texts

if TYPE_CHECKING:
    from muster.frontend.sweep import Sweep
    from muster.frontend.watcher import Watcher

_SAME_NOTICE = 0.3  # how long a node's notice waits for the same from the others
_SUSPEND_DELAY = 0.1  # for the request to leave, before we stop


class Frontend:
    """Faces the user: shows output and messages, keeps the record, and turns signals and stdin into requests."""

    is_remote = False

    def __init__(self, launch: Launch, stdout: int, redactor: Redactor) -> None:
        self.launch, self.redactor, self.is_quiet = launch, redactor, launch.spec.console.quiet
        self.loop = asyncio.get_running_loop()
        self.console = Console(stdout, launch.spec.console.label, self._on_reader_gone, self.loop.call_soon_threadsafe)
        self.valve = self.console.valve
        self.agent_delays: dict[int, float] = {}  # by node rank: how long after the command a driver heard from it
        self._results: dict[int, dict[int, bytes]] = {}  # by attempt and rank
        self._notices: list[tuple[str, str]] = []
        self._control_socket: ControlSocket | None = None
        self._recorder: Recorder | None = None
        self._sweep: Sweep | None = None
        self._watcher: Watcher | None = None
        self._is_over = False
        self.had_stop_command = False  # the outcome does not show it if the job was ending already

    @property
    def results(self) -> dict[int, bytes]:
        """What the ranks of muster.launch left in the last attempt."""
        return self._results[max(self._results)] if self._results else {}

    async def open(self, request: Callable[[m.Message], None]) -> None:
        """`request` is `Agent.request` or `Driver.request`."""
        self._request = request
        self._keyboard = Keyboard(self.launch.spec.console.stdin_rank, request, self._say)
        watch_signals(self.launch.spec.supervision, self._stop, lambda number: request(m.Signal(number)))
        self.loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        early_lines = debug.send_to(lambda line: self.post(m.DebugLine(line)))
        if self.launch.spec.runs.each:
            from muster.frontend import sweep

            self._sweep = sweep.Sweep(self.launch)
        if self.launch.spec.runs.watch and not self.launch.rendezvous.node_rank:
            from muster.frontend import watcher

            self._watcher = watcher.Watcher(self.launch, request)
        if self.launch.spec.record:
            self._control_socket = ControlSocket(self._on_control_request)
        self._begin_run()
        if self._control_socket and self._recorder:
            for line in early_lines:
                self._recorder.debug(line)
            await self._control_socket.open()

    def output(self, rank: int, stream: int, data: bytes) -> None:
        if stream == RESULT:
            attempt, result = parse_result(data)
            self._results.setdefault(attempt, {})[rank] = result
            self._results.pop(attempt - 1, None)
            return
        self.console.output(rank, stream, data)
        if self._recorder:
            self._recorder.output(rank, stream, data)

    def post(self, message: m.Message) -> None:
        if isinstance(message, m.Restarting) and not message.outcome.node:
            self._keyboard.forget_debuggers()
        if isinstance(message, m.Restarting) and self._recorder:
            self._recorder.restarting(message.outcome, self.verdict(message.outcome))
        if isinstance(message, m.AttemptEnded) and (warning := unsaved(self.launch.spec, message)):
            self._say(warning)
        if isinstance(message, (m.AttemptStarted, m.RunEnded)) and self._watcher:
            self._watcher.is_idle = isinstance(message, m.RunEnded)
        match message:
            case m.Notice() if self.is_quiet and not message.is_warning:
                pass
            case m.Notice(text, host) if host and self.launch.rendezvous.nnodes.max > 1:
                self._notices.append((host, text))
                self.loop.call_later(_SAME_NOTICE, self._say_notices)
            case m.Notice(text):
                self._say(text)
            case m.Restarting(outcome) if not (self.is_quiet and outcome.reason in NOBODYS_FAULT):
                from muster.frontend.verdict import describe_restart

                self._say(describe_restart(message))
            case m.Silent():
                from muster.frontend.verdict import describe_silence

                self._say(describe_silence(message))
            case m.AttemptStarted() if self._recorder:
                self._recorder.attempt_started(message, self.agent_delays)
            case m.AttemptEnded() if self._recorder:
                self._recorder.attempt_ended(message, self.verdict(message.outcome))
            case m.Step(number) if self._recorder:
                self._recorder.step(number)
            case m.Stacks() | m.Samples() | m.Signalled() if self._control_socket:
                self._control_socket.tell(message)
            case m.Secrets(secrets):
                self.redactor.add(secrets)
            case m.DebugLine(text):
                self.console.say(text := self.redactor.text(text))
                if self._recorder:
                    self._recorder.debug(text)
            case m.RunEnded(outcome):
                self._end_run(outcome)
            case m.WantInput():
                self._keyboard.want_input()
            case m.Prompt():
                self._keyboard.prompt(message)

    def verdict(self, outcome: Outcome) -> str:
        if outcome.reason is Reason.SUCCEEDED and not (outcome.other_nodes or outcome.notes or outcome.blamed):
            return ""  # which spares the import
        from muster.frontend.verdict import describe

        return describe(outcome, name_hosts=self.launch.rendezvous.nnodes.max > 1 or bool(self.launch.driven))

    async def close(self, outcome: Outcome, show_verdict: bool) -> None:
        """The cause comes last, after all that the ranks wrote."""
        debug.log("the job has ended", outcome)
        debug.send_to(lambda line: None)
        self._is_over = True
        if self._watcher:
            await self._watcher.close()
        verdict = self.verdict(outcome)
        if self._recorder:
            self._recorder.finish(outcome, verdict)
        if self._sweep:
            if self._sweep.current:
                self._sweep.end_run(outcome)
            verdict = "\n".join(filter(None, [verdict, self._sweep.table()]))
        if outcome.failure and self.launch.spec.record:
            platforms.report_failure(self.redactor.text(verdict))
        if self._control_socket:
            self._control_socket.tell(m.JobEnded(Outcome(outcome.reason, outcome.code)))
        self._say_notices()
        await self.console.drain()
        if verdict and show_verdict:
            self.console.say(verdict)
            await self.console.drain()

    def _begin_run(self) -> None:
        """Each run of a sweep has a record of its own."""
        run = self._sweep.current if self._sweep else self.launch
        socket = self._control_socket
        self._recorder = Recorder(run, socket.contact, self.redactor) if run and socket else None
        if run and self._sweep and not self.is_quiet:
            self._say_for_all(self._sweep.heading())

    def _end_run(self, outcome: Outcome) -> None:
        self._keyboard.forget_debuggers()
        verdict = self.verdict(outcome)
        if self._sweep:
            if verdict:
                self._say_for_all(verdict)
            if self._recorder:
                self._recorder.finish(outcome, verdict)
            next_run = self._sweep.end_run(outcome)
            self._begin_run()
            self._request(next_run)
        elif outcome.reason is not Reason.SOURCE_SAVED:
            if verdict:
                self._say_for_all(verdict)
            if not self.is_quiet:
                ending = f"failed with code {outcome.code}" if outcome.code else "done"
                self._say_for_all(f"{ending}; waiting for the next save. Ctrl-C ends this.")

    def _say_for_all(self, text: str) -> None:
        """srun and mpirun show what all nodes' frontends say in one place, and once is enough."""
        if self.launch.rendezvous.by_hand or not self.launch.rendezvous.node_rank:
            self._say(text)

    def _say(self, text: str) -> None:
        self._say_notices()
        self.console.say(text)

    def _say_notices(self) -> None:
        if self._notices:
            self.console.say(fold_texts(self._notices))
            self._notices.clear()

    def _stop(self, request: m.StopJob) -> None:
        self._request(request)
        # A reader that takes nothing must not keep us from ending when told to.
        at_once = self._is_over or request.signal == signal.SIGKILL
        self.loop.call_later(0.5 if at_once else self.launch.spec.supervision.grace + 2, self._abandon_output)
        if request.signal == signal.SIGINT:
            self.loop.call_later(1, self._mention_second_interrupt)

    def _abandon_output(self) -> None:
        self.console.abandon()
        self.loop.call_later(1, self._abandon_output)

    def _mention_second_interrupt(self) -> None:
        if not self._is_over:
            self.console.say("waiting for the ranks to end; Ctrl-C again kills them")

    def _on_control_request(self, message: m.Message) -> None:
        if isinstance(message, m.StopJob):
            self.had_stop_command = True
            self._stop(message)
        else:
            self._request(message)

    def _on_reader_gone(self) -> None:
        self._request(m.StopJob(Outcome(Reason.OUTPUT_CLOSED, exit_status(-signal.SIGPIPE)), int(signal.SIGTERM)))

    def _suspend(self) -> None:
        """Ctrl-Z. The ranks are in sessions of their own, where the terminal cannot reach them."""

        def sleep() -> None:
            os.kill(os.getpid(), signal.SIGSTOP)
            self._request(m.Resume())

        self._request(m.Suspend())
        self.loop.call_later(_SUSPEND_DELAY, sleep)
