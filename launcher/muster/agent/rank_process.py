"""What an agent holds of one rank."""

from dataclasses import field

from muster.agent.inspection import Inspection
from muster.agent.logs import RankLog
from muster.agent.output import Output
from muster.forkserver import tree
from muster.protocol.endings import Failure
from muster.system.dataclass import dataclass


@dataclass
class RankProcess:
    rank: int
    log: RankLog
    outputs: list[Output]  # stdout and stderr, until the attempt is over
    stack_file: int
    inspection: Inspection = field(default_factory=Inspection)
    gpu: str | None = None  # the entry of the granted devices that goes with its local rank
    result_file: int | None = None
    wrapped: str | None = None  # under --rank-wrapper: a word of the rank's own command
    pid: int | None = None
    code: int | None = None
    failure: Failure | None = None
    has_met: bool = False  # it has called init_process_group
    in_mpi_finalize: bool = False
    in_debugger: bool = False

    def own_pid(self) -> int | None:
        """While it runs: its own, and not its wrapper's."""
        if self.pid is None or self.code is not None:
            return None
        return tree.beneath_wrapper(self.pid, self.wrapped) if self.wrapped else self.pid
