"""Finds the source files of the user's own modules, which the nodes do not have."""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from typing import NamedTuple

from nbgpu._capture.modules import Stamp, stamp
from nbgpu._installed import is_installed_file, source_file


class Source(NamedTuple):
    file: str  # in the notebook
    is_package: bool
    text: bytes


class _Read(NamedTuple):
    stamp: Stamp
    source: Source
    imports: list[str]


class Sources:
    """`latest` has every module found so far, by name. It is replaced and never changed."""

    def __init__(self) -> None:
        self.latest: dict[str, Source] = {}
        self._read: dict[str, _Read] = {}

    def update(self, names: Iterable[str]) -> None:
        """Read these modules, and what they import: the notebook itself may never have done so."""
        found: dict[str, Source] = {}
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
                    source = Source(file, spec.submodule_search_locations is not None, opened.read())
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
            spec = object.__getattribute__(module, "__dict__").get("__spec__") if is_plain else None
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
    """Their sources alone would hide a whole copy on the node."""
    names = (name for name, module in list(sys.modules.items()) if type(module) is type(sys))
    return {
        name.partition(".")[0]
        for name in names
        if isinstance(getattr(sys.modules.get(name), "__loader__", None), ExtensionFileLoader)
    }
