"""The notebook's half of `_loops.files`: gives each pass its turn, and undoes those that do not count.

At any time the files are as the passes before the turn have left them, with the changes of later passes on
top. Each of those has files of its own, so any one can be undone.
"""

import collections
import contextlib
import os
import pickle
import shutil
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from nbgpu._calls.pool_options import say
from nbgpu._files import undo
from nbgpu._files.journal import CHANGE, UNDONE, Entry
from nbgpu._files.recovery import JournalFolder
from nbgpu._files.undo import Change
from nbgpu._loops.files.claimant import NEVER
from nbgpu._loops.files.claims import CONTENDED, EXISTENCE, MAKING, RELEASE, Claims, digest, fits
from nbgpu._loops.plan import FilePlan
from nbgpu._loops.records import FileReport
from nbgpu._loops.replay.leftovers import Leftovers
from nbgpu._loops.replay.step_files import touches_in

_SHELVES = "set-aside"  # in a checkpoint
_UNNAMED = "a file"


class _Changed(NamedTuple):
    """The latest change to a key, by a pass before the turn."""

    position: int  # in the journal
    key: str
    is_new: bool  # It does not just repeat an earlier run's.


class _ClaimsWithChanges(Claims):
    """Also keeps what undoes each pass, until its turn is over."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.changes: dict[int, list[Change]] = {}
        self.positions: dict[int, dict[str, int]] = {}  # by pass and key, that of the latest claim
        self.on_claim = self.note_position

    def _take(self, entry: Entry) -> None:
        super()._take(entry)
        if entry[0] == CHANGE:
            change = Change(*entry[2])
            self.changes.setdefault(entry[1], []).append(change)
            if not change.kind.endswith("folder"):
                self.note_position(entry[1], change.path)

    def note_position(self, index: int, key: str) -> None:
        self.positions.setdefault(index, {})[key] = self.journal.position


class LoopFiles:
    """The files of one run of a loop. `checkpoint` is its folder in one, if it has any."""

    def __init__(self, leftovers: Leftovers, checkpoint: str | None, *, may_break: bool) -> None:
        self._folder = JournalFolder()
        self.claims = _ClaimsWithChanges(self._folder.path)
        self._leftovers, self.rows, self.left = leftovers, leftovers.rows, leftovers.files
        checkpoint = checkpoint and os.path.abspath(os.path.expanduser(checkpoint))
        self.plan = FilePlan(self._folder.path, checkpoint and os.path.join(checkpoint, _SHELVES), may_break)
        self._changed: dict[int, _Changed] = {}  # by the digest of the key
        self.meetings = collections.defaultdict[str, set[int]](set)  # by file, the rounds that it has ended
        self._needed: dict[str, int] = {}  # the keys that steps have needed, each with the first such pass
        self._is_intact = True  # all that was to be undone has been

    def close(self) -> None:
        """Remove the journal, once nothing that lies in its folder can be needed."""
        self.claims.journal.close()
        if self._is_intact and any(map(self._is_ours, self._leftovers.shelves.values())):
            weakref.finalize(self._leftovers, self._folder.remove)
        elif self._is_intact:
            self._folder.remove()

    def report_of_failure(self, index: int) -> FileReport | None:
        """Take what a pass that has failed has left in place of its record's report."""
        report, path = None, self.plan.failure_path(index)
        with contextlib.suppress(OSError, EOFError), open(path, "rb") as file:
            report = pickle.load(file)
        undo.remove(path)
        return report

    @property
    def has_changed_any(self) -> bool:
        return bool(self._changed)

    def stale_key(self, report: FileReport, *, is_due: bool = False) -> str | None:
        """Something that the work has read, and that a pass before the turn has changed since.

        Positions in an earlier run's journal tell nothing. Its record holds if that run has confirmed it.
        """
        if report["spoilt_by"] or not self._changed:
            return report["spoilt_by"] or None
        reads = ((self._changed.get(key), at) for key, at, _, _ in touches_in(report) if at != NEVER)
        met = [(change, position) for change, position in reads if change]
        for pattern, position in report["patterns"]:
            changes = self._changed.values()
            met += [(each, position) for each in changes if each.key == _UNNAMED or fits(each.key, pattern)]
        is_ours, is_confirmed = self._is_of_this_run(report), report["name"] in self._leftovers.confirmed
        for change, position in met:
            if change.position > position if is_ours else change.is_new or not is_confirmed:
                return change.key
        if is_due and (met or report["patterns"]):
            self._leftovers.confirm(report["name"])
        return None

    def note_earlier_changes(self, report: FileReport) -> None:
        """Note what a pass that is due has changed, if it did so in an earlier run."""
        if not self._is_of_this_run(report):
            for key in (key for key, _, _, written_at in touches_in(report) if written_at != NEVER):
                self._changed.setdefault(key, _Changed(0, _UNNAMED, is_new=False))

    def is_repeat(self, index: int) -> bool:
        """Whether this pass, and each before it, has been taken over from an earlier run."""
        return index < self._leftovers.first_new

    def note_needed(self, index: int, keys: Iterable[str], changed: str | None) -> None:
        """Note what a pass's steps have found in files. Once that has changed, they cannot be repeated."""
        for key in keys:
            self._needed.setdefault(key, index)
        if changed is not None:
            self._leftovers.note_unrepeatable(changed)

    def has_lost_files(self, report: FileReport) -> bool:
        """Whether the pass's files were taken back, and cannot be had again."""
        shelf = self.shelf_of(report)
        return shelf is not None and undo.shelved(shelf) is None

    def note_appending(self) -> None:
        """Note where the oldest pass has begun to append, in case it is cut short."""
        for path, size in self.sizes_before(self.claims.journal.turn).items():
            self.rows.note_size(path, size)

    def evict(self, index: int, kept: FileReport | None) -> None:
        """Take a pass back while later ones go on. To those, a folder that goes with it is its change."""
        for path in self.take_back(index, kept):
            self.claims.note_position(index, EXISTENCE + path)

    def take_back(self, index: int, kept: FileReport | None) -> list[str]:
        """Undo a pass that has ended, as `_undo` does. If its record is `kept`, its files are shelved."""
        self.claims.catch_up()
        folders = self._undo(index, self.claims.changes.pop(index, []), kept)
        self.claims.positions.pop(index, None)
        self.claims.add(UNDONE, index)
        return folders

    def undo_beyond(self, index: int, stamp: int, kept: FileReport | None) -> bool:
        """Undo what a pass has changed after this stamp, and say whether there was any such change.

        Those are forgotten, since to undo one twice would harm the file that has come back.
        """
        changes = self.claims.changes.get(index, ())
        if beyond := [each for each in changes if each.stamp > stamp]:
            self.claims.changes[index] = [each for each in changes if each.stamp <= stamp]
            self._undo(index, beyond, kept)
        return bool(beyond)

    def _undo(self, index: int, changes: list[Change], kept: FileReport | None) -> list[str]:
        """Undo some of a pass's changes. Gives the folders that go; one that another has made too stays."""
        if kept is not None and changes and self.shelf_of(kept) is None:
            shelf = os.path.join(self.plan.shelves or self._folder.path, kept["name"])
            self._leftovers.shelves[kept["name"]] = shelf
            undo.shelve(changes, shelf)
        for change in undo.undo_files(changes):
            self._is_intact = False
            copy = f" Its earlier content is in {change.before}." if isinstance(change.before, str) else ""
            say(f"a pass that does not count has changed `{change.path}`, and that cannot be undone.{copy}")
        removed = {each.path for each in changes if each.kind == undo.REMOVED_FOLDER}
        made, folders = undo.made_folders(changes), []
        self.claims.catch_up()
        for path in made:
            if set(self.claims.makers_of(path, without=index if path in removed else None)) <= {index}:
                folders.append(path)
        undo.remove_folders(folders)
        for path in made:
            self.claims.add(RELEASE, index, MAKING + path)
        return folders

    def take_back_from(self, first: int, kept: Callable[[int], FileReport | None]) -> int:
        """Undo all passes from that one on. Gives the number of those whose files are shelved."""
        claims = self.claims
        claims.catch_up()
        indices = sorted(
            each for each in {*claims.changes, *claims.positions, *claims.waiting} if each >= first
        )
        for index in reversed(indices):
            self.take_back(index, kept(index))
        return sum(report is not None and self.shelf_of(report) is not None for report in map(kept, indices))

    def drop_shelf(self, report: FileReport) -> None:
        if (shelf := self.shelf_of(report)) is not None:
            self._leftovers.shelves.pop(report["name"], None)
            shutil.rmtree(shelf, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(self.plan.shelves or "")

    def pass_turn(self, index: int) -> None:
        """Have what this pass has changed count for the later ones, and let the next go on."""
        self.accept(index)
        self.claims.journal.turn = index + 1

    def accept(self, index: int) -> None:
        """Have what the oldest pass has changed so far stay, and count for the later ones."""
        claims = self.claims
        claims.catch_up()
        for key, position in claims.positions.pop(index, {}).items():
            self._changed[digest(key)] = _Changed(position, key, not self.is_repeat(index))
            if self._needed.get(key, index) < index:
                self._leftovers.note_unrepeatable(key)
        for change in claims.changes.pop(index, ()):
            if isinstance(change.before, str):
                undo.remove(change.before)

    def contend(self, keys: Collection[str]) -> None:
        """Have passes change these only in their turn."""
        for key in set(keys) - self.claims.contended:
            self.claims.add(CONTENDED, self.claims.journal.turn, key)

    def sizes_before(self, index: int) -> dict[str, int]:
        """The sizes of the files that a pass has appended to, from before it did."""
        changes = reversed(self.claims.changes.get(index, ()))
        return {each.path: each.before for each in changes if isinstance(each.before, int)}

    def shelf_of(self, report: FileReport) -> str | None:
        """The folder that has a pass's files, if they are not in place."""
        if report["name"] in self._leftovers.shelves:
            return self._leftovers.shelves[report["name"]]
        shelf = self.plan.shelves and os.path.join(self.plan.shelves, report["name"])
        return shelf if shelf and undo.is_shelved(shelf) else None

    def _is_of_this_run(self, report: FileReport) -> bool:
        return report["name"].startswith(os.path.basename(self._folder.path))

    def _is_ours(self, path: str) -> bool:
        return os.path.dirname(path) == self._folder.path
