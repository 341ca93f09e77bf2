"""`imap`: reads its input a bounded way ahead, and keeps no result that it has yielded."""

import functools
import multiprocessing
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from nbgpu._calls.call import CallHandle, Request
from nbgpu._calls.inputs import Input
from nbgpu._calls.options import Options
from nbgpu._calls.prepare import ResultSink, prepare
from nbgpu._calls.reader import Reader, is_light
from nbgpu._calls.reader_thread import ReaderThread, is_bound_to_thread
from nbgpu._calls.results import failed
from nbgpu._capture.work import Work
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._engine.engine import Engine
from nbgpu._environment.seeds import choose_seed
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.frames import without_own_frames

_IN_STEP = 0.02  # seconds; an input that is quicker never runs at the same time as the caller's own code
_MOST_AHEAD = 128  # small and quick items


class _Raised:
    def __init__(self, error: BaseException) -> None:
        self.error = error


class _QueueSink(ResultSink):
    """Passes outcomes on to the iterator, and drops each item that has ended."""

    def __init__(self, keep_going: bool) -> None:
        super().__init__()
        self.items: dict[int, object] = {}
        self.arrivals: SimpleQueue[list[tuple[int, object]]] = SimpleQueue()
        self.is_light = False  # the latest items were small and quick
        self._keep_going = keep_going

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        light = [
            is_light(self._drop(call, i), seconds) and is_plain(value) for i, seconds, value in successes
        ]
        self.is_light = all(light)
        self.arrivals.put([(index, value) for index, _, value in successes])

    def fail(self, call: Call, failure: Failure) -> None:
        call.announce(failure, self.items.get(failure.position))
        self._drop(call, failure.position)
        outcome = failed(failure.error) if self._keep_going else _Raised(failure.error)
        self.arrivals.put([(failure.position, outcome)])

    def conclude(self, call: Call) -> None:
        self.arrivals.put([])

    def _drop(self, call: Call, index: int) -> object:
        """Drop an item that has ended, and give its payload."""
        del self.items[index]
        return call.payloads.pop(index)


class Stream(Iterator[Any]):
    """The iterator that `imap` returns. Closing it, or dropping it, cancels the rest."""

    def __init__(self, engine: Engine, work: Work, items: Input, options: Options, ordered: bool) -> None:
        self._sink = _QueueSink(options["keep_going"])
        request = Request(
            work, options, None, choose_seed(options["seed"]), yields=True, is_live=items.is_live
        )
        self._call = call = prepare(engine, request, self._sink)
        assert call.late is not None
        self._reader, call.late = Reader(engine, call, items, call.late, self._sink.items.__setitem__), None
        self._thread = ReaderThread() if items.is_live and not is_bound_to_thread(items.iterator) else None
        self._ordered = ordered
        self._yielded = 0
        self._ready: dict[int, object] = {}
        self._is_closed = False
        weakref.finalize(self, _abandon, call, self._reader, self._thread).atexit = False
        call.submit()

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
        call.warn()
        for error in (call.error, self._reader.error, call.exception() if call.stopped_as else None):
            if error is not None:  # The user's exception may be false.
                raise error
        if self._yielded < call.done:  # An interrupt has come just as a value was handed over.
            raise CancelledError("The call was interrupted.")
        raise StopIteration

    def close(self) -> None:
        """Cancel the items that have not been yielded."""
        self._is_closed = True
        _abandon(self._call, self._reader, self._thread)
        self._ready.clear()
        self._call.abort("cancelled")
        while not self._sink.arrivals.empty():
            self._sink.arrivals.get()

    def read_all(self) -> None:
        """Read the rest of the input. A pool that is being joined needs this."""
        while self._reader.has_more and not self._call.has_ended:
            self._feed(_MOST_AHEAD)

    def _has_value(self) -> bool:
        return self._yielded in self._ready if self._ordered else bool(self._ready)

    def _take(self) -> Any:
        self._call.attend(lambda _: True, first=self._call.reporter.refresh)
        self._call.warn()  # Either may raise, and the value must then stay for the next try.
        value = self._ready.pop(self._yielded if self._ordered else next(iter(self._ready)))
        self._yielded += 1
        if isinstance(value, _Raised):
            self._call.stopped_as = "failed"
            self.close()
            raise value.error
        return value

    def _advance(self, seconds: float) -> bool:
        """Say whether there is a value to yield, or never will be."""
        call = self._call
        reader, is_reading = self._reader, self._thread is not None and not self._thread.wait(0)
        if not reader.has_more:
            call.total = reader.count
        elif not is_reading and (call.options["keep_going"] or not call.failures):
            self._feed(reader.room(self._yielded, _MOST_AHEAD if self._sink.is_light else 0))
        while not self._has_value():
            had_ended = call.has_ended
            try:
                arrived = self._sink.arrivals.get(block=not had_ended, timeout=seconds)
            except Empty:
                return had_ended
            self._ready.update(arrived)
            if not arrived:
                call.wait(seconds)
        return True

    def _feed(self, count: int) -> None:
        if self._thread is None:
            deadline, arrivals = monotonic() + _IN_STEP, self._sink.arrivals
            self._reader.read(count, pause=lambda: monotonic() > deadline and not arrivals.empty())
        elif count and self._thread.wait(_IN_STEP):
            self._thread.start(functools.partial(_read_in_thread, self._reader, count))
            self._thread.wait(_IN_STEP)


def _read_in_thread(reader: Reader, count: int) -> None:
    try:
        reader.read(count)
    except BaseException as error:  # Even a `SystemExit` is the caller's to see.
        reader.close(error)


def _abandon(call: CallHandle, reader: Reader, thread: ReaderThread | None) -> None:
    call.engine.stop(call, "cancelled")
    reader.close()
    if thread is not None:
        thread.stop()
