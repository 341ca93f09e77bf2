"""Background calls in the shapes that `concurrent.futures` and `multiprocessing` give them."""

import concurrent.futures
import multiprocessing
import threading
from collections.abc import Callable
from typing import Any

from nbgpu._api import background
from nbgpu._api.calls import MapCall
from nbgpu._frames import without_own_frames


class Future(concurrent.futures.Future[Any]):
    """The one item of a call."""

    def __init__(self, call: MapCall) -> None:
        super().__init__()
        self._call = call
        background.start(call, self._settle)

    def running(self) -> bool:
        return self._call.has_started and not self.done()

    def cancel(self) -> bool:
        if (self._call.has_started and not self.cancelled()) or not super().cancel():
            return False
        self.stop()
        return True

    def stop(self) -> None:
        """Cancel it even if it is running."""
        self._call.engine.stop(self._call, "cancelled")

    @without_own_frames
    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(timeout)
        except KeyboardInterrupt:
            self._call.abort("interrupted")
            raise

    def _settle(self) -> None:
        error = self._call.exception()
        if isinstance(error, concurrent.futures.CancelledError) and self._call.stopped_as:
            super().cancel()
        if not self.set_running_or_notify_cancel():
            return
        if error is None:
            self.set_result(self._call.results[0])
        else:
            self.set_exception(error)


class Executor(concurrent.futures.Executor):
    """Shutting it down leaves its pool running."""

    def __init__(self, submit: Callable[..., concurrent.futures.Future[Any]]) -> None:
        self._submit = submit
        self._pending: set[concurrent.futures.Future[Any]] = set()
        self._is_shut_down = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        if self._is_shut_down:
            raise RuntimeError("This executor has been shut down. Get another from pool.executor().")
        future = self._submit(fn, *args, **kwargs)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        pending = self._pending.copy()
        if cancel_futures:
            for future in pending:
                future.cancel()
        if wait:
            concurrent.futures.wait(pending)


class AsyncResult:
    """As in `multiprocessing.pool`. A callback has run by the time that `get` returns."""

    def __init__(
        self,
        call: MapCall,
        callback: Callable[[Any], object] | None,
        error_callback: Callable[[BaseException], object] | None,
        *,
        single: bool,
    ) -> None:
        self._call = call
        self._single = single
        self._callback = callback
        self._error_callback = error_callback
        self._settled = threading.Event()
        background.start(call, self._settle)

    def ready(self) -> bool:
        return self._settled.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("The call has not ended yet. Call .wait() first.")
        return self._call.exception() is None

    @without_own_frames
    def wait(self, timeout: float | None = None) -> None:
        if background.wait(self._call, timeout):
            self._settled.wait(timeout)

    @without_own_frames
    def get(self, timeout: float | None = None) -> Any:
        self.wait(timeout)
        if not self.ready():
            raise multiprocessing.TimeoutError(f"The call is still running after {timeout:g} s.")
        if (error := self._call.exception()) is not None:
            raise error
        return self._value()

    def _value(self) -> Any:
        return self._call.results[0] if self._single else self._call.results

    def _settle(self) -> None:
        error = self._call.exception()
        try:
            if error is None and self._callback is not None:
                self._callback(self._value())
            elif error is not None and self._error_callback is not None:
                self._error_callback(error)
        finally:
            self._settled.set()
