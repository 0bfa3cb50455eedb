"""The frontend's account of a sweep: which run is next, and the table at the end."""

import time
from collections.abc import Sequence

from muster.job import sweep
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.protocol import messages as m
from muster.protocol.endings import Outcome
from muster.words import counted, indent, printable, table


class Sweep:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.count = launch, sweep.count(launch.spec)
        self.results: list[tuple[Outcome, float]] = []  # with their seconds
        self._began = time.monotonic()

    @property
    def current(self) -> Launch | None:
        """None, once all have ended."""
        return self.launch.for_run(len(self.results)) if len(self.results) < self.count else None

    def heading(self) -> str:
        values = sweep.values_of(self.launch.spec, len(self.results))
        return printable(f"run {len(self.results) + 1} of {self.count}: {' '.join(map('='.join, values.items()))}")

    def end_run(self, outcome: Outcome) -> m.NextRun:
        began, self._began = self._began, time.monotonic()
        self.results.append((outcome, self._began - began))
        return m.NextRun(len(self.results), next((each.code for each, _ in self.results if each.code), 0))

    def table(self) -> str:
        results = [
            [self.launch.for_run(index).job_id, result_of(outcome.code, outcome.was_stopped), f"{seconds:.1f}s"]
            for index, (outcome, seconds) in enumerate(self.results)
        ]
        return table_of(self.launch.spec, results)


def result_of(code: int, was_stopped: bool = False) -> str:
    return "stopped" if was_stopped else f"failed with code {code}" if code else "done"


def table_of(spec: JobSpec, results: Sequence[Sequence[str]]) -> str:
    """`results` has the job, the result and perhaps the time of each run that has begun."""
    titles = ["JOB", "RESULT", "TIME"][: len(results[0])]
    rows = [[*(name for name, _ in spec.runs.each), *titles]]
    for index in range(count := sweep.count(spec)):
        result = results[index] if index < len(results) else ["-", "not run", ""][: len(titles)]
        rows.append([*map(printable, sweep.values_of(spec, index).values()), *result])
    done = sum(result[1] == result_of(0) for result in results)
    return f"{done} of {counted(count, 'run')} succeeded:\n{indent(table(rows))}"
