"""Runs a cell in the notebook, and decides at each outermost loop whether to map it."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

from nbgpu._calls.inputs import Input
from nbgpu._calls.options import Options, with_defaults
from nbgpu._calls.pool_options import say
from nbgpu._calls.results import ResultList, remember
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._environment import seeds
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import LOOPS, LoopCell, nested_loop
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.refusals import quoted
from nbgpu._loops.replay.driver import LoopDriver, refuse_retry
from nbgpu._loops.replay.grid import Grid, has_plain_target
from nbgpu._loops.replay.progress import LoopProgress
from nbgpu._loops.replay.reading import PassReader
from nbgpu._loops.replay.shadow import needs_shadow, without_bar
from nbgpu._loops.replay.variable_kinds import Variables
from nbgpu._util.errors import Error, OptionError

LoopKey = tuple[str, int]
"""A loop's targets, and how many loops with these its cell has mapped before it."""

_latest: dict[LoopKey, LoopProgress] = {}  # of the last cell, unless it ran to its end


class CellRun:
    """One run of a cell. `new_results` makes the list that has a slot for each pass of a loop."""

    def __init__(
        self,
        cell: LoopCell,
        namespace: dict[str, Any],
        pool: Callable[[], WorkerPool],
        options: Options,
        new_results: Callable[[], ResultList],
        *,
        out: str | None,
        copied: Set[str],
    ) -> None:
        self.has_broken = False
        self._cell, self._namespace, self._pool, self._options = cell, namespace, pool, options
        self._new_results, self._out, self._copied = new_results, out, copied
        self._history: dict[LoopKey, LoopProgress] = {}
        self._again: dict[LoopKey, frozenset[int]] = {}  # the passes that `.retry(only=)` names
        self._unmapped: dict[int, str] = {}  # by line, why a loop stayed in the notebook
        self._earlier = _take_history(namespace.get(out or ""), options)

    def run(self) -> object:
        """Give the value of the cell's last expression."""
        global _latest
        namespace, has_ended = self._namespace, False
        namespace[LOOPS] = self
        try:
            exec(self._cell.code, namespace)
            value, has_ended = self._cell.value and eval(self._cell.value, namespace), True
        finally:
            namespace.pop(LOOPS, None)
            for progress in self._history.values() if self._out or not has_ended else ():
                progress.close()
            _latest = {} if has_ended else self._earlier | self._history
        for line, reason in self._unmapped.items() if not self._history else ():
            say(f"the loop in line {line} ran in the notebook, as {reason}. --explain shows more.")
        return value

    def items(self, number: int, iterable: Any) -> Iterable[Any]:
        """What the cell's own `for` goes through: nothing if this has mapped the loop, and else its items."""
        cell, namespace = self._cell, self._namespace
        loop, self.has_broken = cell.loops[number], False
        if not has_plain_target(loop):
            raise OptionError(
                f"The loop's target must be one or more names.{quoted([loop.lineno], cell.lines)}"
            )
        items = Input(iterable)
        length = None if syntax.may_break(loop.body) else items.length()  # It may have no end.
        head = list(itertools.islice(items, 1))
        if not head:
            return ()
        grid = Grid(cell, loop, itertools.chain(iter(head), items), namespace)
        division = None
        with contextlib.suppress(*([Error] if nested_loop(loop) else [])):  # As a grid it may be sound.
            division = self._divide(grid)
        if division is not None and not division.has_work:
            self._unmapped[loop.lineno] = division.why_at_home()
            return itertools.chain(head, items.iterator)
        del head
        while grid.deepen(self._describer(grid)):
            division = length = None
        if grid.first is not None:
            self._map(grid, division or self._divide(grid), items, length)
        outer = syntax.names_bound(*(level.target for level in grid.levels[:-1]))
        namespace.update({name: grid.latest[name] for name in outer & grid.latest.keys()})
        return ()

    def _describer(self, grid: Grid) -> Variables:
        return Variables(self._namespace, self._pool().engine().lasting.names(), grid.first or {})

    def _divide(self, grid: Grid) -> Division:
        body, lines = grid.levels[-1].body, self._cell.lines
        return Division(set(grid.first or ()), body, self._describer(grid), self._copied, lines)

    def _map(self, grid: Grid, division: Division, items: Input, length: int | None) -> None:
        """Run the divided loop on the pool."""
        cell, namespace, loop = self._cell, self._namespace, grid.levels[0]
        for name in sorted(self._copied - namespace.keys()):
            raise OptionError(f"`{name}` cannot be copied: the notebook has no such variable.")
        shadow = None
        if needs_shadow(loop, items.iterator, division, namespace):
            shadow = grid.again(eval(cell.expression(without_bar(loop.iter)), namespace))
        source = "".join(cell.lines[loop.lineno - 1 : loop.body[-1].end_lineno])
        program, is_live = Program(division, source, cell.filename), items.is_live or grid.is_live
        reader = PassReader(program, grid.passes(), shadow, namespace, is_live=is_live, length=length)
        heading = ", ".join(sorted(division.survey.targets))
        key = heading, sum(each == heading for each, _ in self._history)
        results = self._new_results()
        progress = self._progress(program, results, key)
        driver = LoopDriver(self._pool(), program, reader, progress, namespace, self._options, results)
        self._history[key] = progress
        if self._out is not None:
            results._progress, namespace[self._out] = self._history, results
            results._origin = results._origin._replace(retry=functools.partial(self._retry, key))
        self.has_broken = driver.run()

    def _retry(self, key: LoopKey, results: ResultList, function: object, only: Sequence[int] | None) -> None:
        """Run the cell as --resume would, and `only` in any case. `results` takes the new slots."""
        if function is not None:
            refuse_retry()
        namespace, out = self._namespace, self._out or ""
        if not self._history or namespace.get(out) is not results:
            raise Error(
                f"`{out}` no longer holds these passes, so they cannot be retried. Run their cell again."
            )
        options = with_defaults(self._options, resume=True)
        rerun = CellRun(
            self._cell, namespace, self._pool, options, self._new_results, out=out, copied=self._copied
        )
        rerun._again = {key: frozenset(only or ())}
        try:
            rerun.run()
        finally:
            fresh = namespace.get(out)
            if fresh is not results and isinstance(fresh, ResultList):
                results._become(fresh)
                namespace[out] = results
                remember(results)

    def _progress(self, program: Program, results: ResultList, key: LoopKey) -> LoopProgress:
        earlier, keeps_records = self._earlier.get(key), self._out is not None
        checkpoint, option = self._options["checkpoint"], self._options["seed"]
        folder = None if checkpoint is None else os.path.join(checkpoint, f"loop-{len(self._history) + 1}")
        seed = seeds.peek() if option is None else seeds.choose_seed(option)
        progress = LoopProgress(
            program, self._namespace, seed, folder, results._tracker, keeps_records=keeps_records
        )
        if earlier is not None and (self._options["resume"] or earlier.folder == folder):
            progress.go_on_from(earlier, self._again.get(key, frozenset()))
            progress.seed = earlier.seed if option is None else seed
        return progress


def note_failed_start(named: object, options: Options) -> None:
    """Count a cell that does not compile as the latest run. `named` is what the name of `-o` holds."""
    global _latest
    _latest = _take_history(named, options)


def _take_history(named: object, options: Options) -> dict[LoopKey, LoopProgress]:
    """The earlier loops that a run goes on from. All else is forgotten: only the latest run is resumed."""
    global _latest
    latest, _latest = _latest, {}
    history: dict[LoopKey, LoopProgress] = (isinstance(named, ResultList) and named._progress) or {}
    if options["resume"]:
        return history or latest
    earlier = {key: each for key, each in latest.items() if each.folder and options["checkpoint"]}
    history.clear()
    return earlier
