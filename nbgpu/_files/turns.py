"""Has the items of a map take turns at a file that one of them writes.

An item *holds* each file that it overwrites, changes or removes, until it ends. Another item that comes to
that file waits, so each reads back what it has saved. Appending holds nothing, since it spoils nothing.

What an item has read before another's write cannot be helped by waiting. If it is about to write that file
itself, or fails, it runs again, and then holds the file from its first look at it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from nbgpu._files import accesses, library_files
from nbgpu._files.accesses import Observer
from nbgpu._files.holds import Holds, InCircle
from nbgpu._files.uses import Access

_HOLDING_NOTHING = {Access.READ, Access.APPEND, Access.LOOK, Access.MAKE_FOLDER}
_MOST_READS = 50_000  # that are remembered
_CLOCKS_DIFFER = 2.0  # seconds, between this process's and a file system's


class RunAgain(BaseException):
    """The item must give up its files and begin anew. The item's own handlers let it through."""


class Turns(Observer):
    """The observer of one worker's items in one call. The arguments are those of `Holds`."""

    def __init__(self, folder: str, group: str, remark: Callable[[str], None]) -> None:
        super().__init__()
        self.must_run_again = False
        self._holds = Holds(folder, group, remark)
        # The version of each file that the item has read; or the time, where no item had ever written it.
        self._read: dict[str, object] = {}
        self._made: set[str] = set()  # the folders that it has made sure of
        self._contended: set[str] = set()  # the files that items hold from their first look
        self._raced: set[str] = set()  # what an item has found missing, and then could not make
        self._given_way_at = ""
        homes = accesses.homes_of("stat", os)
        self._stand_ins = [
            (home, "stat", accesses.stand_in(_noting_absence, home.stat, None)) for home in homes
        ]

    def run(self, function: Callable[..., object], *arguments: object) -> object:
        """Run an item. If it raises, and `must_run_again` is set, that is no failure."""
        self.must_run_again = False
        try:
            self.begin(self._stand_ins)
            value = function(*arguments)
        except Exception as error:
            self.end()
            self._blame_others()
            if isinstance(error, FileExistsError):
                self._blame_race(self.real_path(error.filename))
            raise
        finally:
            self.end()
            if self._folders:  # It has used a file.
                self._give_up_files()
        if self.must_run_again:  # A bare `except` has caught that.
            raise RunAgain
        return value

    def read_at_once(self, path: str) -> bool:
        if self._holds.may_be_written(path) or len(self._read) > _MOST_READS:
            return False
        self._read.setdefault(path, time.time())
        return True

    def access(self, kind: Access, path: str) -> None:
        if kind is Access.LIST or path in self._holds or self.holds_lock:
            return
        is_contended = path in self._contended or (
            kind is Access.MAKE_FOLDER and self._holds.was_removed(path)
        )
        try:
            if is_contended or kind not in _HOLDING_NOTHING:
                return self._hold(kind, path)
            self._holds.wait_until_free(path)
        except InCircle:
            self._given_way_at, self.must_run_again = path, True
            raise RunAgain from None
        if kind is Access.MAKE_FOLDER:
            self._made.add(path)
        elif kind is Access.APPEND:
            self._read.pop(path, None)
        elif path not in self._read and not self.read_at_once(path):
            if len(self._read) > _MOST_READS:
                self._read.clear()
            self._read[path] = self._version(path)

    def _hold(self, kind: Access, path: str) -> None:
        if library_files.is_theirs(path):
            return
        if kind is Access.REMOVE_FOLDER:
            self._holds.note_removal(path)
        if self._holds.take(path) and path in self._read and self._has_changed(path):
            self._contended.add(path)
            self.must_run_again = True
            raise RunAgain

    def _has_changed(self, path: str) -> bool:
        seen, now = self._read[path], self._version(path)
        if isinstance(seen, float):
            return now is None or now[-1] / 1e9 > seen - _CLOCKS_DIFFER
        return seen != now

    def _version(self, path: str) -> tuple[int, ...] | None:
        mark = self._holds.mark_of(path)
        try:
            info = os.stat(path)
        except OSError:
            return None
        return mark, info.st_ino, info.st_size, max(info.st_mtime_ns, info.st_ctime_ns)

    def _blame_others(self) -> None:
        """Have an item that has failed run again, if another has changed a file or a folder that it used."""
        written = filter(self._holds.may_be_written, self._read)
        blamed = {path for path in written if self._holds.is_held(path) or self._has_changed(path)}
        blamed.update(filter(self._holds.was_removed, self._made))
        new = {path for path in blamed if path not in self._holds} - self._contended
        self._contended |= new
        self.must_run_again |= bool(new)

    def _blame_race(self, path: str | None) -> None:
        """Have an item run again that has come second in `if not exists(folder): mkdir(folder)`.

        To hold the folder would keep all others waiting until its maker ends.
        """
        if path is not None and path in self._read and path not in self._raced:
            self._raced.add(path)
            self.must_run_again = True

    def _give_up_files(self) -> None:
        self._holds.release()
        self._read, self._made = {}, set()
        self.forget_paths()
        path, self._given_way_at = self._given_way_at, ""
        if path:  # Or it would take its files again before the other item has woken.
            with contextlib.suppress(InCircle):
                self._holds.wait_until_free(path)


def _noting_absence(stat: Any, _: None) -> Callable[..., Any]:
    """Wrap `os.stat`. For the user's code to find a file missing is to read it."""

    def call(path: Any, *args: Any, **keywords: Any) -> Any:
        try:
            return stat(path, *args, **keywords)
        except FileNotFoundError:
            turns = accesses.current()
            if not (
                isinstance(turns, Turns) and not turns.is_busy and library_files.is_users(sys._getframe(1))
            ):
                raise
            turns.locked(turns.tell_of_call, lambda path, **_: [(Access.LOOK, path)], (path,), keywords)
        return stat(path, *args, **keywords)  # It may have waited for the item that makes it.

    return call
