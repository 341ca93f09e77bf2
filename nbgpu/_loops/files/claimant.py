"""What a pass does before it uses a file: it waits if need be, claims the file, and sets the old one aside.

A pass never sees another's unfinished change, and never changes a file in place while an earlier pass may
have it open. What it cannot know is that an earlier pass will yet change what it has read. So it notes each
read with the journal's position, and the notebook compares.
"""

import glob
import os
import shutil
import stat
from collections.abc import Callable
from dataclasses import dataclass

from nbgpu._files import library_files, undo
from nbgpu._files.accesses import Observer
from nbgpu._files.journal import CHANGE
from nbgpu._files.undo import Change
from nbgpu._files.uses import Access
from nbgpu._loops.files import guards
from nbgpu._loops.files.claims import CLAIM, EXISTENCE, LISTING, MAKING, PLACED, RELEASE, SHARED, Claims, fits

NEVER = -1
_MOST_COPIED = 256 << 20  # bytes, of a file of which a pass may change only a little
_TAKING_AWAY = (Access.REMOVE, Access.MOVE)


@dataclass(slots=True)
class Touch:
    """How a pass has used one key."""

    position: int = NEVER  # of the journal, when it first read the key without having written it
    read_at: int = NEVER  # the stamp of its last read,
    written_at: int = NEVER  # and of its last write


