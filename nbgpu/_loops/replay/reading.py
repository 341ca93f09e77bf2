"""Reads a loop's passes ahead of their replay, and makes sure that the plain loop would have had the same."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbgpu._capture.mementos import content_key
from nbgpu._checkpoint.keys import keys_of
from nbgpu._engine.call import Failure
from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.refusals import refusal
from nbgpu._loops.records import Record
from nbgpu._loops.replay.grid import Targets
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.ledger import is_same
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.errors import Error

_YIELD_A_COPY = "Have the input yield a copy."


@dataclass(eq=False, slots=True)
class Pass:
    """One pass, from when its item is read until its bookkeeping is done."""

    index: int
    targets: Targets
    key: object  # equal for equal targets
    counters: tuple[object, ...] = ()
    payload: object = None  # its packed item, until the feed has that
    size: int = 0  # the bytes of its item and its record
    is_overwritten: bool = False  # the input has changed the item since, as one that reuses a buffer does
    is_skipped: bool = False  # an earlier run has done all of it
    record: Record | None = None
    failure: Failure | None = None


class PassReader:
    """Reads the passes of a loop, and notes each one's item by a key of its content.

    `shadow` is a second reading of the same input, for a loop whose bookkeeping may change that. It is read
    in step with the replay, as the plain loop would, and must give the same passes.
    """

    def __init__(
        self,
        program: Program,
        passes: Iterator[Targets],
        shadow: Iterator[Targets] | None,
        namespace: dict[str, Any],
        *,
        is_live: bool,
        length: int | None,
    ) -> None:
        self.is_live, self.length = is_live, length
        self.is_captured: Callable[[object], bool] = lambda _: False
        self.has_replayed = False  # since the last read
        self._program, self._division = program, program.division
        self._passes, self._shadow, self._namespace = passes, shadow, namespace
        self._names = sorted(self._division.survey.targets - self._division.roles.outlets)
        self._counters = {name: namespace[name] for name in program.plan.counters}
        self._previous: Pass | None = None
        self._all: collections.deque[Pass] | None = None

    def read(self) -> Pass | None:
        """The next pass, if there is one."""
        if self._all is not None:
            return self._all.popleft() if self._all else None
        previous, is_intact = self._previous, self.is_live
        if previous is not None and is_intact and self.has_replayed:  # The input is not to blame for that.
            is_intact = self.key_of(previous.targets) == previous.key
        targets, self.has_replayed = next(self._passes, None), False
        if previous is not None and is_intact:
            previous.is_overwritten = self.key_of(previous.targets) != previous.key
        index = 0 if previous is None else previous.index + 1
        self._previous = None if targets is None else Pass(index, targets, self.key_of(targets))
        return self._previous

    def read_all(self) -> list[tuple[object, ...]]:
        """Read to the end now, and give the targets' values. `read` then starts from the first pass."""
        self._all = passes = collections.deque(iter(self.read, None))
        if any(each.is_overwritten for each in passes):
            reason = "the input puts each item into the same object, and --checkpoint reads all items first"
            raise refusal(reason, self._division.where(*self._names), advice=_YIELD_A_COPY)
        return [self._values(each.targets) for each in passes]

    def count_ahead(self, current: Pass) -> None:
        """Give a pass its counters, and advance them."""
        if self._program.ahead is None:
            return
        current.counters = tuple(self._counters.values())
        names = {**self._namespace, **current.targets, **self._counters}
        try:
            exec(self._program.ahead, names)
        except Exception:  # The pass meets the same error.
            return
        self._counters = {name: names[name] for name in self._counters}
        for name, value in self._counters.items():
            if not is_inert(value):
                raise self._refusal(name, f"each pass changes `{name}`, and the next one's work needs it")

    def item_of(self, current: Pass) -> object:
        """What a worker is sent."""
        values = (*(current.targets[name] for name in self._program.plan.inputs), *current.counters)
        return values[0] if len(values) == 1 else values

    def key_of(self, targets: Targets) -> object:
        """A value that is equal for targets with equal content."""
        values = self._values(targets)
        return repr(values) if is_plain(values) else list(map(self._key_of_value, values))

    def confirm(self, current: Pass, *, follows_gap: bool) -> None:
        """Raise unless the passes before it have left this one's item and counters as the worker had them."""
        if current.is_overwritten:
            if name := self._needed_by_bookkeeping(current):
                reason = f"the input puts each item into the same `{name}`, which the bookkeeping needs later"
                raise self._refusal(name, reason, _YIELD_A_COPY)
        elif isinstance(current.key, list):
            for name, key in zip(self._names, current.key, strict=True):
                if self._key_of_value(current.targets[name]) != key:
                    reason = f"an earlier pass has changed what `{name}` holds in this one"
                    raise self._refusal(name, reason, "Give each pass an object of its own.")
        self.confirm_input(current)
        for name, value in zip(self._program.plan.counters, current.counters, strict=True):
            if not follows_gap and not is_same(self._namespace.get(name), value):
                raise self._refusal(name, f"`{name}` does not advance as its own line says")

    def confirm_input(self, current: Pass | None) -> None:
        """Raise unless the input, read only now, gives this pass; or for None, no more."""
        if self._shadow is not None:
            targets = next(self._shadow, None)
            if not (self._are_equal(targets, current) if targets and current else not (targets or current)):
                name = min(self._division.roles.written)
                raise self._refusal(name, f"the loop changes `{name}`, which its own items come from")

    def _values(self, targets: Targets) -> tuple[object, ...]:
        return tuple(targets[name] for name in self._names)

    def _are_equal(self, targets: Targets, current: Pass) -> bool:
        if self.key_of(targets) == current.key:
            return True
        # Equal values may have different pickles, so only the slower digest can tell that they differ.
        return keys_of([self._values(targets)])[0] == keys_of([self._values(current.targets)])[0]

    def _key_of_value(self, value: object) -> object:
        try:
            return repr(value) if is_plain(value) else content_key(value, self.is_captured)
        except Exception:  # It cannot be sent either, so it matters only if the notebook alone needs it.
            return id(value)

    def _needed_by_bookkeeping(self, current: Pass) -> str | None:
        """A changeable target that the pass's bookkeeping reads in the notebook, if there is one."""
        assert current.record is not None
        has_steps = len(current.record["events"]) > 1
        read = {path[0] for path, _ in current.record["places"] if has_steps} | self._division.roles.kept
        return next(
            (name for name in self._names if name in read and not is_inert(current.targets[name])), None
        )

    def _refusal(self, name: str, reason: str, advice: str = "") -> Error:
        return refusal(reason, self._division.where(name), advice=advice)
