"""Runs a cell in the notebook, and decides at each outermost loop whether to map it."""

import ast
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from nbgpu._calls.inputs import Input
from nbgpu._calls.options import Options, with_defaults
from nbgpu._calls.pool_options import say
from nbgpu._calls.results import ResultList, remember
from nbgpu._calls.sources import Sources
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._environment import seeds
from nbgpu._loops.conflicts import Conflict
from nbgpu._loops.divide import syntax
from nbgpu._loops.divide.catching import can_catch
from nbgpu._loops.divide.cell import LOOPS, LoopCell, nested_loop
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.survey import LoopSurvey
from nbgpu._loops.divide.variables import Describe, VariableKind
from nbgpu._loops.replay.allowance import Allowance
from nbgpu._loops.replay.bars import Bars, make_room_above
from nbgpu._loops.replay.batches import DeferredBatches, Divide, HandBack, defer, read_here
from nbgpu._loops.replay.driver import refuse_retry
from nbgpu._loops.replay.epochs import Epoch, epoch_for, epochs_in
from nbgpu._loops.replay.grid import Grid, has_plain_target
from nbgpu._loops.replay.history import LoopKey
from nbgpu._loops.replay.mapped_loop import MappedLoop, run_plainly
from nbgpu._loops.replay.outlets import Outlets
from nbgpu._loops.replay.progress import LoopProgress, cannot_go_on_plainly
from nbgpu._loops.replay.resuming import Resumption
from nbgpu._loops.replay.shadow import Shadow
from nbgpu._loops.replay.tape import Tape
from nbgpu._loops.replay.variable_kinds import Variables
from nbgpu._util.errors import Error, OptionError
from nbgpu._util.signals import interrupts_ignored

_ONLY_IN_WORKERS = ("checkpoint", "timeout", "retries", "keep_going", "isolate")


