"""Runs a cell in the notebook, and decides at each outermost loop whether to map it."""

import ast
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

from nbgpu._calls.inputs import Input
from nbgpu._calls.options import Options, with_defaults
from nbgpu._calls.pool_options import say
from nbgpu._calls.results import ResultList, remember
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._environment import seeds
from nbgpu._loops.conflicts import Conflict
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.cell import LOOPS, LoopCell, nested_loop
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.variables import VariableKind
from nbgpu._loops.replay.driver import refuse_retry
from nbgpu._loops.replay.grid import Grid, has_plain_target
from nbgpu._loops.replay.mapped_loop import MappedLoop, run_plainly
from nbgpu._loops.replay.progress import LoopProgress
from nbgpu._loops.replay.shadow import Shadow
from nbgpu._loops.replay.variable_kinds import Variables
from nbgpu._util.errors import Error, OptionError

_ONLY_IN_WORKERS = ("checkpoint", "timeout", "retries", "keep_going", "isolate")

LoopKey = tuple[str, int]
"""A loop's targets, and how many loops with these its cell has mapped before it."""

_latest: dict[LoopKey, LoopProgress] = {}  # of the last cell, unless it ran to its end


class CellOptions(NamedTuple):
    """The options on a whole loop's line: those of any call, and its own."""

    of_calls: Options
    out: str | None
    copied: frozenset[str]
    is_strict: bool

    def why_strict(self) -> str:
        """The option that rules out a plain run, if one does."""
        given = [f"--{key.replace('_', '-')}" for key in _ONLY_IN_WORKERS if self.of_calls.get(key)]
        return " and ".join([*["--strict"] * self.is_strict, *given, *["--copy"] * bool(self.copied)])


