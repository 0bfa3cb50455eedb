"""`muster submit`: has a queue run `muster run` later, and follows the job."""

from collections.abc import Mapping
from typing import Protocol

from muster.schedulers.base import Ticket


class Queue(Protocol):
    """Made from a JobSpec and the arguments for `muster run`. Making one submits nothing."""

    name: str
    plan: Mapping[str, object]  # for --dry-run --json
    by_hand: str  # the same submission, as a user would type it

    def submit(self) -> list[str]:
        """Returns the job's id; of a sweep, that of one array, or one for each run."""

    def ticket(self, job: str) -> Ticket:
        """For the record, by which `muster ps` and `muster stop` find the job while it waits."""

    def follow(self, job: str) -> dict[str, int]:
        """Copies the job's output until it ends. Returns its exit code, or that of each task in order, by id."""

    def how_to_stop(self, job: str) -> str: ...
