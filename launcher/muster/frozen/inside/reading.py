"""Has Python take source text from the view, wherever it would read a file for that."""

import _frozen_importlib_external as external
import _imp
import _io
import _thread
import marshal
import os
import sys

from .finders import FrozenFolder
from .view import View, read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    AfterImport = Callable[[str, Callable[[Any], object]], None]

_BY_TIME, _BY_HASH = b"\0\0\0\0", b"\3\0\0\0"  # how a .pyc is checked against its source (PEP 552)


def hook_readers(view: View, after_import: "AfterImport") -> None:
    _hook_loaders(view)
    after_import("linecache", lambda module: _amend_linecache(view, module))
    after_import("pkgutil", lambda module: _amend_pkgutil(view, module))
    if sys.version_info < (3, 13):
        _hook_tracebacks(view)


def _hook_loaders(view: View) -> None:
    loader: Any = external.SourceFileLoader
    plain_get_code, plain_open_code = loader.get_code, _io.open_code

    def get_code(self: "Any", fullname: str) -> "Any":
        path = self.get_filename(fullname)
        if not (isinstance(path, str) and (texts := view.texts(path))):
            return plain_get_code(self, fullname)
        frozen, live = texts
        if frozen != live:
            view.note("changed", path)
        if type(self).get_data is not loader.get_data:  # a subclass makes something else of the file
            return plain_get_code(self, fullname) if frozen == live else self.source_to_code(self.get_data(path), path)
        if code := _cached_code(path, frozen, is_on_disk=frozen == live):
            return code
        code = self.source_to_code(frozen, path)
        if frozen == live and not sys.dont_write_bytecode:
            self._cache_bytecode(path, external.cache_from_source(path), _hashed_header(frozen) + marshal.dumps(code))
        return code

    def open_code(path: str) -> "Any":
        """Loaders, runpy, pdb and the profilers all read source with this."""
        if not isinstance(path, str) or (text := view.old_text(path)) is None:
            return plain_open_code(path)
        view.note("changed", path)
        return _io.BytesIO(text)

    # Python leaves the frames of that file out of tracebacks and warnings.
    get_code.__code__ = get_code.__code__.replace(co_filename=plain_get_code.__code__.co_filename)
    loader.get_code = get_code
    for name in sys.modules.keys() & {"_io", "io"}:
        vars(sys.modules[name])["open_code"] = open_code


def _hashed_header(text: bytes) -> bytes:
    """Any Python checks such a .pyc against the text itself, so it cannot pass for that of an edit."""
    magic = external.MAGIC_NUMBER
    return magic + _BY_HASH + _imp.source_hash(int.from_bytes(magic, "little"), text)


def _cached_code(path: str, text: bytes, is_on_disk: bool) -> "Any":
    cached = external.cache_from_source(path)
    data = read_file(cached) or b""
    try:
        if data[:16] != _hashed_header(text):
            if not (is_on_disk and data[:8] == external.MAGIC_NUMBER + _BY_TIME):
                return None
            # An edit can keep a file's size and mtime, which are all that Python compares. It cannot keep the ctime.
            source = os.stat(path)
            stamp = b"".join((int(each) & 0xFFFFFFFF).to_bytes(4, "little") for each in (source.st_mtime, len(text)))
            if data[8:16] != stamp or os.stat(cached).st_mtime_ns <= source.st_ctime_ns:
                return None
        code = marshal.loads(memoryview(data)[16:])
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
    except (OSError, EOFError, ValueError, TypeError):
        return None
    return code


def _amend_linecache(view: View, linecache: "Any") -> None:
    """It gives the lines of tracebacks, of warnings, and of `inspect`, from which torch.jit and Triton compile."""
    if not (plain := getattr(linecache, "updatecache", None)):  # the user has a module of that name
        return

    def updatecache(filename: str, module_globals: "Any" = None) -> "Any":
        if not isinstance(filename, str) or (text := view.old_text(filename)) is None:
            return plain(filename, module_globals)
        try:
            source = external.decode_source(text)
        except (SyntaxError, ValueError):
            return []
        lines = _io.StringIO(source if source.endswith("\n") else source + "\n").readlines()
        linecache.cache[filename] = len(text), -1, lines, filename  # no file has that time, so a check comes back here
        return lines

    linecache.updatecache = updatecache


def _amend_pkgutil(view: View, pkgutil: "Any") -> None:
    if not hasattr(pkgutil, "iter_importer_modules"):
        return
    plain = pkgutil.iter_importer_modules.dispatch(external.FileFinder)
    pkgutil.iter_importer_modules.register(
        FrozenFolder, lambda finder, prefix="": finder.list_modules(prefix, plain(finder))
    )


def _hook_tracebacks(view: View) -> None:
    """Until 3.13, Python prints an uncaught exception in C, which reads the files for itself."""
    threads: Any = _thread
    plain, plain_of_thread = sys.__excepthook__, threads._excepthook

    def has_old_lines(error: BaseException | None) -> bool:
        seen, files = set(), set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            frames = getattr(error, "__traceback__", None)
            while frames:
                files.add(frames.tb_frame.f_code.co_filename)
                frames = frames.tb_next
            error = getattr(error, "__cause__", None) or getattr(error, "__context__", None)
        return any(view.old_text(file) is not None for file in files)

    def excepthook(kind: "Any", error: "Any", frames: "Any") -> None:
        if sys.stderr and has_old_lines(error):
            __import__("traceback").print_exception(kind, error, frames)
        else:
            plain(kind, error, frames)

    def of_thread(failed: "Any") -> None:
        if sys.stderr and failed.thread and failed.exc_type is not SystemExit and has_old_lines(failed.exc_value):
            print(f"Exception in thread {failed.thread.name}:", file=sys.stderr, flush=True)
            excepthook(failed.exc_type, failed.exc_value, failed.exc_traceback)
        else:
            plain_of_thread(failed)

    for module, name, old, new in (
        (sys, "excepthook", plain, excepthook),
        (sys, "__excepthook__", plain, excepthook),  # libraries compare the two, to see if somebody has set a hook
        (threads, "_excepthook", plain_of_thread, of_thread),
        (sys.modules.get("threading"), "excepthook", plain_of_thread, of_thread),
    ):
        if getattr(module, name, None) is old:
            setattr(module, name, new)


def run_script_if_changed(view: View) -> None:
    """For `python script.py`, Python reads the file in C. It raises an audit event first, and then we run it."""
    if (text := view.old_text(sys.argv[0])) is None:
        return

    def run(event: str, arguments: "tuple[Any, ...]") -> None:
        if event != "cpython.run_file":
            return
        view.note("changed", path := arguments[0])
        main = vars(sys.modules["__main__"])
        main.update(__file__=path, __cached__=None, __loader__=external.SourceFileLoader("__main__", path))
        try:
            exec(compile(text, path, "exec", dont_inherit=True), main)
        except Exception as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(1)
        sys.exit(0)

    vars(run)["__cantrace__"] = True  # or debuggers and profilers would not see the script
    sys.addaudithook(run)
