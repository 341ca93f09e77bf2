"""The passes that have been read and not yet replayed.

The feed bounds how many are running. But records come in any order and are replayed in order, so those behind
a slow pass pile up here, and the window bounds them too. Each pass is held back until the next has been read,
since a worker must know which is the last: that one sends the final values of the loop's names.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy

from nbgpu._calls.call import Request
from nbgpu._calls.feed import AHEAD_PER_WORKER, Delivery, Feed, Void
from nbgpu._calls.prepare import Uses
from nbgpu._calls.results import ResultList, failed
from nbgpu._capture.late_items import LatePacker
from nbgpu._display.brief import brief
from nbgpu._engine.call import Failure
from nbgpu._environment.seeds import Seed
from nbgpu._loops.conflicts import Conflict, Remedy, transfer_conflict
from nbgpu._loops.replay.loop_files import LoopFiles
from nbgpu._loops.replay.output import LoopOutput
from nbgpu._loops.replay.progress import LoopProgress
from nbgpu._loops.replay.reading import Pass, PassReader
from nbgpu._loops.replay.saving import RecordFolder
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.exceptions import unpack_error
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._transfer.result_placement import ResultPlacement
from nbgpu._util.errors import TransferError

_MOST_IN_LABEL = 64  # elements of one container
_SHORT_WAIT = 0.005  # seconds
_SMALL_RECORD = 1 << 16  # bytes
_MOST_WAITING = 4096  # passes that wait for their turn behind a slow one,
_MOST_WAITING_BYTES = 256 << 20  # and their size


class PassFeed(Feed):
    """Notes what the loop's work uses, and saves each record to the checkpoint as soon as it arrives."""

    most_light = 256
    folder: RecordFolder | None = None

    def __init__(self, results: ResultList) -> None:
        super().__init__(results)
        self.given_up: set[int] = set()  # the passes that were cancelled, and run no more

    def dropped(self, index: int) -> None:
        self.given_up.add(index)

    def undoes(self, index: int) -> bool:
        self._events.put(Void(index))
        return True

    def select(
        self, request: Request, placement: ResultPlacement, uses: Callable[[], Uses]
    ) -> tuple[Sequence[int], Seed | None]:
        self.uses = uses()
        return super().select(request, placement, uses)

    def opened(self, index: int, value: Any) -> None:
        if self.folder is not None:
            self.folder.save(index, value)

    def was_light(self, payload: Any, seconds: float, value: Any) -> bool:
        return super().was_light(payload, seconds, value) and value["size"] < _SMALL_RECORD


