"""Maps one loop: has the workers run its passes, checks each record, and replays them in order."""

import weakref
from time import monotonic
from typing import Any, NoReturn

from nbgpu._calls import background
from nbgpu._calls.call import REFRESH, Request
from nbgpu._calls.mapping import Origin
from nbgpu._calls.options import Options, with_defaults
from nbgpu._calls.results import ResultList, remember
from nbgpu._calls.worker_pool import WorkerPool
from nbgpu._capture.guard import Guard
from nbgpu._capture.work import Work
from nbgpu._devices import GPU_TYPE
from nbgpu._environment import generator_objects, seeds
from nbgpu._loops.divide.program import Program
from nbgpu._loops.divide.refusals import refusal
from nbgpu._loops.records import Record
from nbgpu._loops.replay.progress import LoopProgress, spare_copy
from nbgpu._loops.replay.reading import Pass, PassReader
from nbgpu._loops.replay.replay import ReplayedPass, Replayer
from nbgpu._loops.replay.saving import RecordFolder
from nbgpu._loops.replay.shared_files import SharedFiles
from nbgpu._loops.replay.window import PassFeed, Window
from nbgpu._loops.runner import PassRunner
from nbgpu._objects.kinds import Kind, Reader, kind_of
from nbgpu._objects.ledger import Path, label
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.parts import is_network_class
from nbgpu._tracking import current as tracked
from nbgpu._util.errors import Error
from nbgpu._util.signals import interrupt_deferred, interrupts_ignored

_WORTH_A_REMARK = 2.0  # seconds in one step

_PRINTING = frozenset({"print", "pprint", "display", "show"})


def refuse_retry(*arguments: object) -> NoReturn:
    raise Error(
        "These are the passes of a whole loop, so .retry() takes no function, and needs `-o NAME`. "
        "To go on with the loop, run its cell again with --resume."
    )


class _LoopLeniency(Leniency):
    """What counts as a change to a variable that the passes read.

    An input may draw from a random generator. A torch module is far quicker to read strictly.
    """

    def kind_of(self, cls: type) -> Kind | Reader:
        if is_network_class(cls):
            return kind_of(cls)
        return Kind.INERT if generator_objects.is_generator_class(cls) else super().kind_of(cls)


