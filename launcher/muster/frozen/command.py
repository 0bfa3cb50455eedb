"""Freezes the code for a command, and keeps it for the starts to come."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from muster.errors import MusterError, say
from muster.frozen import changes, earlier, pack, store
from muster.frozen.roots import Sources
from muster.frozen.store import Note
from muster.frozen.walk import MAX_BYTES, MAX_FILES
from muster.job.frozen import NOTE, Frozen
from muster.job.launch import Launch
from muster.job.spec import JobSpec
from muster.schedulers import slurm
from muster.system import textfile
from muster.words import size_text

if TYPE_CHECKING:
    from muster.frozen.git import Status

T = TypeVar("T")
_PATIENCE = 3.0  # with git and the store, at the end of a short job


def is_wanted(spec: JobSpec) -> bool:
    """muster's own jobs have none of the user's code, and Ray's workers would not get what their driver has."""
    return spec.record and not (spec.environment.live_code or spec.ray.driver or spec.recorded_as)


class Freeze:
    """The user's source as it is now. Its commit is asked for apart, since git may take long."""

    def __init__(self, spec: JobSpec, environ: Mapping[str, str]) -> None:
        began, run = time.time(), os.urandom(8).hex()
        sources = Sources(spec, environ)
        if sources.walk.is_full:
            say(f"only the nearest {MAX_FILES} source files, or {size_text(MAX_BYTES)}, are frozen. The rest is live.")
        packed = pack.make(sources.walk.folders, sources.walk.links, sources.modules)
        self.frozen = Frozen(
            digest=(digest := pack.digest_of(packed)),
            run=run,
            time=began,
            cwd=os.path.realpath(spec.program.cwd),
            has_script=sources.has_script,
            arguments=changes.named_files(spec.program),
            packages={folder: changes.packages_among(names) for folder, names in sources.libraries.items() if names},
            summary={"digest": digest, "run": run, "time": began, "commit": None, "dirty": None},
            pack=packed,
        )
        self.folders = sources.walk.folders  # the texts, by folder and name
        self._project = sources.project
        self._git: Status | None = None

    def ask_git(self) -> None:
        if self._project:
            from muster.frozen.git import Status

            self._git = Status(self._project, list(self.folders))
            self.frozen.summary.update(self._git.ask())

    def give_up_git(self) -> None:
        if self._git:
            self._git.give_up()


