"""Handles of background calls: `nbgpu.Job`, and those of `concurrent.futures` and `multiprocessing`."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from time import monotonic
from typing import Any, Generic

from nbgpu._api.results import Results
from nbgpu._calls import background, rows
from nbgpu._calls.background import start, wait
from nbgpu._calls.call import AFTER_INTERRUPT, CallHandle
from nbgpu._calls.results import ResultList, T
from nbgpu._util.errors import OptionError
from nbgpu._util.frames import without_own_frames

_TimeoutError = TimeoutError
if sys.version_info < (3, 11):  # There these are two classes, and users expect either.
    _TimeoutError = type("TimeoutError", (TimeoutError, concurrent.futures.TimeoutError), {})


class Job(Generic[T]):
    """The handle of a map that runs in the background, from `background=True`. It can be awaited.

    Showing it, or waiting for it, draws its panel under that cell.
    """

    def __init__(
        self, call: CallHandle, results: Results[T], callback: Callable[[], None] = lambda: None
    ) -> None:
        self._call, self._results = call, results
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended.set_running_or_notify_cancel()
        self._ended.add_done_callback(lambda _: callback())
        start(call, lambda: self._ended.set_result(None))

    @property
    def results(self) -> Results[T]:
        """The values so far, also after a failure or `cancel()`."""
        return self._results

    def done(self) -> bool:
        """Whether the job has ended, in whatever way."""
        return self._call.has_ended

    @without_own_frames
    def result(self, timeout: float | None = None) -> Results[T]:
        """Wait, and return or raise what the map would have. After `timeout` seconds, raise TimeoutError."""
        self._follow()
        if not wait(self._call, timeout):
            raise _TimeoutError(f"The job is still running after {timeout:g} s.")
        self._call.close_output()
        if (error := self._call.exception()) is not None:
            raise error
        return self.results

    @without_own_frames
    def cancel(self, index: int | None = None) -> bool:
        """Stop the job, and keep what has finished. False if it had already ended.

        With `index`, stop that item alone: its slot gets a `Missing`, and the others go on.
        """
        if index is not None:
            return self._cancel_item(self._results._position(index, "cancel()"))
        if self.done():
            return False
        self._call.abort("cancelled", by_user=True)
        return True

    def drain(self) -> bool:
        """Let the running items finish, and start no more. It does not wait. False if the job had ended."""
        self._check_items("drain()")
        if self.done():
            return False
        self._call.is_drained = True
        self._call.engine.drain(self._call)
        return True

    def _cancel_item(self, index: int) -> bool:
        self._check_items("cancel(index)")
        call, results, deadline = self._call, self._results, monotonic() + AFTER_INTERRUPT

        def is_open() -> bool:
            return not call.has_ended and rows.status(results, index) in ("not run", "interrupted")

        if not is_open():
            return False
        call.engine.cancel(call, index)
        while is_open() and monotonic() < deadline:
            call.wait(0.005)
        return is_open() or rows.status(results, index) == "cancelled"  # It may be saving its work.

    def _check_items(self, method: str) -> None:
        if self._call.policy.pins is not None:
            raise OptionError(
                f"Ranks wait for each other, so they have no {method}. Stop them all with cancel()."
            )

    def __await__(self) -> Generator[Any, None, Results[T]]:
        self._follow()
        try:
            yield from asyncio.wrap_future(self._ended).__await__()
        except asyncio.CancelledError:
            self._call.is_patient = True
            self._call.engine.stop(self._call, "cancelled")
            raise
        return self.result()

    def _follow(self) -> None:
        """Have its panel drawn under the cell that is about to wait. Another thread has no cell."""
        if not self.done() and threading.current_thread() is threading.main_thread():
            self._call.engine.check_process()
            self._call.reporter.follow()

    def _ipython_display_(self) -> None:
        if not self._call.show_panel():
            print(repr(self))

    def __repr__(self) -> str:
        call = self._call
        state = call.outcome if call.has_ended else "running"
        return f"<nbgpu.Job {state}: {call.done + call.reused:,} of {call.total:,} finished>"


def run_or_start(call: CallHandle, results: Results[T]) -> Results[T] | Job[T]:
    """Run a prepared map and give its results, or in the background give its job."""
    if call.options["background"]:
        return Job(call, results)
    call.run()
    return results


class Future(concurrent.futures.Future[Any]):
    """The future of `Pool.submit`."""

    def __init__(self, call: CallHandle, results: ResultList) -> None:
        super().__init__()
        self._call, self._results = call, results
        background.start(call, self._settle)

    def running(self) -> bool:
        """Whether a worker has begun the call, and it has not ended."""
        return self._call.has_started and not self.done()

    def cancel(self) -> bool:
        """Cancel the call unless it has begun. Return whether it is cancelled."""
        if (self._call.has_started and not self.cancelled()) or not super().cancel():
            return False
        self.stop()
        return True

    def stop(self) -> None:
        """Cancel it even if it is running."""
        self._call.engine.stop(self._call, "cancelled")

    @without_own_frames
    def result(self, timeout: float | None = None) -> Any:
        """Wait, and return or raise. After `timeout` seconds, raise TimeoutError."""
        self._before_waiting()
        try:
            with contextlib.nullcontext() if self._call.has_started else background.showing(self._call):
                return super().result(timeout)
        except KeyboardInterrupt:
            self._call.abort("interrupted")
            raise

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait, and return what the call raised, if anything. After `timeout` seconds, raise TimeoutError."""
        self._before_waiting()
        return super().exception(timeout)

    def _before_waiting(self) -> None:
        if not self.done():
            self._call.engine.check_process()
            background.step_aside()

    def _settle(self) -> None:
        error = self._call.exception()
        if isinstance(error, concurrent.futures.CancelledError) and self._call.stopped_as:
            super().cancel()
        if not self.set_running_or_notify_cancel():
            return
        if error is None:
            self.set_result(self._results[0])
        else:
            self.set_exception(error)