class LoopDriver:
    """One run of one mapped loop. `results` gets a slot for each pass."""

    def __init__(
        self,
        pool: WorkerPool,
        program: Program,
        reader: PassReader,
        progress: LoopProgress,
        namespace: dict[str, Any],
        options: Options,
        results: ResultList,
    ) -> None:
        self._program, self._division, self._reader = program, program.division, reader
        self._progress, self._options, self._results = progress, options, results
        work = Work(namespace, PassRunner(program.body.code, program.plan), program.body)
        # Bookkeeping needs the values where the loop had them.
        placed = with_defaults(options, to=options["to"] or GPU_TYPE)
        self._feed = feed = PassFeed(results)
        packer = feed.open(pool.engine(), Request(work, placed, None, progress.seed, goes_on=True))
        self._call = call = feed.call
        assert call.plan is not None
        self._captured = feed.uses.variables
        reader.is_captured, call.total = packer.is_captured, reader.length
        unguarded = program.plan.copied | self._division.roles.peeked
        guarded = {name: value for name, value in self._captured.items() if name not in unguarded}
        self._guarded = {name: [value] for name, value in guarded.items()}
        self._guard = Guard[str](_LoopLeniency)
        self._guard.watch_names(namespace, guarded)
        if reader.is_live:  # Otherwise it can wait until the workers have something to do.
            self._guard.watch(self._guarded)
        self._replayer = Replayer(program, namespace, self._guard, call.placement.chosen_device)
        if progress.folder is not None:
            items = reader.read_all()  # A record's name depends on the items before it.
            feed.folder = folder = RecordFolder(
                progress.folder, work, program.plan.shape, feed.uses, items, progress.seed, options
            )
            call.plan.seed, progress.seed, call.total = folder.seed, folder.seed, len(items)
            call.reporter.notice(f"reusing {folder.count:,} of {len(items):,} passes from {folder.path}")
        results._listed, results._labels, results._seed = [], [], progress.seed
        results._origin = Origin(work, options, weakref.ref(pool), refuse_retry)
        remember(results)
        self._window = Window(feed, packer, reader, progress, results, may_break=self._division.may_break)
        self._steps_print = any(_PRINTING.intersection(step.code.co_names) for step in program.steps)
        self._has_broken = False
        self._follows_gap = False  # the previous pass was not replayed
        self._drawn_from: set[Path] = set()  # the random generators that passes have drawn from
        self._files = SharedFiles(self._division.lines)
        self._doubt: str | None = None  # the first part of a library's object that a pass has changed

    def run(self) -> bool:
        """Run the loop to its end, and say whether that was a `break`."""
        call, feed = self._call, self._feed
        try:
            with background.showing(call):
                call.attend(self._advance, first=call.submit)
                call.attend(call.wait, first=self._stop)
            if not (self._has_broken or call.exception() or feed.error):
                self._reader.confirm_input(None)
            self._check_variables(thorough=True)
        finally:
            with interrupts_ignored():
                self._conclude()
        call.warn()
        for error in (call.exception(), None if self._has_broken else feed.error):
            if error is not None:
                raise error
        return self._has_broken

    def _advance(self, seconds: float) -> bool:
        """Do what can be done now, or else wait for news. Say whether no more is to be replayed."""
        call, window = self._call, self._window
        had_ended, deadline = call.has_ended, monotonic() + REFRESH
        window.fill(deadline)
        self._guard.watch(self._guarded)
        window.collect(0 if had_ended or window.due or window.has_room() else seconds)
        while current := window.due:
            window.announce(current)
            if current.failure and not self._options["keep_going"]:
                return True
            self._take_turn(current)
            window.drop_due()
            if self._has_broken or monotonic() > deadline or (not self._feed.is_light and window.has_room()):
                return self._has_broken
        return had_ended

    def _take_turn(self, current: Pass) -> None:
        """Check and replay the pass that is due. One that was skipped or has failed has no record."""
        if current.record is None:
            self._reader.confirm_input(current)
            self._has_broken = current.is_skipped and current.index == self._progress.broke_at
        else:
            self._check(current, current.record)
            self._replay(current, current.record)
            self._check_variables()
        self._follows_gap = current.record is None

    def _check(self, current: Pass, record: Record) -> None:
        """Raise if the pass has not computed what it would have after those before it."""
        where = self._division.where
        if record["refusal"] is not None:
            names, reason = record["refusal"]
            is_copyable = all(name in self._captured for name in names)
            raise refusal(reason, where(*names), copy=",".join(names) if is_copyable else None)
        for path, facet in self._progress.changed.difference(record["overwritten"]):
            if (path, facet.partition(" ")[0]) in record["used"]:
                reason = f"a pass uses `{label(path)}` as an earlier one has left it"
                advice = "Have every pass set, load or fit it before it is used."
                raise refusal(reason, where(path[0]), copy=path[0], advice=advice)
        self._reader.confirm(current, follows_gap=self._follows_gap)
        self._files.add(record["files"])

    def _replay(self, current: Pass, record: Record) -> None:
        """Do a pass's bookkeeping and note that for `--resume`, with no interrupt between the two."""
        progress, index, replayer = self._progress, current.index, self._replayer
        done = progress.done_steps if index in progress.applied else ()
        if self._steps_print:
            self._call.reporter.reserve_panel()
        if self._program.steps and not self._feed.is_light:
            self._call.reporter.refresh()  # What the pass printed comes first.
        with interrupt_deferred():
            progress.records.pop(index, None)
            if progress.keeps_records:
                progress.records[index] = current.key, spare_copy(record)
            outer, tracked.running = tracked.running, ReplayedPass(progress.tracker, index)
            try:
                self._has_broken = replayer.replay(record, current.targets, done)
            except BaseException:
                progress.half_done = index if replayer.has_begun else None
                raise
            finally:
                tracked.running = outer
            after = self._reader.key_of(current.targets) if replayer.has_patched else current.key
            progress.applied[index] = current.key, after
            progress.broke_at = index if self._has_broken else progress.broke_at
            progress.changed.update(record["changed"])
        self._drawn_from.update(record["generators"])
        self._doubt = self._doubt or next(iter(record["doubts"]), None)

    def _check_variables(self, *, thorough: bool = False) -> None:
        """Raise if a variable that the work reads is no longer as the workers have it."""
        if names := self._guard.rebound() or self._guard.changed(thorough=thorough):
            name = names[0]
            reason = f"`{name}` changes in the notebook while the loop runs, and the passes' work reads it"
            advice = "The bookkeeping or the input changes it, maybe by another name. Do not use the results."
            raise refusal(reason, self._division.where(name), advice=advice)

    def _stop(self) -> None:
        """End the call. Unless the loop has broken, running passes finish: `--resume` can use them."""
        if self._has_broken:
            self._call.engine.stop(self._call, None)
        else:
            self._call.engine.drain(self._call)

    def _conclude(self) -> None:
        """Keep what has finished for `--resume`, and leave the notebook's generators as after a map."""
        call, turn = self._call, self._window.turn
        self._window.collect(0)
        if self._has_broken:
            call.failures, call.total = [each for each in call.failures if each.position < turn], turn
            self._results._truncate(turn)
        self._remark()
        call.close_output()
        for path in self._drawn_from:
            generator_objects.draw(self._replayer.variable_at(path))
        if self._options["seed"] is None:
            seeds.draw()  # the draw that `peek` has left out

    def _remark(self) -> None:
        """Tell the user where the loop may have differed from the plain one, or gained little."""
        call = self._call
        for name, reason in self._replayer.unbound.items():
            if reason:
                call.say(f"`{name}` is left unbound, as it cannot be sent to the notebook: {reason}.")
        for step, seconds in self._replayer.seconds.items():
            if seconds > max(_WORTH_A_REMARK, (monotonic() - call.began) / 2):
                call.say(
                    f"line {step.line} took most of the time. It runs in the notebook, one pass after "
                    f"another, since it needs `{step.name}`. --explain shows more."
                )
        if file := self._files.appended_to:
            call.say(
                f"passes have appended to `{file}` side by side, so not in their order. "
                "To keep that, open the file in the cell, and write to it in the loop itself."
            )
        if file := self._files.overwritten:
            call.warnings.setdefault(
                f"Several passes have written `{file}` side by side, so it may not be the last one's. "
                "Give each pass a file of its own, or write it after the loop."
            )
        if self._doubt is not None:
            call.warnings.setdefault(
                f"A pass changes `{self._doubt}`. Later passes and the notebook do not see that, as they "
                "would in the plain loop. If that is meant, add --copy with the variable's name."
            )
