"""The thread that owns a pool's state. Other threads only post to it, so an interrupt can spoil nothing."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

from nbgpu._backends.interface import Backend
from nbgpu._engine.autoscaler import Growth
from nbgpu._engine.call import Call
from nbgpu._engine.dispatcher import Dispatcher
from nbgpu._engine.lasting import Lasting
from nbgpu._engine.outlook import Outlook
from nbgpu._engine.stopping import EXIT_TIMEOUT
from nbgpu._util.errors import Error

_DYING = 20.0  # seconds; the driver frees one process's memory at a time


class Engine:
    """A pool's thread, and the methods that post to it. Only two of them wait, and say so."""

    def __init__(self, backend: Backend, lasting: Lasting, *, growth: Growth = Growth.NEVER) -> None:
        self.backend = backend
        self.lasting = lasting
        self._growth = growth
        self.unsettled: Call | None = None  # a stopped call that may yet change the lasting names
        self._pid = os.getpid()
        self._events: SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]]] = SimpleQueue()
        self._dispatcher = Dispatcher(backend, lasting, self._post, growth=growth)
        self.workers = self._dispatcher.workers
        self._is_closing = False
        self._refusal: BaseException | None = None  # set when it takes no more calls
        self._answering: set[int] = set()  # threads
        self._submit_lock = threading.RLock()
        self._post(self._dispatcher.start_workers)
        self._thread = threading.Thread(target=self._serve, name="nbgpu-engine", daemon=True)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        return self._refusal is None and self._pid == os.getpid()

    def check_process(self) -> None:
        """Raise in a fork of the notebook, which lacks the engine's thread."""
        if self._pid != os.getpid():
            raise Error(
                "This call belongs to the process that made it, so a fork cannot wait for it. "
                "Get its values before the fork, or use a DataLoader with num_workers=0."
            )

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Note that workers wait for this thread's answers, so that it must not wait for them."""
        thread = threading.get_ident()
        self._answering.add(thread)
        try:
            yield
        finally:
            self._answering.discard(thread)

    def check_thread(self) -> None:
        """Raise in a thread that is `answering`, since a new call of its own would never start."""
        if threading.get_ident() in self._answering:
            raise Error(
                "A search's callback cannot use the search's pool, whose workers are waiting for it. "
                "Do that work in the notebook or after the search, or give it a Pool of its own."
            )

    @property
    def takes_outlook(self) -> bool:
        """Whether `expect` would lead to anything. No worker is to replay setup steps on a mere guess."""
        return self._growth is not Growth.NEVER and self.workers.are_cold and not self.lasting.steps

    def expect(self, outlook: Outlook) -> None:
        """Tell of a call that is soon to be submitted."""
        self._post(self._dispatcher.expect, outlook)

    def submit(self, call: Call, indices: Iterable[int], *, growing: bool = False) -> None:
        """Start a call with these items. A `growing` one does not end until `extend` says that it has all."""
        with self._submit_lock:
            if self._refusal is None:
                return self._post(self._dispatcher.submit, call, indices, growing)
        _abandon(call, self._refusal)

    def extend(self, call: Call, indices: Iterable[int], *, growing: bool) -> None:
        """Give a growing call more items. `indices` is read later, in the engine's thread."""
        self._post(self._dispatcher.extend, call, indices, growing)

    def stop(self, call: Call, outcome: str | None) -> None:
        """Interrupt the call's running items, and start no more. `outcome` becomes its `stopped_as`."""
        self._post(self._dispatcher.stop, call, outcome)

    def drain(self, call: Call) -> None:
        """Let the call's running items finish, and start no more."""
        self._post(self._dispatcher.drain, call)

    def cancel(self, call: Call, index: int) -> None:
        """Stop one item of the call, or keep it from starting."""
        self._post(self._dispatcher.cancel, call, index)

    def run_again(self, call: Call, index: int) -> None:
        """Let an item start again, now that the call's sink has undone its attempt."""
        self._post(self._dispatcher.run_again, call, index)

    def end_groups(self, slots: Iterable[int]) -> None:
        """Have all ranks leave the process groups that any of these workers is in."""
        self._post(self.workers.end_groups, frozenset(slots))

    @property
    def lasting_workers(self) -> int:
        """How many workers run a call whose names last."""
        return len(self.backend.assignments) if self._growth is Growth.WITHOUT_STATE else self.workers.size

    def settle(self) -> None:
        """Prepare the workers for calls that leave something in them: those are to stay as they then are."""
        self._post(self._dispatcher.settle)

    def end_added_workers(self) -> bool:
        """Kill the workers that the pool has added, and wait for their memory. Say whether any has gone.

        Their items run again. None is killed while the pool needs its workers.
        """
        before, is_handled = len(self.workers.residents), threading.Event()
        if self._growth is Growth.NEVER or before <= len(self.backend.assignments):
            return False
        self._post(self._dispatcher.end_added_workers)
        self._post(is_handled.set)
        deadline = monotonic() + _DYING
        is_handled.wait(_DYING)
        while any(each.is_terminated for each in self.workers.processes) and monotonic() < deadline:
            sleep(0.01)
        return len(self.workers.residents) < before

    def restart(self) -> None:
        self._post(self._dispatcher.restart, Error("The pool was restarted before this call had finished."))

    def close(self) -> None:
        """End the workers once the calls so far have ended."""
        self._post(setattr, self, "_is_closing", True)

    def terminate(self) -> None:
        """End the workers now. The calls so far end with an error."""
        self._post(self._refuse_calls, Error("The pool was stopped before this call had finished."))

    def join(self, seconds: float | None = None) -> bool:
        """Wait for the thread's end, and say whether it has come."""
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _post(self, handler: Callable[..., None], *args: object) -> None:
        self._events.put((handler, args))

    def _serve(self) -> None:
        try:
            while self._refusal is None:
                self._handle_next()
                if self._is_closing and not self._dispatcher.calls:
                    self._refuse_calls(Error("The pool is closed."))
        except BaseException as cause:  # Whatever it was, nobody may be left waiting.
            error = Error(f"The pool has stopped because of {cause!r}. The next call starts it again.")
            error.__cause__ = cause
            self._refuse_calls(error)
        finally:
            self._shut_down()

    def _handle_next(self) -> None:
        try:
            handler, args = self._events.get(timeout=self._dispatcher.timers.seconds_to_next())
        except Empty:
            pass
        else:
            handler(*args)
        self._dispatcher.advance()

    def _refuse_calls(self, error: BaseException) -> None:
        with self._submit_lock:
            self._refusal = error

    def _shut_down(self) -> None:
        calls = list(self._dispatcher.calls.values())
        try:
            self._dismiss_workers(calls)
            self.backend.close()
        finally:
            self._dispatcher.calls.clear()
            self.workers.residents, self.workers.isolated = {}, {}
            for call in calls:
                _abandon(call, self._refusal)

    def _dismiss_workers(self, calls: list[Call]) -> None:
        """Let the idle ones run their exit handlers. Calls that were still to be taken in join `calls`."""
        leaving = {process for process in self.workers.processes if process.is_ready and not process.call}
        for process in leaving:
            process.dismiss()
        deadline = monotonic() + EXIT_TIMEOUT
        with contextlib.suppress(Empty):
            while True:
                seconds = deadline - monotonic() if leaving else 0
                handler, args = self._events.get(seconds > 0, max(seconds, 0))
                if handler == self._dispatcher.submit:
                    calls.append(args[0])
                elif handler == self._dispatcher.on_exit:
                    leaving.discard(args[0])


def _abandon(call: Call, error: BaseException | None) -> None:
    if not call.has_ended:
        call.error, call.stopped_as = call.error or error, call.stopped_as or "cancelled"
        with contextlib.suppress(Exception):  # It has ended all the same, and others are waiting.
            call.end()
