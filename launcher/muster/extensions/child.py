"""Calls a function in the job's interpreter. See tasks.py for the other side."""

import asyncio
import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import IO, Any

from muster.extensions import tasks
from muster.forkserver import tree
from muster.words import fate


class TaskFailed(Exception):
    """The function raised."""


class TaskDied(TaskFailed):
    """The child ended without an answer."""


class Interpreter:
    """The job's Python. A function for it must stand in a file that needs only the standard library."""

    def __init__(self, python: str, environ: Mapping[str, str], cwd: str, path: str) -> None:
        self.python, self.environ, self.cwd, self.path = python, environ, cwd, path  # path is sys.path[0]

    async def call(
        self, function: Callable[..., Any], *arguments: object, log: IO[bytes] | None = None, **variables: str
    ) -> Any:
        """The function's result. The child and its children end with the call, or with this process."""
        file = None if function.__module__ == tasks.__name__ else sys.modules[function.__module__].__file__
        request = {"file": file, "function": function.__name__, "arguments": arguments, "path": self.path}
        try:
            child = subprocess.Popen(
                [self.python, "-u", tasks.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log or subprocess.DEVNULL,
                bufsize=0,
                cwd=self.cwd,
                env={**self.environ, **variables},
                start_new_session=True,
            )
        except OSError as error:
            raise TaskDied(f"cannot run {self.python}: {error.strerror}") from None
        tree.bystanders.add(child.pid)
        assert child.stdin and child.stdout
        reader = asyncio.StreamReader(limit=1 << 24)
        try:
            pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), child.stdout
            )
            try:
                child.stdin.write(json.dumps(request).encode() + b"\n")
                # What sitecustomize prints comes before the answer.
                while (line := await reader.readline()) and not line.startswith(tasks.ANSWER.encode()):
                    pass
            except BrokenPipeError:
                line = b""
            finally:
                pipe.close()
        finally:
            tree.kill_session(child.pid)
            tree.bystanders.discard(child.pid)
            child.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(2)  # its pipe closes a moment before it has ended
            code = child.returncode
        if not line.endswith(b"\n"):
            how = fate(code) if code and code < 0 else "ended without an answer"
            raise TaskDied(f"{self.python} {how}")
        answer = json.loads(line.removeprefix(tasks.ANSWER.encode()))
        if "error" in answer:
            raise TaskFailed(answer["error"])
        return answer["result"]
