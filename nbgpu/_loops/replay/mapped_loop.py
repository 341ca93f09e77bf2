"""Runs one loop to its end: in rounds on the workers, and plainly in the notebook where they conflict.

The oldest pass of a round began from the notebook's true state. So when a conflict shows, all that has been
replayed is right, and only what ran ahead is discarded. Then, in this order:

1. If the conflict has shown that a variable only collects, or is scratch space, the loop is divided anew.
2. If the same has just come before, all the rest runs plainly.
3. Otherwise its own remedy applies, and a new round begins.

Where the workers read the batches of a loader, a conflict may be due to that alone. The notebook then takes
the reading back, as `batches.py` tells, and the workers are tried again.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any

from nbgpu._calls.options import Options
from nbgpu._calls.pool_options import say
from nbgpu._calls.results import ResultList
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._environment import seeds
from nbgpu._loops.conflicts import Conflict, LateConflict, Remedy
from nbgpu._loops.divide import catching, collectors
from nbgpu._loops.divide.cell import LoopCell
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.program import JUMP, STEP_NAMES, Program, compile_step
from nbgpu._loops.divide.variables import VariableKind
from nbgpu._loops.records import Record
from nbgpu._loops.replay.batches import DeferredBatches, HandBack
from nbgpu._loops.replay.driver import Round
from nbgpu._loops.replay.grid import Grid, Targets
from nbgpu._loops.replay.loop_files import LoopFiles
from nbgpu._loops.replay.loop_state import LoopState
from nbgpu._loops.replay.output import LoopOutput
from nbgpu._loops.replay.progress import LoopProgress
from nbgpu._loops.replay.reading import Pass, PassReader
from nbgpu._loops.replay.remarks import Remarks
from nbgpu._loops.replay.shadow import Shadow
from nbgpu._loops.replay.window import add_slot
from nbgpu._loops.replay.work_variables import AliasConflict
from nbgpu._loops.streams import GENERATORS, set_states, states_of

_CALM = 16  # passes, after which a conflict is forgotten
_MOST_CONFLICTS = 6  # of different kinds, in so many passes
_DATA = (VariableKind.PLAIN, VariableKind.IMPORT, VariableKind.FUNCTION)

_finishing: list[threading.Thread] = []  # for loops whose passes were slow to stop


def run_plainly(cell: LoopCell, grid: Grid, passes: Iterable[Targets], namespace: dict[str, Any]) -> bool:
    """Run the innermost loop's body in the notebook for each of the passes. Say whether one breaks."""
    code = compile_step(grid.levels[-1].body, cell.filename)
    try:
        for targets in passes:
            namespace.update(targets)
            exec(code, namespace)
            if namespace[JUMP] == "break":
                return True
        return False
    finally:
        for name in STEP_NAMES:
            namespace.pop(name, None)


def _finish(tasks: list[Callable[[], None]]) -> None:
    """Do a loop's last tasks. Where they include a wait for its passes, the cell does not wait too."""

    def do_all() -> None:
        for task in tasks:
            task()

    if len(tasks) == 1:
        return do_all()
    _finishing.append(threading.Thread(target=do_all, name="nbgpu-loop-end", daemon=True))
    return _finishing[-1].start()


def _finish_earlier() -> None:
    while _finishing:
        _finishing[-1].join()
        _finishing.pop()


