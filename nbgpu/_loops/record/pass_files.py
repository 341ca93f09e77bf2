"""A worker's half of `_loops.files`: the claimant for the work of one pass."""

import array
import contextlib
import io
import os
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from nbgpu._files import accesses, library_files
from nbgpu._files.accesses import Observer, StandIn
from nbgpu._files.journal import ENDED
from nbgpu._files.uses import Access
from nbgpu._loops.files import appending
from nbgpu._loops.files.claimant import NEVER, Claimant
from nbgpu._loops.files.claims import CONTENDED, GO_ON, LISTING, MAKING, WAIT, Claims, Wait, digest
from nbgpu._loops.files.guards import Place
from nbgpu._loops.plan import FilePlan
from nbgpu._loops.record.audit import Refused
from nbgpu._loops.records import Appended, FileReport, FileUse

_MOST_HELD = 64 << 20  # bytes that a pass appends ahead of its turn; for more it waits
_LONGEST_PAUSE = 0.02  # seconds
_WRITING = {Access.OVERWRITE, Access.SAVE, Access.UPDATE, Access.REPLACE}
_MOST_NAMED = 64  # files that a pass only reads; a data set has millions


class PassFiles(Claimant):
    """Observes a pass from `start` to `finish`."""

    def __init__(self, claims: Claims, plan: FilePlan, index: int, stand_ins: list[StandIn]) -> None:
        super().__init__(claims, index)
        self.uses: dict[FileUse, int] = {}  # as in `UnsharedFiles`
        self._plan, self._stand_ins = plan, stand_ins
        self._held: dict[str, list[tuple[int, bytearray]]] = {}  # by path, what waits to be appended
        self._held_bytes = 0
        self._sizes: dict[str, int | None] = {}  # before it appended in place; None if it did more than that
        self._under_way: dict[int, str] = {}  # by thread, a key whose file may not be open yet
        self._stale = ""  # a key whose change by another pass has made this one worthless
        self._is_spoilt = False  # a later pass has made that change
        self._waited_for = ""
        self._has_missed = False

    def start(self) -> None:
        self._claims.catch_up()
        self._claims.on_claim = self._note_claim
        self.begin(self._stand_ins)

    def finish(self, error: BaseException | None) -> FileReport | None:
        """What the notebook is to know. A pass that has failed has no record, so that goes into a file."""
        try:
            appending.flush_open_files()
        finally:
            self.end()
        with self._lock:
            self._claims.catch_up()
            self._claims.on_claim = None
            if not (self.touched or self.patterns or self._held or error or (self.stamp and self._private)):
                return None
            late_for = self._waited_for if isinstance(error, KeyboardInterrupt) else ""  # as by a timeout
            report = self._report(self._stale if self._is_spoilt else late_for)
            if error is not None:
                with contextlib.suppress(OSError), open(self._plan.failure_path(self._index), "wb") as file:
                    pickle.dump(report, file)
            elif self.has_changes:
                shelf = self._plan.shelves and os.path.join(self._plan.shelves, report["name"])
                self._journal.add(ENDED, self._index, shelf)
            return report

    def access(self, kind: Access, path: str) -> None:
        self._claims.catch_up()
        self._under_way.pop(threading.get_ident(), None)
        if self._stale:
            self.wait_for_turn(self._stale)
        for held in self._held_within(kind, path) if self._held else ():
            self._write_held(held)
        super().access(kind, path)
        if kind is Access.APPEND and path in self._measured and path not in self._sizes:
            self._sizes[path] = os.path.getsize(path) if os.path.exists(path) else 0
        elif kind not in (Access.APPEND, Access.READ, Access.STAT, Access.LOOK, Access.LIST):
            self._sizes[path] = None

    def read_at_once(self, path: str) -> bool:
        if self._journal.has_news or path in self._claims.holders or path in self._held or self._stale:
            return False
        self.note_touch(path, is_write=False)
        return path not in self._claims.holders  # Another thread may have read the journal meanwhile.

    def may_match(self, folder: str) -> bool:
        """A step before this, or bytes that are held back, may have yet to make a file there."""
        return not (self.stamp or self._held_within(Access.LIST, folder))

    def accessed(self) -> None:
        if self._journal.has_news:
            self.locked(self._claims.catch_up)
        self._under_way.pop(threading.get_ident(), None)

    def note_touch(self, key: str, *, is_write: bool) -> None:
        super().note_touch(key, is_write=is_write)
        if is_write or self.touched[key].position == NEVER:
            self._under_way.pop(threading.get_ident(), None)
        else:
            self._under_way[threading.get_ident()] = key

    def wait_for_turn(self, key: str) -> None:
        self._wait(key, lambda: self.is_oldest and not self._claims.later_holders(key, self._index))

    def keep_order_in(self, folder: str) -> bool:
        """Wait only until each earlier pass has added its own. If one adds another, this pass is stale."""
        key, placed = LISTING + (self.real_path(folder) or ""), self._claims.placed

        def have_placed() -> bool:
            return all(key in placed.get(each, ()) for each in range(self._journal.turn, self._index))

        self._claims.catch_up()
        self._wait(key, have_placed, is_for_turn=False)
        self._in_order.add(key)
        return True

    def _wait(self, key: str, is_over: Callable[[], bool], *, is_for_turn: bool = True) -> None:
        """Wait, and tell the notebook why. That stops a pass which is stale, or may be holding others up."""
        claims, pause, told = self._claims, 0.0002, None
        while accesses.current() is self:  # A thread may outlive the pass.
            was_over = is_over()
            claims.catch_up()  # A turn comes after the claims of the passes before it.
            if is_over() and not self._stale:
                if was_over and told is None:
                    return
                if was_over:  # This reads the journal too, which may have a new claim.
                    claims.add(GO_ON, self._index)
                    told = None
                continue
            is_for_good = bool(self._stale) or (self.holds_lock and not self.is_oldest)
            if told != (why := Wait(self._stale or key, is_for_good, is_for_turn)):
                claims.add(WAIT, self._index, *(told := why))
                self._waited_for = self._waited_for if self.is_oldest else key
            time.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE))

    def note_missing(self, path: str, place: Place | None = None) -> None:
        super().note_missing(path, place)
        self._has_missed |= self.stamp > 0

    def before_removal(self, path: str) -> None:
        if self._plan.may_break and not self.is_oldest:  # Even if the machine fails, it must not be lost.
            self.wait_for_turn(path)

    def before_lasting_change(self, path: str) -> None:
        if self.stage:
            name = os.path.basename(path)
            raise Refused([], f"a pass may end before it changes `{name}`, which is too large to set aside")

    def open_to_append(self, arguments: dict[str, Any]) -> io.IOBase | None:
        path = self.locked(self._appendable, arguments)
        return None if path is None else appending.open_to_append(path, _hold_back, arguments)

    def _appendable(self, arguments: dict[str, Any]) -> str | None:
        """The real path, if what is appended to this file can wait.

        For any other, `open` has the last word.
        """
        path = self.real_path(arguments.get("file"), follows_link=True)
        if path is None or self.is_private(path) or not appending.is_plain_append(**arguments):
            return None
        place = path if os.path.isfile(path) else None if os.path.lexists(path) else os.path.dirname(path)
        return path if place and os.access(place, os.W_OK) and not library_files.is_theirs(path) else None

    def _hold_back(self, path: str, data: bytes) -> bool:
        """Keep bytes for the pass's turn, unless they can be written at once."""
        self._claims.catch_up()
        is_its_own = self._index in self._claims.holders.get(path, ()) and self._sizes.get(path) is None
        is_its_turn = self.is_oldest and not self.stamp  # Otherwise a step may append before this.
        if is_its_own or is_its_turn or self._held_bytes + len(data) > _MOST_HELD:
            return False
        pieces = self._held.setdefault(path, [])
        if not pieces or pieces[-1][0] != self.stamp:
            pieces.append((self.stamp, bytearray()))
        pieces[-1][1].extend(data)
        self._held_bytes += len(data)
        return True

    def _held_within(self, kind: Access, path: str) -> list[str]:
        """The files with bytes held back that this access would see."""
        if kind is Access.LIST:
            return [each for each in self._held if os.path.dirname(each) == path and not os.path.exists(each)]
        return [path] if path in self._held and not (kind is Access.LOOK and os.path.exists(path)) else []

    def _write_held(self, path: str) -> None:
        pieces = self._held.pop(path)
        self.wait_for_turn(path)
        self.access(Access.APPEND, path)
        with io.FileIO(path, "a") as file:
            for _, data in pieces:
                file.write(data)
                self._held_bytes -= len(data)

    def _note_claim(self, index: int, key: str) -> None:
        touch = self.touched.get(key)
        if touch is None or touch.position == NEVER or key.startswith(MAKING) or self._stale:
            return
        if index < self._index:
            self._stale = key
        elif index > self._index and key in self._under_way.values():
            self._stale, self._is_spoilt = key, True
            self._journal.add(CONTENDED, self._index, key)

    def _report(self, spoilt_by: str) -> FileReport:
        touched = array.array("q")
        for key, touch in self.touched.items():
            touched.extend((digest(key), touch.position, touch.read_at, touch.written_at))
        appended: list[Appended] = []
        for path, size in self._sizes.items():
            with contextlib.suppress(OSError):
                if size is not None and os.path.getsize(path) - size <= _MOST_HELD:
                    with open(path, "rb") as file:
                        file.seek(size)
                        appended.append((0, path, file.read(), True))
        appended += [
            (stamp, path, bytes(data), False) for path, pieces in self._held.items() for stamp, data in pieces
        ]
        name = os.path.basename(self._journal.folder) + "-" + os.path.basename(self._journal.new_path())
        return {
            "name": name,
            "stamp": self.stamp,
            "touched": touched.tobytes(),
            "appended": sorted(appended, key=lambda piece: piece[0]),
            "patterns": self.patterns,
            "has_missed": self._has_missed,
            "temporary": [each for each in self._private if self.stamp and not os.path.lexists(each)],
            "spoilt_by": spoilt_by,
        }


def _hold_back(path: str, data: bytes) -> bool:
    files = accesses.current()
    return isinstance(files, PassFiles) and bool(files.locked(files._hold_back, path, data))


class UnsharedFiles(Observer):
    """Observes a pass on another machine than the journal's. It can only note the `uses`, for the record."""

    def __init__(self) -> None:
        super().__init__()
        self.stamp = self.stage = 0
        self.uses: dict[FileUse, int] = {}

    def start(self) -> None:
        self.begin()

    def finish(self, error: BaseException | None) -> None:
        self.end()

    def access(self, kind: Access, path: str) -> None:
        if kind is Access.READ:
            if len(self.uses) < _MOST_NAMED or (path, "write") in self.uses:
                self.uses[path, "read"] = 0
        elif (kind is Access.APPEND or kind in _WRITING) and not library_files.is_theirs(path):
            self.uses[path, "append" if kind is Access.APPEND else "write"] = 0
