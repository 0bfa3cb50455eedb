"""The real torchrun and deepspeed, for comparison. Each run is a fork of one process that has imported both."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import traceback
import types

from muster.job.environment import without_frozen_code

# Says who it is on both streams, and leaves all that it was given in seen/.
PROBE = """
    #!/usr/bin/env python
    import json, os, sys
    rank = os.environ["RANK"]
    os.makedirs("seen", exist_ok=True)
    with open(f"seen/{rank}.json", "w") as file:
        cpus = sorted(os.sched_getaffinity(0))
        json.dump({"argv": sys.argv, "env": dict(os.environ), "cpus": cpus, "host": os.uname()[1]}, file)
    os.write(1, f"said {rank} apple\\nsaid {rank} pear, ripe\\n".encode())
    os.write(2, f"said {rank} plum\\n".encode())
"""
# One line of what a rank knows of its place; with an argument, it then waits for a file of that name.
PLACE = """
    import json, os, sys, time
    print(json.dumps({"host": os.uname()[1], "pid": os.getpid(), **os.environ}))
    while sys.argv[1:] and not os.path.exists(sys.argv[-1]):
        time.sleep(0.02)
"""
ALL_REDUCE = """
    import json, os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    print(json.dumps({"host": os.uname()[1], "total": int(total), **os.environ}))
    dist.destroy_process_group()
"""


_claims = []


def free_port():
    """Above muster's own ports and below the kernel's. An abstract socket keeps other test processes off it."""
    for port in range(29600, 32768):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            claim = stack.enter_context(socket.socket(socket.AF_UNIX))
            claim.bind(f"\0muster-test-port-{port}")
            socket.create_server(("", port)).close()
            _claims.append(stack.pop_all())
            return port
    raise AssertionError("no free port")


def seen(desk):
    """What each rank of PROBE saw, but for the variables of frozen code. It is cleared for the next run."""
    paths = sorted((desk.folder / "seen").glob("*.json"))
    found = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return [rank | {"env": without_frozen_code(rank["env"])} for rank in found]


class Peers:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.server = subprocess.Popen([sys.executable, __file__], cwd="/", text=True, **pipes)
        self.options = self._answer()

    def run(self, peer, argv, folder, env):
        """The exit code, stdout and stderr."""
        print(json.dumps([peer, argv, str(folder), env]), file=self.server.stdin, flush=True)
        code = self._answer()
        return code, (folder / ".peer1").read_text(), (folder / ".peer2").read_text()

    def _answer(self):
        return json.loads(self.server.stdout.readline())

    def close(self):
        self.server.stdin.close()
        self.server.wait()


def _forked(work):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = 1
    try:
        code = work() or 0
    except SystemExit as request:
        code = request.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import argparse
    import time
    from unittest import mock

    from deepspeed.launcher import launch, runner
    from torch.distributed import run

    def start_launch(command, env):
        """The runner's next stage, without importing everything again."""

        def work():
            sys.argv = command[command.index("deepspeed.launcher.launch") :]
            os.environ.clear()
            os.environ.update(env)
            launch.main()

        return types.SimpleNamespace(returncode=_forked(work), wait=lambda: None)

    runner.subprocess = types.SimpleNamespace(**{**vars(subprocess), "Popen": start_launch})
    launch.time = types.SimpleNamespace(**{**vars(time), "sleep": lambda _: time.sleep(0.02)})
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda self, args: self):
        parsers = {"torchrun": run.get_args_parser(), "deepspeed": runner.parse_args([])}
    options = {
        peer: {flag: action.nargs != 0 for flag, action in parser._option_string_actions.items()}
        for peer, parser in parsers.items()
    }
    print(json.dumps(options), file=answers, flush=True)
    for peer, argv, folder, env in map(json.loads, sys.stdin):

        def work(peer=peer, argv=argv, folder=folder, env=env):
            os.chdir(folder)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for fd in (1, 2):
                os.dup2(os.open(f".peer{fd}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), fd)
            os.environ.clear()
            os.environ.update(env)
            sys.modules["tempfile"].tempdir = None
            return (run if peer == "torchrun" else runner).main(argv)

        print(_forked(work), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
