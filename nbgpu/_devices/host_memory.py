"""How much host memory this process can have: the machine's, or less within its container's limit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from nbgpu._util import cgroups


class _Files(NamedTuple):
    limit: str
    used: str
    caches: tuple[str, ...]  # the entries of memory.stat that count as used, but give way on demand


_VERSIONS = (
    _Files("memory.max", "memory.current", ("active_file", "inactive_file")),
    _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def total() -> int:
    """The bytes of the machine's memory, or the container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _, _ in _limits())])


def available() -> int:
    """The bytes that can still be allocated without swapping."""
    left = (max(0, limit - _used(folder, files)) for limit, folder, files in _limits())
    return min([psutil.virtual_memory().available, *left])


def _limits() -> Iterator[tuple[int, Path, _Files]]:
    """Each limit that a control group sets, with the group's folder and the names of its files."""
    for folder in cgroups.folders("memory"):
        for files in _VERSIONS:
            with contextlib.suppress(OSError, ValueError):  # No such group, or "max".
                yield int((folder / files.limit).read_text()), folder, files


def _used(folder: Path, files: _Files) -> int:
    used = 0
    with contextlib.suppress(OSError, ValueError):  # A sandbox may show only some of the files.
        used = int((folder / files.used).read_text())
        entries = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used -= sum(int(entries.get(name, 0)) for name in files.caches)
    return max(0, used)
