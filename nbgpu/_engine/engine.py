"""The thread that owns a pool's state. Other threads only post to it, so an interrupt can spoil nothing."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any

from nbgpu._engine.call import Call
from nbgpu._engine.dispatcher import Dispatcher
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.site import Site
from nbgpu._errors import Error


class Engine:
    """No method waits, but for `join`."""

    def __init__(self, site: Site, lasting: Lasting, *, auto: bool = False) -> None:
        self.site = site
        self.lasting = lasting
        self._pid = os.getpid()
        self._events: SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]]] = SimpleQueue()
        self._dispatcher = Dispatcher(site, lasting, self._post, auto=auto)
        self.crew = self._dispatcher.crew
        self._is_closing = False
        self._last_word: BaseException | None = None  # set when it takes no more calls
        self._door = threading.RLock()
        self._post(self._dispatcher.start_workers)
        self._thread = threading.Thread(target=self._serve, name="nbgpu-engine", daemon=True)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        return self._last_word is None and self._pid == os.getpid()

    def submit(self, call: Call, indices: Iterable[int], *, growing: bool = False) -> None:
        with self._door:
            if self._last_word is None:
                return self._post(self._dispatcher.submit, call, indices, growing)
        _abandon(call, self._last_word)

    def extend(self, call: Call, indices: Iterable[int], *, growing: bool) -> None:
        self._post(self._dispatcher.extend, call, indices, growing)

    def stop(self, call: Call, outcome: str) -> None:
        self._post(self._dispatcher.stop, call, outcome)

    def restart(self) -> None:
        self._post(self._dispatcher.restart, Error("The pool was restarted before this call had finished."))

    def close(self) -> None:
        """End the workers once the calls so far have ended."""
        self._post(setattr, self, "_is_closing", True)

    def terminate(self) -> None:
        self._post(self._refuse_calls, Error("The pool was stopped before this call had finished."))

    def join(self, seconds: float | None = None) -> bool:
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _post(self, handler: Callable[..., None], *args: object) -> None:
        self._events.put((handler, args))

    def _serve(self) -> None:
        try:
            while self._last_word is None:
                self._turn()
                if self._is_closing and not self._dispatcher.calls:
                    self._refuse_calls(Error("The pool is closed."))
        except BaseException as cause:  # Whatever it was, nobody may be left waiting.
            error = Error(f"The pool has stopped because of {cause!r}. The next call starts it again.")
            error.__cause__ = cause
            self._refuse_calls(error)
        finally:
            self._wind_up()

    def _turn(self) -> None:
        try:
            handler, args = self._events.get(timeout=self._dispatcher.alarms.patience())
        except Empty:
            pass
        else:
            handler(*args)
        self._dispatcher.advance()

    def _refuse_calls(self, error: BaseException) -> None:
        with self._door:
            self._last_word = error

    def _wind_up(self) -> None:
        calls = list(self._dispatcher.calls.values())
        while not self._events.empty():
            handler, args = self._events.get()
            if handler == self._dispatcher.submit:
                calls.append(args[0])
        try:
            self.site.close()
        finally:
            self._dispatcher.calls.clear()
            self.crew.residents, self.crew.guests = {}, {}
            for call in calls:
                _abandon(call, self._last_word)


def _abandon(call: Call, error: BaseException | None) -> None:
    if not call.has_ended:
        call.error, call.stopped_as = call.error or error, call.stopped_as or "cancelled"
        with contextlib.suppress(Exception):  # It has ended all the same, and others are waiting.
            call.end()
