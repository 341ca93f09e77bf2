"""Decides what a worker's reports, or its death, mean for the items of its batch."""

import sys
from time import monotonic

from nbgpu._backends.interface import Backend, Exit
from nbgpu._engine.autoscaler import Autoscaler
from nbgpu._engine.call import Call, Failure
from nbgpu._engine.hints import hint
from nbgpu._engine.scheduler import Scheduler
from nbgpu._engine.worker_handle import Outcomes, WorkerHandle
from nbgpu._engine.worker_set import WorkerSet, last_output, start_failure
from nbgpu._util.errors import ItemTimeout, WorkerDied, add_note, type_and_text


class OutcomeHandler:
    """Passes each item's outcome to the scheduler, the call's sink and the timeline."""

    def __init__(
        self, scheduler: Scheduler, backend: Backend, workers: WorkerSet, autoscaler: Autoscaler | None
    ) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._workers = workers
        self._autoscaler = autoscaler

    def record(self, process: WorkerHandle, outcomes: Outcomes, seconds: float) -> int:
        """Record the outcomes of a report that took `seconds`, and return the number of successes.

        Only items that the worker still holds count, since a dead worker's journal may repeat its last
        report.
        """
        call, slot, held = process.call, process.slot, self._scheduler.held(process.slot)
        if call is None or call is not outcomes.call:
            return 0
        if outcomes.successes or outcomes.failures or outcomes.interruptions:
            process.busy_since = monotonic()
        if successes := [success for success in outcomes.successes if success[0] in held]:
            self._scheduler.succeeded(slot, [success[0] for success in successes], seconds)
            call.sink.deliver(call, slot, successes)
            call.done += len(successes)
            call.note_span(slot, successes[0][0], len(successes), seconds, failed=False)
        for failure in outcomes.failures:
            if failure.position in held:
                self._record_failure(process, call, failure)
        for failure in outcomes.interruptions:
            if process.has_timed_out:
                error = _timeout_error(call.policy.timeout, failure.error)
                self._record_failure(process, call, failure._replace(error=error))
                continue
            _record_stopped(call, failure)
            if not process.is_interrupted:  # the user has quit the debugger
                call.stopped_as = call.stopped_as or "cancelled"
                self._scheduler.stop(call.number, interrupt=True)
        if call.error is not None:
            self._scheduler.stop(call.number, interrupt=False)
        return len(successes)

    def blame(self, process: WorkerHandle, call: Call, exit: Exit) -> None:
        """Fail at most one item for a worker's death. The scheduler takes back the rest of its batch."""
        running = exit.item_id[1] if exit.item_id and exit.item_id[0] == call.number else None
        error: BaseException = _death_error(process, exit)
        if process.has_timed_out:
            index = next(iter(self._scheduler.held(process.slot)), None)
            error = _timeout_error(call.policy.timeout, None)
        elif process.is_terminated or process.is_interrupted or (exit.node_lost and not call.policy.pins):
            index = None
        else:
            index = self._scheduler.culprit(process.slot, running)
        seconds = monotonic() - process.busy_since
        if index is not None:
            self._record_failure(process, call, Failure(index, error, process.slot, seconds))
        elif running is not None:
            call.note_span(process.slot, running, 0, seconds, failed=False)
            if running in self._scheduler.held(process.slot):
                call.sink.tracker.count_attempt(running)
                self._run_again(process, call, running)
            if call.stopped_as or running in call.cancelled:
                call.sink.interrupted(running, process.slot, seconds)

    def _run_again(self, process: WorkerHandle, call: Call, index: int) -> None:
        """Take back an item that has ended through no fault of its own."""
        if not (call.stopped_as or index in call.cancelled) and call.sink.undoes(index):
            self._scheduler.park(process.slot, index)
        else:
            self._scheduler.handed_back(process.slot, [index])

    def _record_failure(self, process: WorkerHandle, call: Call, failure: Failure) -> None:
        """Record a failed attempt, which the scheduler may retry.

        An item that may have failed only because the pool had added workers goes back without a failure.
        """
        if failure.position in call.cancelled:  # Its worker holds it until the batch has ended.
            return _record_stopped(call, failure)
        call.sink.tracker.count_attempt(failure.position)
        if self._autoscaler and self._autoscaler.excuses(process, call, failure):
            call.excused.setdefault(failure.position, type_and_text(failure.error))
            call.note_span(process.slot, failure.position, 0, failure.seconds, failed=True)
            return self._run_again(process, call, failure.position)
        earlier = call.excused.pop(failure.position, "")
        if earlier and not earlier.startswith(f"{type(failure.error).__name__}:"):
            add_note(failure.error, f"This was its second run. Beside more workers it had raised {earlier}")
        if note := hint(failure.error, self._backend, process.slot, self._workers.processes):
            add_note(failure.error, note)
            if not _shows_notes() and not call.attempts:
                call.say(note, is_routine=False)
        call.attempts[failure.position] = failure
        is_final = self._scheduler.failed(process.slot, failure.position)
        call.note_span(process.slot, failure.position, int(is_final), failure.seconds, failed=True)


def _record_stopped(call: Call, failure: Failure) -> None:
    """Record an attempt that was cut short, and is no failure."""
    index, _, worker, seconds = failure
    call.sink.tracker.count_attempt(index)
    call.note_span(worker, index, 0, seconds, failed=False)
    call.sink.interrupted(index, worker, seconds)


def _shows_notes() -> bool:
    """Whether this Python and IPython print an exception's notes in a traceback."""
    ipython = sys.modules.get("IPython")
    return sys.version_info >= (3, 11) and (ipython is None or ipython.version_info >= (8, 14))


def _death_error(process: WorkerHandle, exit: Exit) -> WorkerDied:
    if process.start_error or exit.cause.startswith("could not start"):
        return start_failure(process, exit)
    why = " The system does that when it runs out of memory." if "SIGKILL" in exit.cause else ""
    return WorkerDied(f"Worker {process.slot} {exit.cause}.{why}{last_output(exit)}")


def _timeout_error(seconds: float | None, interruption: BaseException | None) -> ItemTimeout:
    """The error for an item that timed out. Its traceback shows where the item had got to."""
    how = " It ignored an interrupt, so its worker was replaced." if interruption is None else ""
    error = ItemTimeout(f"The item ran for longer than its timeout of {seconds:g} s.{how}")
    return error.with_traceback(None if interruption is None else interruption.__traceback__)
