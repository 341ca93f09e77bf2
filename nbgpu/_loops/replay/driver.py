"""One round of a loop: has the workers run its passes, checks each record, and replays them in order.

A round begins by capturing the notebook's variables, and lasts until the loop ends or a conflict stops it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

from nbgpu import _devices as devices
from nbgpu._calls import background
from nbgpu._calls.call import REFRESH, Request
from nbgpu._calls.mapping import Origin
from nbgpu._calls.options import with_defaults
from nbgpu._calls.results import remember
from nbgpu._capture.work import Work
from nbgpu._display.live_panel import WITHDRAWN
from nbgpu._environment import generator_objects
from nbgpu._loops.conflicts import Conflict, Remedy, transfer_conflict
from nbgpu._loops.divide.catching import for_handlers
from nbgpu._loops.divide.division import NAME_THE_VARIABLES
from nbgpu._loops.divide.program import Program
from nbgpu._loops.placeholders import READERS
from nbgpu._loops.records import FileReport, Record
from nbgpu._loops.replay.checks import RoundChecks
from nbgpu._loops.replay.file_turn import FileTurn
from nbgpu._loops.replay.log_handlers import HandlersOfRound, files_by_logger
from nbgpu._loops.replay.loop_state import LoopState
from nbgpu._loops.replay.reading import Pass
from nbgpu._loops.replay.replay import ReplayedPass, Replayer
from nbgpu._loops.replay.round_files import RoundFiles
from nbgpu._loops.replay.saving import RecordFolder
from nbgpu._loops.replay.window import PassFeed, Window
from nbgpu._loops.replay.work_variables import WorkVariables
from nbgpu._loops.runner import PassRunner
from nbgpu._objects.ledger import Path
from nbgpu._tracking import current as tracked
from nbgpu._util.errors import Error, TransferError
from nbgpu._util.signals import interrupt_deferred, interrupts_ignored

_PRINTING = frozenset({"print", "pprint", "display", "show"})
_TO_THE_END = 1 << 62  # in place of an event's position


def refuse_retry(*arguments: object) -> NoReturn:
    raise Error(
        "These are the passes of a whole loop, so .retry() takes no function, and needs `-o NAME`. "
        "To go on with the loop, run its cell again with --resume."
    )


class Round:
    """Runs the passes from the first that has no slot in the results. Making it may raise a `Conflict`."""

    def __init__(self, program: Program, loop: LoopState) -> None:
        self.has_broken = False
        self._program, self._loop, self._reader = program, loop, loop.reader
        options, progress, results = loop.options, loop.progress, loop.results
        self._start = len(results)
        since = progress.begin_round(self._start)
        self._plan = for_handlers(program.plan, loop.read_after_error)._replace(
            traced=program.plan.traced | progress.traced,
            since=since,
            files=loop.files.plan,
            log_files=files_by_logger(),
            records_failures=not (options["retries"] or options["keep_going"]),
        )
        if loop.reader.shadow is not None and loop.length is None:  # Any pass may turn out to be the last.
            self._plan = self._plan._replace(always_bound=frozenset())
        work = Work(loop.namespace, PassRunner(program.body.code, self._plan), program.body)
        # Bookkeeping needs the values where the loop had them.
        placed = with_defaults(options, to=options["to"] or devices.GPU_TYPE)
        self._feed = feed = PassFeed(results)
        left, reads_data = loop.length and loop.length - self._start, READERS in loop.namespace
        request = Request(work, placed, None, progress.seed, length=left, reads_data=reads_data, goes_on=True)
        try:
            packer = feed.open(loop.pool.engine(), request)
        except (TransferError, MemoryError) as error:
            raise transfer_conflict(error, Remedy.PLAIN_LOOP) from None
        if packer.graph.dynamic and not loop.why_strict:
            lines = program.division.survey.lines_with({"eval", "exec", "globals", "vars"})
            reason = "it finds variables by names that are made as it runs"
            raise Conflict(reason, lines=lines, advice=NAME_THE_VARIABLES)
        self._call = call = feed.call
        assert call.plan is not None
        self._reader.begin_round(program, packer.is_captured)
        call.total, call.done = loop.length, self._start
        self._variables = WorkVariables(program, loop.namespace, feed.uses.variables)
        if self._reader.is_live:  # Otherwise it can wait until the workers have something to do.
            self._variables.begin()
        gpu, make_room = call.placement.chosen_device, call.engine.end_added_workers
        self._replayer = Replayer(program, loop.namespace, self._variables, gpu, make_room)
        if progress.folder is not None:
            self._open_folder(progress.folder, work)
        if not self._start:
            results._listed, results._labels, results._seed = [], [], progress.seed
        results._origin = Origin(work, options, weakref.ref(loop.pool), refuse_retry)
        remember(results)
        self._checks = RoundChecks(program, self._plan, loop, self._variables, self._replayer.patcher)
        self._output = call.holder = output = loop.output
        output.before_showing = call.reporter.reserve_panel
        self._window = Window(
            feed, packer, self._reader, progress, output, loop.files, results, self._checks.after_reading
        )
        self._handlers = HandlersOfRound(needs_workers=loop.needs_workers)
        self._files = RoundFiles(program, loop, self._window, call)
        self._window.goes_alone = loop.first_pass_alone and not self._start
        self._steps_print = any(step.may_print for step in program.steps)
        self._may_show_twice = any(each.may_print and each.is_exposed for each in self._plan.steps)
        self._reserves_panel = any(not _PRINTING.isdisjoint(step.code.co_names) for step in program.steps)
        self._has_checked_steps = False
        self._drawn_from: set[Path] = set()  # the random generators that passes have drawn from
        self._conflict: Conflict | None = None

    def run(self) -> Conflict | None:
        """Run to the loop's end, or to a conflict. After that, the reader has the rest again."""
        call, feed = self._call, self._feed
        try:
            with background.showing(call):
                call.attend(self._advance_to_conflict, first=call.submit)
                call.attend(self._await_end, first=self._stop)
            if not (self._conflict or call.exception() or feed.error):
                self._checks.at_end(has_broken=self.has_broken)
        except Conflict as conflict:
            self._conflict = conflict
        finally:
            with interrupts_ignored():
                self._conclude()
        if self._conflict is None:
            call.warn()
            for error in (call.exception(), None if self.has_broken else feed.error):
                if error is not None:
                    raise error
        return self._conflict

    def _open_folder(self, path: str, work: Work) -> None:
        loop, call = self._loop, self._call
        assert call.plan is not None
        if loop.folder is None:
            items = self._reader.read_all()  # A record's name depends on the items before it.
            seed, held = loop.progress.seed, loop.progress.leftovers.output
            loop.folder = RecordFolder(path, work, self._feed.uses, items, seed, loop.options, held)
            loop.progress.seed, loop.length = loop.folder.seed, len(items)
            count = loop.folder.count if loop.progress.takes_stored else 0
            call.reporter.notice(f"reusing {count:,} of {len(items):,} passes from {loop.folder.path}")
        self._feed.folder, call.plan.seed, call.total = loop.folder, loop.folder.seed, loop.length

    def _advance_to_conflict(self, seconds: float) -> bool:
        try:
            return self._advance(seconds)
        except Conflict as conflict:
            self._conflict = conflict
            return True

    def _advance(self, seconds: float) -> bool:
        """Do what can be done now, or else wait for news. Say whether no more is to be replayed."""
        call, window = self._call, self._window
        had_ended, deadline = call.has_ended, monotonic() + REFRESH
        window.fill(deadline)
        if not self._has_checked_steps:
            self._has_checked_steps = True
            self._variables.begin()
            self._variables.check_steps(
                value for each in window.waiting()[:2] for value in each.targets.values()
            )
        self._loop.remarks.note_times(call, self._replayer.seconds, window.reading_seconds)
        self._collect(0 if had_ended or window.due or window.has_room() else seconds)
        self._files.make_way()
        while current := window.due:
            if current.conflict is None:
                self._files.check(current)
                self._handlers.check(current.record)
            self._checks.before_replay(current)
            if not self._take_turn(current):
                return True
            if self.has_broken or monotonic() > deadline or (not self._feed.is_light and window.has_room()):
                return self.has_broken
        self._output.show_live(window.turn)
        return had_ended

    def _collect(self, seconds: float) -> None:
        """Take in what has finished. Meanwhile the checkpoint need not store the oldest pass's output."""
        folder = self._loop.folder
        if folder is None:
            return self._window.collect(seconds)
        try:
            folder.awaited = self._window.turn
            self._window.collect(seconds)
        finally:
            folder.awaited = None

    def _take_turn(self, current: Pass) -> bool:
        """Give the pass that is due its effects. False if the loop ends with its failure."""
        record, loop, index = current.record, self._loop, current.index
        if current.is_skipped:
            self.has_broken = index == loop.progress.broke_at
        else:
            self._take_effect(current)
        if current.failure and self.has_broken:  # The plain loop has not come so far.
            self._call.failures.remove(current.failure)
        elif current.failure:
            self._window.announce(current)
            if not loop.options["keep_going"]:
                return False
        if record is not None:
            self._handlers.apply(record)
        loop.files.pass_turn(index)
        self._output.forget(index)
        if loop.folder is not None:
            loop.folder.forget_output(index)
        self._output.repeats.next_pass()
        self._checks.follows_gap = record is None
        self._window.drop_due()
        if not self.has_broken:
            self._reader.note_finished()
        if record is not None:
            is_last = self.has_broken or self._window.is_over
            self._checks.after_replay(current, record, self._replayer.suspects, is_last=is_last)
        return True

    def _take_effect(self, current: Pass) -> None:
        """Replay a pass, with its output and its files between its steps.

        One that has failed may have none.
        """
        if self._reserves_panel:
            self._call.reporter.reserve_panel()
        repeats = self._output.repeats
        with interrupt_deferred(), self._files.turn(current) as turn:
            before_event = functools.partial(self._catch_up, current.index, turn)
            if current.record is None:
                return before_event(_TO_THE_END)
            only_text = not self._may_show_twice
            with repeats.watching(only_text=only_text) if self._steps_print else contextlib.nullcontext():
                return self._replay(current, current.record, before_event)

    def _catch_up(self, index: int, turn: FileTurn | None, position: int) -> None:
        self._output.show(index, position)
        if turn is not None:
            turn.reach(position)

    def _replay(self, current: Pass, record: Record, before_event: Callable[[int], None]) -> None:
        """Do a pass's bookkeeping, and note that for `--resume`."""
        progress, index, replayer = self._loop.progress, current.index, self._replayer
        done = progress.done_steps if index in progress.applied else ()
        if current.failure is None:
            progress.note_replay(current, record)
        outer, tracked.running = tracked.running, ReplayedPass(progress.tracker, index)
        try:
            self.has_broken = replayer.replay(record, current.targets, done, before_event)
        except BaseException:
            self._note_unfinished(current)
            raise
        finally:
            tracked.running = outer
        self._loop.remarks.has_drawn |= record.get("has_drawn", False)
        if current.failure and not self.has_broken:
            if not (self._plan.is_caught or replayer.has_begun):  # Its next run will count again.
                self._loop.namespace.update(zip(self._plan.counters, current.counters, strict=True))
            return self._note_unfinished(current)
        after = self._reader.key_of(current.targets) if replayer.has_patched else current.key
        progress.note_applied(index, current.key, after, has_broken=self.has_broken)
        progress.changed.update(dict.fromkeys(record["changed"], index))
        if record.get("assigned") or record.get("log_handlers"):
            progress.note_change(index)
        self._reader.note_replay(has_patched=replayer.has_patched or self._variables.are_items_written)
        self._drawn_from.update(record["generators"])
        for path, state in record.get("reseeded", {}).items():
            generator_objects.put_state(replayer.patcher.object_at(path), state)
            self._drawn_from.discard(path)
        self._loop.streams = replayer.streams

    def _note_unfinished(self, current: Pass) -> None:
        """Tell `--resume` whether a pass that has ended in an error has had a part of its effect."""
        has_begun = self._replayer.has_begun or self._reader.has_counted_since(current)
        self._loop.progress.half_done = current.index if has_begun else None

    def _stop(self) -> None:
        """End the call. After a failure, running passes finish: `--resume` can use them."""
        if self.has_broken or self._conflict:
            self._call.engine.stop(self._call, None)
        else:
            self._call.engine.drain(self._call)

    def _await_end(self, seconds: float) -> bool:
        """Wait for the passes that are finishing. Those that wait for their turn will not get it."""
        if not (self._call.wait(seconds) or self.has_broken or self._conflict):
            self._window.collect(0)
            self._files.make_way(is_ending=True)
        return self._call.has_ended

    def _discard(self) -> None:
        """Forget the passes that ran ahead. Those whose records may yet serve are kept."""
        loop, turn = self._loop, self._window.turn
        if self._conflict is None:
            keeps_later = loop.folder is not None
        else:
            keeps_later = not (self._conflict.names or loop.progress.has_changes(self._plan.since, turn))
        loop.progress.discard_from(turn, keeps_later=keeps_later, is_conflict=self._conflict is not None)
        self._drop_stale()
        if loop.folder is not None:
            loop.folder.discard(lambda index: index >= turn and index not in loop.progress.records)

    def _drop_stale(self) -> None:
        """Forget the records of passes that have read a file too early, and the files of all without one."""
        loop = self._loop
        for each in self._window.waiting():
            report = each.record.get("file_report") if each.record else None
            if self._files.is_of_no_use(report):
                loop.progress.records.pop(each.index, None)
            if report is not None and each.index not in loop.progress.records and not each.failure:
                loop.files.drop_shelf(report)
                if loop.folder is not None:
                    loop.folder.remove(each.index)

    def _take_back(self) -> None:
        """Leave the files as the plain loop would have, at this point."""
        loop, call, turn = self._loop, self._call, self._window.turn
        kept = {
            each.index: each.record for each in self._window.waiting() if each.index in loop.progress.records
        }

        def report_of(index: int) -> FileReport | None:
            record = kept.get(index)
            return record.get("file_report") if record else None

        is_cut_short = not (self.has_broken or self._conflict)  # The oldest pass then keeps its files.
        if is_cut_short:
            loop.files.claims.catch_up()
            loop.files.note_appending()
        shelved = loop.files.take_back_from(turn + is_cut_short, report_of)
        if shelved and is_cut_short and loop.read_after_error is None:
            call.say(
                "the files of passes that had finished ahead are set aside, until --resume comes to them."
            )

    def _conclude(self) -> None:
        """Keep what has finished for `--resume`, or after a conflict discard it."""
        call, window, loop = self._call, self._window, self._loop
        window.collect(0)
        if self.has_broken or self._conflict:
            call.failures = [each for each in call.failures if each.position < window.turn]
            call.total = window.turn
            call.reused = min(call.reused, window.turn)
            call.done = window.turn - call.reused - len(call.failures)
            loop.results._truncate(window.turn)
            self._discard()
        else:
            for each in window.waiting():
                window.announce(each)
            self._drop_stale()
            if not (window.due and window.due.record):
                self._output.show(window.turn, 0)
        if call.has_ended:
            self._take_back()
        else:  # Its passes have time to handle the interrupt.
            loop.unfinished += [call.wait_for_end, self._take_back]
        if self._conflict:
            self._output.withdraw(window.turn)
            call.stopped_as = WITHDRAWN
            self._reader.give_back(window.waiting())
        self._output.keep_only(index for index in loop.progress.records if index >= window.turn)
        loop.remarks.note_unbound(self._replayer.unbound)
        if not self._conflict:
            loop.remarks.conclude(call)
        call.close_output()
        for path in self._drawn_from:
            generator_objects.draw(self._replayer.patcher.object_at(path))
