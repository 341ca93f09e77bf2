"""What one run of a loop has done, so that a resumed run does each pass's bookkeeping exactly once.

That depends on the variables. If the cell begins with `scores = []`, the earlier passes must be replayed from
their records. If `scores` was made in another cell, it still has their part, and they must be skipped. So a
run notes each variable of the bookkeeping at its start and at its end, and the next run compares.
"""

import bisect
import functools
import io
import pkgutil
from collections.abc import Iterable
from typing import Any

from nbgpu._capture.mementos import content_key
from nbgpu._environment.seeds import Seed
from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.variables import VariableKind
from nbgpu._loops.records import Facet, Place, Record
from nbgpu._loops.replay.leftovers import Leftovers
from nbgpu._loops.replay.reading import Pass, counter_key
from nbgpu._loops.replay.variable_kinds import kind_of_value
from nbgpu._objects import traits
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.ledger import ELEMENTS, Path, label
from nbgpu._objects.parts import part_at
from nbgpu._objects.patches import snapshot
from nbgpu._tracking.tracker import Tracker
from nbgpu._util.errors import Error

_START_OVER = "or run the cell without --resume"


class LoopProgress:
    """The passes that one run has applied, and the records that it has not. With `keeps_records`, all."""

    def __init__(
        self,
        program: Program,
        namespace: dict[str, Any],
        seed: Seed | None,
        folder: str | None,
        tracker: Tracker,
        *,
        keeps_records: bool,
    ) -> None:
        self.seed, self.keeps_records = seed, keeps_records
        self.folder = folder  # of its checkpoint
        self.applied: dict[int, tuple[object, object]] = {}  # each pass's key, before and after its replay
        self.records: dict[int, tuple[object, Record]] = {}  # with their keys
        self.again: frozenset[int] = frozenset()  # the passes that are to run, whatever they have done before
        self.tracker, self.leftovers = tracker, Leftovers()
        self._keys: list[object] = []  # of the passes that have been read
        self._earlier: tuple[Tracker, list[object]] | None = None
        self.changed: dict[Facet, int] = {}  # with the last pass that has changed it
        self.traced: set[Path] = set()  # the objects that passes have assigned to
        self.is_plain = False  # the loop runs in the notebook now
        self._changes: list[int] = []  # the passes after which the work's variables were not as before
        self._lists: dict[str, Path] = {}  # that the work itself appends to, by label
        self._since = 0  # as in `LoopPlan`, of the present round
        self.half_done: int | None = None  # a pass whose replay has stopped in the middle
        self.broke_at: int | None = None
        self.done_steps: set[int] = set()  # those whose effects from an earlier run are still there
        self.redoes = True  # whether the passes that an earlier run has applied are replayed again
        self._namespace = namespace
        self._at_start: dict[str, object] = {}
        self._at_end: dict[str, object] = {}
        self._last_values: dict[str, object] = {}
        self.divide_anew(program)

    def divide_anew(self, program: Program) -> None:
        """Take the loop's code, which may have more bookkeeping than before."""
        self.shape, self._steps = program.plan.shape, program.steps
        self._roles = roles = program.division.roles
        self.collecting, self.shared = frozenset(roles.survey.collecting), frozenset(program.division.shared)
        self._appended = roles.outlets & roles.survey.rebound
        self._names = sorted(roles.sources | roles.counters | roles.outlets - roles.survey.bound)
        self._results = sorted(program.plan.results | roles.kept & roles.survey.rebound)
        self._at_start |= {name: self._mark(name) for name in self._names if name not in self._at_start}

    def begin_round(self, start: int) -> int:
        """Gives the first pass that has had no effect yet. Those that a resumed run skips have had theirs."""
        self._since = start
        while not self.redoes and self._since in self.applied:
            self._since += 1
        return self._since

    def note_replay(self, current: Pass, record: Record) -> None:
        """Note that a pass is about to be replayed from this record."""
        self.records.pop(current.index, None)
        if self.keeps_records:
            self.records[current.index] = current.key, spare_copy(record)
        if "assigned" in record:
            self.follow(record["assigned"])

    def note_applied(self, index: int, key: object, key_after: object, *, has_broken: bool) -> None:
        self.applied[index] = key, key_after
        self.broke_at = index if has_broken else self.broke_at

    def note_change(self, index: int) -> None:
        """Note that a pass has left the work's variables otherwise than it found them."""
        self._changes.append(index)

    def has_changes(self, first: int, end: int) -> bool:
        """Whether one of these passes has done so."""
        return bisect.bisect_left(self._changes, first) < bisect.bisect_left(self._changes, end)

    def follow(self, places: Iterable[Place]) -> None:
        """Note the lists that a pass is about to add to. Like bookkeeping, that must not be done twice."""
        for path, part in places:
            if part == ELEMENTS and label(path) not in self._lists:
                self._lists[label(path)] = path
                self._at_start.setdefault(label(path), self._mark(label(path)))

    def discard_from(self, index: int, *, keeps_later: bool, is_conflict: bool) -> None:
        """Forget the passes from this one on. With `keeps_later` their records stay, but for a conflict's."""
        del self._keys[index:]
        if not keeps_later:
            self.records = {at: each for at, each in self.records.items() if at < index}
        elif is_conflict:
            self.records.pop(index, None)

    def close(self) -> None:
        """Note how the cell has left the variables."""
        self._at_end, self._last_values = self._marks(), self._identities(self._results)

    def go_on_from(self, earlier: "LoopProgress", again: frozenset[int]) -> None:
        """Decide which steps of an earlier run to do again. Raises if no choice gives the plain result.

        `again` are the passes that are to run in any case.
        """
        if earlier.is_plain:
            raise Error(
                "The loop cannot be resumed: it was running in the notebook, where nothing notes how far a "
                "pass has come. Give its variables their first values again, and run it without --resume."
            )
        self._lists, self.traced = dict(earlier._lists), set(earlier.traced)
        self._at_start |= {name: self._mark(name) for name in self._lists}
        left, anew = self._compare(earlier)
        for group in self._groups():
            if group & left and group & anew:
                raise Error(
                    f"The loop cannot be resumed: `{min(group & anew)}` has been set anew, while "
                    f"`{min(group & left)}` still has the earlier passes' part. Set both anew, {_START_OVER}."
                )
            left |= group if group & left else set()
        has_gaps = len(earlier.applied) <= max(earlier.applied, default=-1)
        counted = left & self._roles.counters if anew else set()
        if left and (has_gaps or earlier.half_done is not None or counted):
            raise Error(
                f"The loop cannot be resumed: `{min(counted or left)}` has a part of the earlier run, to "
                "which the rest cannot be added in order. Give it its first value again, and then resume."
            )
        if left and (applied := again & earlier.applied.keys()):
            raise Error(
                f"Pass {min(applied)} cannot run again: `{min(left)}` has its part already, and the cell "
                "does not set it anew. Give it its first value again, and then retry."
            )
        if (lists := left & self._lists.keys()) and (anew or again):
            raise Error(
                f"The loop cannot be resumed: `{min(lists)}` still has the earlier passes' part, and they "
                f"must run again. Give it its first value again, {_START_OVER}."
            )
        self.leftovers = earlier.leftovers
        self.again, self._earlier = again, (earlier.tracker, earlier._keys)
        self.done_steps = {n for n, step in enumerate(self._steps) if step.names & left}
        are_values_lost = earlier._last_values != self._identities(earlier._last_values)
        self.redoes = bool(anew or (again and not left)) or (
            are_values_lost and not left & {*self._roles.counters, *self._lists}
        )
        self.applied, self.broke_at = dict(earlier.applied), earlier.broke_at
        self.records = dict(earlier.records) if earlier.shape == self.shape else {}
        if not self.redoes:
            self.changed, self._changes = dict(earlier.changed), list(earlier._changes)
        self._at_start |= {name: mark for name, mark in earlier._at_start.items() if name in left}

    def is_done(self, current: Pass) -> bool:
        """Whether an earlier run has left nothing of this pass to do."""
        if (keys := self.applied.get(current.index)) is None:
            return False
        if current.key not in keys and self.done_steps:
            raise Error(
                f"The loop cannot be resumed: item {current.index} is not the one that the earlier run had, "
                f"and the variables still have that run's part. Set them anew, {_START_OVER}."
            )
        return not self.redoes and current.key == keys[1]

    def track(self, current: Pass) -> None:
        """Give a pass the metrics, the text and the folder that it had in the earlier run."""
        index, (earlier, keys) = current.index, self._earlier or (None, [])
        self._keys.append(current.key)
        if (
            earlier is not None
            and index < len(keys)
            and current.key in (keys[index], *self.applied.get(index, ()))
        ):
            has_value = current.is_skipped or current.record is not None
            self.tracker.adopt(index, earlier, index, has_value=has_value, replays=not current.is_skipped)
            if not has_value and (index in self.applied or index in self.records):
                self.tracker.count_attempt(index)

    def record_for(self, current: Pass) -> Record | None:
        """An earlier run's record of the pass, if that had the same item and counters."""
        if current.index in self.again:
            return None
        key, record = self.records.get(current.index, (None, None))
        keys = (key, *self.applied.get(current.index, ()))
        return record if record and current.key in keys and self.fits(record, current) else None

    def fits(self, record: Record, current: Pass) -> bool:
        """Whether a record was made for this bookkeeping and these counters, and from the same variables."""
        is_outdated = self.has_changes(record.get("since", 0), self._since)
        has_counters = counter_key(record["counters"]) == (current.counter_key or counter_key(()))
        return record["shape"] == self.shape and has_counters and not is_outdated

    def _compare(self, earlier: "LoopProgress") -> tuple[set[str], set[str]]:
        """The variables that are as the earlier run left them, and those that are as it found them."""
        left, anew = set(self._appended if earlier.applied else ()), set[str]()
        for name, now in self._at_start.items():
            start, end = earlier._at_start.get(name), earlier._at_end.get(name)
            value = self._namespace.get(name)
            if name in self._roles.outlets:
                is_appended = isinstance(value, io.IOBase) and "a" in str(getattr(value, "mode", ""))
                is_lasting = is_appended or now == end
                (left if is_lasting else anew).update(
                    [name] if earlier.applied and _keeps_output(value) else []
                )
            elif start == end:
                anew.update([name] if now != end and earlier.applied else [])
            elif now in (start, end):
                (anew if now == start else left).add(name)
            else:
                raise Error(
                    f"The loop cannot be resumed: `{name}` is neither as the earlier run found it, nor as "
                    f"that left it. Give it its first value again, {_START_OVER}."
                )
        return left, anew

    def _groups(self) -> list[set[str]]:
        """The bookkeeping's names, in groups that share steps, and so are redone together or not at all."""
        groups: list[set[str]] = []
        for step in self._steps:
            joined = [group for group in groups if group & step.names]
            groups = [group for group in groups if group not in joined] + [set(step.names).union(*joined)]
        return groups

    def _marks(self) -> dict[str, object]:
        return {name: self._mark(name) for name in (*self._names, *self._lists)}

    def _mark(self, name: str) -> object:
        value = self._namespace.get(name)
        try:
            if name in self._lists:
                root, *steps = self._lists[name]
                value = functools.reduce(
                    part_at, steps, pkgutil.resolve_name(root) if ":" in root else self._namespace[root]
                )
            return _Same(value) if name in self._roles.outlets else content_key(value)
        except Exception:
            return id(value)

    def _identities(self, names: Iterable[str]) -> dict[str, object]:
        values = {name: self._namespace.get(name) for name in names}
        return {name: repr(value) if is_inert(value) else id(value) for name, value in values.items()}


class _Same:
    """Equal to another that holds the very same object."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _keeps_output(value: object) -> bool:
    """Whether what was written to it is still there.

    A bar or a logger only shows what it is told, and pyplot's figure ends with its cell.
    """
    is_bar = type(value) in traits.BARS
    return (
        not is_bar
        and value is not None
        and kind_of_value(value) not in (VariableKind.LOGGER, VariableKind.PYPLOT)
    )


def spare_copy(record: Record) -> Record:
    """The same record, with arrays of its own: the notebook's variables take over those that are replayed."""
    return {**record, "leaves": list(map(snapshot, record["leaves"]))}
