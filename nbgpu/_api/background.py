"""Calls that nobody waits for: one thread shows their output and runs their callbacks."""

import asyncio
import concurrent.futures
import os
import threading
import traceback
from collections.abc import Callable, Generator
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

from nbgpu._api.calls import REFRESH, MapCall, ShownCall
from nbgpu._api.results import Results
from nbgpu._frames import without_own_frames


class _Attendant:
    def __init__(self) -> None:
        self._callbacks: dict[ShownCall, Callable[[], None]] = {}
        self._ended: SimpleQueue[ShownCall | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, call: ShownCall, callback: Callable[[], None]) -> None:
        """To be called before the call is submitted."""
        call.at_end = lambda: self._ended.put(call)
        with self._lock:
            self._callbacks[call] = callback
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="nbgpu-background", daemon=True)
                self._thread.start()
        self._ended.put(None)  # It sleeps while it has nothing to watch.

    def flush(self) -> None:
        if threading.current_thread() is self._thread:  # A callback would wait for itself.
            return
        while any(call.has_ended for call in list(self._callbacks)):
            sleep(0.001)

    def _serve(self) -> None:
        refresh_at = 0.0
        while True:
            try:
                self._finish(self._ended.get(timeout=REFRESH if self._callbacks else None))
            except Empty:
                pass
            except Exception:  # a user's callback
                traceback.print_exc()
            if monotonic() >= refresh_at:
                self._refresh()
                refresh_at = monotonic() + REFRESH

    def _refresh(self) -> None:
        for position, call in enumerate(list(self._callbacks)):
            if call.has_started or position == 0:
                call.reporter.refresh()

    def _finish(self, call: ShownCall | None) -> None:
        if call is not None:
            try:
                for text in call.take_warnings():
                    call.reporter.notice(text)
                if call.error is not None:
                    call.reporter.notice(str(call.error))
                call.show_out()
            finally:
                try:
                    self._callbacks[call]()
                finally:
                    del self._callbacks[call]


_attendants: dict[int, _Attendant] = {}  # by process, since a fork has no threads


def _attendant() -> _Attendant:
    return _attendants.get(os.getpid()) or _attendants.setdefault(os.getpid(), _Attendant())


def start(call: MapCall, callback: Callable[[], None]) -> None:
    _attendant().watch(call, callback)
    call.submit()


def flush() -> None:
    """Wait for the callbacks of the calls that have ended."""
    _attendant().flush()


def wait(call: ShownCall, timeout: float | None) -> bool:
    """Wait for a background call. An interrupt stops it."""
    deadline = monotonic() + (float("inf") if timeout is None else timeout)
    call.attend(
        lambda seconds: call.wait(max(0, min(seconds, deadline - monotonic()))) or monotonic() > deadline
    )
    return call.has_ended


class Job:
    """A map that runs in the background. It can be awaited."""

    __module__ = "nbgpu"

    def __init__(self, call: MapCall, callback: Callable[[], None] = lambda: None) -> None:
        self._call = call
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended.set_running_or_notify_cancel()
        self._ended.add_done_callback(lambda _: callback())
        start(call, lambda: self._ended.set_result(None))

    @property
    def results(self) -> Results:
        """What there is so far, also after a failure or `cancel()`."""
        return self._call.results

    def done(self) -> bool:
        return self._call.has_ended

    @without_own_frames
    def result(self, timeout: float | None = None) -> Results:
        """Wait, and return or raise what the map would have. After `timeout` seconds, raise TimeoutError."""
        if not wait(self._call, timeout):
            raise _TimeoutError(f"The job is still running after {timeout:g} s.")
        self._call.show_out()
        if (error := self._call.exception()) is not None:
            raise error
        return self.results

    def cancel(self) -> bool:
        """Stop it, and keep what has finished. False if it had already ended."""
        if self.done():
            return False
        self._call.abort("cancelled")
        return True

    def __await__(self) -> Generator[Any, None, Results]:
        try:
            yield from asyncio.wrap_future(self._ended).__await__()
        except asyncio.CancelledError:
            self._call.engine.stop(self._call, "cancelled")
            raise
        return self.result()

    def __repr__(self) -> str:
        call = self._call
        state = call.outcome if call.has_ended else "running"
        return f"<nbgpu.Job {state}: {call.done + call.reused:,} of {call.total:,} finished>"


def run_or_start(call: MapCall) -> Results | Job:
    return Job(call) if call.options.background else call.run()


# Before Python 3.11 these are two classes, and users expect either.
_TimeoutError: Any = type("TimeoutError", tuple({TimeoutError, concurrent.futures.TimeoutError}), {})
