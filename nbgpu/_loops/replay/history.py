"""Remembers the latest runs of a few cells, and finds the one that `--resume` is to go on from.

A cell may have been edited since it ran, and not every front end tells which cell is running. So the run is
taken whose cell was most like this one.
"""

import ast
import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

from nbgpu._calls.options import Options
from nbgpu._calls.results import ResultList
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import LoopCell
from nbgpu._loops.replay.progress import LoopProgress

_MOST_RUNS, _LATEST = 9, 3  # The latest stay even if they are complete.

LoopKey = tuple[str, int]
"""A loop's targets, and how many loops with these its cell has mapped before it."""


class CellText(NamedTuple):
    """What tells a cell from others: the front end's id, if there is one, its source, and its loops."""

    cell_id: str | None
    source: str
    headings: frozenset[str]
    bodies: frozenset[str]
    written: frozenset[str]  # the variables that the loops write to
    targets: frozenset[str]

    @classmethod
    def of(cls, cell: LoopCell, cell_id: str | None) -> "CellText":
        return cls(
            cell_id,
            ast.dump(cell.tree),
            frozenset(cell.lines[loop.lineno - 1].strip() for loop in cell.loops),
            frozenset(map(body_text, cell.loops)),
            frozenset(write.name for loop in cell.loops for write in syntax.writes(*loop.body)),
            frozenset(syntax.names_bound(*(loop.target for loop in cell.loops))),
        )

    def likeness(self, other: "CellText") -> tuple[bool, ...]:
        """What two cells have in common, the most telling first."""
        return (
            self.cell_id is not None and self.cell_id == other.cell_id,
            self.source == other.source,
            bool(self.bodies & other.bodies),
            bool(self.written) and self.written == other.written,
            bool(self.headings & other.headings),
        )

    def is_version_of(self, other: "CellText") -> bool:
        """Whether it is surely the same cell, perhaps edited."""
        has_id, has_source, has_body, has_written, has_heading = self.likeness(other)
        if self.cell_id is not None and other.cell_id is not None:
            return has_id or has_source
        return has_body or (has_written and has_heading)


@dataclasses.dataclass(eq=False)
class Run:
    """What a run of a cell has done, together with the runs that it went on from."""

    text: CellText
    loops: dict[LoopKey, LoopProgress] = dataclasses.field(default_factory=dict)
    plain: set[str] = dataclasses.field(default_factory=set)  # the bodies of the loops that were not mapped
    has_stopped_in_plain: bool = False  # such a loop was running when the cell raised
    has_ended: bool = False
    is_named: bool = False  # the results of `-o` hold it
    number: int = 0  # a later run has a higher one
    former_texts: list[CellText] = dataclasses.field(default_factory=list)

    def note_end(self, text: CellText, *, has_ended: bool) -> None:
        if text != self.text:
            self.former_texts = [*self.former_texts, self.text][-_MOST_RUNS:]
        self.text, self.has_ended = text, has_ended

    def likeness(self, text: CellText) -> tuple[bool, ...]:
        """What a cell has in common with this run's, in any of the versions that took part in it."""
        return max(map(text.likeness, [self.text, *self.former_texts]))

    @property
    def is_complete(self) -> bool:
        return self.has_ended and all(each.is_complete for each in self.loops.values())


_runs: list[Callable[[], Run | None]] = []  # the latest last
_numbers = itertools.count(1)


def body_text(loop: ast.For) -> str:
    return "\n".join(map(ast.dump, loop.body))


def begin(text: CellText, named: object, options: Options) -> Run:
    """The run that a cell goes on from, or else a new one. `named` is what the name of `-o` holds."""
    runs, own = _remembered(), _run_in(named)
    if options["resume"]:
        run = _to_resume(text, own if own and own.loops else None, runs) or Run(text)
    else:
        run = Run(text)
        stopped = _most_alike(text, [each for each in runs if not each.has_ended])
        if stopped is not None and options["checkpoint"]:
            inside = os.path.join(options["checkpoint"], "")
            run.loops = {
                key: each for key, each in stopped.loops.items() if (each.folder or "").startswith(inside)
            }
        if own is not None:
            own.loops = {}
        runs = [each for each in runs if each is not own and not any(each.likeness(text)[:2])]
    others = [each for each in runs if each is not run]
    for each in others:
        for progress in () if each.is_named else each.loops.values():
            progress.set_aside()
    _remember([each for each in others if not any(loop.is_too_long for loop in each.loops.values())])
    return run


def end(run: Run, *, is_resumed: bool) -> None:
    """Remember a run. However early it has failed, the earlier runs of its cell are not to be resumed."""
    runs, run.number = _remembered(), next(_numbers)
    if not (run.loops or run.has_ended or is_resumed):
        runs = [each for each in runs if not run.text.is_version_of(each.text)]
    if run.loops or not run.has_ended:
        runs.append(run)
    if len(runs) > _MOST_RUNS:
        runs.remove(next((each for each in runs[:-_LATEST] if each.is_complete or not each.loops), runs[0]))
    _remember(runs)
    if run.is_named and not run.has_ended:  # Its name may get another value before it is resumed.
        _runs[-1] = lambda: run


def note_failed_start(source: str, cell_id: str | None, named: object, options: Options) -> None:
    """Forget the earlier runs of a cell that does not compile now, unless it was to resume them."""
    if options["resume"]:
        return
    if (own := _run_in(named)) is not None:
        own.loops = {}
    lines = {line.strip() for line in source.splitlines()}

    def is_its(text: CellText) -> bool:
        return cell_id == text.cell_id if cell_id and text.cell_id else not lines.isdisjoint(text.headings)

    _remember([each for each in _remembered() if each is not own and not is_its(each.text)])


def _to_resume(text: CellText, own: Run | None, runs: list[Run]) -> Run | None:
    """The run that the name of `-o` holds, unless the cell has run since without a name."""
    if own is None:
        return _most_alike(text, runs)
    later = _most_alike(text, [each for each in runs if each.number > own.number and not each.is_named])
    return later if later and later.likeness(text) >= own.likeness(text) else own


def _most_alike(text: CellText, runs: list[Run]) -> Run | None:
    """A complete run must surely be this cell's: it would leave no pass of another cell to run."""

    def may_be_meant(run: Run) -> bool:
        if text.is_version_of(run.text):
            return True
        has_ids = text.cell_id is not None and run.text.cell_id is not None
        is_alike = any(run.likeness(text)[2 : 3 if has_ids else None])
        is_latest = run is _runs[-1]() and bool(text.targets & run.text.targets)
        return not run.is_complete and (is_alike or is_latest)

    return max(filter(may_be_meant, reversed(runs)), key=lambda run: run.likeness(text), default=None)


def _run_in(named: object) -> Run | None:
    return named._progress if isinstance(named, ResultList) else None


def _remembered() -> list[Run]:
    return [run for each in _runs if (run := each()) is not None]


def _remember(runs: list[Run]) -> None:
    """A run that has a name keeps all its records, so it goes with that name."""
    _runs[:] = [weakref.ref(run) if run.is_named else _holder(run) for run in runs]


def _holder(run: Run) -> Callable[[], Run]:
    return lambda: run