class Claimant(Observer):
    """The observer of one pass's work, or of its bookkeeping.

    The *stamp* counts the pass's events so far, and the *stage* is the stamp after the last of them that may
    have ended it. What is done after such an event can be undone by itself.
    """

    def __init__(self, claims: Claims, index: int) -> None:
        super().__init__()
        self.stamp = self.stage = 0
        self.touched: dict[str, Touch] = {}
        self.patterns: list[tuple[str, int]] = []  # that it has globbed for, each with the journal's position
        self.has_changes = False
        self._claims, self._journal, self._index = claims, claims.journal, index
        self._set_aside: dict[str, int] = {}  # the stage in which that was last done for a path
        self._measured: dict[str, int] = {}  # likewise for the size of a file that it appends to
        self._missing: dict[str, set[guards.Place]] = {}  # what it has found not to be there, and where
        self._found: set[str] = set()  # the folders that were there as it was about to make them
        self._in_order: set[str] = set()  # the listings that earlier passes have added their folders to

    def wait_for_turn(self, key: str) -> None:
        """Return once all earlier passes are done, and no later one holds the key."""
        raise NotImplementedError

    def before_removal(self, path: str) -> None:
        """Note that a file which the pass has not made is about to go."""

    def before_lasting_change(self, path: str) -> None:
        """Note that a file is about to be changed, though it could not be set aside."""

    def note_touch(self, key: str, *, is_write: bool) -> None:
        touch = self.touched.get(key)
        if touch is None:
            touch = self.touched[key] = Touch()
        if is_write:
            touch.written_at = self.stamp
            return
        if touch.read_at == NEVER and (touch.written_at == NEVER or key.startswith(SHARED)):
            touch.position = self._journal.position
        touch.read_at = self.stamp

    @property
    def is_oldest(self) -> bool:
        return self._journal.turn >= self._index

    @property
    def releases(self) -> int:
        """As in `Claims`."""
        return self._claims.releases

    def access(self, kind: Access, path: str) -> None:
        self._claims.catch_up()
        if kind is Access.READ or kind is Access.STAT:
            self._read(path)
        elif kind is Access.LOOK:
            self._read(EXISTENCE + path)
        elif library_files.is_theirs(path):
            return
        elif kind is Access.LIST:
            self._read(LISTING + path)
        else:
            self._write(kind, path)

    def match(self, folder: object, pattern: str, listing: Callable[[], list[str]]) -> list[str] | None:
        """Give the `listing` of the names in a folder that fit a pattern. It depends on no other name there.

        None where it has to count as a listing of all.
        """
        path = self.real_path(folder)
        if path is None or not self.may_match(path) or not os.path.isdir(path) or self.is_hidden(path):
            return None
        whole, claims = os.path.join(glob.escape(path), pattern), self._claims
        self.patterns.append((whole, self._journal.position))
        while True:
            releases, names = self.releases, listing()
            claims.catch_up()
            if awaited := [key for key in claims.holders if fits(key, whole) and self._must_wait(key)]:
                self.wait_for_turn(awaited[0])
                self.patterns[-1] = whole, self._journal.position
            elif releases == self.releases:
                return names

    def may_match(self, folder: str) -> bool:
        return True

    def note_missing(self, path: str, place: guards.Place | None = None) -> None:
        """Note that a path is not there. `place` is that of the look, if the code has looked itself."""
        self._missing.setdefault(path, set()).update(filter(None, [place]))
        self.note_touch(MAKING + path, is_write=False)
        if any(self._journal.turn <= each < self._index for each in self._claims.makers_of(path)):
            self.touched[MAKING + path].position = 0  # That pass is just about to.

    def is_hidden(self, path: str) -> bool:
        """Whether it is a folder that only later passes have made, and so not there yet for this one.

        Ask only after a look at the disk, since a claim comes before its folder.
        """
        self._claims.catch_up()
        makers = self._claims.makers_of(path)
        return bool(makers) and min(makers) > self._index

    def is_forestalled(self, path: str) -> bool:
        """Whether the pass knew of no such folder, and another has made it meanwhile."""
        self._claims.catch_up()
        return path in self._missing and any(each != self._index for each in self._claims.makers_of(path))

    def note_made(self, path: str, is_new: bool) -> None:
        """Note that the pass has made a folder, or has been forestalled."""
        if is_new and path in self._found:  # Another has removed it just in between.
            self._share_in(path)
        self._found.discard(path)
        self._missing.pop(path, None)
        if (key := LISTING + os.path.dirname(path)) in self._in_order:
            self._claims.add(PLACED, self._index, key)

    def _read(self, key: str) -> None:
        if key in self._claims.holders and self._must_wait(key):
            self.wait_for_turn(key)
        self.note_touch(key, is_write=False)

    def _must_wait(self, key: str) -> bool:
        """Whether another pass is not done with the key, or passes keep changing it."""
        holders, turn = self._claims.holders.get(key, ()), self._journal.turn
        if self._index in holders and not key.startswith(SHARED):
            return False
        others = [each for each in holders if each != self._index]
        if turn >= self._index or key in self._in_order:
            return any(each > self._index for each in others)
        return len(others) > 1 or any(each >= turn for each in others)

    def _write(self, kind: Access, path: str) -> None:
        folder = os.path.dirname(path)
        self._read(EXISTENCE + folder)
        if not os.path.isdir(folder) or self.is_hidden(folder):
            self.note_missing(folder)
        elif self._is_provisional(folder):
            self._share_in(folder)
        if kind is Access.MAKE_FOLDER:
            return self._make_folder(path)
        if kind is Access.REMOVE_FOLDER:
            return self._remove_folder(path)
        if kind in (*_TAKING_AWAY, Access.UPDATE):
            self._read(EXISTENCE + path if kind is Access.REMOVE else path)
            if kind is Access.MOVE and not (self.is_oldest or os.path.lexists(path)):
                self.wait_for_turn(path)  # or it might move what an earlier pass makes just now
        if kind is Access.APPEND and not (self.is_oldest or os.path.lexists(path)):
            self._read(path)  # It is about to make the file, which is right only if no earlier pass does.
        info = _status(path)
        if info is not None and not (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
            return None
        self._claim(path)
        if kind in _TAKING_AWAY and not os.path.lexists(path):
            return None  # The claim sees to it that the call finds none either.
        self.note_touch(path, is_write=True)
        return self._change_file(kind, path)

    def _claim(self, key: str) -> None:
        """Become the only pass that holds a key. Of two that try at once, the first in the journal does."""
        claims = self._claims
        while self._index not in claims.holders.get(key, ()):
            if self._must_wait(key) or self._is_too_early_for(key):
                self.wait_for_turn(key)
            claims.add(CLAIM, self._index, [key])
            holders = claims.holders[key]
            is_second = any(each >= self._journal.turn for each in holders[: holders.index(self._index)])
            if is_second or self._is_too_early_for(key):
                claims.add(RELEASE, self._index, key)

    def _is_too_early_for(self, key: str) -> bool:
        """Whether the pass may change a key only in its turn.

        Only the answer after its claim counts: a reader that the journal has before that has not seen it.
        """
        return (key in self._claims.contended or self._claims.is_being_read(key)) and not self.is_oldest

    def _change_file(self, kind: Access, path: str) -> None:
        info, keys = _status(path), [EXISTENCE + path, LISTING + os.path.dirname(path)]
        is_set_aside = self._set_aside.get(path) == self.stage
        if info is None:
            self._note_change(undo.MADE, path, None, keys)
        elif is_set_aside:
            if kind in _TAKING_AWAY:
                self._note_change(undo.REPLACED, path, None, keys)
        elif kind is not Access.APPEND:
            self._put_aside(kind, path, info, keys)
        if kind is not Access.APPEND or info is None:
            self._set_aside[path] = self.stage
        if kind is Access.APPEND and self._measured.get(path) != self.stage:
            if path not in self._set_aside and not self.is_oldest:
                self.wait_for_turn(path)
            self._note_change(undo.APPENDED, path, info.st_size if info else 0, [])
            self._measured[path] = self.stage

    def _put_aside(self, kind: Access, path: str, info: os.stat_result, keys: list[str]) -> None:
        """Keep a file that is about to be changed.

        Only the oldest pass, or its maker, changes it in place. To replace it, or to undo that, takes its
        name away for a moment, and so claims the `keys` of that.
        """
        is_its_own, is_large = path in self._set_aside, info.st_size > _MOST_COPIED
        may_replace = kind is not Access.UPDATE and not self.is_oldest and _is_replaceable(path, info)
        copy = self._journal.new_path()
        if kind in (*_TAKING_AWAY, Access.REPLACE):
            if kind is not Access.REPLACE and not is_its_own:
                self.before_removal(path)
            if undo.keep_copy(path, copy, may_link=kind is not Access.MOVE or is_large):
                return self._note_change(undo.REPLACED, path, copy, keys)
        elif may_replace and undo.keep_copy(path, copy, may_link=True):
            self._note_change(undo.REPLACED, path, copy, keys)
            if _replace(path, copy, info, is_emptied=kind is Access.OVERWRITE):
                return None
        if not (self.is_oldest or is_its_own):
            self.wait_for_turn(path)
        copy = self._journal.new_path()
        keys = keys if kind in _TAKING_AWAY else []
        if (kind is not Access.UPDATE or not is_large) and undo.keep_copy(path, copy, may_link=False):
            return self._note_change(undo.EDITED, path, copy, keys)
        self.before_lasting_change(path)
        return self._note_change(undo.EDITED, path, None, keys)

    def _make_folder(self, path: str) -> None:
        self._read(EXISTENCE + path)
        releases, is_there = self.releases, os.path.lexists(path)
        is_hidden = self.is_hidden(path)
        if releases != self.releases:
            return self._make_folder(path)
        if is_hidden or not is_there:
            self._missing.setdefault(path, set())
        parent = os.path.dirname(path)  # One that is being renamed comes together with those in it.
        has_parent = os.path.isdir(parent) or self._index in self._claims.makers_of(parent)
        if has_parent and path in self._missing and all(map(guards.is_guard, self._missing[path])):
            self.touched.pop(MAKING + path, None)
        if has_parent and (not is_there or self._is_provisional(path)):
            self._share_in(path)
        elif is_there:
            self._found.add(path)
        return None

    def _is_provisional(self, path: str) -> bool:
        """Whether it is a folder that only other passes have made, all of which may yet be undone."""
        makers = self._claims.makers_of(path)
        return bool(makers) and min(makers) >= self._journal.turn and self._index not in makers

    def _share_in(self, folder: str) -> None:
        """Become one of the makers of a folder, and of those around it. It stays as long as any does."""
        parent = os.path.dirname(folder)
        if self._is_provisional(parent):
            self._share_in(parent)
        self._note_change(
            undo.MADE_FOLDER, folder, None, [MAKING + folder, LISTING + folder, LISTING + parent]
        )

    def _remove_folder(self, path: str) -> None:
        self._read(LISTING + path)
        if os.path.isdir(path):
            if self._index not in self._claims.makers_of(path):
                self.before_removal(path)
            for key in (MAKING + path, EXISTENCE + path):
                if any(each != self._index for each in self._claims.holders.get(key, ())):
                    self.wait_for_turn(key)
            self._claim(EXISTENCE + path)
            keys = [EXISTENCE + path, LISTING + path, LISTING + os.path.dirname(path)]
            self._note_change(undo.REMOVED_FOLDER, path, None, keys)
            self._claims.add(RELEASE, self._index, MAKING + path)

    def _note_change(self, kind: str, path: str, before: str | int | None, keys: list[str]) -> None:
        """Write to the journal what undoes a change. The pass claims `keys` with it."""
        for key in filter(self._is_too_early_for, keys):
            self.wait_for_turn(key)
        for key in keys:
            self.note_touch(key, is_write=True)
        self.has_changes = True
        self._claims.add(CHANGE, self._index, Change(self.stamp, kind, path, before), keys)
        for key in filter(self._is_too_early_for, keys):
            self.wait_for_turn(key)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _is_replaceable(path: str, info: os.stat_result) -> bool:
    """Whether a new file in its place would be as good: it is the user's, writable, and has no other name."""
    is_users = not hasattr(os, "getuid") or info.st_uid == os.getuid()
    return is_users and info.st_nlink == 1 and os.access(path, os.W_OK)


def _replace(path: str, copy: str, info: os.stat_result, *, is_emptied: bool) -> bool:
    """Put a new file in the place of one, so that whoever has that open goes on reading the old content."""
    try:
        os.remove(path)
    except OSError:  # Windows refuses while it is open.
        os.remove(copy)
        return False
    if is_emptied:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, stat.S_IMODE(info.st_mode)))
        shutil.copymode(copy, path)
    else:
        shutil.copy2(copy, path)
    return True
