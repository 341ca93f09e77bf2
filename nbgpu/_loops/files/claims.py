"""Which passes have changed which files, as the entries of a loop's journal tell."""

import fnmatch
import os
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from nbgpu._files.journal import CHANGE, UNDONE, Entry, Journal

CLAIM, RELEASE, WAIT, GO_ON, CONTENDED = "claim", "release", "wait", "go on", "contended"
PLACED = "placed"  # the pass has made its folder among those that are to be in order
READING = "reading"  # the notebook is about to read the key, in this pass's turn
ROUND = "round"  # a round begins with the pass. Those before it may have run plainly, and so unseen.

# A *key* is what a pass can depend on. It is a path for that file's content, or one of these and a path.
EXISTENCE = "?"  # whether the path is there
LISTING = "*"  # the names in that folder
MAKING = "+"  # that the folder is made. Any number of passes may make sure of that.
SHARED = (LISTING, MAKING)  # the keys that passes may change in any order

_MOST_KEYS = 100_000


class Wait(NamedTuple):
    """Why a pass stands still."""

    key: str
    is_for_good: bool  # it asks to be stopped, and to run again in its turn
    is_for_turn: bool = True  # and not only for the passes before it to come as far


class Claims:
    """One process's table of the claims in a journal. `catch_up` brings it up to date."""

    def __init__(self, folder: str) -> None:
        self.journal = Journal(folder)
        self.holders: dict[str, list[int]] = {}  # by key: the passes in their order of coming, but old ones
        self.contended: set[str] = set()  # the keys that a later pass has changed too early
        self.waiting: dict[int, Wait] = {}
        self.placed: dict[int, set[str]] = {}  # by pass, the keys of `PLACED`
        self.releases = 0  # If this grows during a look at the disk, the claims no longer tell what that saw.
        self.on_claim: Callable[[int, str], None] | None = None
        self._read_in_turn: dict[int, set[str]] = {}  # the keys of `READING`, for the latest turn only
        self._keys_of: dict[int, set[str]] = {}
        self._most_keys = _MOST_KEYS

    def catch_up(self) -> None:
        if self.journal.has_news:
            for entry in self.journal.read():
                self._take(entry)
            if len(self.holders) > self._most_keys:
                self._forget_old()

    def add(self, word: str, index: int, *rest: object) -> None:
        self.journal.add(word, index, *rest)
        self.catch_up()

    def later_holders(self, key: str, index: int) -> list[int]:
        return [each for each in self.holders.get(key, ()) if each > index]

    def makers_of(self, folder: str, *, without: int | None = None) -> list[int]:
        """The passes that have made a folder since it was last removed, as if one of them had not run."""
        makers = [each for each in self.holders.get(MAKING + folder, ()) if each != without]
        removers = [each for each in self.holders.get(EXISTENCE + folder, ()) if each != without]
        return [each for each in makers if each >= max(removers, default=each)]

    def is_being_read(self, key: str) -> bool:
        """Whether the notebook has come to a key in the present turn."""
        return key in self._read_in_turn.get(self.journal.turn, ())

    def _take(self, entry: Entry) -> None:
        word, index, *rest = entry
        if word in (CLAIM, CHANGE):
            for key in rest[-1]:
                self._claim(index, key)
        elif word == RELEASE:
            self._release(index, rest[0])
        elif word == UNDONE:
            for key in list(self._keys_of.get(index, ())):
                self._release(index, key)
            self.waiting.pop(index, None)
            self.placed.pop(index, None)
        elif word == PLACED:
            self.placed.setdefault(index, set()).add(rest[0])
        elif word == WAIT:
            self.waiting[index] = Wait(*rest)
        elif word == GO_ON:
            self.waiting.pop(index, None)
        elif word == CONTENDED:
            self.contended.add(rest[0])
        elif word == ROUND:
            self.holders = {key: each for key, each in self.holders.items() if not key.startswith(MAKING)}
        elif word == READING:
            self._read_in_turn = {index: self._read_in_turn.get(index, set())}
            self._read_in_turn[index].add(rest[0])

    def _claim(self, index: int, key: str) -> None:
        holders, keys = self.holders.setdefault(key, []), self._keys_of.setdefault(index, set())
        if key not in keys:
            turn = self.journal.turn
            if len(holders) > 2 and holders[2] < turn:  # Two are enough to show that passes keep changing it.
                holders[:] = [*[i for i in holders if i < turn][-2:], *(i for i in holders if i >= turn)]
            holders.append(index)
            keys.add(key)
        if self.on_claim is not None:
            self.on_claim(index, key)

    def _release(self, index: int, key: str) -> None:
        self.releases += 1
        self._keys_of.get(index, set()).discard(key)
        if index in self.holders.get(key, ()):
            self.holders[key].remove(index)

    def _forget_old(self) -> None:
        """Drop what one finished pass alone has changed, so that a long loop's memory stays flat."""
        turn = self.journal.turn
        self.holders = {
            key: each for key, each in self.holders.items() if len(each) > 1 or max([-1, *each]) >= turn
        }
        self._keys_of = {index: keys for index, keys in self._keys_of.items() if index >= turn}
        self._most_keys = max(_MOST_KEYS, 2 * len(self.holders))


def digest(key: str) -> int:
    """What a record has in place of a key."""
    return xxhash.xxh3_64_intdigest(os.fsencode(key)) >> 1


def fits(key: str, pattern: str) -> bool:
    """Whether a key is about the existence of a path that fits a pattern of `glob`."""
    is_there = key.startswith((EXISTENCE, MAKING)) and key.count(os.sep) == pattern.count(os.sep)
    return is_there and fnmatch.fnmatch(key[1:], pattern)


def name_of(key: str) -> str:
    """A key's file or folder, for a message."""
    path = key.lstrip(EXISTENCE + LISTING + MAKING)
    return os.path.basename(path) or path
