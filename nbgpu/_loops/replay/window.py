"""The passes that have been read and not yet replayed. It keeps the workers busy, in bounded memory."""

import contextlib
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from nbgpu._calls.call import CallHandle, Request
from nbgpu._calls.prepare import ResultSink, Uses
from nbgpu._calls.results import ResultList, failed
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._environment.seeds import Seed
from nbgpu._loops.replay.labels import label
from nbgpu._loops.replay.progress import LoopProgress
from nbgpu._loops.replay.reading import Pass, PassReader
from nbgpu._loops.replay.saving import RecordFolder
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._transfer.result_placement import ResultPlacement

_AHEAD_PER_WORKER = 2
_QUICK, _SMALL = 0.002, 1 << 16  # the seconds and bytes of a light pass
_MOST_LIGHT = 256  # light passes that have not finished
_MOST_WAITING = 4096  # passes that wait for their turn behind a slow one,
_MOST_WAITING_BYTES = 256 << 20  # and their size

News = tuple[int, Sequence[Success]] | Failure | None


class RecordSink(ResultSink):
    """Passes outcomes on to the caller's thread."""

    def __init__(self, results: ResultList) -> None:
        super().__init__(results)
        self.arrivals: SimpleQueue[News] = SimpleQueue()
        self.folder: RecordFolder | None = None

    def select(
        self, request: Request, placement: ResultPlacement, uses: Callable[[], Uses]
    ) -> tuple[Sequence[int], Seed | None]:
        self.uses = uses()
        return super().select(request, placement, uses)

    def opened(self, index: int, value: Any) -> None:
        if self.folder is not None:
            self.folder.save(index, value)

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        for index, _, _ in successes:
            del call.payloads[index]
        self.arrivals.put((worker, successes))

    def fail(self, call: Call, failure: Failure) -> None:
        del call.payloads[failure.position]
        self.arrivals.put(failure)

    def conclude(self, call: Call) -> None:
        self.arrivals.put(None)


