"""Finds modules where they were at the command. One that has come since is found only if there is no other."""

import _frozen_importlib as bootstrap
import _frozen_importlib_external as external
import os
import sys

from .view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from typing import Any


class FrozenFolder(external.FileFinder):
    """The finder of one folder that was frozen."""

    def __init__(self, view: View, path: str) -> None:
        super().__init__(path, *external._get_supported_file_loaders())  # type: ignore[attr-defined]
        self._view = view

    def find_spec(self, fullname: str, target: "Any" = None) -> "ModuleSpec | None":
        live, frozen = self.find_live(fullname), self._find_frozen(fullname)
        if not (live and live.origin):
            return frozen or live
        if not live.origin.endswith(".py") or (frozen and frozen.origin == live.origin):  # what is compiled is live
            return live
        if frozen and frozen.origin:
            return live if self._view.is_written(live.origin) else frozen
        return frozen if self._view.is_new(live.origin) else live

    def find_live(self, fullname: str) -> "ModuleSpec | None":
        return super().find_spec(fullname)

    def frozen_names(self) -> set[str]:
        place = self._view.place(self.path)
        names = {name[:-3] for name in self._view.folders.get(place, ()) if name.endswith(".py")}
        return names | {os.path.basename(each) for each in self._view.folders if os.path.dirname(each) == place}

    def list_modules(self, prefix: str, live: "Iterator[tuple[str, bool]]") -> "Iterator[tuple[str, bool]]":
        """For pkgutil, which has found the `live` ones."""
        on_disk = {name for name, _ in live}
        for name in sorted((on_disk | self.frozen_names()) - {"__init__"}):
            spec = None if "." in name else self.find_spec(name)
            if spec and spec.origin:
                yield prefix + name, spec.submodule_search_locations is not None
            elif name in on_disk and (spec := self.find_live(name)) and spec.origin:
                self._view.note("changed", spec.origin)

    def _find_frozen(self, fullname: str) -> "ModuleSpec | None":
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        if "\0" in stem:
            return None
        is_folder = self._view.has_folder(stem)
        if is_folder and self._view.has(path := os.path.join(stem, "__init__.py")):
            return _spec(fullname, path, [stem])
        if self._view.has(path := f"{stem}.py"):
            return _spec(fullname, path, None)
        if not is_folder:
            return None
        namespace = bootstrap.ModuleSpec(fullname, None)
        namespace.submodule_search_locations = [stem]
        return namespace


def _spec(name: str, path: str, folders: list[str] | None) -> "ModuleSpec | None":
    loader = external.SourceFileLoader(name, path)
    return external.spec_from_file_location(name, path, loader=loader, submodule_search_locations=folders)


class LastResort:
    """Comes last among the finders."""

    def __init__(self, view: View) -> None:
        self._view = view

    def path_hook(self, path: str) -> FrozenFolder:
        if self._view.place(path) not in self._view.folders:
            raise ImportError("not a frozen folder", path=path)
        return FrozenFolder(self._view, path)

    def frozen_names(self, folder: str, on_disk: dict[str, bool]) -> dict[str, bool]:
        """For warm start: the names that a frozen folder offers, and whether each goes ahead of later folders."""
        if self._view.place(folder) not in self._view.folders:
            return {}
        finder = FrozenFolder(self._view, folder)
        modules = {name for name, is_module in on_disk.items() if is_module and not name.endswith("-info")}
        names = finder.frozen_names() | modules
        return {name: bool((spec := finder.find_spec(name)) and spec.origin) for name in names if "." not in name}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # The finder of an editable install looks at the disk, where the package may be no more.
        if place := self._view.modules.get(name):
            if self._view.has(file := os.path.join(place, "__init__.py")):
                return _spec(name, file, [place])
            if self._view.has(file := f"{place}.py"):
                return _spec(name, file, None)
        for entry in sys.path if path is None else path:
            finder = sys.path_importer_cache.get(entry or _working_folder()) if isinstance(entry, str) else None
            if isinstance(finder, FrozenFolder) and (spec := finder.find_live(name)) and spec.origin:
                return spec
        return None


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
