"""Keeps what finished passes have left in files from the lines above the loop, when that is taken up again.

    open("log.csv", "w").write("fold,score\\n")     # --resume runs this again,
    for fold in range(5):                           # but not the folds whose rows it wipes out

So those files are copied as the cell begins. Whatever has changed by the time that the loop does comes back,
each part at the turn of its pass. What the user has removed between the runs stays away.
"""

import contextlib
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from nbgpu._files import undo
from nbgpu._loops.replay.appended_rows import AppendedRows, Row
from nbgpu._loops.replay.notes import add_note, read_notes

_SMALL = 1 << 20  # bytes. A larger file is only linked, which does not keep it from being overwritten.
_MOST_COPIED = 256 << 20


class Copies:
    """Copies of some files, which last as long as this object does."""

    def __init__(self, paths: Iterable[str], appended_to: Iterable[str]) -> None:
        self._files: dict[str, tuple[object, str, object]] = {}  # its state, its copy, and the copy's state
        self._folder, room = "", _MOST_COPIED
        for path, may_link in (dict.fromkeys(paths, True) | dict.fromkeys(appended_to, False)).items():
            if (state := _state(path)) is not None:
                copy = self._new_path()
                with contextlib.suppress(OSError):
                    if may_link and (state.size > min(_SMALL, room)):
                        os.link(path, copy)
                if not os.path.exists(copy) and state.size <= room:
                    room -= state.size * undo.keep_copy(path, copy, may_link=False)
                self._files[path] = state, copy, _state(copy)

    def has_changed(self, path: str) -> bool:
        return path in self._files and _state(path) != self._files[path][0]

    def of(self, path: str) -> str | None:
        """The file's copy, if there was room for one, and it is intact."""
        _, copy, state = self._files[path]
        return copy if state is not None and _state(copy) == state else None

    def _new_path(self) -> str:
        if not self._folder:
            self._folder = tempfile.mkdtemp(prefix="nbgpu-copies-")
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return os.path.join(self._folder, str(len(self._files)))


class Wiped(NamedTuple):
    """A pass's file, or a row in one, that is to come back."""

    path: str
    copies: Copies
    row: Row | None
    name: str  # of the pass, or of its row in a log


class LeftFiles:
    """Knows which pass has last written each file. Passes go by their names in `rows`."""

    def __init__(self, rows: AppendedRows) -> None:
        self.wiped: dict[str, dict[str, Wiped]] = {}  # by pass and by path
        self.have_run: set[int] = set()  # the passes that make their files anew
        self._rows = rows
        self._writers: dict[str, str] = {}
        self._store: str | None = None

    def paths(self) -> list[str]:
        return list(self._writers)

    def begin_run(self, store: str | None) -> None:
        """Go on from what is known, and from the file `store`, in which all further files are noted."""
        self._writers.update(read_notes(store))
        self._store, self.have_run = store, set()

    def note_written(self, name: str, path: str) -> None:
        if self._writers.get(path) != name:
            self._writers[path] = name
            add_note(self._store, path, name)

    def find_wiped(self, copies: Copies) -> None:
        """Note what has changed since those copies were made."""
        found = [Wiped(path, copies, None, name) for path, name in self._writers.items()]
        found = [each for each in found if copies.has_changed(each.path)]
        changed = set(filter(copies.has_changed, self._rows.paths()))
        for name, path, row in self._rows.missing_in(changed):
            if (copy := copies.of(path)) is None or row.is_in(copy):
                found.append(Wiped(path, copies, row, name))
        for each in found:
            self.wiped.setdefault(each.name, {}).setdefault(each.path, each)

    def put_back(self, wiped: Wiped, *, overwrites: bool) -> None:
        path, copies, row, name = wiped
        copy = copies.of(path)
        assert copy is not None
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if row is not None:
            self._rows.copy_from(copy, name, path)
        elif overwrites or not os.path.exists(path):
            shutil.copy2(copy, path)


class _State(NamedTuple):
    size: int
    modified: int
    inode: int


def _state(path: str) -> _State | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG((info := os.lstat(path)).st_mode):
            return _State(info.st_size, info.st_mtime_ns, info.st_ino)
    return None
