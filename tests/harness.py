"""Runs the real `muster` command, here or on the test cluster, and watches what it leaves."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from muster.job.environment import without_frozen_code

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
MUSTER = str(BIN / "muster")
TORCH = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))


def until(condition, what="the condition", timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def need(present, why):
    """Skip for want of something, except in CI, which must run everything."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)


def need_programs(*names):
    missing = [name for name in names if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")]
    need(not missing, f"this needs {', '.join(missing)}: run scripts/test --install-system")


def installed(name):
    """The folder of another release of a program."""
    option = "--install-system" if name == "newer" else "--sites"
    need((folder := ROOT / ".venv/sites" / name).joinpath("ready").exists(), f"run scripts/test {option}")
    return folder


def reports_in(text):
    """The JSON lines, by their "rank" where they have one. Of a rank's variables, those for frozen code are left out."""
    found = [without_frozen_code(json.loads(line)) for line in text.splitlines() if line.startswith("{")]
    return sorted(found, key=lambda report: int(report.get("rank", report.get("RANK", 0))))


class Job:
    """A running command. Its output goes to files, so that nothing waits for a pipe."""

    def __init__(self, command, folder, env, input=None, **popen):
        self._out, self._err = (folder / f".{os.urandom(4).hex()}.{name}" for name in ("out", "err"))
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
            settings = {"cwd": folder, "stdin": stdin, "stdout": out, "stderr": err, "start_new_session": True}
            self.process = subprocess.Popen(command, env=env, **settings | popen)
        if input is not None:
            with contextlib.suppress(BrokenPipeError), self.process.stdin:
                self.process.stdin.write(input)

    @property
    def code(self):
        return self.process.poll()

    @property
    def bytes(self):
        return self._out.read_bytes()

    @property
    def out(self):
        return self.bytes.decode(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    @property
    def lines(self):
        return sorted(self.out.splitlines())

    @property
    def reports(self):
        return reports_in(self.out)

    @property
    def layout(self):
        return [f"{report['host']}:{report['LOCAL_RANK']}" for report in self.reports]

    @property
    def verdict(self):
        """muster's last message."""
        return ("\n" + self.err).rpartition("\nmuster: ")[2].rstrip()

    def wait(self, code=None, timeout=120):
        until(lambda: self.code is not None, self.__repr__, timeout)
        assert code is None or self.code == code, repr(self)
        return self

    def wait_for(self, text, count=1, timeout=90):
        def seen():
            ended = self.code is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, f"no {text!r} from {self!r}"
            return found

        until(seen, lambda: f"{text!r} from {self!r}", timeout)
        return self

    def muster(self):
        """The muster process, which under `cluster on` is not the one that we started."""
        top = psutil.Process(self.process.pid)
        return next(each for each in [top, *top.children(recursive=True)] if MUSTER in each.cmdline()[:2])

    def signal(self, number):
        self.muster().send_signal(number)
        return self

    def __repr__(self):
        return f"{self.process.args} (code {self.code})\n--- stdout\n{self.out[-3000:]}\n--- stderr\n{self.err[-6000:]}"


class Desk:
    """A folder to work in, with its own records and caches."""

    def __init__(self, folder):
        self.folder = folder
        self.jobs = []
        foreign = ("SLURM_", "MUSTER_", "VIRTUAL_ENV", "CONDA_PREFIX")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env = inherited | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(folder / ".cache"),
            "XDG_CONFIG_HOME": str(folder / ".config"),
            "XDG_STATE_HOME": str(folder / ".state"),
            "HF_HUB_OFFLINE": "1",
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        if text.lstrip().startswith("#!"):
            path.chmod(0o755)
        return name

    def spawn(self, *command, env=None, on=None, **popen):
        """Any command; `on=cluster["node1"]` runs it on that host. A value of None in `env` unsets it."""
        merged = {
            name: value
            for name, value in (self.env | (on.env if on else {}) | (env or {})).items()
            if value is not None
        }
        command = [word if isinstance(word, bytes) else str(word) for word in [*(on.prefix if on else []), *command]]
        self.jobs.append(job := Job(command, self.folder, merged, **popen))
        return job

    def start(self, *arguments, **settings):
        return self.spawn(MUSTER, *arguments, **settings)

    def run(self, *arguments, code=0, timeout=120, **settings):
        """`muster ARGUMENTS`, to its end; `code=None` takes any exit code."""
        return self.start(*arguments, **settings).wait(code, timeout)

    def processes(self, mark=""):
        """Those at work in our folder, on any host of the cluster."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cwd().startswith(str(self.folder)) and mark in " ".join(process.cmdline()):
                    found += [process] * (process.pid != os.getpid())
        return found

    def assert_nothing_is_left(self, timeout=20):
        def left():
            with contextlib.suppress(psutil.Error):
                return f"the end of {[each.cmdline() for each in self.processes()]}"

        until(lambda: not self.processes(), left, timeout)

    def close(self):
        try:
            for job in self.jobs:
                if job.code is None:
                    with contextlib.suppress(psutil.Error):
                        for child in psutil.Process(job.process.pid).children():
                            child.kill()
                    job.process.kill()
                    job.process.wait()
            self.assert_nothing_is_left()
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()


class Host:
    def __init__(self, cluster, name):
        self.name, self.env = name, cluster.env
        self.prefix = [ROOT / "scripts/cluster", "on", name]

    def sh(self, line):
        done = subprocess.run(
            [*self.prefix, "sh", "-c", line], env=os.environ | self.env, cwd="/", capture_output=True, text=True
        )
        assert done.returncode == 0, f"{line}: {done.stdout}{done.stderr}"
        return done.stdout

    def holds(self, process):
        return os.readlink(f"/proc/{process.pid}/ns/uts") == self.sh("readlink /proc/self/ns/uts").strip()


class Cluster:
    """Real hosts, node1 to nodeN, made by scripts/cluster."""

    def __init__(self, folder, size, programs=(), **env):
        need(os.geteuid() == 0, "the test cluster needs root")
        need_programs("sshd", "ssh", "ip", "unshare", *programs)
        self.env = {
            "LAB_NAME": f"t{os.urandom(3).hex()}",
            "LAB_DIR": str(folder),
            "LAB_SHARE": f"{folder}:{ROOT}:{BIN}",
            **env,
        }
        self.state = folder / f"{self.env['LAB_NAME']}.cluster"
        self.home = self.state / "home"
        self.do("up", str(size))

    def do(self, *arguments):
        env = os.environ | self.env | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        done = subprocess.run([ROOT / "scripts/cluster", *arguments], env=env, cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def __getitem__(self, name):
        return Host(self, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.do("down")


class Batch:
    """A script of one line, given to sbatch."""

    def __init__(self, desk, login, options, line):
        desk.write("job.sh", f"#!/bin/bash\nexport PATH={desk.env['PATH']}\n{line}\n")
        self.id = (
            desk.spawn("sbatch", "--parsable", "-o", "log", *options.split(), "job.sh", on=login).wait(0).out.strip()
        )
        self.desk, self.login = desk, login

    @property
    def log(self):
        return (path := self.desk.folder / "log").exists() and path.read_text() or ""  # noqa: RUF021

    @property
    def reports(self):
        return reports_in(self.log)

    def wait_for(self, text, count):
        until(lambda: self.log.count(text) >= count, lambda: f"{text!r} in {self.log}")
        return self

    def fact(self, name):
        return re.search(rf"\b{name}=(\S+)", self.login.sh(f"scontrol show job {self.id}"))[1]

    def hurry(self):
        """Cut short the two minutes that a requeued job waits. Within a second, slurmd would refuse its credential."""
        self.login.sh(f"scontrol update job={self.id} StartTime=now+2")

    def wait(self):
        until(lambda: self.fact("JobState") in ("COMPLETED", "FAILED", "CANCELLED"), lambda: self.log)
        return self


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
