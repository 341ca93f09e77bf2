"""Calls that nobody waits for: one thread shows their output and runs their callbacks."""

import contextlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from nbgpu._calls.call import REFRESH, CallHandle

_LONGEST_CALLBACK = 5.0  # seconds, after which later ones do not wait for it


class _Watcher:
    """Serves this process's background calls. A thread that a callback holds up is relieved by a new one."""

    def __init__(self) -> None:
        self._callbacks: dict[CallHandle, Callable[[], None]] = {}
        self.shown: set[CallHandle] = set()  # calls whose caller may be too busy to show their output
        self._ended: SimpleQueue[CallHandle | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._in_callback: dict[threading.Thread, float] = {}  # since when
        self._has_callbacks = threading.Event()

    def watch(self, call: CallHandle, callback: Callable[[], None]) -> None:
        """Run `callback` when the call ends. The call must not have been submitted yet."""
        call.at_end = lambda: self._ended.put(call)
        self._callbacks[call] = callback
        self._has_callbacks.set()
        self.wake()

    def wake(self) -> None:
        """Have the thread look at its calls, after starting it if need be."""
        if self.relieve(None):
            threading.Thread(target=self._supervise, name="nbgpu-callback-timer", daemon=True).start()
        self._ended.put(None)  # It sleeps while it has nothing to watch.

    def relieve(self, thread: threading.Thread | None) -> bool:
        """If `thread` is the one that serves, start another in its place. Say whether it was."""
        with self._lock:
            if self._thread is not thread:
                return False
            self._thread = threading.Thread(target=self._serve, name="nbgpu-background", daemon=True)
            self._thread.start()
            return True

    def flush(self) -> None:
        if threading.current_thread() in self._in_callback:  # It would wait for itself.
            return
        while any(call.has_ended for call in list(self._callbacks)):
            sleep(0.001)

    def _supervise(self) -> None:
        """Relieve a thread that has been in one callback for too long."""
        while self._has_callbacks.wait():
            self._has_callbacks.clear()
            while self._callbacks:
                sleep(1)
                for thread, since in list(self._in_callback.items()):
                    if monotonic() > since + _LONGEST_CALLBACK:
                        self.relieve(thread)

    def _serve(self) -> None:
        refresh_at = 0.0
        while self._thread is threading.current_thread():
            try:
                self._finish(self._ended.get(timeout=REFRESH if self._callbacks or self.shown else None))
            except Empty:
                pass
            except BaseException:  # a user's callback, which may even call `sys.exit`
                traceback.print_exc()
            if monotonic() >= refresh_at:
                self._refresh()
                refresh_at = monotonic() + REFRESH

    def _refresh(self) -> None:
        for call in list(self.shown):
            call.reporter.refresh()
        for position, call in enumerate(list(self._callbacks)):
            if call.has_started or position == 0 or call.options["background"]:
                call.reporter.refresh()

    def _finish(self, call: CallHandle | None) -> None:
        if call is not None:
            try:
                for text in call.take_warnings():
                    call.reporter.warning(text)
                if call.error is not None:
                    call.reporter.warning(str(call.error))
                call.close_output()
            finally:
                thread = threading.current_thread()
                self._in_callback[thread] = monotonic()
                try:
                    self._callbacks[call]()
                finally:
                    del self._callbacks[call], self._in_callback[thread]


_watchers: dict[int, _Watcher] = {}  # by process, since a fork has no threads


def _watcher() -> _Watcher:
    return _watchers.get(os.getpid()) or _watchers.setdefault(os.getpid(), _Watcher())


def start(call: CallHandle, callback: Callable[[], None]) -> None:
    """Submit a call, and have `callback` run when it ends."""
    _watcher().watch(call, callback)
    call.attend(lambda _: True, first=call.submit)


def step_aside() -> None:
    """Prepare to wait for a call. A callback that does so leaves the ending of calls to another thread."""
    _watcher().relieve(threading.current_thread())


@contextlib.contextmanager
def showing(call: CallHandle) -> Iterator[None]:
    """Keep showing a call's output while its caller is held up, as by a slow input."""
    watcher = _watcher()
    try:
        watcher.shown.add(call)
        watcher.wake()
        yield
    finally:
        watcher.shown.discard(call)


def flush() -> None:
    """Wait for the callbacks of the calls that have ended."""
    _watcher().flush()


def wait(call: CallHandle, timeout: float | None) -> bool:
    """Wait for a background call. An interrupt stops it."""
    step_aside()
    deadline = monotonic() + (float("inf") if timeout is None else timeout)
    call.attend(
        lambda seconds: call.wait(max(0, min(seconds, deadline - monotonic()))) or monotonic() > deadline
    )
    return call.has_ended