class CellOptions(NamedTuple):
    """The options on a whole loop's line: those of any call, and its own."""

    of_calls: Options
    out: str | None
    copied: frozenset[str]
    is_strict: bool
    cell_id: str | None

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
        self._again: dict[LoopKey, frozenset[int]] = {}  # the passes that `.retry(only=)` names
        self._unmapped: dict[int, str] = {}  # by line, why a loop has no work for the workers
        self._told: set[str] = set()  # the lines that have been said, as a loop may run many times
        named = namespace.get(self._out or "")
        self._resumption = Resumption(cell, options.cell_id, namespace, named, self._options, self._tell)
        self._mapped = self._resumption.loops
        self._allowance = Allowance()
        self._sources: Sources | None = None  # of the loop that is about to begin

    def run(self) -> object:
        """Give the value of the cell's last expression."""
        namespace, resumption = self._namespace, self._resumption
        namespace[LOOPS] = self
        try:
            resumption.begin()
            resumption.copy_files()
            self._make_room(each for each in self._cell.tree.body if each not in self._cell.loops)
            exec(self._cell.code, namespace)
            value = self._cell.value and eval(self._cell.value, namespace)
        except BaseException as error:
            resumption.end(error)
            raise
        finally:
            namespace.pop(LOOPS, None)
        resumption.end(None)
        if not (self._mapped or self._told):
            for line in self._unmapped:
                self._tell_unmapped(line)
        return value

    def begin(self, number: int) -> Iterable[Any] | None:
        """Prepare for a loop's heading. Gives a stand-in for its value if it must not be evaluated again."""
        loop = self._cell.loops[number]
        code, text = self._cell.expression(loop.iter), ast.unparse(loop.iter)
        form = [ast.dump(part) for each in _nest(loop) for part in (each.target, each.iter)]
        self._sources = sources = Sources(code, text, self._namespace, form)
        if self._resumption.tape_for(loop, sources, is_evaluated=False) is not None:
            return iter(())  # As `list(rows)` does, it would take further items at once.
        self._tell_of_models(loop)
        self._make_room(each.iter for each in _nest(loop))
        return None

    def argument(self, function: object, value: object) -> object:
        """What a function in a loop's heading is to iterate over."""
        return epoch_for(value) if self._may_defer and (function is enumerate or function is zip) else value

    @property
    def _may_defer(self) -> bool:
        """Whether the workers may read a loader's batches. A checkpoint's keys are digests of those."""
        return self._options["checkpoint"] is None and not self._given.copied

    def _make_room(self, code: Iterable[ast.AST]) -> None:
        if not self._options["quiet"]:
            make_room_above(code)

    def _tell_of_models(self, loop: ast.For) -> None:
        """Say so if a loop is about to run a model in its heading, before that takes its time."""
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
        loop, self.has_broken = self._cell.loops[number], False
        if not has_plain_target(loop):
            advice = "Loop over a name, and assign that in the body's first line."
            self._fall_back(Conflict("its target is no plain name", lines=[loop.lineno], advice=advice), loop)
            return iterable  # type: ignore[no-any-return]
        sources, self._sources = self._sources, None
        items = Input(epoch_for(iterable) if self._may_defer else iterable)
        assert sources is not None
        del iterable  # A traceback holds this frame, and must not keep a generator from ending.
        sources.search(items.iterator, is_live=items.is_live)
        tape = self._resumption.tape_for(loop, sources, is_evaluated=True)
        if tape is not None:
            return self._play(loop, tape, sources)
        bars = Bars()
        try:
            plain = self._read_and_map(loop, items, sources, bars)
        except BaseException:
            bars.close()
            if not any(each.tape.sources is sources and sources.all for each in self._mapped.values()):
                items.release()
            raise
        if plain is not None:
            return _closing(plain, bars) if bars else plain
        bars.close()
        items.release()
        return ()

    def _read_and_map(
        self, loop: ast.For, items: Input, sources: Sources, bars: Bars
    ) -> Iterable[Any] | None:
        """Run the loop, or else give its items."""
        cell, namespace = self._cell, self._namespace
        length = _length(items, loop)
        head: list[Any] = []
        try:
            with epochs_in(items.iterator if self._may_defer else ()) as epochs:
                defer(epochs)
                bars.take(sources.bars)
                try:
                    head += itertools.islice(items, 1)
                finally:
                    bars.let_go()
            if head and epochs:
                if self._map_deferring(loop, head[0], items, epochs, sources, bars, length):
                    return None
                head = [read_here(epochs, head[0])]
        finally:
            sources.observe()
            bars.keeps_log = bool(sources.all)
        del epochs  # A traceback must not keep a loader's processes alive.
        if not head:
            self._resumption.note_empty(loop)
            return None
        all_items = itertools.chain(iter(head), items)
        grid = Grid(cell, loop, all_items, namespace, sources, bars, is_live=items.is_live)
        division = None
        with contextlib.suppress(Conflict):  # As a grid it may be sound. If not, this comes again.
            division = self._divide(grid)
        if division is not None and not division.has_work:
            self._unmapped[loop.lineno] = division.why_at_home()
            if len(cell.loops) == 1:
                self._tell_unmapped(loop.lineno)
            self._resumption.note_plain(loop)
            return itertools.chain(head, items.iterator)
        shadow = self._shadow(loop, items.iterator, sources)
        while nested_loop(grid.levels[-1]) and grid.deepen(self._describer(grid)):
            division = length = None
        if grid.first is not None:
            try:
                division = division or self._divide(grid)
                if shadow.changed_by(division) and (bars or division.may_break):
                    length = None  # Any pass may turn out to be the last.
            except Conflict as found:
                conflict = found
            else:
                del head, all_items
                self._map(grid, shadow, division, length)
                self._end_grid(grid)
                return None
            self._fall_back(conflict, loop, grid)
            if len(grid.levels) == 1:
                return itertools.chain(head, items.iterator)
            run_plainly(cell, grid, grid.plain_passes(), namespace)
        self._end_grid(grid)
        return None

    def _map_deferring(
        self,
        loop: ast.For,
        first: object,
        items: Input,
        epochs: list[Epoch],
        sources: Sources,
        bars: Bars,
        length: int | None,
    ) -> bool:
        """Run a loop with the workers reading its batches. False if it is to be run otherwise."""
        cell, namespace = self._cell, self._namespace
        is_resumed, until = self._resumption.deferral_of(loop)
        is_timed = self._options["timeout"] is not None and not is_resumed  # Reading is no part of that time.
        if until == 0 or is_timed or not self._pool().engine().backend.is_local:
            return False
        batches = DeferredBatches(cell, loop, epochs, first, namespace)
        batches.until, rewritten, all_items = until, batches.rewritten, itertools.chain([first], items)
        with contextlib.closing(batches):
            try:
                grid = Grid(
                    cell, loop, all_items, namespace, sources, bars, is_live=True, target=rewritten.target
                )
                shadow = self._shadow(loop, items.iterator, sources)
                describe, own = self._describer(grid), syntax.names_bound(loop.target)
                divide = batches.divider(
                    self._divider(own, loop.body, batches.describing(describe), shadow),
                    self._divider(set(grid.first or ()), rewritten.body, describe, shadow),
                    shadow,
                )
                division = divide()
                batches.check_gain(length, is_decided=is_resumed)
                count = len(sources.found)
                sources.observe()
                if len(sources.found) > count:
                    raise HandBack
            except Conflict:
                return False
            bars.keeps_log = False
            self._map(grid, shadow, division, length, divide, batches)
        self._end_grid(grid)
        return True

    def _shadow(self, loop: ast.For, iterator: object, sources: Sources) -> Shadow:
        shadow = Shadow(self._cell, loop, iterator, sources, self._namespace)
        shadow.is_caught = can_catch(self._cell.tree, loop) and not self._given.why_strict()
        return shadow

    def _play(self, loop: ast.For, tape: Tape, sources: Sources) -> Iterable[Any]:
        """Go on with an earlier run's passes, which its sources no longer have."""
        cell, namespace, bars = self._cell, self._namespace, tape.bars
        grid = Grid(cell, loop, (), namespace, tape.sources, bars, is_live=tape.is_live)
        grid.play(tape)
        shadow = Shadow(cell, loop, None, tape.sources, namespace)
        try:
            bars.restart(sources.bars)
            sources.observe()
            division = self._divide(grid)
            shadow.changed_by(division)
        except Conflict:
            raise self._resumption.refusal(cannot_go_on_plainly()) from None
        else:
            self._map(grid, shadow, division, tape.length)
        finally:
            bars.close()
        self._end_grid(grid)
        return ()

    def _end_grid(self, grid: Grid) -> None:
        outer = syntax.names_bound(*(level.target for level in grid.levels[:-1]))
        self._namespace.update({name: grid.latest[name] for name in outer & grid.latest.keys()})
        for name in grid.latest.keys() - outer:
            del grid.latest[name]

    def _fall_back(self, conflict: Conflict, loop: ast.For, grid: Grid | None = None) -> None:
        """Say that a loop is to run plainly from its start, or raise if it must not."""
        survey = self._survey(loop, grid)
        conflict.lines = conflict.lines or survey.lines_with(set(conflict.names))
        if why_strict := self._why_strict(survey):
            raise conflict.refusal(self._cell.lines, why_strict)
        self._tell(conflict.notice(self._cell.lines))
        self._resumption.note_plain(loop)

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

    def _divider(self, targets: Set[str], body: list[ast.stmt], describe: Describe, shadow: Shadow) -> Divide:
        """Gives a function that divides the loop in another way, or raises a `Conflict`."""

        def divide(*lessons: Set[str], is_basic: bool = False) -> Division:
            copied, lines = self._given.copied, self._cell.lines
            division = Division(targets, body, describe, copied, lines, *lessons, is_basic=is_basic)
            shadow.changed_by(division)
            return division

        return divide

    def _map(
        self,
        grid: Grid,
        shadow: Shadow,
        division: Division,
        length: int | None,
        divide: Divide | None = None,
        batches: DeferredBatches | None = None,
    ) -> None:
        """Run the divided loop on the pool. One that has been rewritten for its `batches` brings `divide`."""
        cell, namespace, loop = self._cell, self._namespace, grid.levels[0]
        for name in sorted(self._given.copied - namespace.keys()):
            raise OptionError(f"`{name}` cannot be copied: the notebook has no such variable.")
        key, targets = self._resumption.key(loop), set(grid.first or ())
        divide = divide or self._divider(targets, grid.levels[-1].body, self._describer(grid), shadow)
        folder, division = self._folder(division, divide)
        earlier = self._resumption.earlier(loop, folder)
        if earlier is not None and (earlier.collecting or earlier.shared):
            with contextlib.suppress(Conflict):
                division = divide(earlier.collecting, earlier.shared)
        source = "".join(cell.lines[loop.lineno - 1 : loop.body[-1].end_lineno])
        program, results = Program(division, source, cell.filename), self._new_results()
        why_strict, tape = self._why_strict(division.survey), grid.passes()
        tape.length = length
        progress = self._progress(program, results, folder, grid, tape, earlier)
        progress.deferred_until = 0 if batches is None else batches.until
        self._resumption.add(key, progress, earlier, self._again.get(key, frozenset()))
        tape.before_plain_run = progress.check_plain_run
        for line, model in division.models_at_home()[:1]:
            needed = max(step.source for step in program.steps if step.line == line)
            self._tell(
                f"line {line} runs `{model}` in the notebook, one pass after another, since it needs "
                f"`{needed}`. --explain shows more."
            )
        mapped = MappedLoop(cell, grid, shadow, program, divide, why_strict, batches)
        if self._out is not None:
            results._progress, namespace[self._out] = self._resumption.run, results
        self._resumption.run.is_named, count = self._out is not None, None
        try:
            self.has_broken = mapped.run(self._pool(), namespace, self._options, results, progress, length)
            progress.check_count(len(results))
            count = len(results)
        finally:
            with interrupts_ignored():
                progress.end_loop(count)
                tape.close(has_ended=count is not None)
                if batches is not None:
                    batches.amend(results)
            if count is None:
                _tell_of_reading_ahead(progress)
            if self._out is not None and results._origin is not None:
                results._origin = results._origin._replace(retry=functools.partial(self._retry, key))

    def _folder(self, division: Division, divide: Callable[..., Division]) -> tuple[str | None, Division]:
        """The loop's folder in the checkpoint, and the division that its records are to have.

        `loop-1` has records of a basic division, and `loop-1b` of any other.
        """
        checkpoint = self._options["checkpoint"]
        if checkpoint is None:
            return None, division
        folder = os.path.join(checkpoint, f"loop-{len(self._mapped) + 1}")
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
        if not self._resumption.run.loops or namespace.get(out) is not results:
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
        grid: Grid,
        tape: Tape,
        earlier: LoopProgress | None,
    ) -> LoopProgress:
        option = self._options["seed"]
        seed = seeds.peek() if option is None else seeds.choose_seed(option)
        tracker, is_named = results._tracker, self._out is not None
        outlets = Outlets(self._namespace, grid.first or {})
        progress = LoopProgress(
            program,
            self._namespace,
            outlets,
            seed,
            folder,
            tracker,
            tape,
            self._allowance,
            keeps_records=is_named,
        )
        if earlier is not None and option is None:
            progress.seed = earlier.seed
        return progress


def _nest(loop: ast.For) -> list[ast.For]:
    """A loop, and those that may become one grid with it."""
    inner = nested_loop(loop)
    return [loop, *(_nest(inner) if inner else ())]


def _length(items: Input, loop: ast.For) -> int | None:
    try:
        return items.length()
    except OptionError:
        if syntax.may_break(loop.body):  # Its items need have no end.
            return None
        raise


def _closing(items: Iterable[Any], bars: Bars) -> Iterator[Any]:
    bars.keeps_log = False
    try:
        yield from items
    finally:
        bars.close()


def _tell_of_reading_ahead(progress: LoopProgress) -> None:
    """Say so if a loop that has stopped leaves less in its sources than the plain loop would."""
    tape = progress.tape
    ahead = len(tape.kept) - max(progress.applied, default=-1) - 2
    if ahead > 0 and tape.sources.found and not (tape.loss or progress.is_plain):
        name = tape.sources.found[0].name
        say(f"`{name}` has been read ahead, for {ahead:,} more of the passes. --resume has their items.")
