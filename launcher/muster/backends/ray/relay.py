"""The actor that runs an agent and relays its stdin and stdout.

It travels by value, and so must not import muster: a node that lacks it is then reported as over ssh.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

# Ray sets these in its workers, for itself.
_RAYS_OWN = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT")
_OF_THE_WORKER = ("RAY_JOB_ID", "RAY_RAYLET_PID", "MUSTER_SUBMITTED")
_READ = 90_000  # a larger result would go through the object store


class Relay:
    """One for each node. Ray calls `read` and `write` from two threads."""

    def start(self, command: list[str], python: str | None, paths: dict[str, str]) -> str:
        """Returns the host's name. Our own interpreter takes the place of `python` in the command."""
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.agent = subprocess.Popen(
            [sys.executable if word == python else word for word in command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=_environment(paths),
            start_new_session=True,
        )
        return socket.gethostname()

    def write(self, data: bytes) -> None:
        """b"" hangs up. So does our death, and the agent then kills its ranks."""
        assert self.agent.stdin
        if not data:
            self.agent.stdin.close()
        with suppress(BrokenPipeError):
            while data:
                data = data[self.agent.stdin.write(data) :]

    def read(self) -> bytes | tuple[int, bytes]:
        """The agent's stdout; at the end, its exit code and the end of its stderr."""
        assert self.agent.stdout
        if data := self.agent.stdout.read(_READ):
            return data
        code = self.agent.wait()
        self.errors.seek(0)
        return code, self.errors.read()[-_READ:]


def _environment(paths: dict[str, str]) -> dict[str, str]:
    import ray
    from ray._private.accelerators import get_accelerator_manager_for_resource

    environ = {name: value for name, value in os.environ.items() if name not in _RAYS_OWN + _OF_THE_WORKER}
    with open("/proc/self/environ", "rb") as file:  # as the node and the runtime environment had it
        at_start = [entry.partition("=") for entry in os.fsdecode(file.read()).split("\0")]
    environ |= {name: value for name, _, value in at_start if name in _RAYS_OWN}
    for name, value in paths.items():
        environ[name] = ":".join(dict.fromkeys(filter(None, f"{value}:{environ.get(name, '')}".split(":"))))
    # Ray leaves every GPU in sight where it granted none, or where a job has told it to.
    variable = get_accelerator_manager_for_resource("GPU").get_visible_accelerator_ids_env_var()
    environ[variable] = ",".join(ray.get_runtime_context().get_accelerator_ids()["GPU"])
    return environ
