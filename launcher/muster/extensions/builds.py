"""What an agent does about extensions.

Every launch imports this file, so whatever only a job with extensions needs is imported where it is used.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from muster.errors import MusterError
from muster.extensions import cuda, folders, locks
from muster.job.spec import JobSpec
from muster.system.files import listing

if TYPE_CHECKING:
    from muster.extensions.child import Interpreter
    from muster.extensions.prebuild import Prebuilder

WATCH_INTERVAL = 2
_LOADERS = ("torch.utils.cpp_extension", "megatron")  # what loads extensions other than DeepSpeed's


class Builds:
    """Has the job's extensions built before its ranks start, and keeps stale locks out of their way.

    `environ` is the ranks'. `say` tells the user of progress, and `warn` of trouble.
    """

    def __init__(
        self, spec: JobSpec, environ: Mapping[str, str], say: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self._spec, self._environ, self._say, self._warn = spec, dict(environ), say, warn
        self._cuda = cuda.Cuda(spec.program.python, self._environ)
        # From 2.14, torch holds a kernel lock on a file that stays. No such lock is ever stale.
        self._has_batons = "import FileLock" not in self._cuda.torch_source("utils/cpp_extension.py")
        self._prebuilder: Prebuilder | None = None
        self._in_tree: list[str] = []
        self._watch: asyncio.Task[None] | None = None

    def environment(self) -> dict[str, str]:
        """Variables that must be in place before torch is imported."""
        variables = self._cuda.variables() | folders.kernel_caches(self._environ)
        self._environ |= variables
        return variables

    async def prepare(self, imports: frozenset[str]) -> dict[str, str]:
        """Restores or builds the job's extensions. Returns the variables by which ranks find them."""
        spec = self._spec
        if _imported(imports, *_LOADERS):
            self._in_tree = locks.builds_in_tree(cuda.unique([self._script_folder(), spec.program.cwd]))
        if _imported(imports, "mpi4py"):
            await self._check_mpi4py()
        if spec.extensions.enabled and self._may_load_extensions(imports):
            await self._prebuild(imports)
        else:
            self._guard_locks()
        return {"TORCH_EXTENSIONS_DIR": self._prebuilder.root} if self._prebuilder else {}

    async def between_attempts(self) -> None:
        """Keeps what ranks built, and clears the locks that killed ranks left."""
        # Another job's ranks may be waiting for such a lock, and would load a missing file if it just went.
        if self._has_batons and not (self._prebuilder and self._prebuilder.has_company()):
            locks.clear_stale(self._build_folders(), self._say)
        if self._prebuilder:
            await self._prebuilder.publish()

    def building(self) -> bool:
        """Whether a rank of this node is compiling."""
        import psutil

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name() in ("ninja", "cc1plus", "nvcc", "hipcc", "ptxas"):
                    return True
        return any(map(locks.is_live, self._build_folders()))  # or waiting for another job's build

    def _may_load_extensions(self, imports: frozenset[str]) -> bool:
        spec = self._spec
        # Frameworks start DeepSpeed for a script that only says --deepspeed or imports DeepSpeedStrategy.
        mentions = [spec.dialect.name, *spec.program.command[1:], *imports]
        if (
            spec.extensions.ops
            or spec.extensions.declared
            or _imported(imports, *_LOADERS)
            or any("deepspeed" in word.lower() for word in mentions)
            or self._environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        ):
            return True
        if not any(argument.lower().endswith("json") for argument in spec.program.command[1:]):
            return False
        from muster.extensions.ops import configs_in

        return any(configs_in(spec))

    async def _prebuild(self, imports: frozenset[str]) -> None:
        from muster.extensions import ops, tasks
        from muster.extensions.child import TaskFailed
        from muster.extensions.machine import gpu_architectures
        from muster.extensions.prebuild import Prebuilder

        spec, interpreter = self._spec, self._interpreter()
        try:
            facts, gpus = await asyncio.gather(
                interpreter.call(tasks.describe), asyncio.to_thread(gpu_architectures, self._environ)
            )
        except TaskFailed as error:
            raise MusterError(f"cannot look at the job's interpreter: {error}. Check --python.", 1) from None
        on_cpu = self._environ.get("DS_ACCELERATOR", "other" if gpus else "cpu") == "cpu"
        asked, guessed = ops.wanted(spec, imports, facts, on_cpu)
        try:
            try:
                self._prebuilder = (
                    Prebuilder(interpreter, facts, gpus, self._has_batons, self._say, self._warn)
                    if facts["torch"]
                    else None
                )
            finally:
                self._guard_locks()
            if self._prebuilder:
                await self._prebuilder.run(asked, guessed, spec.resources.cpus_per_node)
        except (MusterError, OSError) as error:
            problem = f"cannot build extensions: {error}" if isinstance(error, OSError) else str(error)
            if asked:
                raise MusterError(problem, 1) from None
            self._warn(problem)  # the job asked for nothing, and may get by

    async def _check_mpi4py(self) -> None:
        from muster.extensions import mpi
        from muster.schedulers.mpi import launcher

        with contextlib.suppress(asyncio.TimeoutError):  # the ranks will show where it hangs
            check = mpi.check_mpi4py(self._interpreter(), found[0] if (found := launcher(os.environ)) else None)
            if (finding := await asyncio.wait_for(check, 30)).level != "ok":
                self._warn(str(finding))  # not an error: the import may be optional

    def _guard_locks(self) -> None:
        if not self._has_batons:
            return
        build_folders = self._build_folders()
        locks.clear_stale(build_folders, self._say, self._warn)
        # Polling a shared file system from every node would cost much and cure nothing.
        roots = [self._prebuilder.root] if self._prebuilder else build_folders[:1]
        if not self._watch and not all(map(folders.is_shared, roots)):
            self._watch = asyncio.create_task(self._finish_abandoned_builds())

    async def _finish_abandoned_builds(self) -> None:
        """A builder of another job may be killed while our ranks wait. They load as soon as its lock goes."""
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            for folder in locks.locked(self._build_folders()):
                from muster.extensions.child import TaskDied

                # If our builder is killed too, as it is when this job ends, the lock stays for the next taker.
                with contextlib.suppress(TaskDied), locks.take_over(folder) as taken:
                    if taken:
                        await self._finish(folder)

    async def _finish(self, folder: str) -> None:
        from muster.extensions import tasks
        from muster.extensions.child import TaskDied, TaskFailed

        self._say(f"finishing the build of {os.path.basename(folder)}, whose owner was killed")
        try:
            await self._interpreter().call(tasks.finish, folder)
        except TaskFailed as error:  # a compile error is for the ranks to meet
            if isinstance(error, TaskDied):
                raise

    def _build_folders(self) -> list[str]:
        roots = (
            [self._prebuilder.root] if self._prebuilder else locks.torch_roots(self._environ, self._spec.program.cwd)
        )
        return [*(folder for root in roots for folder in listing(root)), *self._in_tree]

    def _interpreter(self) -> "Interpreter":
        from muster.extensions.child import Interpreter

        return Interpreter(self._spec.program.python, self._environ, self._spec.program.cwd, self._script_folder())

    def _script_folder(self) -> str:
        spec = self._spec
        script = os.path.realpath(os.path.join(spec.program.cwd, spec.program.target))
        return os.path.dirname(script) if spec.program.kind == "script" else spec.program.cwd


def _imported(imports: frozenset[str], *packages: str) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for name in imports for package in packages)
