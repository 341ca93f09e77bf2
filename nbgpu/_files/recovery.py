"""Makes the folders of journals, and undoes what one holds if its notebook has been killed.

The passes that ran ahead are undone, since the plain loop would not have come to them. The oldest keeps its
files, as it would have.
"""

import contextlib
import functools
import glob
import os
import shutil
import sys
import tempfile
import time

from nbgpu._files import undo
from nbgpu._files.journal import CHANGE, ENDED, UNDONE, Journal
from nbgpu._files.undo import Change

_PREFIX = "nbgpu-files-"
_OWNER = "owner"
_DYING = 1.0  # seconds between the first sign of a process's end and the release of its locks


class JournalFolder:
    """A new folder with an empty journal. It counts as in use until it is removed, or this process ends."""

    def __init__(self) -> None:
        _recover_earlier()
        self.path = os.path.realpath(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-"))
        self._pid = os.getpid()
        self._owner = os.open(os.path.join(self.path, _OWNER), os.O_CREAT | os.O_RDWR)
        _try_lock(self._owner)
        Journal.create(self.path)

    def remove(self) -> None:
        if os.getpid() == self._pid:
            os.close(self._owner)
            shutil.rmtree(self.path, ignore_errors=True)


def recover(notebook: int, parent: str) -> None:
    """Undo the journals of that process, if it is ending. Its workers must have ended.

    `parent` is a further temporary folder to look in.
    """
    for each in {tempfile.gettempdir(), parent}:
        for folder in _folders(each, f"{notebook}-*"):
            deadline = time.monotonic() + _DYING
            while not _recover(folder, is_late=False) and time.monotonic() < deadline:
                time.sleep(0.01)


@functools.cache
def _recover_earlier() -> None:
    """See to the journals of notebooks that were killed together with all their processes."""
    for folder in _folders(tempfile.gettempdir(), "*"):
        with contextlib.suppress(OSError):
            if os.path.getmtime(folder) < time.time() - 10 * _DYING:  # Otherwise it may be seen to yet.
                _recover(folder, is_late=True)


def _folders(parent: str, pattern: str) -> list[str]:
    """This user's journals. Another's must not say which files to replace."""
    found = []
    for folder in glob.glob(os.path.join(glob.escape(parent), _PREFIX + pattern)):
        with contextlib.suppress(OSError):
            if sys.platform == "win32" or (
                os.lstat(folder).st_uid == os.getuid() and not os.path.islink(folder)
            ):
                found.append(folder)
    return found


def _recover(folder: str, *, is_late: bool) -> bool:
    """Undo a journal, and remove it. False if it is still in use.

    If it `is_late`, the user may have gone on with the files as they are. Then only missing ones come back.
    """
    try:
        with open(os.path.join(folder, _OWNER), "r+b") as owner:
            if not _try_lock(owner.fileno()):
                return False
            with contextlib.closing(Journal(folder)) as journal:
                is_undone = _undo_later_passes(journal, is_late=is_late)
    except FileNotFoundError:  # Another has seen to it, or has begun to remove it.
        is_undone = is_late
    except OSError:
        return True
    if is_undone:
        shutil.rmtree(folder, ignore_errors=True)
    return True


def _undo_later_passes(journal: Journal, *, is_late: bool) -> bool:
    changes: dict[int, list[Change]] = {}
    shelves: dict[int, str] = {}
    for word, index, *rest in journal.read():
        if word == CHANGE and index > journal.turn:
            changes.setdefault(index, []).append(Change(*rest[0]))
        elif word == ENDED and rest[0]:
            shelves[index] = rest[0]
        elif word == UNDONE:
            changes.pop(index, None)
            shelves.pop(index, None)
    failed = []
    for index in sorted(changes, reverse=True):
        if is_late:
            missing = [each for each in changes[index] if not os.path.lexists(each.path)]
            failed += [] if index in shelves else undo.undo_files(missing)
            continue
        if index in shelves:
            undo.shelve(changes[index], shelves[index])
        failed += undo.undo_files(changes[index])
        undo.remove_folders(undo.made_folders(changes[index]))
        journal.add(UNDONE, index)
    return not failed


def _try_lock(descriptor: int) -> bool:
    """Lock a file for as long as this process has it open. A forked child does not inherit that."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
