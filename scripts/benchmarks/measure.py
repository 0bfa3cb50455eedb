"""Runs commands in turn, and prints their medians side by side."""

import contextlib
import os
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
JOBS = Path(__file__).parent / "jobs"


@dataclass
class Bench:
    runs: int
    folder: Path
    on: str = ""  # a prefix that runs a command on the test cluster
    chart: dict[str, dict[str, float]] = field(default_factory=dict)

    def shell(self, line: str) -> list[str]:
        return [*self.on.split(), "bash", "-c", line]

    def seconds(self, line: str) -> tuple[float, float]:
        """Wall and CPU. A job that prints "seconds N" has timed the part that matters itself."""
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
            code = subprocess.call(self.shell(line), cwd=JOBS, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
            output.seek(0)
            text = output.read()
        if code:
            raise RuntimeError(f"{line} ended with code {code}:\n{text[-1500:]}")
        own = re.search(r"^seconds (\S+)$", text, re.MULTILINE)
        return float(own[1]) if own else wall, sum(after[:2]) - sum(before[:2])

    def race(self, job: str, lines: dict[str, str], cpu: bool = False, runs: int | None = None) -> None:
        """Each ratio is to the first command. They take turns, so that all meet the same machine."""
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in lines}
        for _ in range(runs or self.runs):
            for name, line in lines.items():
                try:
                    times[name].append(self.seconds(line))
                except RuntimeError as error:  # the peers fail now and then; say so, and count the rest
                    print(f"  ({name} failed once: {' '.join(str(error).split())[-200:]})")
        medians = {name: [*map(statistics.median, zip(*pairs, strict=True))] for name, pairs in times.items() if pairs}
        self.chart[job] = {name: wall for name, (wall, _) in medians.items()}
        first = self.chart[job][next(iter(lines))]
        print(job)
        for name, (wall, used) in medians.items():
            walls = [wall for wall, _ in times[name]]
            spread = f"({min(walls):.3f} to {max(walls):.3f})"
            print(
                f"  {name:<34}{wall:8.3f} s {spread:<20}{wall / first:6.2f}x" + f"{used:8.1f} CPU s" * cpu, flush=True
            )

    @contextlib.contextmanager
    def running(self, line: str, ranks: int = 0) -> Iterator[psutil.Popen]:
        """A job, once that many ranks have said "up"."""
        process = psutil.Popen(self.shell(f"exec {line}"), cwd=JOBS, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        try:
            said = b""
            while said.count(b"up") < ranks:
                said += (line_out := process.stdout.readline())
                assert line_out, f"{line} ended early"
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            process.communicate()

    @contextlib.contextmanager
    def cluster(self, size: int, *services: str) -> Iterator[None]:
        """Until the block ends, commands run on node1."""
        script = ROOT / "scripts/cluster"
        os.environ.update(LAB_NAME=f"bench{os.getpid()}", LAB_SHARE=f"{self.folder}:{ROOT}")
        try:
            for arguments in (["up", str(size)], *([service] for service in services)):
                subprocess.run([script, *arguments], check=True, stdout=subprocess.DEVNULL)
            self.on = f"{script} on node1"
            yield
        finally:
            self.on = ""
            subprocess.run([script, "down"], check=True)


def family(process: psutil.Process, measure: Callable[[psutil.Process], float]) -> float:
    return sum(map(measure, [process, *process.children(recursive=True)]))
