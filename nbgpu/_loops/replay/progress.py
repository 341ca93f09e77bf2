"""What one run of a loop has done, so that a resumed run does each pass's bookkeeping exactly once.

That depends on the variables. If the cell begins with `scores = []`, the earlier passes must be replayed from
their records. If `scores` was made in another cell, it still has their part, and they must be skipped. So a
run notes each variable of the bookkeeping at its start and at its end, and the next run compares.

Without `-o`, records are kept only within an `Allowance`. Where that was not enough, the resumed run takes
back `scores = []`: it gives the variable the value that it had as the cell began, and skips the passes.
"""

import bisect
import functools
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

from nbgpu._calls.pool_options import say
from nbgpu._environment.seeds import Seed
from nbgpu._loops.divide.program import Program
from nbgpu._loops.records import Facet, Place, Record
from nbgpu._loops.replay.allowance import ALLOWED, OVERHEAD, WHEN_COMPLETE, Allowance, size_of, spare_copy
from nbgpu._loops.replay.fingerprints import content_of, identities_of
from nbgpu._loops.replay.leftovers import Leftovers
from nbgpu._loops.replay.outlets import Outlets
from nbgpu._loops.replay.reading import Pass, counter_key
from nbgpu._loops.replay.rewinding import BeforeGap, can_be_rebound
from nbgpu._loops.replay.tape import Tape
from nbgpu._objects.ledger import ELEMENTS, Path, label
from nbgpu._objects.parts import part_at
from nbgpu._tracking.tracker import Tracker
from nbgpu._util.errors import Error

NO_SKIPPING = "--resume cannot skip the finished passes of a loop that runs in the notebook."
_START_OVER = "or run the cell without --resume"
_MOST_REMEMBERED = 200_000  # passes of a complete run, once another cell has begun


