"""A node's copy of the frozen code. It lies in the agent's memory, so no disk can lose it, and no kill can leave it."""

import asyncio
import binascii
import math
import os
import socket
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from muster.errors import MusterError
from muster.forkserver.scratch import memory_file
from muster.frozen import changes, pack, store
from muster.frozen.command import Freeze
from muster.frozen.inside.view import View, framed, read_file
from muster.job.frozen import CODE, SITE, Frozen
from muster.job.launch import Launch
from muster.protocol import messages as m
from muster.schedulers import slurm
from muster.system.pipes import path_of, write_all
from muster.system.waiting import in_thread

_PIECE = 512 << 10
_REPORT_EVERY = 1.0
_REPORTS = {
    "changed": "changed since the command: {}. The job runs the frozen code; --live-code would run the new.",
    "unfrozen": "changed since the command, and not frozen: {}",
}


class NodeCode:
    """Under --live-code it holds nothing, and changes nothing."""

    def __init__(self, launch: Launch, post: Callable[[m.Message], None]) -> None:
        self.launch, self.post, self.frozen = launch, post, launch.frozen
        self._view: View | None = None
        self._header: int | None = None
        self._files: list[int] = []  # the pack and the journal, after those that they have replaced
        self._answers: asyncio.Queue[m.Code | m.CodePiece] = asyncio.Queue()
        self._reported: set[tuple[str, str]] = set()
        self._baseline: asyncio.Future[tuple[dict[str, int], dict[str, list[str]]]] | None = None

    async def fetch(self, can_ask_driver: bool) -> None:
        """From the Launch, or the store, or the driver. A node that the driver cannot reach must wait for `agree`."""
        if not (frozen := self.launch.frozen):
            return
        frozen.pack = frozen.pack or await in_thread(store.load_pack, frozen.digest)
        if not frozen.pack and can_ask_driver:
            await self._ask_for_pack(frozen, self.post)
        self.use(frozen if frozen.pack else replace(frozen, digest="", time=math.inf, pack=pack.make({}, {}, {})))
        self._report_now_and_then()

    def hear(self, answer: m.Code | m.CodePiece) -> None:
        self._answers.put_nowait(answer)

    def use(self, frozen: Frozen, anew: bool = False) -> bool:
        """The ranks of the next attempt run this. Returns whether files have come or gone.

        Then the fork server must start again. If only their texts differ, it finds out by itself whether it must.
        `anew` forgets what earlier attempts have read and written, even if the pack is the same.
        """
        before, self.frozen = self.frozen, replace(frozen)
        if is_other := anew or not (self._files and before and before.digest == frozen.digest):
            while len(self._files) > 2:
                os.close(self._files.pop(0))
            self._files += [_in_memory("frozen-pack", frozen.pack), _in_memory("frozen-journal", b"")]
        cwd = self.launch.spec.program.cwd
        header = {
            "pack": path_of(self._files[-2]),
            "journal": path_of(self._files[-1]),
            "run": frozen.run,
            "time": frozen.time,
            "leaves_marks": self.launch.rendezvous.nnodes.max > 1 or bool(slurm.job_id(os.environ)),
            "arguments": list(frozen.arguments),
            "links": _link(os.path.realpath(cwd), frozen.cwd),
        }
        new = _in_memory("frozen-code", framed(header))
        if self._header is None:
            self._header = new
        else:  # the name stays, and no reader meets half a header
            os.dup2(new, self._header, inheritable=False)
            os.close(new)
        if read_file(path := path_of(self._header)):
            self._view = View(path)
        else:
            self.post(m.Notice("the code is not frozen, since /proc does not show muster", socket.gethostname(), True))
        if not (before and is_other and len(self._files) > 2):
            return False
        return dict(pack.files_in(before.pack)).keys() != dict(pack.files_in(frozen.pack)).keys()

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        if self._header is None or not self._view:
            return {}
        path = os.pathsep.join(filter(None, [SITE, environ.get("PYTHONPATH")]))
        return {CODE: path_of(self._header), "PYTHONPATH": path}

    def read(self, path: str) -> bytes | None:
        """A source file, as the ranks would get it."""
        return self._view.text(path) if self._view else read_file(path)

    async def agree(self, send: Callable[[m.Message], None]) -> bool:
        """Take node 0's code, or raise MusterError if we can do neither that nor run the same. Returns as `use`."""
        if not (ours := self.launch.frozen) or (self.launch.driven and ours.pack):
            return False
        if self.launch.driven:
            await self._ask_for_pack(ours, send)
            return self.use(ours)
        send(m.Code(ours.digest))
        if not (isinstance(theirs := await self._answers.get(), m.Code) and theirs.digest):  # it has --live-code
            return False
        agreed = replace(ours, run=theirs.run)
        if theirs.digest == ours.digest:
            agreed = replace(agreed, time=theirs.time)
        elif theirs.cwd == ours.cwd and (packed := await in_thread(store.load_pack, theirs.digest)):
            agreed = replace(agreed, time=theirs.time, digest=theirs.digest, pack=packed)
        else:
            # No code goes to a joined node, whose key may be guessed. A file that only one has is no second version.
            sums = pack.checksums(ours.pack, ours.cwd)
            if differing := [path for path, each in sums.items() if theirs.checksums.get(path, each) != each]:
                raise MusterError(
                    f"this node has other code than the job was started with: {changes.some_of(differing)}. "
                    "Copy node 0's files here as they were then, or give --live-code on every node."
                )
        return self.use(agreed)

    async def learn_of_save(self, send: Callable[[m.Message], None]) -> None:
        """Under --watch, in a driven job: get the code that the driver or the coordinator has now."""
        while ours := self.launch.frozen:
            send(m.Code(ours.digest))
            theirs = await self._answers.get()
            assert isinstance(theirs, m.Code)
            newer = replace(ours, digest=theirs.digest, run=theirs.run, time=theirs.time)
            with suppress(MusterError):  # it has been saved again meanwhile
                if theirs.digest != ours.digest:
                    await self._ask_for_pack(newer, send)
                return ours.become(newer)

    async def use_saved(self, send: Callable[[m.Message], None], is_host: bool) -> bool:
        """Under --watch, as a run begins. Node 0 has the code already. Returns as `use`."""
        if not (ours := self.launch.frozen):
            return False
        if self.launch.driven and not is_host:
            await self.learn_of_save(send)
        elif not is_host:
            ours.become((await in_thread(Freeze, self.launch.spec, os.environ)).frozen)
            return self.use(ours, anew=True) | await self.agree(send)
        return self.use(ours, anew=True)

    def has_written(self, path: str) -> bool:
        return bool(self._view and self._view.is_written(path))

    async def begin_attempt(self) -> None:
        """On one node: says what has changed since the attempt before."""
        if not (self.frozen and self._view):
            return
        cwd, arguments = self.launch.spec.program.cwd, self.frozen.arguments
        if self._baseline:
            written = {word for word in arguments if self._view.is_written(os.path.join(cwd, word))}
            if text := await in_thread(changes.describe, cwd, *await self._baseline, written):
                self.post(m.Notice(text, is_warning=True))
            else:
                return
        self._baseline = in_thread(changes.look_again, cwd, arguments, self.frozen.packages)

    def report(self) -> None:
        """Tell the user what the job's processes have put into the journal."""
        for kind, text in _REPORTS.items():
            noted = self._view.noted(kind) if self._view else []
            if self.frozen and (paths := sorted(path for path in noted if (kind, path) not in self._reported)):
                self._reported.update((kind, path) for path in paths)
                names = changes.some_of([path.removeprefix(f"{self.frozen.cwd}/") for path in paths])
                self.post(m.Notice(text.format(names), socket.gethostname(), is_warning=True))

    async def _ask_for_pack(self, frozen: Frozen, send: Callable[[m.Message], None]) -> None:
        """One piece at a time, so that whoever serves a thousand nodes holds little for each."""
        pieces: list[bytes] = []
        while True:
            send(m.WantCode(len(pieces)))
            piece = await self._answers.get()
            assert isinstance(piece, m.CodePiece)
            pieces.append(zlib.decompress(binascii.a2b_base64(piece.data)))
            if len(pieces[-1]) < _PIECE:
                break
        if pack.digest_of(packed := b"".join(pieces)) != frozen.digest:
            raise MusterError("the frozen code was damaged on its way here. Run the job again.", code=1)
        frozen.pack = packed

    def _report_now_and_then(self) -> None:
        self.report()
        asyncio.get_running_loop().call_later(_REPORT_EVERY, self._report_now_and_then)


