"""The rank that keeps Ray up on one node. Rank 0 has the head, and runs the program when all have joined."""

import base64
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

from muster.agent.node_setup import prepare_node
from muster.backends.ray import tables
from muster.backends.ray.address import PRIVATE_FOLDER
from muster.backends.ray.connection import connected, require_ray
from muster.errors import MusterError, sayer
from muster.forkserver import tree
from muster.job import variables
from muster.job.spec import JobSpec, Program
from muster.protocol.signals import PASSED_ON
from muster.ray_program import daemons, program
from muster.session.resolve import resolve
from muster.session.run import run_job
from muster.system.address import is_loopback, join_address
from muster.words import counted, fate

_TIMEOUT = 180  # for Ray to start, with all its imports, from a busy shared disk
_POLL = 0.05


class Verdict(SystemExit):
    """An exit that the job's last lines report in these words."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(code)
        self.muster_verdict = text


class ClusterNode:
    """Starts Ray's processes on this node, and watches them."""

    def __init__(self, spec: JobSpec, folder: str) -> None:
        self.spec, self.folder, self.host = spec, folder, socket.gethostname()
        self.head = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self.leads, self.size = os.environ["RANK"] == "0", int(os.environ["WORLD_SIZE"])
        self.deadline = time.monotonic() + (spec.rendezvous.join_timeout or _TIMEOUT)
        self.deaths: list[str] = []
        self.serving = False
        # Ray's workers inherit our environment, and are no ranks of this job.
        of_ranks = variables.late_names(JobSpec(Program([""])))
        for name in list(os.environ):
            if name in of_ranks or name.startswith(("TORCHELASTIC_", "ROLE_")):
                del os.environ[name]
        os.environ["RAY_ADDRESS"] = join_address(*self.head)
        if self.size == 1 and is_loopback(self.head[0]):  # else Ray puts an outward address in its place
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

    def lead(self) -> None:
        cluster = join_address(*self.head)
        launch = resolve(program.alone(self.spec, cluster), os.environ)
        prepare_node(launch)  # a mistyped path need not wait for Ray
        self._start(None)
        with connected(cluster):
            while (joined := len(tables.live_nodes())) < self.size:
                self._wait_a_moment(f"only {joined} of {self.size} nodes joined Ray")
        sayer(self.spec.console.quiet)(f"Ray is up at {cluster}, on {counted(self.size, 'node')}")
        # The outer job is to give the verdict, after Ray's end.
        outcome, verdict, _ = run_job(launch, on_finish=program.prepare(self.spec, cluster), show_verdict=False)
        if outcome.code:
            raise MusterError(verdict, outcome.code)

    def follow(self) -> None:
        """Serve until the head is gone. If that was a failure, rank 0 says so."""
        while not (link := self._dial()):
            self._wait_a_moment(f"{self.host} cannot reach Ray's head at {join_address(*self.head)}")
        self._start(link.getsockname()[0])
        self.serving = True
        while link:
            with link, suppress(OSError):
                while link.recv(4096):  # the head also hangs up on a client that says nothing for long
                    pass
            link = self._dial()

    def on_stop(self, number: int, _: object) -> None:
        if self.deaths or not self.serving:  # else the program may need this node to save its work
            sys.exit(128 + number)

    def _start(self, own_address: str | None) -> None:
        require_ray()
        # In a session of their own, so that a signal for the program does not end them first.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), os.setsid) as starter:
            started = starter.submit(
                daemons.start, self.head, own_address, self.folder, self.spec.resources.cpus_per_node
            )
            if error := started.exception():
                self.deaths.append(f"Ray did not start on {self.host}: {error}")
                sys.exit(1)
        for name, pid in started.result().items():
            threading.Thread(target=self._watch, args=(name, pid), daemon=True).start()

    def _watch(self, name: str, pid: int) -> None:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self.deaths.append(f"Ray's {name} on {self.host} {fate(code)}.")
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _dial(self) -> socket.socket | None:
        try:
            return socket.create_connection(self.head)
        except OSError:
            return None

    def _wait_a_moment(self, trouble: str) -> None:
        if time.monotonic() > self.deadline:
            raise MusterError(f"{trouble} in time. Check the firewall, or raise --join-timeout.", code=1)
        time.sleep(_POLL)


def main() -> None:
    spec = pickle.loads(base64.b64decode(os.environ.pop(program.PROGRAM)))
    # Not TMPDIR: under a scheduler's long one, the paths of Ray's sockets would pass the kernel's limit.
    folder = tempfile.mkdtemp(prefix=PRIVATE_FOLDER, dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    node = ClusterNode(spec, folder)
    tree.adopt_orphans()
    for number in PASSED_ON:
        signal.signal(number, lambda *_: None)
    for number in spec.supervision.stop_signals:
        signal.signal(number, node.on_stop)
    try:
        if node.leads:
            node.lead()
        else:
            node.follow()
    except MusterError as error:
        raise Verdict(error.code, str(error)) from None
    finally:
        for number in spec.supervision.stop_signals:
            signal.signal(number, signal.SIG_IGN)
        death = node.deaths[:1]
        tree.kill_descendants()
        if death:
            raise Verdict(1, f"{death[0]}\nIts logs are kept there, in {folder}/session_latest/logs.")
        shutil.rmtree(folder, ignore_errors=True)