class LoopProgress:
    """The passes that one run has applied, and their records: all with `keeps_records`, or as many as fit."""

    def __init__(
        self,
        program: Program,
        namespace: dict[str, Any],
        outlets: Outlets,
        seed: Seed | None,
        folder: str | None,
        tracker: Tracker,
        tape: Tape,
        allowance: Allowance,
        *,
        keeps_records: bool,
    ) -> None:
        self.seed, self.keeps_records = seed, keeps_records
        self.tape, self._allowance = tape, allowance
        self.is_complete = False  # the loop has ended, and no pass has failed
        self.folder = folder  # of its checkpoint
        self.applied: dict[int, tuple[object, object]] = {}  # each pass's key, before and after its replay
        self.records: dict[int, tuple[object, Record]] = {}  # with their keys
        self.again: frozenset[int] = frozenset()  # the passes that are to run, whatever they have done before
        self.tracker, self.leftovers = tracker, Leftovers()
        self._keys: list[object] = []  # of the passes that have been read
        self._earlier: tuple[Tracker, list[object]] | None = None
        self.changed: dict[Facet, int] = {}  # with the last pass that has changed it
        self.traced: set[Path] = set()  # the objects that passes have assigned to
        self.takes_stored = True  # records from its checkpoint
        self.is_plain = False  # the loop runs in the notebook now
        self.deferred_until: int | None = 0  # the passes before it, or all, have placeholders for batches
        self._left: set[str] = set()  # the variables that still have an earlier run's part
        self._changes: list[int] = []  # the passes after which the work's variables were not as before
        self._lists: dict[str, Path] = {}  # that the work itself appends to, by label
        self._since = 0  # as in `LoopPlan`, of the present round
        self.half_done: int | None = None  # a pass whose replay has stopped in the middle
        self.broke_at: int | None = None
        self.redoes = True  # whether the passes that an earlier run has applied are replayed again
        self._namespace, self._outlets = namespace, outlets
        self._at_start: dict[str, object] = {}
        self._at_end: dict[str, object] = {}
        self._last_values: dict[str, object] = {}
        self._after_loop: dict[str, object] = {}  # as `_at_end`, before the rest of the cell ran
        self._values_after_loop: dict[str, object] = {}
        self._objects: dict[str, object] = {}  # the identities of those in which the work has left something
        self._anew: set[str] = set()  # the variables to which this run adds the earlier passes again
        self._to_redo: set[int] = set()  # those of these passes that it has not come to
        self._before_gap: BeforeGap | None = None
        self._has_gap = self._has_other_shape = False
        self._finished: set[int] = set()  # in earlier runs, as long as none of these has had to run again
        self._keeps_item = True  # of the pass that is being replayed
        self.divide_anew(program)

    def divide_anew(self, program: Program) -> None:
        """Take the loop's code, which may have more bookkeeping than before."""
        self.shape, self._steps = program.plan.shape, program.steps
        roles = program.division.roles
        self._outlets.divide_anew(program.division)
        self._counters = frozenset(roles.counters)
        self._scratch = frozenset(roles.mirrored | roles.scratch)
        self.collecting, self.shared = frozenset(roles.survey.collecting), frozenset(program.division.shared)
        self._names = sorted(roles.sources | roles.counters | self._outlets.lasting)
        self._results = sorted(program.plan.results | roles.kept & roles.survey.rebound)
        self._at_start |= {name: self._mark(name) for name in self._names if name not in self._at_start}

    @property
    def done_steps(self) -> set[int]:
        """The steps whose effects from an earlier run are still there."""
        return {number for number, step in enumerate(self._steps) if step.names & self._left}

    def begin_round(self, start: int) -> int:
        """Gives the first pass that has had no effect yet. Those that a resumed run skips have had theirs."""
        self._since = start
        while not self.redoes and self._since in self.applied:
            self._since += 1
        return self._since

    def note_replay(self, current: Pass, record: Record) -> None:
        """Note that a pass is about to be replayed from this record."""
        self.records.pop(current.index, None)
        if self.keeps_records or self._allowance.claim(size_of(record)):
            self.records[current.index] = current.key, spare_copy(record)
        if self.tape.kept and self.folder is None:  # With a checkpoint, all items are held in any case.
            self._keeps_item = self._allowance.claim(max(current.size - record["size"], 0) + OVERHEAD)
        if current.index and current.index - 1 not in self.applied and not self._has_gap:
            self._note_gap()
        if "assigned" in record:
            self.follow(record["assigned"])

    def note_applied(self, index: int, key: object, key_after: object, *, has_broken: bool) -> None:
        self.applied[index] = key, key_after
        self.broke_at = index if has_broken else self.broke_at
        self._to_redo.discard(index)
        if not self._keeps_item:
            self.tape.drop(index, key_after)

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

    def end_loop(self, count: int | None) -> None:
        """Note how the loop has left the variables. `count` is that of its passes, unless it has raised."""
        if not self.done_steps:  # Nothing is left of them.
            self.applied = {index: keys for index, keys in self.applied.items() if index not in self._to_redo}
            self.broke_at = None if self.broke_at in self._to_redo else self.broke_at
            self._to_redo = set()
        self.is_complete = count is not None and len(self.applied) - len(self._to_redo) >= count
        self._earlier = None
        if self.is_complete:
            self.leftovers.files.wiped.clear()
        # What each pass overwrites is lost only if no pass is left to do that.
        overwritten = {*self._scratch, *(path[0] for path, _ in self.changed)} if self.is_complete else set()
        self._objects = self._identities({*overwritten, *(path[0] for path in self.traced)})
        if not self.is_plain:
            self._at_end = self._after_loop = self._marks()
            self._last_values = self._values_after_loop = self._identities(self._results)

    def close(self, *, has_ended: bool) -> None:
        """Note how the cell has left the variables. If all went well, only a little is worth keeping."""
        if self.keeps_records or not has_ended:
            self._at_end, self._last_values = self._marks(), self._identities(self._results)
        if has_ended and self.is_complete:
            self._keep_within(WHEN_COMPLETE)

    def set_aside(self) -> None:
        """Keep no more than the allowance, as another cell needs the memory now."""
        self._keep_within(ALLOWED)
        if self._before_gap is not None and self._before_gap.is_outdated:
            self._before_gap = None

    @property
    def is_too_long(self) -> bool:
        """Whether merely to remember its passes takes more memory than a complete run is worth."""
        return self.is_complete and not self.keeps_records and len(self.applied) > _MOST_REMEMBERED

    def variables(self) -> dict[str, object]:
        """The present values of the variables that the loop changes."""
        return {
            name: self._namespace[name]
            for name in (*self._names, *self._results, *self._objects)
            if name in self._namespace
        }

    def has_part_left(self) -> bool:
        """Whether a variable still has what the passes did to it."""
        marks = self._marks()
        return bool(self.applied) and any(
            marks[name] == self._at_end.get(name)
            and (self._outlets.keeps_output(name) if name in self._outlets.names else marks[name] != start)
            for name, start in self._at_start.items()
            if name in marks
        )

    def check_plain_run(self) -> None:
        """Raise if the rest is to run in the notebook, and would do an earlier run's bookkeeping again."""
        if (self.done_steps or self.tape.has_dropped()) and max(self.applied, default=-1) >= len(self._keys):
            self.is_plain = False
            raise cannot_go_on_plainly()
        if max(self._finished, default=-1) >= len(self._keys):
            say(NO_SKIPPING)

    def check_count(self, count: int) -> None:
        """Raise if the input has ended before the passes that the variables have from an earlier run."""
        is_left = self.done_steps or not self.redoes
        if is_left and self.broke_at is None and max(self.applied, default=-1) >= count:
            raise _other_item(count)

    def go_on_from(
        self, earlier: "LoopProgress", again: frozenset[int], before: Mapping[str, object]
    ) -> None:
        """Decide which steps of an earlier run to do again. Raises if no choice gives the plain result.

        `again` are the passes that are to run in any case. `before` are the earlier run's `variables`, as
        they were when this cell began.
        """
        if earlier.is_plain:
            raise was_plain()
        self._lists, self.traced = dict(earlier._lists), set(earlier.traced)
        self._at_start |= {name: self._mark(name) for name in self._lists}
        left, anew = self._compare(earlier)
        has_fewer = self.tape.length is not None and self.tape.length <= max(earlier.applied, default=-1)
        if anew and not (again or has_fewer) and self._put_back(earlier, anew, before):
            left, anew = left | anew, set()
        for group in self._groups():
            if group & left and group & anew:
                raise Error(
                    f"The loop cannot be resumed: {self._outlets.label(min(group & anew))} has been set "
                    f"anew, while `{min(group & left)}` still has the earlier passes' part. Set both anew, "
                    f"{_START_OVER}."
                )
            left |= group if group & left else set()
        if left and not (anew or again or left & self._outlets.names) and earlier._can_close_gap():
            earlier._return_to_gap()
        counted = left & self._counters if anew else set()
        counted |= left & earlier._anew if earlier._to_redo else set()
        if left and (earlier._lacks_passes() or earlier.half_done is not None or counted):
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
        if left and earlier.applied and earlier.deferred_until != 0 and self.deferred_until == 0:
            raise Error(
                "The loop cannot be resumed: the workers have read the earlier passes' batches, and now the "
                "notebook has to, as with --checkpoint. Resume with the earlier options, or give "
                f"`{min(left)}` its first value again."
            )
        self.leftovers = earlier.leftovers
        self.again, self._earlier = again, (earlier.tracker, earlier._keys)
        self._left = left
        are_values_lost = not (self._has_still(earlier._last_values) and self._has_still(earlier._objects))
        # Otherwise the names would end with the values of a pass that is not the last.
        are_values_lost |= has_fewer or (earlier._lacks_passes() and earlier._has_records())
        self.redoes = bool(anew or (again and not left)) or (
            are_values_lost and not left & {*self._counters, *self._lists}
        )
        if self.tape.has_dropped() and (anew or again or self.folder != earlier.folder):
            raise self.tape.sources.refusal("those of its finished passes were too large to keep")
        self.redoes &= not self.tape.has_dropped()
        self.applied, self.broke_at = dict(earlier.applied), earlier.broke_at
        self._anew, self._to_redo = anew, set(self.applied) if anew else set()
        self._finished = (earlier._finished | earlier.applied.keys() | earlier.records.keys()) - again
        self._has_other_shape = earlier.shape != self.shape
        self.records = {} if self._has_other_shape else dict(earlier.records)
        if not self.redoes:
            self.changed, self._changes = dict(earlier.changed), list(earlier._changes)
            self._allowance.spent += sum(
                size_of(self.records[at][1]) for at in self.applied.keys() & self.records
            )
        self._at_start |= {name: mark for name, mark in earlier._at_start.items() if name in left}

    def check_repeat(self) -> None:
        """Take over no record if the bookkeeping would not find its files as it has before."""
        if not (self.redoes and (name := self.leftovers.unrepeatable)):
            return
        cause = f"its bookkeeping has read `{name}`, which the loop has changed since"
        if self.done_steps and self._anew:
            raise Error(f"The loop cannot be resumed: {cause}. Set no variable anew, {_START_OVER}.")
        if not self.done_steps:
            say(f"the loop's finished passes run again, as {cause}. Give each pass files of its own.")
            self.records, self._finished, self.takes_stored = {}, set(), False

    def is_done(self, current: Pass) -> bool:
        """Whether an earlier run has left nothing of this pass to do."""
        if (keys := self.applied.get(current.index)) is None or current.conflict is not None:
            return False
        if current.key not in keys and self.done_steps:
            raise _other_item(current.index)
        return not self.redoes and current.key == keys[1]

    def track(self, current: Pass) -> None:
        """Give a pass the metrics, the text and the folder that it had in the earlier run."""
        index, (earlier, keys) = current.index, self._earlier or (None, [])
        self._keys.append(current.key)
        if index in self._finished and not current.is_skipped and current.record is None:
            self._finished = set()
            say(f"--resume runs finished passes again, from pass {index} on: {self._why_again(current)}")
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

    def _why_again(self, current: Pass) -> str:
        index, keys = current.index, self._earlier[1] if self._earlier else []
        if current.key not in (*keys[index : index + 1], *self.applied.get(index, ())):
            return "their items are not the same."
        if self._has_other_shape or index in self.records:
            return "the bookkeeping, or a variable that they read, is not the same."
        return "their records were not kept. `-o NAME` keeps all."

    def _has_records(self) -> bool:
        """Whether each pass that has been applied can be replayed."""
        return self.applied.keys() <= self.records.keys() or self.folder is not None

    def _lacks_passes(self) -> bool:
        """Whether a pass is missing before the last that has been applied."""
        return len(self.applied) <= max(self.applied, default=-1)

    def _note_gap(self) -> None:
        self._has_gap = True
        if not self._lacks_passes():
            changing = [name for name in self._names if name not in self._outlets.names]
            self._before_gap = BeforeGap(len(self.applied), changing, self._results, self._namespace)

    def _can_close_gap(self) -> bool:
        """Whether all that the passes after a failed one have done can be taken back."""
        is_seen = not (self._changes or self._lists or self._outlets.draw) and self.half_done is None
        gap = self._before_gap
        return gap is not None and is_seen and self._lacks_passes() and not self.tape.has_dropped(gap.index)

    def _return_to_gap(self) -> None:
        """Take back the bookkeeping of the passes after the first failed one. Their records stay."""
        gap = self._before_gap
        assert gap is not None
        if gap.restore():
            self._finished |= self.applied.keys()
            self.applied = {index: keys for index, keys in self.applied.items() if index < gap.index}
            self.broke_at = self._before_gap = None
            self.end_loop(None)

    def _put_back(self, earlier: "LoopProgress", anew: set[str], before: Mapping[str, object]) -> bool:
        """Give variables that the cell has set anew their values from `before`, if that spares passes.

        Those must be what the earlier loop left, and be all that its passes have done.
        """
        is_same = earlier.shape == self.shape
        can_replay = earlier._has_records() and not (
            self.tape.has_dropped() or earlier.leftovers.unrepeatable
        )
        if not is_same or can_replay:
            return False
        has_other_effects = (
            earlier._changes or earlier._lists or self._outlets.draw or anew & self._outlets.names
        )
        if has_other_effects or earlier._to_redo or not self._has_still(earlier._objects):
            return False
        if earlier.half_done is not None or (earlier._lacks_passes() and not earlier._can_close_gap()):
            return False
        for name in anew:
            if name not in before or self._at_start[name] != earlier._at_start.get(name):
                return False
            if content_of(before[name]) != earlier._after_loop.get(name):
                return False
        results = {name: before.get(name) for name in earlier._values_after_loop}
        if identities_of(results) != earlier._values_after_loop or not can_be_rebound(anew, self._namespace):
            return False
        self._namespace.update({name: before[name] for name in {*anew, *results} & before.keys()})
        return True

    def _keep_within(self, most: int) -> None:
        """Let go of the records, and of the finished passes' items, if they take more than so many bytes."""
        if not self.keeps_records and sum(size_of(record) for _, record in self.records.values()) > most:
            self._finished |= self.records.keys()
            self.records = {}
        if self._allowance.spent > most or (self.folder is not None and self.is_complete):
            for index, (_, key) in self.applied.items() if self.tape.kept else ():
                self.tape.drop(index, key)

    def _compare(self, earlier: "LoopProgress") -> tuple[set[str], set[str]]:
        """The variables that are as the earlier run left them, and those that are as it found them."""
        left, anew = set[str](), set[str]()
        for name, now in self._at_start.items():
            start, end = earlier._at_start.get(name), earlier._at_end.get(name)
            if name in self._outlets.names:
                if earlier.applied and (has_part := self._outlets.has_part(name, end)) is not None:
                    (left if has_part else anew).add(name)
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
        if name in self._outlets.names:
            return self._outlets.mark(name)
        value = self._namespace.get(name)
        try:
            if name in self._lists:
                root, *steps = self._lists[name]
                value = functools.reduce(
                    part_at, steps, pkgutil.resolve_name(root) if ":" in root else self._namespace[root]
                )
        except Exception:
            return id(value)
        return content_of(value)

    def _has_still(self, identities: dict[str, object]) -> bool:
        return identities == self._identities(identities)

    def _identities(self, names: Iterable[str]) -> dict[str, object]:
        return identities_of({name: self._namespace.get(name) for name in names})


def was_plain() -> Error:
    return Error(
        "The loop cannot be resumed: it was running in the notebook, where nothing notes how far a "
        "pass has come. Give its variables their first values again, and run it without --resume."
    )


def cannot_go_on_plainly() -> Error:
    return Error(
        "The loop cannot be resumed: it has to run in the notebook now, where no pass can be skipped. "
        "Give its variables and its input their first values again, and run it without --resume."
    )


def _other_item(index: int) -> Error:
    return Error(
        f"The loop cannot be resumed: item {index} is not the one that the earlier run had, "
        f"and the variables still have that run's part. Set them anew, {_START_OVER}. "
        "An input that is shuffled gives the same items only if it is seeded as it was then."
    )