def answer(launch: Launch, asked: m.Code | m.WantCode) -> m.Code | m.CodePiece:
    """The driver's or the coordinator's, to an agent."""
    frozen = launch.frozen
    if isinstance(asked, m.WantCode):
        return _piece(frozen.pack if frozen and launch.driven else b"", asked.piece)
    if not frozen:
        return m.Code("")
    sums = {} if asked.digest == frozen.digest or launch.driven else _checksums(frozen.pack, frozen.cwd)
    return m.Code(frozen.digest, frozen.run, frozen.time, frozen.cwd, sums)


_checksums = lru_cache(maxsize=1)(pack.checksums)


@lru_cache(maxsize=256)
def _piece(packed: bytes, number: int) -> m.CodePiece:
    data = zlib.compress(packed[number * _PIECE : (number + 1) * _PIECE], 1)
    return m.CodePiece(binascii.b2a_base64(data, newline=False).decode())


def _in_memory(name: str, data: bytes) -> int:
    write_all(fd := memory_file(name), data)
    return fd


def _link(here: str, there: str) -> dict[str, str]:
    """The project may lie elsewhere on this node than where it was frozen: behind a link, or as Ray's copy."""
    while os.path.basename(here) == os.path.basename(there) and min(here.count("/"), there.count("/")) > 1:
        here, there = os.path.dirname(here), os.path.dirname(there)
    return {} if here == there else {here: there}
