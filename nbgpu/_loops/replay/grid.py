"""Reads a loop's items as the values of its targets. Directly nested loops become one grid."""

import ast
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from nbgpu._calls.inputs import Input
from nbgpu._calls.sources import Sources
from nbgpu._code.body import ITEM
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import CALLEE, LoopCell, nested_loop
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.variables import Describe, VariableKind
from nbgpu._loops.replay.bars import Bars, without_bar
from nbgpu._loops.replay.shadow import InputReach
from nbgpu._loops.replay.tape import Tape
from nbgpu._objects.kinds import is_inert

Targets = dict[str, Any]
_SIMPLE = (VariableKind.PLAIN, VariableKind.CONTAINER, VariableKind.IMPORT, VariableKind.OBJECT, None)


class Grid:
    """The passes of a loop, and of the nested loops that are mapped with it, which are its `levels`.

    `first` has the targets of the first pass, which is read ahead so that their values can be described.
    `target` takes the place of the loop's own.
    """

    def __init__(
        self,
        cell: LoopCell,
        loop: ast.For,
        items: Iterable[Any],
        namespace: dict[str, Any],
        sources: Sources,
        bars: Bars,
        *,
        is_live: bool,
        target: ast.expr | None = None,
    ) -> None:
        self.levels = [loop]
        self.is_live = is_live  # whether the user's code makes the items of any level
        self.latest: Targets = {}  # the targets' values so far, even where an inner loop was empty
        self._cell, self._namespace, self._sources, self._bars = cell, namespace, sources, bars
        self._tape: Tape | None = None
        self._rest = self._unpacked(target or loop.target, items, {})
        self.first = next(self._rest, None)

    def play(self, tape: Tape) -> None:
        """Take the passes from an earlier run's tape, in place of the items."""
        tape.rewind()
        self._tape, self.first, self.latest = tape, tape.first(), tape.latest
        while len(self.levels) < tape.depth and (inner := nested_loop(self.levels[-1])):
            self.levels.append(inner)

    def deepen(self, describe: Describe) -> bool:
        """Take in the next nested loop, if the outer values are immutable and its items can be made ahead."""
        inner, first, namespace = nested_loop(self.levels[-1]), self.first, self._namespace
        if inner is None or first is None or not all(map(is_inert, first.values())):
            return False
        if (changed := changed_below(inner, first, describe)) is None:
            return False
        sources = [namespace.get(name) for name in syntax.names_read(inner.iter) - first.keys()]
        if InputReach(sources, namespace).among(changed):
            return False
        self.levels.append(inner)
        self._rest = self._expanded(inner, self.plain_passes(), self._bars)
        self.first = next(self._rest, None)
        return True

    def passes(self) -> Tape:
        """The targets' values for each pass, to be read ahead. They can be had only once."""
        if self._tape is None:
            passes, depth = self.plain_passes(), len(self.levels)
            self._tape = Tape(passes, self._sources, self._bars, depth, self.latest, is_live=self.is_live)
        self.first = None
        return self._tape

    def plain_passes(self) -> Iterator[Targets]:
        """The same, for a loop that reads each only when it is due."""
        first, self.first = self.first, None
        return itertools.chain(iter([] if first is None else [first]), self._rest)

    def again(self, items: Iterable[Any]) -> Iterator[Targets]:
        """The passes for a second reading of the outermost loop's items."""
        passes = self._unpacked(self.levels[0].target, items, {})
        for inner in self.levels[1:]:
            passes = self._expanded(inner, passes, None)
        return passes

    def _expanded(self, inner: ast.For, passes: Iterable[Targets], bars: Bars | None) -> Iterator[Targets]:
        code, callee = self._cell.with_callees(inner.iter), without_bar if bars is None else bars.later
        for outer in passes:
            items = Input(eval(code, {**self._namespace, **outer, CALLEE: callee}))
            self.is_live |= items.is_live
            note_end = None if bars is None else bars.take_inner()
            yield from self._unpacked(inner.target, items, outer)
            if note_end is not None:
                note_end()

    def _unpacked(self, target: ast.expr, items: Iterable[Any], outer: Targets) -> Iterator[Targets]:
        code = self._cell.unpacker(target)
        for item in items:
            values = {**outer, ITEM: item}
            exec(code, self._namespace, values)
            del values[ITEM]
            self.latest |= values
            yield values


def changed_below(inner: ast.For, outer_targets: Iterable[str], describe: Describe) -> set[str] | None:
    """The names that a nested loop changes. None if its items need work, or one of those names."""
    own = syntax.names_bound(inner.target)
    survey = LoopSurvey({*outer_targets, *own}, inner.body, describe)
    reads = survey.reads(inner.iter)
    changed = set(survey.rebound | own | {write.name for write in survey.writes(*inner.body)})
    is_simple = all(survey.kind(name) in _SIMPLE for name in reads) and has_plain_target(inner)
    return changed if is_simple and changed.isdisjoint({*reads, *outer_targets}) else None


def has_plain_target(loop: ast.For) -> bool:
    return not any(isinstance(part, ast.Attribute | ast.Subscript) for part in ast.walk(loop.target))
