"""The source files as a job is to see them: as they were at the command, unless the job itself has written them since.

Three files lie in the agent's memory: a header, which names the other two; the pack; and a journal, which the node's
processes share. That is a row of marshalled records:

    ("written", path)       the job has written this file, so from now on it is live
    ("kept", path, text)    a source that the freeze had not found, as it was when the job first read it
    ("changed", path)       for the agent to tell the user: the job has run the old text of a file that has a new one
    ("unfrozen", path)      likewise: the job has run a source that is newer than the command
"""

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_FILE = 4 << 20  # a larger one is data, whatever its name
_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MUSTER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep

Files = dict[str, tuple[int, int]]  # by name: where in the pack its text begins, and its size


def is_own(path: str) -> bool:
    """Whether this may be the user's own code, and not a library's or muster's."""
    path += os.sep
    return not ("/site-packages/" in path or "/dist-packages/" in path or path.startswith((_LIBRARY, _MUSTER)))


def framed(thing: "Any") -> bytes:
    data = marshal.dumps(thing, 2)  # later versions give other bytes for equal things
    return len(data).to_bytes(4, "big") + data


def read_file(path: str, start: int = 0, size: int | None = None) -> bytes | None:
    """None if it cannot be read."""
    if size is None and not os.path.isfile(path):  # to open a pipe would wake its writer
        return None
    try:
        fd = os.open(path, os.O_RDONLY)
    except (OSError, ValueError):
        return None
    try:
        return os.pread(fd, max(0, os.fstat(fd).st_size - start) if size is None else size, start)
    except OSError:
        return None
    finally:
        os.close(fd)


