"""What a job knows of its frozen code. The package `frozen` makes it, and puts it to use."""

import os
from dataclasses import field
from typing import Any

from muster.system.dataclass import dataclass

# Names the note of `muster submit` to the `muster run` that the queue starts.
NOTE = "MUSTER_FROZEN"
# For each Python process of a job: a variable that says where its node has the code, and a folder for PYTHONPATH.
CODE = "MUSTER_CODE"
SITE_IN_MUSTER = "/frozen/inside/site"
SITE = os.path.dirname(os.path.dirname(__file__)) + SITE_IN_MUSTER

# A larger pack is left out of a Launch, which may have to fit into the environment, and goes to every node.
_MAX_CARRIED = 128 << 10


@dataclass
class Frozen:
    """The user's source as it was at one command."""

    digest: str  # of the pack, and its name in the store
    run: str  # tells this command from others that froze the same code
    time: float
    cwd: str  # with no links in it
    has_script: bool
    arguments: dict[str, int]  # the small files that the command names, with their checksums
    packages: dict[str, list[str]]  # what is installed in each folder of libraries
    # For the record: `digest`, `run`, `time`, and once git has answered, `commit` and `dirty`.
    summary: dict[str, Any] = field(default_factory=dict)
    pack: bytes = b""  # empty where it has yet to be fetched

    @property
    def fits_a_launch(self) -> bool:
        return len(self.pack) <= _MAX_CARRIED

    def become(self, newer: "Frozen") -> None:
        """Under --watch. All who hold the Launch then have the code as it was last saved."""
        vars(self).update(vars(newer))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pack": self.pack if self.fits_a_launch else b""}