class Window:
    """With `may_break`, a failure is shown only when its turn comes: the plain loop may never get so far."""

    def __init__(
        self,
        call: CallHandle,
        sink: RecordSink,
        reader: PassReader,
        progress: LoopProgress,
        results: ResultList,
        *,
        may_break: bool,
    ) -> None:
        assert call.late is not None
        self.turn = 0  # the index of the pass to replay next
        self.has_more = True
        self.is_light = False  # the latest pass was small and quick
        self.input_error: Exception | None = None
        self._call, self._sink, self._reader, self._progress = call, sink, reader, progress
        self._results, self._may_break = results, may_break
        self._late, call.late = call.late, None
        self._passes: dict[int, Pass] = {}
        self._held_back: Pass | None = None  # until it is known whether it is the last
        self._running = self._waiting_bytes = 0
        self._is_ending = False  # a pass has finished after which the loop cannot go on

    @property
    def due(self) -> Pass | None:
        """The pass whose turn it is, once it has finished."""
        current = self._passes.get(self.turn)
        return current if current and (current.record or current.failure or current.is_skipped) else None

    def drop_due(self) -> None:
        self._waiting_bytes -= self._passes.pop(self.turn).size
        self._reader.has_replayed = True
        self.turn += 1

    def has_room(self) -> bool:
        if not self.has_more or self._is_ending or self._call.has_ended:
            return False
        usual = _AHEAD_PER_WORKER * self._call.engine.workers.size
        is_full = len(self._passes) > _MOST_WAITING or self._waiting_bytes > _MOST_WAITING_BYTES
        if len(self._passes) > usual and (is_full or self.due):
            return False
        return self._running < max(usual, _MOST_LIGHT if self.is_light else 0)

    def fill(self, deadline: float) -> None:
        """Read passes and have them run, while there is room and time."""
        call = self._call
        ready: list[int] = []
        while self.has_room() and monotonic() < deadline:
            previous = self._held_back
            try:
                self._held_back = current = self._reader.read()
                if current is not None:
                    self._take(current)
            except Exception as error:  # As in the plain loop, the passes before it count.
                self.input_error, self._held_back = error, None
            self.has_more = self._held_back is not None
            if previous is not None:
                call.last = None if self.has_more else previous.index
                ready += self._release(previous)
            if not self.has_more:
                call.total = call.total if self.input_error else len(self._results)
                call.engine.extend(call, ready, growing=False)
                return
            if ready and (self._reader.is_live or not self.is_light):  # The next item may take any time.
                call.engine.extend(call, ready, growing=True)
                ready = []
        if ready:
            call.engine.extend(call, ready, growing=True)

    def collect(self, seconds: float) -> None:
        """Take in what has finished. If nothing has, wait that long."""
        with contextlib.suppress(Empty):
            while True:
                self._note(self._sink.arrivals.get(block=seconds > 0, timeout=seconds or None))
                seconds = 0

    def announce(self, current: Pass) -> None:
        """Show a pass's failure, unless that has been done."""
        results, index, failure = self._results, current.index, current.failure
        if failure is not None and index not in results._errors and results._listed is not None:
            values = tuple(current.targets.values())
            self._call.announce(failure, values[0] if len(values) == 1 else values)
            results._errors[index], results._listed[index] = failure.error, self._reader.item_of(current)
            results._put(index, failed(failure.error), failure.worker, failure.seconds)

    def _take(self, current: Pass) -> None:
        """Take a pass's item as it is now, unless an earlier run has its record."""
        call, item = self._call, None
        current.is_skipped = self._progress.is_done(current)
        is_asked_for = current.index in self._progress.again
        if not current.is_skipped:
            self._reader.count_ahead(current)
            item, current.record = self._reader.item_of(current), self._progress.record_for(current)
            if current.record is None and (folder := self._sink.folder) and not is_asked_for:
                current.record = folder.load(current, call.placement.chosen_device)
            if not (current.record and current.record["is_full"]) and (payloads := call.payloads) is not None:
                payloads[current.index] = payload = self._late.payload(current.index, item)
                if type(payload) is Payload:
                    current.size = len(payload.data) + sum(block.size for block in payload.blocks)
        results = self._results
        assert results._listed is not None and results._labels is not None
        results._listed.append(item if is_plain(item) and not current.is_skipped else ...)
        results._labels.append({name: label(value) for name, value in current.targets.items()})
        results._grow()
        self._progress.track(current)
        if self._sink.folder is not None:
            self._sink.folder.track(current, results._tracker)

    def _release(self, current: Pass) -> list[int]:
        """Let a pass take its place. Gives its index if a worker is to run it."""
        if current.record is not None and not current.record["is_full"] and not self.has_more:
            current.record = None  # It was not the last then, and so lacks the names' last values.
            self._results._tracker.count_attempt(current.index)
        self._passes[current.index] = current
        if current.record is None and not current.is_skipped:
            self._results._tracker.made_by.pop(current.index, None)
            self._running += 1
            return [current.index]
        (self._call.payloads or {}).pop(current.index, None)
        self._call.reused += 1
        self._finish(current, None, None)
        return []

    def _note(self, news: News) -> None:
        if isinstance(news, Failure):
            current = self._passes[news.position]
            current.failure, current.size, self._running = news, 0, self._running - 1
            self._is_ending |= not self._call.options["keep_going"]
            if not self._may_break:
                self.announce(current)
        elif news is not None:
            worker, successes = news
            for index, seconds, record in successes:
                current = self._passes[index]
                current.record, self._running = record, self._running - 1
                self._finish(current, worker, seconds)
                self._is_ending |= record["has_broken"] or record["refusal"] is not None
                self.is_light = seconds < _QUICK and current.size < _SMALL

    def _finish(self, current: Pass, worker: int | None, seconds: float | None) -> None:
        record = current.record
        current.size += record["size"] if record else 0
        self._waiting_bytes += current.size
        if record is None or record["refusal"] is None:
            self._results._put(current.index, None, worker, seconds)
            if record is not None:
                self._progress.records[current.index] = current.key, record
