"""Copies the source files of the user's own modules to the nodes, which may lack them.

`Sources` finds and reads them in the notebook. A `Mirror` in each actor writes them into a folder, which
comes first on its workers' path.
"""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from nbgpu._environment.context import Context
from nbgpu._environment.modules.user_modules import Stamp, stamp
from nbgpu._transfer.pickling.exceptions import PackedError
from nbgpu._util import own_attributes
from nbgpu._util.installed import is_installed_file, source_file
from nbgpu._util.walk import Walk


class SourceFile(NamedTuple):
    file: str  # in the notebook
    is_package: bool
    text: bytes


class _Read(NamedTuple):
    stamp: Stamp
    source: SourceFile
    imports: list[str]


class Sources:
    """Finds the user's modules. `latest` has all found so far, by name; it is replaced and never changed."""

    def __init__(self) -> None:
        self.latest: dict[str, SourceFile] = {}
        self._read: dict[str, _Read] = {}

    def update(self, names: Iterable[str]) -> None:
        """Read these modules, and what they import: the notebook itself may never have done so."""
        found: dict[str, SourceFile] = {}
        specs: dict[str, ModuleSpec | None] = {}
        todo = [*names, *self.latest]
        while todo:
            name = todo.pop()
            if name in found:
                continue
            spec = _find(name, specs)
            if spec is None:
                continue
            todo.append(name.rpartition(".")[0])
            if read := self._read_file(name, spec):
                found[name] = read.source
                todo += read.imports
        compiled = _compiled_packages() if any("." in name for name in found) else set()
        found = {name: source for name, source in found.items() if name.partition(".")[0] not in compiled}
        if found != self.latest:
            self.latest = found

    def _read_file(self, name: str, spec: ModuleSpec) -> _Read | None:
        file = spec.origin
        if file is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        now, read = stamp(file), self._read.get(name)
        if read is None or (read.stamp, read.source.file) != (now, file):
            try:
                with open(file, "rb") as opened:
                    source = SourceFile(file, spec.submodule_search_locations is not None, opened.read())
            except OSError:
                return None
            read = self._read[name] = _Read(now, source, list(_imports(source.text, spec.parent or "")))
        return read


def _find(name: str, specs: dict[str, ModuleSpec | None]) -> ModuleSpec | None:
    """The spec of a module that is not an installed one. Unlike `find_spec`, this imports no parent."""
    if name not in specs:
        parent = name.rpartition(".")[0]
        spec = None
        if name in sys.modules:
            module = sys.modules[name]
            is_plain = source_file(module) is not None or type(module) is type(sys)
            spec = own_attributes(module).get("__spec__") if is_plain else None
        elif name and not parent:
            with contextlib.suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(name)
        elif name and (package := _find(parent, specs)) and package.submodule_search_locations:
            spec = _find_in(name, list(package.submodule_search_locations))
        is_own = spec is not None and spec.name == name and not is_installed_file(spec.origin or "")
        specs[name] = spec if is_own else None
    return specs[name]


def _find_in(name: str, folders: list[str]) -> ModuleSpec | None:
    try:
        return PathFinder.find_spec(name, folders)
    except KeyError:  # A package without __init__.py looks for its parent among the imported modules.
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [os.path.join(each, name.rpartition(".")[2]) for each in folders]
        return spec


def _imports(text: bytes, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # whoever imports it will be told
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _compiled_packages() -> set[str]:
    """The packages with extension modules. Their sources alone would hide a whole copy on the node."""
    names = (name for name, module in list(sys.modules.items()) if type(module) is type(sys))
    return {
        name.partition(".")[0]
        for name in names
        if isinstance(getattr(sys.modules.get(name), "__loader__", None), ExtensionFileLoader)
    }


class Mirror:
    """A node's copy of the user's modules. It follows the notebook's files, so workers reload as usual."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._sources: dict[str, SourceFile] = {}

    def move_to(self, folder: Path) -> None:
        """Keep the files in this folder from now on. Until there is one, they are only in memory."""
        if folder != self._folder:
            folder.mkdir(exist_ok=True)  # Python never looks again at a folder that it found missing.
            self._folder = folder
            self.update(dict(self._sources))

    def update(self, changes: Mapping[str, SourceFile | None]) -> None:
        """Write these modules, and remove those whose source is None."""
        for name, source in changes.items():
            if name in self._sources and self._folder:
                self._remove(name)
            self._sources.pop(name, None)
            if source is not None:
                self._sources[name] = source
                if self._folder:
                    self._write(name)

    def adapt(self, context: Context) -> None:
        """Change a plan's context, so that its folder, its path and its modules are those of this node."""
        if context.folder and not os.path.isdir(context.folder):  # The node does not share it.
            context.folder = None
        context.path = [str(self._folder), *sys.path]
        context.modules = {
            name: module._replace(file=str(self._file(name)))
            for name, module in context.modules.items()
            if name in self._sources and self._folder
        }

    def use_notebook_paths(self, first: PackedError) -> None:
        """Have an error's traceback name the notebook's files, whose lines the notebook can show."""
        originals = {str(self._file(name)): source.file for name, source in list(self._sources.items())}
        for error in Walk([first], lambda each: (each.cause, each.context, *(each.members or ()))):
            error.frames = [(originals.get(file, file), *rest) for file, *rest in error.frames]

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
