"""Joins a loop's files to the passes of one round: stops those that are in the way, and finds stale ones."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterator
from time import monotonic

import xxhash

from nbgpu._calls.call import CallHandle
from nbgpu._engine.call import Failure
from nbgpu._files.accesses import StandIn
from nbgpu._loops.conflicts import Conflict, Remedy
from nbgpu._loops.divide.program import Program
from nbgpu._loops.files.claimant import NEVER
from nbgpu._loops.files.claims import ROUND, digest, name_of
from nbgpu._loops.records import FileReport
from nbgpu._loops.replay import open_files
from nbgpu._loops.replay.file_turn import FileTurn, log_name, sizes_of
from nbgpu._loops.replay.log_handlers import files_by_logger
from nbgpu._loops.replay.loop_state import LoopState
from nbgpu._loops.replay.reading import Pass
from nbgpu._loops.replay.step_files import StepFiles, notebooks_stand_ins, touches_in
from nbgpu._loops.replay.window import Window
from nbgpu._util.errors import Error

_OWN_FILES = "Give each pass files of its own, with its item in their names."
_BEGIN_ANEW = "Give the variables their first values again, and run it without --resume."
_LEARNING = 3  # rounds that one file may end before that counts again
_QUICK_FAILURE = 1.0  # seconds
_STUCK = 1.0  # seconds for which all workers may wait for a pass that none of them has
_WORTH_A_REMARK, _OFTEN = 1.0, 3  # seconds of one wait, or passes that have waited


class RoundFiles:
    """The files of the passes in `window`."""

    def __init__(self, program: Program, loop: LoopState, window: Window, call: CallHandle) -> None:
        self._loop, self._window, self._call = loop, window, call
        self._files, self._claims = loop.files, loop.files.claims
        self._start = self._claims.journal.turn = window.turn
        self._claims.add(ROUND, self._start)
        self._bound = program.division.survey.bound
        self._has_steps = any(step.may_use_files for step in program.steps)
        names = program.division.roles.outlets
        outlets = open_files.open_for_writing(loop.namespace, names) if names else {}
        self._logs = open_files.of_log_handlers()
        logs = [os.path.realpath(path) for paths in files_by_logger().values() for path in paths]
        self._outlets = {digest(path): path for path in [*outlets, *([] if loop.needs_workers else logs)]}
        self._files.contend(outlets)
        appending = {path: file for path, file in outlets.items() if open_files.is_plain_appending(file)}
        self._appending = (appending if any(each.may_print for each in program.steps) else {}) | self._logs
        self._log_sizes = sizes_of(self._logs)  # after the last turn
        self._failure: tuple[int, FileReport | None] = -1, None
        self._waits = collections.defaultdict[str, dict[int, float]](dict)  # by key and pass: since when
        self._stuck_since: float | None = None

    def make_way(self, *, is_ending: bool = False) -> None:
        """Stop the passes that keep the oldest waiting, or that wait in vain. With `is_ending`, all do."""
        self._claims.catch_up()
        turn, waiting = self._window.turn, dict(self._claims.waiting)
        if turn in self._claims.changes and self._loop.folder is not None:
            self._files.note_appending()
        for index, (key, is_for_good, is_for_turn) in waiting.items():
            if is_for_good or is_ending:
                self._evict([index], key)
            elif is_for_turn and index == turn:
                self._clear(key)
            elif is_for_turn:
                self._note_wait(index, key)
        is_stuck = len(waiting) >= self._call.engine.workers.busy and min(waiting, default=turn) > turn
        self._stuck_since = (self._stuck_since or monotonic()) if is_stuck and not self._window.due else None
        if self._stuck_since and monotonic() > self._stuck_since + _STUCK:
            self._evict([max(waiting)], waiting[max(waiting)].key)

    def check(self, current: Pass) -> None:
        """Raise if the pass that is due has not found the files as the plain loop would have."""
        if self._files.left.wiped:
            self._put_back(current, overwrites=current.is_skipped)
        if current.is_skipped:
            return self._check_rows(current)
        report = self._report_of(current)
        if report is None:
            has_died = current.failure and not current.record and self._files.has_changed_any
            if has_died and current.index > self._start:
                raise Conflict(f"pass {current.index} fails where it runs ahead", (), Remedy.ADAPT)
            return None
        if (key := self._files.stale_key(report, is_due=True)) is not None:
            raise self._meeting(key)
        if self._files.has_lost_files(report):
            raise Conflict("its files are gone", (), Remedy.ADAPT)
        for key_digest, _, read_at, _ in touches_in(report) if self._outlets else ():
            path = self._outlets.get(key_digest)
            if path is not None and (read_at != NEVER or path not in self._logs):
                reason = f"the work uses `{name_of(path)}`, which the notebook has open for writing"
                raise Conflict(reason, advice="Use that file only after the loop.")
        if (
            current.failure
            and self._has_steps
            and not self._loop.needs_workers
            and _lacks_step(current.failure, report)
        ):
            reason = "the work fails at a file that a line of the bookkeeping before it may write"
            raise Conflict(reason, (), Remedy.PLAIN_PASS, advice="Put those lines into one function.")
        return self._files.note_earlier_changes(report)

    def is_of_no_use(self, report: FileReport | None) -> bool:
        """Whether a record with this report is known to be stale."""
        return report is not None and self._files.stale_key(report) is not None

    @contextlib.contextmanager
    def turn(self, current: Pass) -> Iterator[FileTurn | None]:
        """A block for a pass's turn. It gives None if that has nothing to do with files."""
        report = self._report_of(current)
        self._claims.catch_up()
        has_tasks = self._files.left.wiped or (
            report and (report["appended"] or self._files.shelf_of(report))
        )
        if not (self._has_steps or self._appending or has_tasks or current.index in self._claims.changes):
            yield None
            return
        turn = FileTurn(self._files, current.index, report, self._clear, self._appending, self._log_sizes)
        try:
            turn.begin(self._stand_ins if self._has_steps or has_tasks else [])
            yield turn
        finally:
            turn.stop()
        is_new = current.failure or current.index in self._loop.progress.again
        turn.finish(None if is_new else self._name_of(current), self._logs)
        self._log_sizes = sizes_of(self._logs)
        if self._files.left.wiped:  # Its replay may have changed what its first run had left.
            self._put_back(current, overwrites=True)

    @functools.cached_property
    def _stand_ins(self) -> list[StandIn]:
        return notebooks_stand_ins(self._loop.namespace, self._bound)

    def _report_of(self, current: Pass) -> FileReport | None:
        if current.record is not None or current.failure is None:
            return current.record.get("file_report") if current.record else None
        if self._failure[0] != current.index:
            self._failure = current.index, self._files.report_of_failure(current.index)
        return self._failure[1]

    def _name_of(self, current: Pass) -> str:
        if self._loop.folder is not None:
            return self._loop.folder.key_of(current.index)
        return f"{current.index} {xxhash.xxh3_64_hexdigest(ascii(current.key).encode())}"

    def _put_back(self, current: Pass, *, overwrites: bool) -> None:
        """Bring back what a finished pass has left, and the cell has wiped out. `overwrites` ends that."""
        left, index, name = self._files.left, current.index, self._name_of(current)
        take = left.wiped.pop if overwrites or index in left.have_run else left.wiped.get
        wiped = [each for key in (name, log_name(name)) for each in take(key, {}).values()]
        if not wiped or index in left.have_run:
            return None
        if lost := [each.path for each in wiped if each.copies.of(each.path) is None]:
            left.wiped.setdefault(name, {}).update({each.path: each for each in wiped})
            return self._make_anew(current, lost[0])
        sizes_of(self._logs)
        steps = StepFiles(self._claims, index, None, self._clear)
        steps.begin(self._stand_ins)
        try:
            for each in wiped:
                left.put_back(each, overwrites=overwrites)
        finally:
            steps.end()
        self._files.accept(index)
        self._log_sizes = sizes_of(self._logs)
        return None

    def _make_anew(self, current: Pass, path: str) -> None:
        """Have a finished pass write its files again, as one was too large to be copied."""
        cause = (
            f"the cell has removed or overwritten `{name_of(path)}`, which pass {current.index} had written"
        )
        if current.is_skipped or self._loop.progress.done_steps:
            raise Error(f"The loop cannot be resumed: {cause}. {_BEGIN_ANEW}")
        self._files.left.have_run.add(current.index)
        if self._report_of(current) is not None:
            self._loop.remarks.note_lost_file(self._call, cause)
            raise Conflict("its files are gone", (), Remedy.ADAPT)

    def _check_rows(self, current: Pass) -> None:
        if (path := self._files.rows.missing_from(self._name_of(current))) is not None:
            raise Error(
                f"The loop cannot be resumed: `{name_of(path)}` no longer has what pass {current.index} has "
                f"appended to it. {_BEGIN_ANEW}"
            )

    def _clear(self, key: str) -> None:
        """Get the later passes that have changed this key out of the way."""
        self._claims.catch_up()
        while later := self._claims.later_holders(key, self._window.turn):
            self._files.contend([key])
            self._evict(later, key)

    def _evict(self, indices: list[int], key: str) -> None:
        """Stop these passes, and undo them.

        One that has finished keeps its record, and gets its files back.
        """
        for index, current in self._window.stop_passes(indices).items():
            if current is not None and current.record is None:
                current.conflict = self._meeting(key)
            self._files.evict(
                index, current.record.get("file_report") if current and current.record else None
            )

    def _meeting(self, key: str) -> Conflict:
        # After two passes have written a file, all wait for it. So only further files count against the loop.
        meetings = self._files.meetings[name_of(key)]
        is_counted = not self._loop.needs_workers and (not meetings or len(meetings) > _LEARNING)
        meetings.add(self._start)
        reason = f"its passes meet in `{name_of(key)}`, and one writes it"
        return Conflict(reason, (), Remedy.RETRY if is_counted else Remedy.ADAPT, advice=_OWN_FILES)

    def _note_wait(self, index: int, key: str) -> None:
        waits = self._waits[key]
        if len(waits) >= _OFTEN or monotonic() > waits.setdefault(index, monotonic()) + _WORTH_A_REMARK:
            self._loop.remarks.note_turns(self._call, name_of(key))


def _lacks_step(failure: Failure, report: FileReport) -> bool:
    """Whether work may have failed for a file that a step was to write.

    To find out must not cost a long run.
    """
    if report["has_missed"] or (report["stamp"] and isinstance(failure.error, FileNotFoundError)):
        return True
    return failure.seconds < _QUICK_FAILURE and any(read_at > 0 for _, _, read_at, _ in touches_in(report))
