"""Records what imports do through certain modules: exit handlers, warnings, logging, generators, registrations."""

from __future__ import annotations

import sys
from _weakref import ref
from collections.abc import Callable
from functools import partial

from .hooks import caller
from .renewals import LOGGER, RANDOM_DRAW, TEMPORARY_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .recorder import Recorder

_REGISTERED = "_registered_with_atexit"


def _watch_atexit(recorder: Recorder, atexit: Any) -> None:
    plain = atexit.register

    def register(function: Any, /, *arguments: Any, **named: Any) -> Any:
        if not recorder.is_on:
            plain(function, *arguments, **named)
        elif caller(1) == "weakref":  # it registers one handler, along with the first finalizer
            finalize = function.__self__
            recorder.effect(partial(register_once, finalize), partial(setattr, finalize, _REGISTERED, False))
        else:
            recorder.effect(partial(plain, function, *arguments, **named))
        return function

    def register_once(finalize: Any) -> None:
        if not getattr(finalize, _REGISTERED):
            setattr(finalize, _REGISTERED, True)
            plain(finalize._exitfunc)

    recorder.hooks.replace(atexit, "register", register)
    recorder.hooks.tap(atexit, "unregister", lambda function: recorder.effect(lambda: atexit.unregister(function)))


def _watch_warnings(recorder: Recorder, warnings: Any) -> None:
    """Every warning is kept, and the rank's own filters decide on it."""

    def keep(warning: Any) -> None:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != warning.filename:
            frame = frame.f_back
        names = frame.f_globals if frame else {}
        recorder.effect(partial(warn, warning.message, warning.filename, warning.lineno, names))

    def warn(message: Any, file: str, line: int, names: dict[str, Any]) -> None:
        if names.get("__package__") == __package__:  # it points at whoever imports the module
            frame: Any = sys._getframe()
            while frame.f_globals.get("__package__") in (__package__, "importlib") or "<frozen" in str(frame):
                frame = frame.f_back
            file, line, names = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
        registry = names.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, type(message), file, line, names.get("__name__", file), registry)

    recorder.hooks.replace(warnings, "_showwarnmsg_impl", keep)


def _watch_logging(recorder: Recorder, logging: Any) -> None:
    Logger, manager, root, hooks = logging.Logger, logging.Logger.manager, logging.root, recorder.hooks
    plain_get, plain_is_enabled, plain_handle = manager.getLogger, Logger.isEnabledFor, Logger.handle
    existing = dict(manager.loggerDict)
    # Preloaded modules hold these, so each is the one that comes into being when a rank first asks for its name.
    spare: dict[str, Any] = {}
    added: list[Any] = []  # the handlers and filters of preloaded modules

    def get_logger(name: str) -> Any:
        logger = plain_get(name)
        if existing.get(name) is not logger:
            spare[name] = logger
        recorder.effect(partial(plain_get, name))
        return logger

    def make_logger(name: str) -> Any:
        return spare.pop(name) if name in spare and logging._loggerClass is Logger else logging._loggerClass(name)

    def forget_loggers() -> None:
        manager._clear_cache()
        manager.loggerDict, manager.loggerClass = existing, make_logger

    def set_attribute(logger: Any, name: str, value: Any) -> None:
        if name in ("level", "propagate", "disabled", "handlers") and name in vars(logger):
            recorder.effect(partial(assign, logger, name, value), partial(assign, logger, name, vars(logger)[name]))
        vars(logger)[name] = value

    def assign(logger: Any, name: str, value: Any) -> None:
        vars(logger)[name] = value
        if name == "level":
            manager._clear_cache()

    def has_others(logger: Any, attribute: str) -> bool:
        return any(item not in added for item in getattr(logger, attribute))

    def journaled(method: Any, attribute: str) -> Any:
        def call(logger: Any, item: Any) -> None:
            items = getattr(logger, attribute)
            added.append(item)
            # A library may add its own only if there is none.
            recorder.observe(f"{LOGGER} {logger.name}'s {attribute}", partial(has_others, logger, attribute))
            recorder.effect(partial(method, logger, item), partial(items.__setitem__, slice(None), list(items)))
            method(logger, item)

        return call

    def is_enabled(logger: Any, level: int) -> Any:
        """Every record is kept, and the rank's own levels and handlers decide on it."""
        if recorder.is_on and caller(1) == "logging":
            return True
        decider = logger
        while not decider.level and decider.parent:
            decider = decider.parent
        if decider is root:
            recorder.observe("the root logger's level", lambda: root.level)
        return plain_is_enabled(logger, level)

    def emit(logger: Any, record: Any) -> None:
        if logger.isEnabledFor(record.levelno):
            now = vars(logging.makeLogRecord({}))
            vars(record).update({key: now[key] for key in ("created", "msecs", "relativeCreated", "process")})
            plain_handle(logger, record)

    def observe_handlers(*_: Any, **__: Any) -> None:
        recorder.observe("whether the root logger has a handler", lambda: bool(root.handlers))

    def has_handlers(logger: Any, plain: Any = Logger.hasHandlers) -> Any:
        observe_handlers()
        return plain(logger)

    recorder.undo.append(forget_loggers)
    hooks.replace(manager, "getLogger", get_logger)
    hooks.replace(Logger, "__setattr__", set_attribute)
    hooks.replace(Logger, "addHandler", journaled(Logger.addHandler, "handlers"))
    hooks.replace(Logger, "removeHandler", journaled(Logger.removeHandler, "handlers"))
    hooks.replace(Logger, "addFilter", journaled(Logger.addFilter, "filters"))
    hooks.replace(Logger, "isEnabledFor", is_enabled)
    hooks.replace(Logger, "handle", lambda logger, record: recorder.effect(partial(emit, logger, record)))
    hooks.replace(Logger, "hasHandlers", has_handlers)
    hooks.tap(logging, "basicConfig", observe_handlers)