class Executor(concurrent.futures.Executor):
    """The executor of `Pool.executor`. Shutting it down leaves its pool running."""

    def __init__(self, submit: Callable[..., concurrent.futures.Future[Any]]) -> None:
        self._submit = submit
        self._pending: set[concurrent.futures.Future[Any]] = set()
        self._is_shut_down = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Start `fn(*args, **kwargs)` in the pool, and return its future."""
        if self._is_shut_down:
            raise RuntimeError("This executor has been shut down. Get another from pool.executor().")
        future = self._submit(fn, *args, **kwargs)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[Any]:
        """Run `fn` over `iterables`, and yield the values in order. `chunksize` has no effect."""
        if chunksize < 1:
            raise OptionError(f"chunksize must be at least 1, not {chunksize!r}.")
        return super().map(fn, *iterables, timeout=timeout, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels those not begun, and `wait` waits for the rest."""
        self._is_shut_down = True
        pending = self._pending.copy()
        if cancel_futures:
            for future in pending:
                future.cancel()
        if wait:
            concurrent.futures.wait(pending)


class AsyncResult:
    """The handle of an `_async` call, as in `multiprocessing`. A callback has run when `get` returns."""

    def __init__(
        self,
        call: CallHandle,
        results: ResultList,
        callback: Callable[[Any], object] | None,
        error_callback: Callable[[BaseException], object] | None,
        *,
        single: bool,
    ) -> None:
        self._call, self._results = call, results
        self._single = single
        self._callback = callback
        self._error_callback = error_callback
        self._settled = threading.Event()
        background.start(call, self._settle)

    def ready(self) -> bool:
        """Whether the call has ended, and its callback has run."""
        return self._settled.is_set()

    def successful(self) -> bool:
        """Whether the call raised nothing. Raises ValueError before it is ready."""
        if not self.ready():
            raise ValueError("The call has not ended yet. Call .wait() first.")
        return self._call.exception() is None

    @without_own_frames
    def wait(self, timeout: float | None = None) -> None:
        """Wait until it is ready, or for at most `timeout` seconds."""
        if background.wait(self._call, timeout):
            self._settled.wait(timeout)

    @without_own_frames
    def get(self, timeout: float | None = None) -> Any:
        """Wait, and return or raise. After `timeout` seconds, raise `multiprocessing.TimeoutError`."""
        self.wait(timeout)
        if not self.ready():
            raise multiprocessing.TimeoutError(f"The call is still running after {timeout:g} s.")
        if (error := self._call.exception()) is not None:
            raise error
        return self._value()

    def _value(self) -> Any:
        return self._results[0] if self._single else self._results

    def _settle(self) -> None:
        error = self._call.exception()
        try:
            if error is None and self._callback is not None:
                self._callback(self._value())
            elif error is not None and self._error_callback is not None:
                self._error_callback(error)
        finally:
            self._settled.set()
