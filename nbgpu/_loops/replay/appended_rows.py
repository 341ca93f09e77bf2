"""Remembers what each pass has appended to files, so that a loop which is taken up again adds it only once.

Such a loop replays its passes, and so appends again. Each pass's new bytes are then cut off if the file still
has those of its earlier run. No byte that the file had before that pass is ever removed.
"""

import contextlib
import os
from collections.abc import Container
from typing import NamedTuple

import xxhash

from nbgpu._loops.replay.notes import add_note, read_notes

_BLOCK = 1 << 20


class Row(NamedTuple):
    start: int
    end: int
    digest: str  # of the bytes between these
    version: int  # how often the work had overwritten the file before
    position: int  # of its pass

    def is_in(self, path: str) -> bool:
        return _digest(path, self.start, self.end) == self.digest


class AppendedRows:
    """The rows of a loop's passes, each of which goes by a name. A checkpoint stores them too."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[str, Row]] = {}  # by pass and by path
        self._ends: dict[str, int] = {}  # by path, where the last whole row has ended
        self._versions: dict[str, int] = {}
        self._furthest: dict[str, int] = {}  # by path, the last pass that has a row in it
        self._unfinished: dict[str, int] = {}  # the ends of an earlier run, beyond which half a row may stand
        self._store: str | None = None

    def begin_run(self, store: str | None) -> None:
        """Go on from what is known, and from the file `store`, to which all further rows are written."""
        self._store = None
        for note in read_notes(store):
            self._note(*note)
        self._store, self._unfinished = store, dict(self._ends)

    def note_size(self, path: str, size: int) -> None:
        """Note where a pass is about to append, in case it is cut short."""
        if self._ends.get(path, size + 1) > size:
            self._note("", path, size, size, "", 0)

    def note_overwritten(self, index: int, path: str) -> None:
        """Note that a pass's work has replaced a file. Only later passes are to append to it again."""
        if path in self._ends:
            self._note("", path, None, 0, "", index)

    def missing_from(self, name: str) -> str | None:
        """A file that no longer has what this pass has appended to it, if there is one."""
        rows = self._rows.get(name, {})
        return next((path for path, row in rows.items() if not self._is_there(path, row)), None)

    def paths(self) -> list[str]:
        return list(self._ends)

    def missing_in(self, paths: Container[str]) -> list[tuple[str, str, Row]]:
        """The rows that these files no longer have, each after its pass's name and its path."""
        every = ((name, path, row) for name, rows in self._rows.items() for path, row in rows.items())
        return [
            (name, path, row) for name, path, row in every if path in paths and not self._is_there(path, row)
        ]

    def copy_from(self, copy: str, name: str, path: str) -> None:
        """Append a pass's row from an older copy of its file, unless it has come back."""
        row = self._rows[name][path]
        if not self._is_there(path, row):
            with open(copy, "rb") as source, open(path, "ab") as file:
                source.seek(row.start)
                start = file.tell()
                file.write(source.read(row.end - row.start))
            self._unfinished.pop(path, None)
            self._note(name, path, start, start + row.end - row.start, row.digest, row.position)

    def settle(self, index: int, name: str, path: str, start: int) -> None:
        """Take note of all that a pass has just appended from `start` on, or cut off what is a repetition."""
        end = os.path.getsize(path) if os.path.isfile(path) else 0
        if end <= start:
            return
        earlier = self._rows.get(name, {}).get(path)
        if earlier is not None and self._is_there(path, earlier, before=start):
            return os.truncate(path, start)
        half = start - self._unfinished.pop(path, start)
        if 0 < half <= end - start and _digest(path, start - half, start) == _digest(
            path, start, start + half
        ):
            with open(path, "r+b") as file:
                file.seek(start + half)
                rest = file.read()
                file.seek(start)
                file.write(rest)
                file.truncate()
            start, end = start - half, end - half
        return self._note(name, path, start, end, _digest(path, start, end), index)

    def _is_there(self, path: str, row: Row, before: float = float("inf")) -> bool:
        if row.version < self._versions.get(path, 0):
            return True
        return row.end <= before and row.is_in(path)

    def _note(self, name: str, path: str, start: int | None, end: int, digest: str, index: int) -> None:
        if start is None:
            self._versions[path] = self._versions.get(path, 0) + 1
            self._forget_after(index, path)
        elif name:
            row = Row(start, end, digest, self._versions.get(path, 0), index)
            self._rows.setdefault(name, {})[path] = row
            self._furthest[path] = max(index, self._furthest.get(path, 0))
        self._ends[path] = end
        add_note(self._store, name, path, start, end, digest, index)

    def _forget_after(self, index: int, path: str) -> None:
        if self._furthest.get(path, 0) > index:
            self._furthest[path] = index
            for rows in self._rows.values():
                if path in rows and rows[path].position > index:
                    del rows[path]


def _digest(path: str, start: int, end: int) -> str:
    digest = xxhash.xxh3_64()
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        for at in range(start, end, _BLOCK):
            digest.update(file.read(min(_BLOCK, end - at)))
    return digest.hexdigest()
