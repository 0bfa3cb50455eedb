"""Values that a module works out for its process as it is imported. A rank works them out again.

Any other module that draws random numbers, or reads a rank's variable, fails its check and is imported afresh.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What an import may depend on, besides single variables.
RANDOM_DRAW, AFFINITY, VARIABLES = "a random draw", "the CPU affinity", "the variables"
TERMINAL, TEMPORARY_FOLDER, LOGGER = "the terminal", "the temporary folder", "the logger"
_ALL = "all that it reads"
RENEWALS: dict[str, Callable[[Any], object]] = {}
_COVERED: dict[str, tuple[str, ...]] = {}


def is_renewed(module: str, read: str) -> bool:
    """Whether all that the module makes of this variable or answer is renewed."""
    return not {read, _ALL}.isdisjoint(_COVERED.get(module, ()))


def _renews(*modules: str, covers: tuple[str, ...] = ()) -> Callable[[Callable[[Any], None]], None]:
    def register(renew: Callable[[Any], None]) -> None:
        RENEWALS.update(dict.fromkeys(modules, renew))
        _COVERED.update(dict.fromkeys(modules, covers))

    return register


@_renews("threading")
def _thread_id(threading: Any) -> None:
    threading.main_thread()._native_id = threading.get_native_id()


@_renews("logging")
def _start_time(logging: Any) -> None:
    logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()


@_renews("multiprocessing.process", "multiprocess.process", covers=(RANDOM_DRAW,))
def _authkey_and_folder(process: Any) -> None:
    process.current_process().authkey = os.urandom(32)
    process.ORIGINAL_DIR = os.getcwd()


@_renews("torch")
def _default_seed(torch: Any) -> None:
    # Every rank would otherwise drop out the same neurons.
    torch.default_generator.seed()


@_renews("numpy.random.mtrand", covers=(RANDOM_DRAW,))
def _numpy_seed(mtrand: Any) -> None:
    mtrand.seed()


@_renews("torch.distributed.nn.functional")
def _default_group(functional: Any) -> None:
    # Imported after init_process_group, this keeps the group alive in default arguments. Scripts lean on that:
    # were a DDP model its last owner, Gloo's destructor could deadlock on the GIL.
    functional._muster_group = functional.group.WORLD


@_renews("torch.distributed._composable.contract", covers=(RANDOM_DRAW,))
def _state_keys(contract: Any) -> None:
    contract.STATE_KEY, contract.REGISTRY_KEY = contract.generate_state_key(), contract.generate_state_key()


@_renews("torch._inductor.config", covers=(AFFINITY,))
def _compile_threads(_: Any) -> None:
    """It only counts the CPUs, and a rank with another count than the server's is exec'ed."""


@_renews("transformers.utils.hub", covers=(RANDOM_DRAW,))
def _session_id(hub: Any) -> None:
    hub.SESSION_ID = hub.uuid4().hex


@_renews("rich.style", covers=(RANDOM_DRAW,))
def _link_ids(style: Any) -> None:
    style._id_generator = style.count(style.getrandbits(24))


@_renews("accelerate.commands.menu.helpers", covers=(TERMINAL, "COLUMNS", "LINES"))
def _terminal_width(helpers: Any) -> None:
    helpers.TERMINAL_WIDTH = helpers.shutil.get_terminal_size().columns


@_renews("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero", covers=(_ALL,))
def _lightning_rank(rank_zero: Any) -> None:
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0


@_renews("torchmetrics.utilities.prints", covers=("LOCAL_RANK",))
def _torchmetrics_rank(prints: Any) -> None:
    prints.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))
