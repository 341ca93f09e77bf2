"""The user's own modules as this process has them: their files, their reloads and their constants.

A module is local, or the user's own, if it was imported from a file that is not installed. It is stale if
that file has changed since the import: a worker then runs other code than the notebook, and gets none of
its state.
"""

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import psutil

from nbgpu._util.installed import is_installed, source_file
from nbgpu._util.libraries import private
from nbgpu._util.process import current_shell
from nbgpu._util.walk import Walk

Stamp = tuple[int, int] | None
"""A file's time of change and its size, or None if it cannot be read."""

_CONSTANTS = frozenset([bool, int, float, str, type(None)])
_LONGEST_CONSTANT = 1000
_MOST_SOURCE = 1 << 20  # bytes that a call takes along; more would slow every call
_MOST_PARTS = 100  # a larger dict is data, and would slow every call


class LocalModule(NamedTuple):
    """What a call tells the workers about one of the user's modules."""

    file: str
    is_stale: bool  # the file has changed since it was imported
    constants: dict[str, object]  # for a worker to compare with its own
    source: bytes | None  # as the file was when the call was made; None if the worker is to read it
    is_autoreloaded: bool = False  # a reload also updates the objects that were made before it


class SnapshotLoader(SourceFileLoader):
    """Runs a given text in the place of a module's file."""

    def __init__(self, name: str, file: str, source: bytes) -> None:
        super().__init__(name, file)
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.source, self.path)


class _ReloadCounter:
    """Counts reloads, as a finder that finds nothing: only a reload asks for a module with a `target`."""

    def __init__(self) -> None:
        self.reloads: dict[str, int] = {}
        self._turns = itertools.count(1)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if target is not None:
            self.count(name)

    def count(self, name: str) -> None:
        self.reloads[name] = next(self._turns)


class LocalModules:
    """Finds the modules that are not installed ones. A look costs little while nothing new is imported."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._known: set[str] = set()
        self._local: list[str] = []

    def has(self, name: str) -> bool:
        return name in self._local if name in self._known else _is_local(name, sys.modules.get(name))

    def __iter__(self) -> Iterator[tuple[str, ModuleType, str]]:
        names = list(sys.modules)
        if names != self._names:
            self._local = [name for name in names if name not in self._known or name in self._local]
            self._local = [name for name in self._local if _is_local(name, sys.modules.get(name))]
            self._names, self._known = names, set(names)
        for name in self._local:
            if (module := sys.modules.get(name)) and (file := source_file(module)):
                yield name, module, file


def _is_local(name: str, module: ModuleType | None) -> bool:
    if module is None or source_file(module) is None or is_installed(module) or name.startswith("__"):
        return False
    spec = vars(module).get("__spec__")
    loader = type(getattr(spec, "loader", None))
    is_from_a_file = loader in (SourceFileLoader, SnapshotLoader, ExtensionFileLoader)
    return getattr(spec, "name", None) == name and is_from_a_file


def stamp(file: str) -> Stamp:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=256)
def source_at(file: str, when: Stamp) -> bytes | None:
    """The text of a file whose stamp is `when`."""
    try:
        return Path(file).read_bytes()
    except OSError:
        return None


def constants(module: ModuleType) -> dict[str, object]:
    """A module's public numbers and strings, and those in its classes, dicts and settings objects.

    Each is under its path, such as `PATHS['out']`. A function that the notebook has put there is `...`.
    """
    found: dict[str, object] = {}
    for name, value in list(vars(module).items()):
        if name[:1] == "_":
            continue
        kind = type(value)
        if kind is dict:
            if len(value) <= _MOST_PARTS:
                _add(found, ((f"{name}[{k!r}]", part) for k, part in list(value.items()) if type(k) is str))
        elif kind in _CONSTANTS or kind is FunctionType:
            _add(found, [(name, value)])
        elif (
            kind is SimpleNamespace
            or (value if issubclass(kind, type) else kind).__module__ == module.__name__
        ):
            parts = list(getattr(value, "__dict__", {}).items()) if kind.__dictoffset__ else []
            _add(found, ((f"{name}.{key}", part) for key, part in parts if str(key)[:1] != "_"))
    return found


def _add(found: dict[str, object], values: Iterable[tuple[str, Any]]) -> None:
    for path, value in values:
        kind = type(value)
        if kind is FunctionType and value.__globals__.get("__name__") == "__main__":
            found[path] = ...
        elif kind in _CONSTANTS and value == value and not (kind is str and len(value) > _LONGEST_CONSTANT):
            found[path] = value


class _Import(NamedTuple):
    """Which import of a module this process has, and the stamp that its file had then."""

    spec: object
    stamp: Stamp  # None where the file had changed before the first look


_counter = _ReloadCounter()
_local = LocalModules()
_imports: dict[str, _Import] = {}


def snapshot() -> tuple[dict[str, LocalModule], dict[str, int]]:
    """The notebook's local modules, and for each reloaded module a number that grows with each reload."""
    if _counter not in sys.meta_path:
        sys.meta_path.insert(0, _counter)
    modules, room = {}, _MOST_SOURCE
    files = [(name, module, file, stamp(file)) for name, module, file in _local]
    # The files that were edited last are the likeliest to be edited again.
    for name, module, file, now in sorted(files, key=lambda each: each[3] or (0, 0), reverse=True):
        if not _is_python(module):
            modules[name] = LocalModule(file, False, {}, None)
            continue
        room -= now[1] if now else 0
        source = source_at(file, now) if room >= 0 else None
        is_stale = _is_stale(name, module, file, now)
        modules[name] = LocalModule(file, is_stale, constants(module), source, autoreloads(name))
    return modules, dict(_counter.reloads)