class Window:
    """Feeds passes to the workers, and gives them back in order as `due`.

    A failure is shown only when its turn comes: the plain loop may never get so far. `check_input` is called
    after a live input has given a pass, and may raise a `Conflict`.
    """

    def __init__(
        self,
        feed: PassFeed,
        packer: LatePacker,
        reader: PassReader,
        progress: LoopProgress,
        output: LoopOutput,
        files: LoopFiles,
        results: ResultList,
        check_input: Callable[[Pass, bool], None],
    ) -> None:
        self.turn = len(results)  # the index of the pass to replay next
        self.goes_alone = False  # nothing is read ahead of that pass
        self.reading_seconds = 0.0
        self._feed, self._call, self._packer = feed, feed.call, packer
        self._reader, self._progress, self._output = reader, progress, output
        self._files, self._results, self._check_input = files, results, check_input
        self._passes: dict[int, Pass] = {}
        self._held_back: Pass | None = None  # until it is known whether it is the last
        self._waiting_bytes = 0
        self._is_ending = False  # a pass is known after which the round cannot go on

    def waiting(self) -> list[Pass]:
        """The passes that have been read and not replayed, in their order."""
        return [*self._passes.values(), *([self._held_back] if self._held_back else [])]

    @property
    def is_over(self) -> bool:
        """Whether the input has ended, and all its passes have had their turn."""
        return not (self._feed.has_more or self._passes)

    @property
    def due(self) -> Pass | None:
        """The pass whose turn it is, once it has finished."""
        current = self._passes.get(self.turn)
        return (
            current
            if current and (current.record or current.failure or current.is_skipped or current.conflict)
            else None
        )

    def drop_due(self) -> None:
        self._waiting_bytes -= self._passes.pop(self.turn).size
        self.goes_alone = False
        self.turn += 1

    def has_room(self) -> bool:
        return self._feed.room() > 0 and self._may_read()

    def fill(self, deadline: float) -> None:
        """Read passes and have them run, while there is room and time."""
        call, feed = self._call, self._feed
        most = feed.added + feed.room()
        while feed.added < most and self._may_read() and monotonic() < deadline:
            previous, input_error = self._held_back, None
            try:
                self._held_back = self._read()
            except Exception as error:
                input_error, self._held_back = error, None
            if previous is not None:
                self._release(previous, is_last=self._held_back is None)
            if self._held_back is None:
                call.total = len(self._results) if input_error is None else call.total
                return feed.close(input_error)
            if self.goes_alone or self._held_back.conflict:
                current, self._held_back = self._held_back, None
                self._release(current, is_last=True)
            if self._reader.is_live or not feed.is_light:  # The next item may take any time.
                feed.send()
        feed.send()

    def collect(self, seconds: float) -> None:
        """Take in what has finished. If nothing has, wait that long."""
        for event in self._feed.take_all(seconds):
            if isinstance(event, Delivery):
                self._note_records(event)
            elif isinstance(event, Failure):
                self._note_failure(event)
            elif isinstance(event, Void) and not self._call.has_ended:
                self._undo(event.position)

    def _undo(self, index: int) -> None:
        """Take back the output and the files of a pass's attempt, and have it run again."""
        if index == self.turn:
            self._output.withdraw(index)
        self._output.forget(index)
        self._files.take_back(index, None)
        self._call.engine.run_again(self._call, index)

    def stop_passes(self, indices: Sequence[int]) -> dict[int, Pass | None]:
        """Interrupt those of these passes that are running, and wait until none is."""
        found = {index: self._passes.get(index) for index in indices}

        def running() -> list[int]:
            unfinished = (each for each in found.values() if each and not (each.record or each.failure))
            return [each.index for each in unfinished if each.index not in self._feed.given_up]

        for index in running():
            self._call.engine.cancel(self._call, index)
        while running() and not self._feed.is_over:
            self.collect(_SHORT_WAIT)
        self._is_ending |= any(each and each.record is None for each in found.values())
        return found

    def announce(self, current: Pass) -> None:
        """Show a pass's failure, unless that has been done."""
        results, index, failure = self._results, current.index, current.failure
        if failure is not None and index not in results._errors and results._listed is not None:
            values = tuple(current.targets.values())
            item = values[0] if len(values) == 1 else values
            self._call.announce(
                failure, item, with_line=self._call.options["keep_going"]
            )  # Else it is raised.
            results._errors[index], results._listed[index] = failure.error, self._reader.item_of(current)
            results._put(index, failed(failure.error), failure.worker, failure.seconds)

    def _may_read(self) -> bool:
        """Whether the loop can go on, and its replay keeps up with the workers."""
        if self._is_ending or self._call.has_ended or (self.goes_alone and self._passes):
            return False
        if len(self._passes) <= AHEAD_PER_WORKER * self._call.engine.workers.size:
            return True
        is_full = len(self._passes) > _MOST_WAITING or self._waiting_bytes > _MOST_WAITING_BYTES
        return not (is_full or self.due)

    def _read(self) -> Pass | None:
        """Read the next pass, and prepare it. If that shows a conflict, the round ends at its turn."""
        is_new, start = not self._reader.has_waiting, monotonic()
        has_waiting = bool(self._passes or self._held_back)
        current = self._reader.read()
        self.reading_seconds += monotonic() - start
        if current is not None:
            try:
                self._held_back = current
                if is_new and self._reader.is_live:
                    self._check_input(current, has_waiting)
                self._take(current)
            except TransferError as error:
                current.conflict = transfer_conflict(error, Remedy.PLAIN_PASS)
            except Conflict as conflict:
                current.conflict = conflict
        return current

    def _take(self, current: Pass) -> None:
        """Enter a pass that has just been read into the results, and prepare it.

        If an earlier run has its record, that is used. Otherwise its item is packed now, before the input can
        change it.
        """
        call, item = self._call, None
        current.is_skipped = self._progress.is_done(current)
        may_load = self._progress.takes_stored and current.index not in self._progress.again
        if not current.is_skipped:
            self._reader.count_ahead(current)
            item, current.record = self._reader.item_of(current), self._progress.record_for(current)
            if current.record is None and self._feed.folder is not None and may_load:
                saved = self._feed.folder.load(current, call.placement.chosen_device)
                current.record = saved if saved and self._progress.fits(saved, current) else None
            if not (current.record and current.record["is_full"]):
                current.payload = payload = self._packer.payload(current.index, item)
                if type(payload) is Payload:
                    current.size = len(payload.data) + sum(block.size for block in payload.blocks)
        results = self._results
        add_slot(results, current, item if is_plain(item) and not current.is_skipped else ...)
        self._progress.track(current)
        if self._feed.folder is not None:
            self._feed.folder.track(current, results._tracker)

    def _release(self, current: Pass, *, is_last: bool) -> None:
        """Let a pass take its place in the window, and have a worker run it unless it has a record."""
        if current.conflict is not None:
            self._passes[current.index], self._is_ending = current, True
            return
        if is_last:
            self._call.last = current.index
            if current.record is not None and not current.record["is_full"]:
                current.record = None  # It was not the last then, and so lacks the names' last values.
                self._results._tracker.count_attempt(current.index)
        self._passes[current.index] = current
        payload, current.payload = current.payload, None
        if current.record is None and not current.is_skipped:
            self._results._tracker.made_by.pop(current.index, None)
            self._output.forget(current.index)
            self._progress.leftovers.note_running(current.index)
            self._feed.add(current.index, payload)
        else:
            self._call.reused += 1
            self._finish(current, None, None)

    def _note_failure(self, failure: Failure) -> None:
        current = self._passes[failure.position]
        current.failure, current.size = failure, 0
        self._is_ending |= not self._call.options["keep_going"]

    def _note_records(self, delivery: Delivery) -> None:
        for index, seconds, record in delivery.successes:
            current = self._passes[index]
            current.record = record
            if "error" in record:
                self._call.failures.append(
                    Failure(index, unpack_error(record["error"]), delivery.worker, seconds)
                )
                self._call.done -= 1
                self._note_failure(self._call.failures[-1])
                continue
            self._finish(current, delivery.worker, seconds)
            self._is_ending |= record["has_broken"] or record["refusal"] is not None

    def _finish(self, current: Pass, worker: int | None, seconds: float | None) -> None:
        """Count a pass as waiting for its turn, and keep its record in case the loop stops before that."""
        record = current.record
        current.size += (record["size"] if record else 0) + self._output.size_of(current.index)
        self._waiting_bytes += current.size
        if record is None or record["refusal"] is None:
            self._results._put(current.index, None, worker, seconds)
            if record is not None:
                self._progress.records[current.index] = current.key, record


def add_slot(results: ResultList, current: Pass, item: object) -> None:
    """Give a pass its slot in the loop's results."""
    assert results._listed is not None and results._labels is not None
    results._listed.append(item)
    results._labels.append({name: _label(value) for name, value in current.targets.items()})
    results._grow()


def _label(value: Any, depth: int = 3) -> Any:
    """A copy of a number, a text or a small container of such. Anything else is described in words.

    That is all that a loop's results keep of a pass's targets, so their memory does not grow with the data.
    """
    if is_plain(value):
        return value
    if isinstance(value, numpy.generic) and is_plain(value.item()):
        return value.item()
    if depth and isinstance(value, Mapping) and len(value) <= _MOST_IN_LABEL:
        return {_label(key, 0): _label(part, depth - 1) for key, part in value.items()}
    if depth and type(value) in (list, tuple) and len(value) <= _MOST_IN_LABEL:
        return type(value)(_label(part, depth - 1) for part in value)
    return os.fspath(value) if isinstance(value, os.PathLike) else brief(value, 60)
