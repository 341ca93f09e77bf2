"""What the notebook's code needs in a worker before it runs: the source of its cells, and submodules."""

import contextlib
import importlib
import linecache
from collections.abc import Iterable, Mapping
from typing import Any


class Preamble:
    """Travels with an item that was read after the call began. Unpickling it installs both."""

    def __init__(self, sources: dict[str, list[str]], submodules: list[str]) -> None:
        self._arguments = sources, submodules

    def __reduce__(self) -> Any:
        return _install, self._arguments


def _install(sources: dict[str, list[str]], submodules: list[str]) -> None:
    register_sources(sources)
    import_submodules(submodules)


def register_sources(sources: Mapping[str, list[str]]) -> None:
    """Give tracebacks the lines of these cells."""
    for file, lines in sources.items():
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def import_submodules(names: Iterable[str]) -> None:
    """Import those that this process can."""
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
