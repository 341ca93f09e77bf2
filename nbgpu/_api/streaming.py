"""`imap`: reads its input a bounded way ahead, and keeps no result that it has yielded."""

import dataclasses
import multiprocessing
import weakref
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from nbgpu._api.calls import ShownCall
from nbgpu._api.options import Options
from nbgpu._api.preparing import Snapshot, choose_seed
from nbgpu._api.results import failed
from nbgpu._capture.items import is_plain
from nbgpu._capture.work import Work
from nbgpu._engine.call import Failure, Success
from nbgpu._engine.engine import Engine
from nbgpu._frames import without_own_frames
from nbgpu._transfer.shipping import ship

_AHEAD_PER_WORKER = 2
_MOST_AHEAD = 128  # only for small and quick items, which would otherwise wait for messages
_QUICK = 0.002  # seconds


class _Raised:
    def __init__(self, error: BaseException) -> None:
        self.error = error


class _StreamCall(ShownCall):
    def __init__(self, snapshot: Snapshot) -> None:
        snapshot.seal([], [])
        super().__init__(snapshot, snapshot.plan(choose_seed(snapshot.options.seed)), {}, total=None)
        # The items before a failed one must still run, since they are yielded before its error is raised.
        self.policy = dataclasses.replace(self.policy, keep_going=True)
        self.items: dict[int, object] = {}
        self.arrivals: SimpleQueue[list[tuple[int, object]]] = SimpleQueue()
        self.is_light = False  # the latest items were small and quick

    def deliver(self, worker: int, successes: Sequence[Success]) -> None:
        light = [self._forget(i) and seconds < _QUICK and is_plain(value) for i, seconds, value in successes]
        self.is_light = all(light)
        self.arrivals.put([(index, value) for index, _, value in successes])

    def fail(self, failure: Failure) -> None:
        self.announce(failure, self.items.get(failure.position))
        self._forget(failure.position)
        outcome = failed(failure.error) if self.options.keep_going else _Raised(failure.error)
        self.arrivals.put([(failure.position, outcome)])

    def conclude(self) -> None:
        self.arrivals.put([])

    def _forget(self, index: int) -> bool:
        """Drop an item that has ended, and say whether it was plain enough to go as it is."""
        return self.payloads.pop(index) is self.items.pop(index)


class Stream(Iterator[Any]):
    """Closing it, or dropping it, cancels the rest."""

    def __init__(
        self, engine: Engine, work: Work, items: Iterator[Any], options: Options, ordered: bool
    ) -> None:
        snapshot = Snapshot(engine, work, options, waits=False)
        self._call = call = _StreamCall(snapshot)
        self._snapshot: Snapshot | None = snapshot
        self._items: Iterator[Any] | None = items
        self._ordered = ordered
        self._read = self._yielded = 0
        self._ready: dict[int, object] = {}
        self._input_error: Exception | None = None
        self._is_closed = False
        weakref.finalize(self, engine.stop, call, "cancelled").atexit = False
        engine.submit(call, [], growing=True)

    def __next__(self) -> Any:
        return self.next()

    @without_own_frames
    def next(self, timeout: float | None = None) -> Any:
        """The next value. After `timeout` seconds without one, raise `multiprocessing.TimeoutError`."""
        if self._is_closed:
            raise StopIteration
        deadline = monotonic() + (float("inf") if timeout is None else timeout)
        self._call.attend(lambda seconds: self._advance(seconds) or monotonic() > deadline)
        if self._has_value():
            return self._take()
        if not self._call.has_ended:
            raise multiprocessing.TimeoutError(f"No result came within {timeout:g} s.")
        self.close()
        call = self._call
        for error in (call.error, self._input_error, call.exception() if call.stopped_as else None):
            if error is not None:  # The user's exception may be false.
                raise error
        raise StopIteration

    def close(self) -> None:
        self._is_closed, self._items, self._snapshot = True, None, None
        self._ready.clear()
        self._call.abort("cancelled")
        while not self._call.arrivals.empty():
            self._call.arrivals.get()

    def read_all(self) -> None:
        """For a pool that is being joined."""
        while self._items is not None and not self._call.has_ended:
            self._feed(_MOST_AHEAD)

    def _has_value(self) -> bool:
        return self._yielded in self._ready if self._ordered else bool(self._ready)

    def _take(self) -> Any:
        value = self._ready.pop(self._yielded if self._ordered else next(iter(self._ready)))
        self._yielded += 1
        self._call.reporter.refresh()
        self._call.warn()
        if isinstance(value, _Raised):
            self._call.stopped_as = "failed"
            self.close()
            raise value.error
        return value

    def _advance(self, seconds: float) -> bool:
        """Say whether there is a value to yield, or never will be."""
        call = self._call
        least = _AHEAD_PER_WORKER * call.engine.crew.size
        ahead = max(least, _MOST_AHEAD) if call.is_light else least
        room = ahead - (self._read - self._yielded)
        if room > (ahead // 4 if call.is_light else 0) and (call.options.keep_going or not call.failures):
            self._feed(room)
        while not self._has_value():
            had_ended = call.has_ended
            try:
                arrived = call.arrivals.get(block=not had_ended, timeout=seconds)
            except Empty:
                return had_ended
            self._ready.update(arrived)
            if not arrived:
                call.wait(seconds)
        return True

    def _feed(self, count: int) -> None:
        call, first, deadline = self._call, self._read, monotonic() + _QUICK
        payloads, sent = call.payloads, first
        while self._items is not None and payloads is not None and self._read < first + count:
            try:
                item = next(self._items)
                payloads[self._read], call.items[self._read] = self._payload(item), item
                self._read += 1
            except Exception as error:  # As in a loop, the items before it count.
                self._input_error = None if isinstance(error, StopIteration) else error
                self._items, self._snapshot, call.total = None, None, self._read
            if monotonic() > deadline:  # A slow input must not hold back the items that it has given.
                call.engine.extend(call, range(sent, self._read), growing=self._items is not None)
                sent, deadline = self._read, monotonic() + _QUICK
                if not call.arrivals.empty():
                    return
        call.engine.extend(call, range(sent, self._read), growing=self._items is not None)

    def _payload(self, item: object) -> object:
        if is_plain(item) or self._snapshot is None:
            return item
        graph = self._snapshot.items.pack(self._read, item)

        return ship([graph.draft()], graph.route, again=True).parcels[0]