def own() -> dict[str, ModuleType]:
    """The local modules that are written in Python."""
    return {name: module for name, module, _ in _local if _is_python(module)}


def is_own(name: str) -> bool:
    return _local.has(name)


def current_source(name: Any) -> bytes | None:
    """The text of a local module, unless the workers have another version of it than this process."""
    module = sys.modules.get(name) if type(name) is str else None
    if module is None or not _local.has(name) or not _is_python(module) or not (file := source_file(module)):
        return None
    now = stamp(file)
    return None if _is_stale(name, module, file, now) else source_at(file, now)


def _is_python(module: ModuleType) -> bool:
    return not isinstance(vars(module).get("__loader__"), ExtensionFileLoader)


def _is_stale(name: str, module: ModuleType, file: str, now: Stamp) -> bool:
    if name not in _imports or _imports[name].spec is not module.__spec__:
        if name in _imports:
            _counter.count(name)
        _imports[name] = _Import(module.__spec__, now if _matches_file(module, file, now) else None)
    return _imports[name].stamp != now and not autoreloads(name)


def autoreloads(name: str) -> bool:
    """Whether %autoreload is on for a module. It may patch one without reloading it."""
    shell = current_shell()
    magics = shell and shell.magics_manager.registry.get("AutoreloadMagics")
    reloader = magics and private(magics, "_reloader")
    return bool(reloader and reloader.enabled and (reloader.check_all or name in reloader.modules))


@functools.cache
def _process_start() -> float:
    return psutil.Process().create_time() - 2  # its clock is coarse


def _matches_file(module: ModuleType, file: str, now: Stamp) -> bool:
    """Whether the module was imported from the file as it is now, going by the code of its functions."""
    if now is None or now[0] / 1e9 < _process_start():
        return True
    try:
        with open(file, "rb") as source:
            on_disk = set(Walk([compile(source.read(), file, "exec", dont_inherit=True)], _nested))
    except (OSError, SyntaxError, ValueError):
        return False
    functions = _functions(module)
    return all(f.__code__ in on_disk for f in functions if f.__code__.co_filename == file)


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _functions(module: ModuleType) -> Iterator[FunctionType]:
    """The functions and methods that a module holds under their own names, and those that they wrap."""
    for name, value in list(vars(module).items()):
        members = vars(value).items() if issubclass(type(value), type) else [(name, value)]
        for key, member in members:
            while type(member) is FunctionType and member.__name__ == key:
                yield member
                member = vars(member).get("__wrapped__")