class MappedLoop:
    """One run of a loop that has been divided.

    Args:
        cell: The cell that it stands in.
        grid: Its passes.
        shadow: Knows its input.
        program: Its code, as it is divided at first.
        divide: Divides it anew, with these collecting and shared variables. It may raise a `Conflict`.
        why_strict: What rules out a plain run, if anything.
        batches: Those that the workers read, if `program` is of a loop that has been rewritten for that.
    """

    def __init__(
        self,
        cell: LoopCell,
        grid: Grid,
        shadow: Shadow,
        program: Program,
        divide: Callable[[Set[str], Set[str]], Division],
        why_strict: str,
        batches: DeferredBatches | None = None,
    ) -> None:
        self._batches = batches  # until the notebook takes the reading back
        self._first_read_here: tuple[object, Record] | None = None  # an earlier run's, of the pass then
        self._cell, self._grid, self._shadow = cell, grid, shadow
        self._program, self._divide, self._why_strict = program, divide, why_strict
        self._recent: list[tuple[int, Conflict]] = []  # the latest conflicts, each with its pass
        self._told: set[str] = set()  # the variables that a line has named

    def run(
        self,
        pool: WorkerPool,
        namespace: dict[str, Any],
        options: Options,
        results: ResultList,
        progress: LoopProgress,
        length: int | None,
    ) -> bool:
        """Run it, and say whether it has ended with `break`."""
        grid, division = self._grid, self._program.division
        shadowed = self._shadow.changed_by(division)  # The caller has seen that this raises nothing.
        reader = PassReader(self._program, grid.passes(), namespace, is_live=grid.is_live)
        conflict = self._begin_shadow(reader, min(shadowed)) if shadowed else None
        if any(division.survey.kind(name) is VariableKind.CONTAINER for name in shadowed):
            length = None
        _finish_earlier()
        remarks = Remarks(self._cell.lines, grid.levels[0].lineno)
        self._state = state = LoopState(
            pool,
            namespace,
            options,
            results,
            reader,
            progress,
            remarks,
            length,
            self._why_strict,
            self._before_change,
            LoopFiles(progress.leftovers, progress.folder, may_break=division.may_break),
            LoopOutput(progress.leftovers.output, is_quiet=options["quiet"]),
            catching.read_after_error(self._cell.tree, grid.levels[0], division.survey),
        )
        state.first_pass_alone = self._shares_objects_with_input() and progress.folder is None
        batches = self._batches
        if batches is not None:
            self._begin_deferring(batches)
        try:
            outcome = self._resolve(conflict) if conflict else None
            while outcome is None:
                outcome = self._run_round()
            return outcome
        except LateConflict as conflict:
            raise self._located(conflict).too_late(self._cell.lines) from None
        except BaseException:
            if batches is not None:
                self._bind_latest(batches)
            raise
        finally:
            _finish([*state.unfinished, state.files.close])
            if not progress.is_plain:
                if options["seed"] is None:
                    seeds.draw()  # the draw that `peek` has left out
                set_states(state.streams)

    def _begin_deferring(self, batches: DeferredBatches) -> None:
        """What --strict would raise may be due to the data set, and so must come as a conflict for now."""
        state, workers = self._state, self._state.pool.engine().workers

        def conflict_at(index: int) -> Conflict | None:
            has_finished_one = len(state.progress.applied) > applied
            return batches.conflict_at(index, has_finished_one=has_finished_one, workers=workers.size)

        applied, state.why_strict = len(state.progress.applied), ""
        state.reader.is_live, state.reader.conflict_at = batches.is_live, conflict_at
        state.progress.tape.loss = "the workers were reading its data set"
        if batches.until is not None:
            self._first_read_here = state.progress.records.get(batches.until)

    def _needs_reading_back(self, batches: DeferredBatches, conflict: Conflict) -> bool:
        """Whether a conflict may not have come if the notebook read the batches."""
        if isinstance(conflict, HandBack) or batches.may_concern(conflict.names, {}):
            return True
        is_the_loops = conflict.remedy is Remedy.PLAIN_LOOP and conflict.names and not self._why_strict
        return conflict.remedy > Remedy.RETRY and not is_the_loops

    def _take_reading_back(self, batches: DeferredBatches) -> None:
        """Have the notebook read the batches from the next pass on, and divide the loop as it was written."""
        state, progress, first = self._state, self._state.progress, len(self._state.results)
        if first != batches.until:
            progress.discard_from(first, keeps_later=False, is_conflict=True)
        elif self._first_read_here is not None:  # An earlier run's record, which the conflict has dropped.
            progress.records[first] = self._first_read_here
        division, self._divide = batches.written, batches.divide_written
        if progress.collecting or progress.shared:
            with contextlib.suppress(Conflict):
                division = self._divide(progress.collecting, progress.shared)
        self._program = Program(division, self._program.body.source, self._cell.filename)
        self._batches, self._recent, state.why_strict = None, [], self._why_strict
        progress.divide_anew(self._program)
        progress.deferred_until = first
        state.reader.read_anew(functools.partial(batches.hand_back, first))
        state.reader.begin_round(self._program, lambda _: False)

    def _bind_latest(self, batches: DeferredBatches) -> None:
        """After an error or a stop, bind the batches of the latest pass, unless that has sent them."""
        state, survey = self._state, batches.written.survey
        last = max(state.progress.applied, default=-1)
        if self._batches is not None:
            has_them = state.reader.error is not None and last == state.reader.count - 1
        else:
            has_begun = state.progress.is_plain or state.progress.half_done is not None
            has_them = has_begun or last >= (batches.until or 0)
        if not has_them:
            in_steps = survey.reads(*(each.template for each in batches.written.operands.values()))
            batches.bind_latest({*(state.read_after_error or ()), *in_steps & survey.rebound})

    def _begin_shadow(self, reader: PassReader, name: str) -> Conflict | None:
        """Give the reader a second reading of the input. A shuffled one has none, which is a conflict."""
        first, before = reader.read(), states_of(GENERATORS)
        assert first is not None
        is_same = reader.begin_shadow(self._grid.again(self._shadow.items()), name, first)
        reader.give_back([first])
        if is_same and states_of(GENERATORS) == before:
            return None
        set_states(before)
        reader.shadow, reader.shadowed = None, ""
        return self._shadow.conflict(name)

    def _run_round(self) -> bool | None:
        """Run a round, and remedy its conflict. Says whether the loop has broken, or None if it goes on."""
        conflict: Conflict | None
        try:
            this = Round(self._program, self._state)
        except Conflict as early:
            conflict = early
        else:
            if (conflict := this.run()) is None:
                return this.has_broken
        return self._resolve(conflict)

    def _resolve(self, conflict: Conflict) -> bool | None:
        """Apply a conflict's remedy. Gives the same as `_run_round`."""
        if isinstance(conflict, LateConflict):
            raise conflict
        if self._batches is not None and self._needs_reading_back(self._batches, conflict):
            self._take_reading_back(self._batches)
            return None
        remedy = self._remedy_for(conflict)
        if remedy <= Remedy.RETRY:
            return None
        if self._batches is not None:
            self._take_reading_back(self._batches)
        self._located(conflict)
        if self._why_strict:
            raise conflict.refusal(self._cell.lines, self._why_strict)
        if not (self._told and self._told.issuperset(conflict.names)):
            say(conflict.notice(self._cell.lines, is_for_now=remedy is Remedy.PLAIN_PASS))
            self._told.update(conflict.names or [""])
        set_states(self._state.streams)
        self._state.streams = {}
        return self._run_pass() if remedy is Remedy.PLAIN_PASS else self._run_rest()

    def _remedy_for(self, conflict: Conflict) -> Remedy:
        """Its own, unless conflicts keep coming. One without a variable is only about a single record."""
        index, remedy = len(self._state.results), conflict.remedy
        self._recent = [(at, each) for at, each in self._recent if at > index - _CALM]
        if conflict.names or remedy > Remedy.ADAPT:
            earlier = [each for _, each in self._recent if each.remedy > Remedy.ADAPT]
            has_come_before = remedy > Remedy.ADAPT and any(
                each.reason == conflict.reason for each in earlier
            )
            self._recent.append((index, conflict))
            if has_come_before or len(self._recent) > _MOST_CONFLICTS:
                remedy = Remedy.PLAIN_LOOP
        try_another_way = self._try_sharing if isinstance(conflict, AliasConflict) else self._try_collectors
        if remedy is Remedy.PLAIN_LOOP and try_another_way(conflict.names):
            self._recent = []
            return Remedy.ADAPT
        return remedy

    def _before_change(
        self, current: Pass, names: Collection[str], objects: Mapping[str, list[object]]
    ) -> None:
        """Raise if a pass that changes these variables is not simply to take effect.

        `objects` has, for the variables in which that is known, the very objects that it changes.
        """
        survey, reader, reach = self._program.division.survey, self._state.reader, self._shadow.reach
        if self._batches is not None and self._batches.may_concern(names, objects):
            raise HandBack(names)
        if all(collectors.only_collects(survey, name) for name in names) and self._try_collectors(names):
            raise Conflict("calls change a variable that only collects", names, Remedy.ADAPT)
        if reader.shadow is not None:
            return
        read = reach.among(names) | set(filter(reach.reads_part_of, names - objects.keys()))
        read |= {name for name, changed in objects.items() if any(map(reach.reads_container, changed))}
        if not read:
            return
        conflict = self._shadow.conflict(min(read))
        is_ahead = reader.count > current.index + 1 or reader.is_exhausted
        if is_ahead and not (
            self._shadow.is_possible
            and reader.begin_shadow(self._grid.again(self._shadow.items()), min(read), current)
        ):
            raise LateConflict(conflict.reason, conflict.names)
        raise conflict

    def _try_collectors(self, names: Collection[str]) -> bool:
        """Divide the loop anew with these variables in the notebook, if its work can do without them."""
        survey, progress = self._program.division.survey, self._state.progress
        new = set(names) - progress.collecting
        is_possible = bool(new) and not any(survey.runs_as_model(name) for name in new)
        return is_possible and self._try_division(progress.collecting | new, progress.shared)

    def _try_sharing(self, names: Collection[str]) -> bool:
        """Divide the loop anew with the writes to the first of these variables as work."""
        name, progress = next(iter(names)), self._state.progress
        is_new = name not in progress.shared and name not in progress.collecting
        is_possible = is_new and collectors.is_set_for_each_pass(self._program.division.survey, name)
        return is_possible and self._try_division(progress.collecting, progress.shared | {name})

    def _try_division(self, collecting: Set[str], shared: Set[str]) -> bool:
        """Take another division, unless it leaves more of the work to the notebook."""
        with contextlib.suppress(Conflict):
            other = self._divide(collecting, shared)
            is_gain = other.has_work and other.work_at_home() <= self._program.division.work_at_home()
            if is_gain and not self._shadow.changed_by(other) - {self._state.reader.shadowed}:
                self._program = Program(other, self._program.body.source, self._cell.filename)
                self._state.progress.divide_anew(self._program)
                return True
        return False

    def _run_pass(self) -> bool | None:
        """Run the next pass in the notebook. Gives the same as `_run_round`."""
        state = self._state
        current, progress = state.reader.read(), state.progress
        assert current is not None
        if not state.reader.is_next(current):
            return self._run_rest()
        progress.note_change(current.index)
        progress.half_done = current.index
        has_broken = self._run_again([current.targets])
        progress.half_done = None
        after = state.reader.key_of(current.targets)
        progress.note_applied(current.index, current.key, after, has_broken=has_broken)
        state.reader.note_replay(has_patched=True)
        add_slot(state.results, current, ...)
        progress.track(current)
        state.results._put(current.index, None, None, None)
        if not has_broken:
            state.reader.note_finished()
        return has_broken if has_broken or state.reader.has_ended else None

    def _run_rest(self) -> bool:
        self._state.progress.is_plain = True
        rest = self._state.reader.rest()
        return self._run_again(itertools.islice(rest, 1)) or run_plainly(
            self._cell, self._grid, rest, self._state.namespace
        )

    def _run_again(self, one_pass: Iterable[Targets]) -> bool:
        """Run a pass in the notebook, without showing again what it has shown from a worker."""
        repeats = self._state.output.repeats
        try:
            with repeats.watching(only_text=False) if repeats.hides else contextlib.nullcontext():
                return run_plainly(self._cell, self._grid, one_pass, self._state.namespace)
        finally:
            repeats.next_pass()

    def _shares_objects_with_input(self) -> bool:
        """Whether the notebook's code makes the items from something that a pass is apt to change."""
        division = self._program.division if self._batches is None else self._batches.written
        survey, reach = division.survey, self._shadow.reach
        shared = map(survey.variable, reach.among(survey.reads(*survey.body) - survey.bound))
        return reach.runs_code and any(
            each and each.kind not in _DATA and not each.is_data for each in shared
        )

    def _located(self, conflict: Conflict) -> Conflict:
        """The conflict, with the lines that use its variables unless it has its own."""
        survey = self._program.division.survey
        conflict.lines = conflict.lines or survey.lines_with(set(conflict.names))
        if conflict.names and not conflict.lines:  # It lies in a module, which the user's functions lead to.
            conflict.lines = survey.lines_with(set(filter(survey.is_function, survey.reads(*survey.body))))
        return conflict
