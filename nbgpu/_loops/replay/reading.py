"""Reads a loop's passes ahead of their replay, and makes sure that the plain loop would have had the same."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from nbgpu._capture.mementos import content_key
from nbgpu._checkpoint.keys import keys_of
from nbgpu._engine.call import Failure
from nbgpu._loops.conflicts import Conflict, LateConflict, Remedy
from nbgpu._loops.divide.program import Program
from nbgpu._loops.records import Record
from nbgpu._loops.replay.grid import Targets
from nbgpu._loops.replay.tape import Dropped, Tape
from nbgpu._loops.replay.undo import Snapshot
from nbgpu._loops.streams import GENERATORS, set_states, states_of
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.patches import snapshot
from nbgpu._transfer.pickling.pickler import is_plain

_YIELD_A_COPY = "Have the input yield a copy."


@dataclass(eq=False, slots=True)
class Pass:
    """One pass, from when its item is read until its bookkeeping is done."""

    index: int
    targets: Targets
    key: object  # equal for equal targets
    is_overwritten: bool = False  # the input has changed the item since, as one that reuses a buffer does
    saved: Snapshot | None = None  # of its item, where the input may do so
    is_confirmed: bool = False  # by the shadow
    # The rest is of one round.
    counters: tuple[object, ...] = ()
    counter_key: object = ()  # equal for equal counters
    payload: object = None  # its packed item, until the feed has that
    size: int = 0  # the bytes of its item and its record
    is_skipped: bool = False  # an earlier run has done all of it
    record: Record | None = None
    failure: Failure | None = None
    conflict: Conflict | None = None  # that was found before it could run


class PassReader:
    """Reads the passes of a loop, and notes each one's item by a key of its content.

    `shadow` is a second reading of the same input, for a loop that may change that. It is read in step with
    the replay, as the plain loop would, and must give the same passes.
    """

    def __init__(self, program: Program, passes: Tape, namespace: dict[str, Any], *, is_live: bool) -> None:
        self.is_live = is_live
        self.shadow: Iterator[Targets] | None = None
        self.shadowed = ""  # the variable for whose sake there is one
        self.has_replayed = False  # what may have changed an item, since the last read
        self.count = 0  # of the passes that the input has given
        self.is_exhausted = False
        self.error: Exception | None = None  # with which the input has ended
        self.conflict_at: Callable[[int], Conflict | None] | None = None  # of a pass, by its index alone
        self._passes, self._namespace = passes, namespace
        self._unread: Iterator[Targets] = passes
        self._first = 0  # the index of the first pass that `_unread` has given
        self._previous: Pass | None = None
        self._waiting: collections.deque[Pass] = collections.deque()  # read, and not part of a round
        self._reuses_buffer = False
        self._has_patched = False
        self._is_uncounted = False  # a pass has finished, and the bars have not been told
        self.begin_round(program, lambda _: False)

    def begin_round(self, program: Program, is_captured: Callable[[object], bool]) -> None:
        """Take the round's code and the counters' present values. `is_captured` is as in `LatePacker`."""
        self._program, self._division, self._is_captured = program, program.division, is_captured
        self._names = sorted(self._division.survey.targets - self._division.roles.outlets)
        self._counters = {name: self._namespace.get(name) for name in program.plan.counters}

    @property
    def has_waiting(self) -> bool:
        """Whether the next pass has been read before."""
        return bool(self._waiting)

    @property
    def has_ended(self) -> bool:
        """Whether it is known that no pass is left."""
        return self.is_exhausted and not self._waiting and self.shadow is None

    def read(self) -> Pass | None:
        """The next pass, if there is one."""
        current: Pass | None
        if self._waiting:
            current = self._waiting.popleft()
            self._restore_item(current)
            current.key = self.key_of(current.targets)
        else:
            current = self._read_input()
        if current is not None and self.conflict_at is not None:
            current.conflict = self.conflict_at(current.index)
        return current

    def read_anew(self, convert: Callable[[list[Targets], Iterator[Targets]], Iterator[Targets]]) -> None:
        """Between rounds: go on with what a function makes of the waiting passes and of all later ones."""
        if not self.count:  # The first pass has been taken from the input before the reader began.
            self._waiting.extend(filter(None, [self._read_input()]))
        waiting = [each.targets for each in self._waiting]
        self._unread = convert(waiting, self._passes if self.error is None else _raising(self.error))
        self._first = self.count = self.count - len(waiting)
        self._waiting.clear()
        self._previous = self.error = self.conflict_at = None
        self.is_live, self.is_exhausted = True, False

    def give_back(self, passes: Iterable[Pass]) -> None:
        """Have `read` give these passes again, before any other."""
        fresh = [
            Pass(each.index, each.targets, each.key, each.is_overwritten, each.saved, each.is_confirmed)
            for each in passes
        ]
        self._waiting.extendleft(reversed(fresh))
        if self._previous is not None and fresh and fresh[-1].index == self._previous.index:
            self._previous = fresh[-1]

    def read_all(self) -> list[tuple[object, ...]]:
        """Read to the end now, and give the targets' values. `read` then starts from the first pass."""
        self._waiting.extend(iter(self._read_input, None))
        if any(each.is_overwritten for each in self._waiting):
            reason = "the input puts each item into the same object, and --checkpoint reads all items first"
            raise Conflict(reason, self._names, advice=_YIELD_A_COPY)
        return [self._values(each.targets) for each in self._waiting]

    def rest(self) -> Iterator[Targets]:
        """All passes that are left, each read only when it is due."""
        self._passes.go_on_plainly()
        while self._waiting and (self.shadow is None or self._waiting[0].is_confirmed):
            current = self._waiting.popleft()
            self._restore_item(current)
            self._move_bars()
            yield current.targets
            self.note_finished()
        if self.shadow is None and self.error is not None:
            raise self.error
        if self._is_uncounted:
            self._passes.bars.count_one()
        for targets in self._unread if self.shadow is None else self.shadow:
            yield targets
            if self.shadow is None:
                self.note_finished()
            else:
                self._passes.bars.count_one()

    def begin_shadow(self, passes: Iterator[Targets], name: str, current: Pass) -> bool:
        """Take a second reading, which is to go on after this pass. False if it has not that same pass."""
        targets = next(itertools.islice(passes, current.index, None), None)
        self.shadow, self.shadowed, current.is_confirmed = passes, name, True
        return targets is not None and self._are_equal(targets, current)

    def count_ahead(self, current: Pass) -> None:
        """Give a pass its counters, and advance them. Raises the conflict of one that cannot run."""
        if current.conflict is not None:
            raise current.conflict
        ahead = self._program.ahead
        if ahead is None:
            return
        current.counters = tuple(self._counters.values())
        current.counter_key = counter_key(current.counters)
        counters = {name: snapshot(value) for name, value in self._counters.items()}
        names = {**self._namespace, **current.targets, **counters}
        before = None if self._division.is_basic else states_of(GENERATORS)
        try:
            exec(ahead, names)
        except Exception:  # The pass meets the same error.
            return
        self._counters = {name: names[name] for name in self._counters}
        if before is not None and states_of(GENERATORS) != before:
            set_states(before)
            raise self._chain(min(self._counters))
        for name, value in self._counters.items():
            if not (is_inert(value) or hasattr(type(value), "shape")):
                raise self._chain(name)

    def item_of(self, current: Pass) -> object:
        """What a worker is sent."""
        values = (*(current.targets[name] for name in self._program.plan.inputs), *current.counters)
        return values[0] if len(values) == 1 else values

    def key_of(self, targets: Targets) -> object:
        """A value that is equal for targets with equal content."""
        if type(targets) is Dropped:
            return targets.key
        values = self._values(targets)
        return repr(values) if is_plain(values) else list(map(self._key_of_value, values))

    def note_replay(self, *, has_patched: bool) -> None:
        """Note that the loop's own code has run. With `has_patched` it may have changed an item."""
        self.has_replayed |= has_patched
        self._has_patched |= has_patched

    def note_finished(self) -> None:
        """Note that the oldest pass has had all its effects, and has not ended the loop."""
        self._is_uncounted = True
        if self.shadow is None:  # Otherwise only the shadow can tell whether the bars have come to their end.
            self._move_bars()

    def confirm(self, current: Pass, *, follows_gap: bool) -> None:
        """Raise unless the passes before it have left this one's item and counters as the worker had them."""
        self.confirm_input(current)
        if not current.is_overwritten and isinstance(current.key, list):
            for name, key in zip(self._names, current.key, strict=True):
                if self._key_of_value(current.targets[name]) == key:
                    continue
                if self._has_patched or not self.is_live:
                    reason = f"an earlier pass changes what `{name}` holds in a later one"
                    raise Conflict(
                        reason, [name], Remedy.RETRY, advice="Give each pass an object of its own."
                    )
                current.is_overwritten = True
                self._note_reuse()
        if current.is_overwritten and (needed := self._needed_by_bookkeeping(current)):
            reason = f"the input puts each item into the same `{needed}`, which the bookkeeping needs later"
            raise Conflict(reason, [needed], advice=_YIELD_A_COPY)
        if not follows_gap and self.has_counted_since(current):
            raise self._chain(self._program.plan.counters[0])

    def has_counted_since(self, current: Pass) -> bool:
        """Whether the notebook's counters differ from those with which a pass begins."""
        names = self._program.plan.counters
        return bool(names) and counter_key(map(self._namespace.get, names)) != current.counter_key

    def confirm_input(self, current: Pass | None) -> None:
        """Raise unless the input, read only now, gives this pass; or for None, no more."""
        if not self.is_next(current):
            reason = f"the loop changes `{self.shadowed}`, which its own items come from"
            raise Conflict(reason, [self.shadowed], advice="Collect the results in another variable.")

    def is_next(self, current: Pass | None) -> bool:
        """Whether the shadow agrees. If not, `rest` begins with what it has in that place."""
        if self.shadow is None or (current and current.is_confirmed):
            self._move_bars()
            return True
        targets = next(self.shadow, None)
        if self._are_equal(targets, current) if targets and current else not (targets or current):
            if current:
                current.is_confirmed = True
            self._move_bars()
            return True
        self.shadow = itertools.chain([targets] if targets else [], self.shadow)
        return False

    def _read_input(self) -> Pass | None:
        if self.error is not None:
            raise self.error
        previous, is_intact = self._previous, self.is_live
        if previous is not None and is_intact and self.has_replayed:  # The input is not to blame for that.
            is_intact = self.key_of(previous.targets) == previous.key
        try:
            targets, self.has_replayed = next(self._unread, None), False
        except Exception as error:
            self.error = error
            raise
        if previous is not None and is_intact:
            previous.is_overwritten = self.key_of(previous.targets) != previous.key
            if previous.is_overwritten:
                self._note_reuse()
        if targets is None:
            self._previous, self.is_exhausted = None, True
            return None
        self._previous = current = Pass(self.count, targets, self.key_of(targets))
        if (
            self.is_live
            and (self.count == self._first or self._reuses_buffer)
            and isinstance(current.key, list)
        ):
            current.saved = Snapshot(each for each in self._values(targets) if not self._is_captured(each))
        self.count += 1
        return current

    def _move_bars(self) -> None:
        if self._is_uncounted:
            self._is_uncounted = False
            self._passes.bars.note_finished()

    def _note_reuse(self) -> None:
        self._reuses_buffer, self._passes.loss = True, "it has put each into the same object"

    def _restore_item(self, current: Pass) -> None:
        """Put a pass's item back into a buffer that the input has used again."""
        if self._reuses_buffer and not (
            current.saved.restore() if current.saved else not current.is_overwritten
        ):
            raise LateConflict("the input puts each item into the same object", self._names)

    def _values(self, targets: Targets) -> tuple[object, ...]:
        return tuple(targets[name] for name in self._names)

    def _are_equal(self, targets: Targets, current: Pass) -> bool:
        if self.key_of(targets) == current.key:
            return True
        # Equal values may have different pickles, so only the slower digest can tell that they differ.
        return keys_of([self._values(targets)])[0] == keys_of([self._values(current.targets)])[0]

    def _key_of_value(self, value: object) -> object:
        try:
            return repr(value) if is_plain(value) else content_key(value, self._is_captured)
        except Exception:  # It cannot be sent either, so it matters only if the notebook alone needs it.
            return id(value)

    def _needed_by_bookkeeping(self, current: Pass) -> str | None:
        """A changeable target that the pass's bookkeeping reads in the notebook, if there is one."""
        if current.record is None:
            return None
        has_steps = len(current.record["events"]) > 1
        read = {path[0] for path, _ in current.record["places"] if has_steps} | self._division.roles.kept
        return next(
            (name for name in self._names if name in read and not is_inert(current.targets[name])), None
        )

    def _chain(self, name: str) -> Conflict:
        return Conflict(f"each pass changes `{name}`, and the next one's work needs it", [name])


def _raising(error: Exception) -> Iterator[Targets]:
    yield from ()
    raise error


def counter_key(counters: Iterable[object]) -> object:
    """A value that is equal for equal counters."""
    values = tuple(counters)
    return repr(values) if is_plain(values) else keys_of([values])[0][0]
