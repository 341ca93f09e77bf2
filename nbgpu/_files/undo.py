"""Sets files aside before a pass changes them, and puts them back.

A pass that has finished may be needed later, as by `--resume`. Its changes are then *shelved*: the new files
are kept in a folder of nbgpu's, and the old ones come back.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MANIFEST = "changes.json"

MADE, REPLACED, EDITED, APPENDED = "made", "replaced", "edited", "appended"
MADE_FOLDER, REMOVED_FOLDER = "made folder", "removed folder"


class Change(NamedTuple):
    """What a pass is about to do to one path, and what undoes it."""

    stamp: int  # how far the pass had come
    kind: str  # one of the words above. A `REPLACED` file is gone or a new one; an `EDITED` one is the same.
    path: str
    before: str | int | None = (
        None  # the old file's copy; or the size to cut it back to; None if none is kept
    )


def keep_copy(path: str, copy: str, *, may_link: bool) -> bool:
    """Make `copy` a copy of a file, whole or not at all. Say whether there was room for it."""
    with contextlib.suppress(OSError, NotImplementedError):
        if may_link and os.lstat(path).st_nlink == 1 and not os.path.islink(path):
            os.link(path, copy)
            return True
    partial = f"{copy}.partial"
    try:
        if os.lstat(path).st_size > shutil.disk_usage(os.path.dirname(copy)).free // 4:
            return False
        shutil.copy2(path, partial, follow_symlinks=False)
        os.replace(partial, copy)
    except OSError:
        remove(partial)
        return False
    return True


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.remove(path)


def undo_files(changes: Sequence[Change]) -> list[Change]:
    """Undo the changes but for the making of folders, the last first. Gives those that could not be."""
    failed = []
    for change in reversed(changes):
        try:
            _undo(change)
        except OSError:
            failed.append(change)
    return failed


def made_folders(changes: Sequence[Change]) -> list[str]:
    """The folders that were not there before these changes, the innermost first."""
    first = {each.path: each.kind for each in reversed(changes) if each.kind.endswith("folder")}
    return sorted((path for path, kind in first.items() if kind == MADE_FOLDER), reverse=True)


def remove_folders(paths: Iterable[str]) -> None:
    """Remove those that have nothing in them."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _undo(change: Change) -> None:
    _, kind, path, before = change
    if kind == MADE:
        remove(path)
    elif kind == REMOVED_FOLDER:
        os.makedirs(path, exist_ok=True)
    elif isinstance(before, int):
        with contextlib.suppress(FileNotFoundError):
            os.truncate(path, min(before, os.path.getsize(path)))
    elif before is not None and os.path.lexists(before):  # Otherwise the pass was stopped before it began.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if kind == EDITED:  # Other names and open files are to have the old content too.
            shutil.copy2(before, path)
            os.remove(before)
        else:
            remove(path)
            shutil.move(before, path)


def shelve(changes: Sequence[Change], shelf: str) -> None:
    """Keep in the new folder `shelf` what the changes have left. It may be marked as not whole."""
    first = {change.path: change for change in reversed(changes)}
    edited = {change.path for change in changes if change.kind in (EDITED, APPENDED)}
    entries: list[tuple[int, str, str | None]] | None = []
    os.makedirs(shelf, mode=0o700, exist_ok=True)
    for path in dict.fromkeys(change.path for change in changes):
        stamp, kind, _, _ = first[path]
        name = (
            None if not os.path.lexists(path) else "" if kind.endswith("folder") else str(len(entries or ()))
        )
        may_link = path not in edited  # Undoing that would change the link's content too.
        if entries is None or (name and not keep_copy(path, os.path.join(shelf, name), may_link=may_link)):
            entries = None
        else:
            entries.append((stamp, path, name))
    # A `break` between two changes of one file would need the version between them.
    is_whole = all(each.stamp == first[each.path].stamp for each in changes)
    with open(os.path.join(shelf, f"{_MANIFEST}.partial"), "w") as file:
        json.dump(entries if is_whole else None, file)
    os.replace(file.name, os.path.join(shelf, _MANIFEST))


def is_shelved(shelf: str) -> bool:
    return os.path.exists(os.path.join(shelf, _MANIFEST))


def shelved(shelf: str) -> list[tuple[int, str, str | None]] | None:
    """What is on a shelf, or None if it is not whole.

    Each entry has a stamp, a path, and what is to be there: the name of a file on the shelf, "" for a folder,
    or None for nothing.
    """
    with contextlib.suppress(OSError, ValueError), open(os.path.join(shelf, _MANIFEST)) as file:
        entries: list[tuple[int, str, str | None]] = json.load(file)
        if all(os.path.lexists(os.path.join(shelf, name)) for _, _, name in entries or () if name):
            return entries
    return None


def put_in_place(shelf: str, path: str, name: str | None) -> None:
    """Repeat one of the changes on a shelf, which keeps its copy."""
    if name:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copy2(os.path.join(shelf, name), path, follow_symlinks=False)
    elif name is not None:
        os.makedirs(path, exist_ok=True)
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):  # For this look, a folder that only later passes have made is not there.
        remove(path)