class ForLaunch:
    """The code of `muster run`. What the ranks need not wait for is done in a thread."""

    def __init__(self, launch: Launch, environ: Mapping[str, str]) -> None:
        self.launch, self._environ = launch, dict(environ)
        self._freeze: Freeze | None = None
        self._thread: threading.Thread | None = None
        if not is_wanted(launch.spec):
            return
        if flags := sorted({"-E", "-I", "-S"}.intersection(launch.spec.program.flags)):
            say(f"the code is not frozen, since Python runs no sitecustomize of ours under {flags[0]}")
            return
        found = earlier.find(launch.spec.program, environ)
        frozen = self._recall(found) if found.digest else self._freeze_now()
        self.launch = replace(launch, frozen=frozen)
        if found.stem and not found.note and slurm.requeue_count(environ) and not launch.rendezvous.node_rank:
            say("this job's earlier starts have left no frozen code for this command, so it runs the present code.")
        if launch.rendezvous.node_rank:  # all that counts is node 0's
            return
        is_saved = threading.Event()
        self._thread = threading.Thread(target=self._keep, args=(frozen, found, is_saved), daemon=True)
        self._thread.start()
        atexit.register(self._finish)  # if the job never starts
        if launch.rendezvous.nnodes.max > 1 and not (launch.driven and frozen.fits_a_launch):
            is_saved.wait(_PATIENCE)  # the other nodes will look there first

    def finishing(self, on_finish: Callable[[T], T]) -> Callable[[T], T]:
        """The record's last entry is to have the commit, however short the job."""

        def finish(outcome: T) -> T:
            self._finish()
            return on_finish(outcome)

        return finish

    def _finish(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            thread.join(_PATIENCE)
        if self._freeze:
            self._freeze.give_up_git()

    def _freeze_now(self) -> Frozen:
        self._freeze = Freeze(self.launch.spec, self._environ)
        return self._freeze.frozen

    def _recall(self, found: earlier.Earlier) -> Frozen:
        assert found.digest
        if not (found.note and (packed := earlier.pack_of(found.digest))):
            if (now := self._freeze_now()).digest != found.digest:
                raise MusterError(
                    f"the code that was frozen for this job is not in {store.folder()}, and the files have changed "
                    "since. Submit it again. If the nodes do not share that folder, set XDG_STATE_HOME to one that "
                    "they do, or give --live-code.",
                    code=1,
                )
            if not found.note:
                say(f"{store.folder()} has nothing on this job. Its code is unchanged, but its profile is read anew.")
                return now
            packed, self._freeze = now.pack, None
        frozen = replace(found.note.frozen, pack=packed)
        if not self.launch.rendezvous.node_rank:
            if text := changes.describe(self.launch.spec.program.cwd, frozen.arguments, frozen.packages):
                say(text)
        return frozen

    def _keep(self, frozen: Frozen, found: earlier.Earlier, is_saved: threading.Event) -> None:
        environ, is_new, name = self._environ, False, f"{found.stem}-{frozen.run}"
        arguments = earlier.arguments_of(self.launch.spec.program)
        note = found.note or Note(frozen, list(textfile.seen.items()), slurm.job_id(environ), arguments)
        note.used_by = earlier.this_start(environ)
        try:
            is_new = store.save_pack(frozen)
            is_saved.set()
            if found.stem:
                earlier.forget_older_job(found.stem, arguments, environ)
                store.save_note(name, note)
        except OSError as error:
            is_saved.set()
            if found.stem:  # any other job has all that it needs in memory
                say(_cannot_keep(error, "a requeue will run the code as it is then"))
        with suppress(OSError):
            if self._freeze:
                self._freeze.ask_git()
                if found.stem and frozen.summary["commit"]:
                    store.save_note(name, note)
            if is_new or found.stem:
                _prune()


class ForQueue:
    """The code of `muster submit`. It is in the store before the job is in the queue."""

    def __init__(self, spec: JobSpec, folder: str | None, environ: Mapping[str, str]) -> None:
        """`folder` is the job's working folder, if that is to be another."""
        self.frozen: Frozen | None = None
        self.prefix: list[str] = []  # for the command that the queue runs
        if not is_wanted(spec):
            return
        program = replace(spec.program, cwd=os.path.join(spec.program.cwd, folder)) if folder else spec.program
        freeze = Freeze(replace(spec, program=program), environ)
        freeze.ask_git()
        self._note = Note(freeze.frozen, list(textfile.seen.items()))
        try:
            self._save()  # the note first: it keeps the pack from being pruned
            store.save_pack(freeze.frozen)
        except OSError as error:
            say(_cannot_keep(error, "the job will run the code as it is at its start"))
        else:
            self.frozen = freeze.frozen
            self.prefix = ["env", f"{NOTE}={freeze.frozen.run}:{freeze.frozen.digest}"]

    def submitted(self, jobs: list[str]) -> None:
        """From now on the code is kept for as long as their records say that they are queued or running."""
        if self.frozen:
            self._note.job = jobs[0] if jobs else "none"
            with suppress(OSError):
                self._save()
                _prune()

    def _save(self) -> None:
        store.save_note(f"submit-{self._note.frozen.run}", self._note)


def _prune() -> None:
    from muster.frozen.prune import prune_now_and_then

    prune_now_and_then()


def _cannot_keep(error: OSError, consequence: str) -> str:
    return f"cannot keep the frozen code in {store.folder()}: {error.strerror}. So {consequence}."