class CellRun:
    """One run of a cell. `new_results` makes the list that has a slot for each pass of a loop."""

    def __init__(
        self,
        cell: LoopCell,
        namespace: dict[str, Any],
        pool: Callable[[], WorkerPool],
        options: CellOptions,
        new_results: Callable[[], ResultList],
    ) -> None:
        self.has_broken = False
        self._cell, self._namespace, self._pool, self._given = cell, namespace, pool, options
        self._options, self._out, self._new_results = options.of_calls, options.out, new_results
        self._history: dict[LoopKey, LoopProgress] = {}
        self._again: dict[LoopKey, frozenset[int]] = {}  # the passes that `.retry(only=)` names
        self._unmapped: dict[int, str] = {}  # by line, why a loop has no work for the workers
        self._told: set[str] = set()  # the lines that have been said, as a loop may run many times
        self._earlier = _take_history(namespace.get(self._out or ""), self._options)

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
        if not (self._history or self._told):
            for line in self._unmapped:
                self._tell_unmapped(line)
        return value

    def begin(self, number: int) -> None:
        """Say so if a loop is about to run a model in its heading, before that takes its time."""
        loop = self._cell.loops[number]
        describe = Variables(self._namespace, frozenset(), {})
        for call in (each for each in syntax.walk(loop.iter) if isinstance(each, ast.Call) and each.args):
            variable = describe(syntax.root(call.func) or "")
            is_run = isinstance(call.func, ast.Name) or getattr(call.func, "attr", "") in (
                "predict",
                "generate",
            )
            if is_run and variable and variable.kind in (VariableKind.NETWORK, VariableKind.MODEL):
                self._tell(
                    f"`{ast.unparse(call)}` in line {loop.lineno} runs in the notebook, as it makes the "
                    "items. To have the workers do that, loop over its inputs, and call it in the body."
                )

    def items(self, number: int, iterable: Any) -> Iterable[Any]:
        """What the cell's own `for` goes through: nothing if this has run the loop, and else its items."""
        cell, namespace = self._cell, self._namespace
        loop, self.has_broken = cell.loops[number], False
        if not has_plain_target(loop):
            advice = "Loop over a name, and assign that in the body's first line."
            self._fall_back(Conflict("its target is no plain name", lines=[loop.lineno], advice=advice), loop)
            return iterable  # type: ignore[no-any-return]
        items = Input(iterable)
        length = None if syntax.may_break(loop.body) else items.length()  # It may have no end.
        head = list(itertools.islice(items, 1))
        if not head:
            return ()
        grid = Grid(cell, loop, itertools.chain(iter(head), items), namespace, is_live=items.is_live)
        division = None
        with contextlib.suppress(Conflict):  # As a grid it may be sound. If not, this comes again.
            division = self._divide(grid)
        if division is not None and not division.has_work:
            self._unmapped[loop.lineno] = division.why_at_home()
            if len(cell.loops) == 1:
                self._tell_unmapped(loop.lineno)
            return itertools.chain(head, items.iterator)
        shadow = Shadow(loop, items.iterator, namespace, cell.filename)
        while nested_loop(grid.levels[-1]) and grid.deepen(self._describer(grid)):
            division = length = None
        if grid.first is not None:
            try:
                division = division or self._divide(grid)
                shadow.changed_by(division)
            except Conflict as found:
                conflict = found
            else:
                del head
                self._map(grid, shadow, division, length)
                return self._end_grid(grid)
            self._fall_back(conflict, loop, grid)
            if len(grid.levels) == 1:
                return itertools.chain(head, items.iterator)
            run_plainly(cell, grid, grid.passes(), namespace)
        return self._end_grid(grid)

    def _end_grid(self, grid: Grid) -> Iterable[Any]:
        outer = syntax.names_bound(*(level.target for level in grid.levels[:-1]))
        self._namespace.update({name: grid.latest[name] for name in outer & grid.latest.keys()})
        return ()

    def _fall_back(self, conflict: Conflict, loop: ast.For, grid: Grid | None = None) -> None:
        """Say that a loop is to run plainly from its start, or raise if it must not."""
        survey = self._survey(loop, grid)
        conflict.lines = conflict.lines or survey.lines_with(set(conflict.names))
        if why_strict := self._why_strict(survey):
            raise conflict.refusal(self._cell.lines, why_strict)
        self._tell(conflict.notice(self._cell.lines))

    def _survey(self, loop: ast.For, grid: Grid | None) -> LoopSurvey:
        return LoopSurvey(syntax.names_bound(loop.target), loop.body, self._describer(grid))

    def _why_strict(self, survey: LoopSurvey) -> str:
        names = sorted(
            name for name in survey.reads(*survey.body) if survey.kind(name) is VariableKind.LASTING
        )
        return self._given.why_strict() or (f"`{names[0]}`, which only the workers have" if names else "")

    def _tell_unmapped(self, line: int) -> None:
        self._tell(
            f"the loop in line {line} runs in the notebook, as {self._unmapped[line]}. --explain shows more."
        )

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            say(text)

    def _describer(self, grid: Grid | None) -> Variables:
        return Variables(self._namespace, self._pool().engine().lasting.names(), grid and grid.first or {})

    def _divide(self, grid: Grid) -> Division:
        body, targets = grid.levels[-1].body, set(grid.first or ())
        return Division(targets, body, self._describer(grid), self._given.copied, self._cell.lines)

    def _divider(self, grid: Grid, shadow: Shadow) -> Callable[..., Division]:
        """Gives a function that divides the loop in another way, or raises a `Conflict`."""
        body, targets, describe = grid.levels[-1].body, set(grid.first or ()), self._describer(grid)

        def divide(*lessons: Set[str], is_basic: bool = False) -> Division:
            copied, lines = self._given.copied, self._cell.lines
            division = Division(targets, body, describe, copied, lines, *lessons, is_basic=is_basic)
            shadow.changed_by(division)
            return division

        return divide

    def _map(self, grid: Grid, shadow: Shadow, division: Division, length: int | None) -> None:
        """Run the divided loop on the pool."""
        cell, namespace, loop = self._cell, self._namespace, grid.levels[0]
        for name in sorted(self._given.copied - namespace.keys()):
            raise OptionError(f"`{name}` cannot be copied: the notebook has no such variable.")
        heading, divide = ", ".join(sorted(division.survey.targets)), self._divider(grid, shadow)
        key = heading, sum(each == heading for each, _ in self._history)
        folder, division = self._folder(division, divide)
        earlier = self._earlier.get(key)
        if earlier is not None and not (self._options["resume"] or earlier.folder == folder):
            earlier = None
        if earlier is not None and (earlier.collecting or earlier.shared):
            with contextlib.suppress(Conflict):
                division = divide(earlier.collecting, earlier.shared)
        source = "".join(cell.lines[loop.lineno - 1 : loop.body[-1].end_lineno])
        program, results = Program(division, source, cell.filename), self._new_results()
        self._history[key] = progress = self._progress(program, results, folder, earlier, key)
        for line, model in division.models_at_home()[:1]:
            needed = max(step.source for step in program.steps if step.line == line)
            self._tell(
                f"line {line} runs `{model}` in the notebook, one pass after another, since it needs "
                f"`{needed}`. --explain shows more."
            )
        mapped = MappedLoop(cell, grid, shadow, program, divide, self._why_strict(division.survey))
        if self._out is not None:
            results._progress, namespace[self._out] = self._history, results
        try:
            self.has_broken = mapped.run(self._pool(), namespace, self._options, results, progress, length)
        finally:
            if self._out is not None and results._origin is not None:
                results._origin = results._origin._replace(retry=functools.partial(self._retry, key))

    def _folder(self, division: Division, divide: Callable[..., Division]) -> tuple[str | None, Division]:
        """The loop's folder in the checkpoint, and the division that its records are to have.

        `loop-1` has records of a basic division, and `loop-1b` of any other.
        """
        checkpoint = self._options["checkpoint"]
        if checkpoint is None:
            return None, division
        folder = os.path.join(checkpoint, f"loop-{len(self._history) + 1}")
        if not division.is_basic and os.path.isdir(folder):
            with contextlib.suppress(Conflict):
                basic = divide(is_basic=True)
                division = basic if basic.has_work else division
        return folder if division.is_basic else f"{folder}b", division

    def _retry(self, key: LoopKey, results: ResultList, function: object, only: Sequence[int] | None) -> None:
        """Run the cell as --resume would, and `only` in any case. `results` takes the new slots."""
        if function is not None:
            refuse_retry()
        namespace, out = self._namespace, self._out or ""
        if not self._history or namespace.get(out) is not results:
            raise Error(
                f"`{out}` no longer holds these passes, so they cannot be retried. Run their cell again."
            )
        options = self._given._replace(of_calls=with_defaults(self._options, resume=True))
        rerun = CellRun(self._cell, namespace, self._pool, options, self._new_results)
        rerun._again = {key: frozenset(only or ())}
        try:
            rerun.run()
        finally:
            fresh = namespace.get(out)
            if fresh is not results and isinstance(fresh, ResultList):
                results._become(fresh)
                namespace[out] = results
                remember(results)

    def _progress(
        self,
        program: Program,
        results: ResultList,
        folder: str | None,
        earlier: LoopProgress | None,
        key: LoopKey,
    ) -> LoopProgress:
        option = self._options["seed"]
        seed = seeds.peek() if option is None else seeds.choose_seed(option)
        progress = LoopProgress(
            program, self._namespace, seed, folder, results._tracker, keeps_records=self._out is not None
        )
        if earlier is not None:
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
