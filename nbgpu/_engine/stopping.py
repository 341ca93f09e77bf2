"""Interrupts workers, times items out, and kills the workers that do not obey.

An interrupt is a `Halt` message and a SIGINT. A worker whose batch has not ended after `_GRACE` is killed. If
the user has stopped the call or cancelled an item, a worker that answers `Obeying` gets `PATIENCE` instead,
so that its item can save its work.

An item's timeout runs from `Started`, so that imports and the loading of variables do not count. Before that
it times out only if the worker stops using the CPU, or takes `_LONGEST_LOAD` beyond the timeout.

A worker has one deadline at a time, so each of these stages replaces the deadline of the one before.
"""

import contextlib
import functools
from collections.abc import Callable
from time import monotonic

import psutil

from nbgpu._engine.call import PATIENCE
from nbgpu._engine.timers import Timers
from nbgpu._engine.worker_handle import WorkerHandle
from nbgpu._protocol import messages as m

EXIT_TIMEOUT = 3.0  # seconds for a worker's exit handlers
_GRACE = 1.5  # between an interrupt and a kill, for a worker that shows no sign of life
_TO_HAND_BACK = 0.5  # for a worker to hand back the rest of a batch that has a cancelled item
_LONGEST_LOAD = 300.0  # beyond an item's timeout, for imports and variables
_LEAST_STALL = 5.0  # the shortest time without use of the CPU that counts as a stall
_IDLE_SHARE = 0.02  # of a core; a CUDA context's threads use a little at all times


class Stopper:
    """Keeps the deadlines of a pool's workers. `tell` shows the user a line about a kill."""

    def __init__(self, timers: Timers, tell: Callable[[str], None], *, is_local: bool) -> None:
        self._timers = timers
        self._tell = tell
        self._is_local = is_local

    def halt(self, process: WorkerHandle, interrupt: bool) -> None:
        """Have a worker start no more of its batch, and with `interrupt` drop its current item."""
        if process.call is None or process.is_interrupted or process.is_terminated:
            return
        process.send(m.Halt(process.serial, interrupt))
        if interrupt:
            process.is_interrupted = True
            process.call.interrupted.add(process.slot)
            process.worker.interrupt()
            self._after(_GRACE, process, self._kill, f"ignored the interrupt for {_GRACE:g} s")

    def watch_cancelled(self, process: WorkerHandle, item_id: m.ItemId) -> None:
        """Interrupt a cancelled item that keeps its worker from handing back the rest of its batch."""

        def look() -> None:
            if process.call is not None and process.worker.item_id == item_id:
                self.halt(process, interrupt=True)

        self._timers.set((process, item_id), _TO_HAND_BACK, look)

    def dismiss(self, process: WorkerHandle) -> None:
        """End a worker that runs no item, after its exit handlers."""
        process.dismiss()
        self._timers.set(process, EXIT_TIMEOUT, process.terminate)

    def on_batch(self, process: WorkerHandle, timeout: float) -> None:
        """Begin to watch a worker that was sent an item with a timeout, and must first load its variables."""
        self._watch_loading(process, max(timeout, _LEAST_STALL), monotonic() + timeout + _LONGEST_LOAD, None)

    def on_message(self, process: WorkerHandle, message: m.Started | m.Returned | m.Obeying) -> None:
        """Move a worker's deadline, as it has reached another stage."""
        call = process.call
        if call is None or process.is_terminated:
            return
        if isinstance(message, m.Obeying):
            is_patient = call.is_patient or (call.cancelled and not call.stopped_as)
            if message.serial == process.serial and is_patient and not process.has_timed_out:
                call.awaits_value |= message.has_returned
                self._after(PATIENCE, process, self._kill, f"was still stopping after {PATIENCE:g} s")
        elif call.policy.timeout and not process.is_interrupted:
            for_packing = PATIENCE if isinstance(message, m.Returned) else 0
            self._after(call.policy.timeout + for_packing, process, self._time_out)

    def _after(
        self, seconds: float, process: WorkerHandle, action: Callable[..., None], *args: object
    ) -> None:
        """Set a worker's deadline. It is put off while one of its reports waits for the engine's thread."""

        def act() -> None:
            if process.reports_read > process.reports_handled:  # The delay is ours, as with a slow disk.
                self._after(_GRACE, process, action, *args)
            else:
                action(process, *args)

        self._timers.set(process, seconds, act)

    def _watch_loading(self, process: WorkerHandle, every: float, until: float, used: float | None) -> None:
        """Time a worker out if it has stalled or `until` has passed, and otherwise look again later.

        `used` is its CPU time at the last look, which was `every` seconds ago.
        """
        now = self._cpu_seconds(process)
        is_stalled = now is not None and used is not None and now - used < every * _IDLE_SHARE
        if is_stalled or monotonic() > until:
            self._time_out(process)
        else:
            again = functools.partial(self._watch_loading, process, every, until, now)
            self._timers.set(process, every, again)

    def _cpu_seconds(self, process: WorkerHandle) -> float | None:
        """The CPU time of a worker and its ended children, or None where that is unknown or would mislead."""
        # An isolated process begins with the setup steps, which may wait for anything.
        if self._is_local and not process.is_isolated and process.worker.pid is not None:
            with contextlib.suppress(psutil.Error):
                return float(sum(psutil.Process(process.worker.pid).cpu_times()[:4]))
        return None

    def _time_out(self, process: WorkerHandle) -> None:
        process.has_timed_out = True
        self.halt(process, interrupt=True)

    def _kill(self, process: WorkerHandle, reason: str) -> None:
        # The errors of a timeout and of a failed rank say so themselves.
        if (call := process.call) and (call.stopped_as or call.cancelled) and not process.has_timed_out:
            self._tell(f"worker {process.slot} {reason}, so it was killed and is being replaced.")
        process.terminate()