class View:
    """Holds no file open, since a script may close any. Once the agent is out of reach, all is live."""

    def __init__(self, header: str) -> None:
        self._header_path, self._header = header, b""
        self.reload()

    def reload(self) -> bool:
        """Returns whether the agent has put other code in place since."""
        header = read_file(self._header_path)
        if not header or header == self._header:
            return False
        job = marshal.loads(header[4:])
        size = int.from_bytes(read_file(job["pack"], 0, 4) or b"", "big")
        index = read_file(job["pack"], 4, size) or b""
        self._header, self._read_up_to, self._texts_at = header, 0, 4 + size
        self._pack: str = job["pack"]
        self._journal: str = job["journal"]
        self._run: str = job["run"]
        self._frozen_at: float = job["time"]
        self._leaves_marks: bool = job["leaves_marks"]
        self.arguments: list[str] = job["arguments"]  # files, of which the agent must know whether the job writes them
        self.folders: dict[str, Files]
        self.modules: dict[str, str]  # those that the finder of an editable install maps to a place
        self.folders, links, self.modules = marshal.loads(index)
        self._links = sorted((links | job["links"]).items(), reverse=True)
        self._places: dict[str, str] = {}
        self._facts: dict[tuple[str, str], bytes] = {}  # the journal's records
        return True

    def place(self, folder: str) -> str:
        """The one name by which the pack knows a folder. A link leads where it led at the command."""
        if folder in self._places:
            return self._places[folder]
        try:
            place = typed = os.path.realpath(folder) if os.pardir in folder.split(os.sep) else os.path.abspath(folder)
            if is_own(typed) and (place := self._follow_links(typed)) not in self.folders:
                place = self._follow_links(os.path.realpath(typed))
        except (OSError, ValueError):  # the working folder is gone, or this is no path
            return folder
        if os.path.isabs(folder):
            self._places[folder] = place
        return place

    def locate(self, path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(self.place(folder), name)

    def has(self, path: str) -> bool:
        """Whether it was frozen at the command."""
        folder, name = os.path.split(path)
        return name in self.folders.get(self.place(folder), ())

    def has_folder(self, path: str) -> bool:
        """Likewise. Each import asks this of each frozen folder on its path, so it leaves the disk alone."""
        return self._follow_links(self.locate(path)) in self.folders

    def texts(self, path: str) -> tuple[bytes, bytes | None] | None:
        """The text that the job is to see, and the one on disk. None if the file is live."""
        folder, name = os.path.split(path)
        place = self.place(folder)
        span = self.folders.get(place, {}).get(name)
        if not span and not (name.endswith(".py") and is_own(place)):
            return None
        live = read_file(path)
        frozen = read_file(self._pack, self._texts_at + span[0], span[1]) if span else self._keep(path, live)
        return None if frozen is None or (frozen != live and self.is_written(path)) else (frozen, live)

    def text(self, path: str) -> bytes | None:
        texts = self.texts(path)
        return texts[0] if texts else read_file(path)

    def old_text(self, path: str) -> bytes | None:
        """The frozen text, if the file on disk has another or is gone."""
        texts = self.texts(path)
        return texts[0] if texts and texts[0] != texts[1] else None

    def is_new(self, path: str) -> bool:
        """Whether it has come, or changed, since the command, and not by the job's own hand."""
        try:
            return os.stat(path).st_ctime >= self._frozen_at and not self.is_written(path)
        except OSError:
            return False

    def is_written(self, path: str) -> bool:
        if self._recall("written", self.locate(path)) is not None:
            return True
        return self._leaves_marks and self._run.encode() in (read_file(_mark_of(path)) or b"").split()

    def note_written(self, path: str, now_at: str | None = None) -> None:
        """`now_at` is where the file lies until its folder has been renamed."""
        is_first = self.note("written", path)
        # Other nodes, and the start after a requeue, see the new text through the file system, and so they see this.
        if is_first and self._leaves_marks and self.has(path):
            mark = _mark_of(now_at or path)
            _append(mark, self._run.encode() + b"\n", create=True)

    def note(self, kind: str, path: str, text: bytes = b"") -> bool:
        """Returns whether that is news."""
        path = self.locate(path)
        if self._recall(kind, path) is not None:
            return False
        _append(self._journal, framed((kind, path, text)))
        return True

    def noted(self, kind: str) -> list[str]:
        self._catch_up()
        return [path for each, path in self._facts if each == kind]

    def _follow_links(self, path: str) -> str:
        for _ in self._links:
            link = next((each for each in self._links if f"{path}/".startswith(f"{each[0]}/")), None)
            if not link or path in self.folders:
                break
            path = link[1] + path[len(link[0]) :]
        return path

    def _keep(self, path: str, live: bytes | None) -> bytes | None:
        """A file that has not changed since the command can still be frozen as it was then."""
        kept = self._recall("kept", self.locate(path))
        if kept is not None or live is None or len(live) > MAX_FILE or self.is_written(path):
            return kept
        if not self.is_new(path):
            self.note("kept", path, live)
            return live
        # A new file among the frozen ones is most likely made for the job, and one in a hidden folder is a cache's.
        folder = self.place(os.path.dirname(path))
        if "/." not in folder and not any(f"{folder}/".startswith(f"{each}/") for each in self.folders):
            self.note("unfrozen", path)
        return None

    def _recall(self, kind: str, path: str) -> bytes | None:
        self._catch_up()
        return self._facts.get((kind, path))

    def _catch_up(self) -> None:
        start = self._read_up_to  # another thread may be here too
        data, at = read_file(self._journal, start) or b"", 0
        while (end := at + 4 + int.from_bytes(data[at : at + 4], "big")) <= len(data):
            kind, path, text = marshal.loads(data[at + 4 : end])
            self._facts.setdefault((kind, path), text)
            at = end
        self._read_up_to = start + at


def _mark_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, "__pycache__", f"{name}.muster")


def _append(path: str, data: bytes, create: bool = False) -> None:
    """In one write, so that those of other processes come before it or after."""
    try:
        if create:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | (os.O_CREAT if create else 0), 0o666)
        try:
            os.write(fd, data)
        finally:
            os.close(fd)
    except OSError:
        pass
