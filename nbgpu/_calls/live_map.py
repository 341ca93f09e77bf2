"""A map over a live input: one whose items the user's code makes, as a generator or a DataLoader does."""

import contextlib
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from nbgpu._calls import background
from nbgpu._calls.call import REFRESH, CallHandle
from nbgpu._calls.inputs import Input
from nbgpu._calls.reader import Reader, is_light
from nbgpu._calls.results import NOT_RUN, ResultList
from nbgpu._calls.sinks import ListSink
from nbgpu._calls.yielded import Yielded
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._environment import seeds
from nbgpu._util.errors import Error

_MOST_AHEAD = 1024  # small and quick items
_READING_ON = 2.0  # seconds


class GrowingSink(ListSink):
    """Fills results that grow as items are read, and drops the payload of each item that has ended."""

    def __init__(self, results: ResultList) -> None:
        super().__init__(results)
        self.ended = 0
        self.is_light = False  # the latest items were small and quick
        self.news: SimpleQueue[None] = SimpleQueue()

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        super().deliver(call, worker, successes)
        light = [is_light(call.payloads.pop(index), seconds) for index, seconds, _ in successes]
        self.is_light, self.ended = all(light), self.ended + len(light)
        self.news.put(None)

    def fail(self, call: Call, failure: Failure) -> None:
        super().fail(call, failure)
        del call.payloads[failure.position]
        self.ended += 1
        self.news.put(None)

    def conclude(self, call: Call) -> None:
        super().conclude(call)
        self.news.put(None)


class Feeder:
    """Reads the input in the caller's thread, as a `for` loop would, while the call runs."""

    def __init__(self, call: CallHandle, sink: GrowingSink, items: Input, results: ResultList) -> None:
        assert call.late is not None and call.late.baseline is not None
        self._call, self._sink, self._results = call, sink, results
        self._late, self._baseline = call.late, call.late.baseline
        self._yielded = results._yielded = Yielded(items, self._baseline.is_unchanged)
        self._reader = Reader(call.engine, call, items, call.late, self._note)
        call.late = None
        self._began = 0.0  # the latest run of reading
        self._spoilt: list[int] = []  # the items that may have seen the input's change to lent memory

    def __call__(self) -> None:
        """Run the call to its end."""
        call, results, changes = self._call, self._results, self._late.follow_input()
        try:
            with background.showing(call):
                call.attend(self._advance, first=call.submit)
                call.warnings.update(dict.fromkeys(() if call.stopped_as else changes.warnings()))
                if call.failures and not call.stopped_as and self._reader.has_more:
                    call.attend(call.wait, first=self._read_the_rest)
        finally:
            self._yielded.settle()
            self._yielded.changed = changes.sent
            for index in self._spoilt:
                results._put(index, NOT_RUN, None, None)
            if call.options["seed"] is None:
                seeds.draw()  # the draw that `peek` has left out
        if self._reader.error is not None and call.exception() is None:
            call.error = self._reader.error

    def _advance(self, seconds: float) -> bool:
        call, reader, sink = self._call, self._reader, self._sink
        if not reader.has_more or call.has_ended:
            return call.wait(seconds)
        is_failing = call.failures and not call.options["keep_going"]
        if is_failing or not (room := reader.room(sink.ended, _MOST_AHEAD if sink.is_light else 0)):
            with contextlib.suppress(Empty):
                sink.news.get(timeout=REFRESH)
            return False
        running = list(call.payloads or ()) if self._baseline.has_lent else []
        first, self._began = reader.count, monotonic()
        with self._yielded.reading():
            reader.read(room if sink.is_light or not self._baseline.has_lent else 1, self._is_time_to_look)
        if not reader.has_more:
            self._yielded.end(is_whole=reader.error is None)
            call.total = reader.count if reader.error is None else call.total
        if (name := self._baseline.changed_while_lent()) is not None:
            self._spoilt = [*running, *range(first, len(self._results))]
            self._yielded.end(is_whole=False)
            raise _changed_under_workers(name)
        return False

    def _is_time_to_look(self) -> bool:
        """Whether to leave a long run of reading, so that a slow input is not left unchecked."""
        return monotonic() > self._began + REFRESH

    def _note(self, index: int, item: Any) -> None:
        self._yielded.add(item)
        self._results._grow()
        if self._call.total is not None and index >= self._call.total:  # Its `len()` was only a guess.
            self._call.total = None

    def _read_the_rest(self) -> None:
        """After a failure the items get slots all the same, unless the error would wait long for that."""
        with contextlib.suppress(Exception):  # The item's error came first. `.retry()` tells of this one.
            self._yielded.read_the_rest(self._results._grow, self._baseline.look_again, seconds=_READING_ON)
            if self._yielded.unread is None:
                self._call.total = len(self._results)


def _changed_under_workers(name: str) -> Error:
    return Error(
        f"The input changed `{name}` while it made the items, but the workers read that GPU memory in place, "
        f"so the call has stopped. Let the input change a copy, such as `{name}.clone()`, or yield the "
        "changed value as part of the item. With nbgpu.imap, the workers have a snapshot."
    )
