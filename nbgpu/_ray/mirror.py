"""A node's copy of the notebook's own modules."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from nbgpu._capture.context import Context
from nbgpu._ray.sources import Source
from nbgpu._transfer.exceptions import PackedError


class Mirror:
    """The files change as the notebook's do, so workers reload them just as they would on its machine."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._sources: dict[str, Source] = {}

    def move_to(self, folder: Path) -> None:
        if folder != self._folder:
            folder.mkdir(exist_ok=True)  # Python never looks again at a folder that it found missing.
            self._folder = folder
            self.update(dict(self._sources))

    def update(self, changes: Mapping[str, Source | None]) -> None:
        for name, source in changes.items():
            if name in self._sources and self._folder:
                self._remove(name)
            self._sources.pop(name, None)
            if source is not None:
                self._sources[name] = source
                if self._folder:
                    self._write(name)

    def adapt(self, context: Context) -> None:
        if context.folder and not os.path.isdir(context.folder):  # The node does not share it.
            context.folder = None
        context.path = [str(self._folder), *sys.path]
        context.modules = {
            name: module._replace(file=str(self._file(name)))
            for name, module in context.modules.items()
            if name in self._sources and self._folder
        }

    def name_originals(self, error: PackedError | None) -> None:
        """Let the traceback name the notebook's files, whose lines the notebook can show."""
        if error is not None and self._sources:
            originals = {str(self._file(name)): source.file for name, source in list(self._sources.items())}
            error.frames = [(originals.get(file, file), *rest) for file, *rest in error.frames]  # type: ignore[misc]
            for other in (error.cause, error.context, *(error.members or ())):
                self.name_originals(other)

    def _file(self, name: str) -> Path:
        assert self._folder is not None
        path = self._folder.joinpath(*name.split("."))
        return path / "__init__.py" if self._sources[name].is_package else path.with_suffix(".py")

    def _write(self, name: str) -> None:
        file = self._file(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(".new")
        draft.write_bytes(self._sources[name].text)
        draft.replace(file)

    def _remove(self, name: str) -> None:
        file = str(self._file(name))
        # Cached bytecode goes by whole seconds, and would pass for that of a quick edit.
        for each in (file, importlib.util.cache_from_source(file)):
            with contextlib.suppress(FileNotFoundError):
                os.remove(each)