def _watch_random(recorder: Recorder, random: Any) -> None:
    """A generator that a module leaves unseeded is seeded anew in each rank."""
    plain = random.Random.seed
    seeds: dict[Any, object] = {}

    def seed(generator: Any, a: Any = None, version: int = 2) -> None:
        plain(generator, a, version)
        if recorder.is_on:
            seeds[generator] = a
            recorder.effect(lambda: seeds[generator] is None and plain(generator))

    recorder.hooks.replace(random.Random, "seed", seed)
    # The global generator is seeded at every fork. To seed it, or draw from it, is the rank's own business.
    for name in random.__all__:
        if getattr(vars(random)[name], "__self__", None) is random._inst:
            recorder.hooks.tap(random, name, lambda *_, **__: recorder.observe(RANDOM_DRAW, object))


def _watch_tempfile(recorder: Recorder, tempfile: Any) -> None:
    """It works the folder out once, from variables that the script may yet set."""
    plain = tempfile._gettempdir

    def get_folder() -> Any:
        recorder.observe(TEMPORARY_FOLDER, plain)
        return plain()

    recorder.hooks.replace(tempfile, "_gettempdir", get_folder)
    recorder.undo.append(partial(setattr, tempfile, "tempdir", tempfile.tempdir))


def _watch_torch_library(recorder: Recorder, library: Any) -> None:
    def set_attribute(operators: Any, name: str, value: Any) -> None:
        if name == "ns":
            recorder.current.unregister.append(partial(destroy, ref(operators)))
        vars(operators)[name] = value

    def destroy(reference: Any) -> None:
        if (operators := reference()) and hasattr(operators, "_destroy"):
            operators._destroy()

    recorder.hooks.replace(library.Library, "__setattr__", set_attribute)


def _watch_arrow_types(recorder: Recorder, pyarrow: Any) -> None:
    def on_register(kind: Any) -> None:
        recorder.current.unregister.append(partial(pyarrow.unregister_extension_type, kind.extension_name))

    recorder.hooks.tap(pyarrow, "register_extension_type", on_register)


WATCHERS: dict[str, Callable[[Recorder, Any], None]] = {
    "atexit": _watch_atexit,
    "warnings": _watch_warnings,
    "logging": _watch_logging,
    "random": _watch_random,
    "tempfile": _watch_tempfile,
    "torch.library": _watch_torch_library,
    "pyarrow": _watch_arrow_types,
}
