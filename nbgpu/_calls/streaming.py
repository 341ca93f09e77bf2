"""`imap`: reads its input a bounded way ahead, and keeps no result that it has yielded."""

import functools
import multiprocessing
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from time import monotonic
from typing import Any

from nbgpu._calls.call import CallHandle, Request
from nbgpu._calls.feed import Delivery, Feed, Reader
from nbgpu._calls.inputs import Input
from nbgpu._calls.options import Options
from nbgpu._calls.reader_thread import ReaderThread, is_bound_to_thread
from nbgpu._calls.results import failed
from nbgpu._capture.work import Work
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._engine.engine import Engine
from nbgpu._environment.seeds import choose_seed
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.frames import without_own_frames

_IN_STEP = 0.02  # seconds; an input that is quicker never runs at the same time as the caller's own code


class _Raised:
    """Stands for a failed item among the values, until its turn comes and its error is raised."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _StreamFeed(Feed):
    """Holds each item until it has ended, to name it in the message if it fails."""

    most_light = 128

    def __init__(self) -> None:
        super().__init__()
        self.items: dict[int, object] = {}

    def was_light(self, payload: Any, seconds: float, value: Any) -> bool:
        return super().was_light(payload, seconds, value) and is_plain(value)

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        for index, _, _ in successes:
            del self.items[index]
        super().deliver(call, worker, successes)

    def fail(self, call: Call, failure: Failure) -> None:
        call.announce(failure, self.items.pop(failure.position))
        super().fail(call, failure)


class Stream(Iterator[Any]):
    """The iterator that `imap` returns. Closing it, or dropping it, cancels the rest."""

    def __init__(self, engine: Engine, work: Work, items: Input, options: Options, ordered: bool) -> None:
        self._feed = feed = _StreamFeed()
        request = Request(
            work, options, None, choose_seed(options["seed"]), yields=True, is_live=items.is_live
        )
        self._reader = Reader(feed, items, feed.open(engine, request), feed.items.__setitem__)
        self._call = call = feed.call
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
        for error in (call.error, self._feed.error, call.exception() if call.stopped_as else None):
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
        self._feed.discard_all()

    def read_all(self) -> None:
        """Read the rest of the input. A pool that is being joined needs this."""
        while self._feed.has_more and not self._call.has_ended:
            self._read(self._feed.most_light)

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
        call, feed = self._call, self._feed
        is_reading = self._thread is not None and not self._thread.wait(0)
        if not feed.has_more:
            call.total = feed.added
        elif not is_reading and (call.options["keep_going"] or not call.failures):
            self._read(feed.room(waiting=feed.ended - self._yielded))
        while not self._has_value():
            event = feed.take(seconds)
            if isinstance(event, Delivery):
                self._ready.update({index: value for index, _, value in event.successes})
            elif isinstance(event, Failure):
                keep_going = call.options["keep_going"]
                self._ready[event.position] = failed(event.error) if keep_going else _Raised(event.error)
            else:
                return feed.is_over
        return True

    def _read(self, count: int) -> None:
        """Read some items. A live input is read in the thread, so that values still come while it blocks."""
        if not count:
            return
        if self._thread is None:
            deadline = monotonic() + _IN_STEP
            self._reader.read(count, pause=lambda: monotonic() > deadline and self._feed.has_events)
        elif self._thread.wait(_IN_STEP):
            self._thread.start(functools.partial(_read_in_thread, self._reader, count))
            self._thread.wait(_IN_STEP)


def _read_in_thread(reader: Reader, count: int) -> None:
    try:
        reader.read(count)
    except BaseException as error:  # Even a `SystemExit` is the caller's to see.
        reader.close(error)


def _abandon(call: CallHandle, reader: Reader, thread: ReaderThread | None) -> None:
    """Cancel the call without waiting. The garbage collector may do this, in any thread."""
    call.engine.stop(call, "cancelled")
    reader.close()
    if thread is not None:
        thread.stop()
