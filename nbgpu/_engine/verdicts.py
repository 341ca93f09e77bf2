"""Decides what a worker's reports, or its death, mean for the items that it held."""

import sys
from time import monotonic

from nbgpu._engine import hints
from nbgpu._engine.call import Call, Failure
from nbgpu._engine.crew import Crew
from nbgpu._engine.process import Outcomes, Process
from nbgpu._engine.site import Site
from nbgpu._engine.sizing import Sizing
from nbgpu._errors import add_note
from nbgpu._scheduler.scheduler import Scheduler
from nbgpu._workers.interface import Exit


class Verdicts:
    def __init__(self, scheduler: Scheduler, site: Site, crew: Crew, sizing: Sizing | None) -> None:
        self._scheduler = scheduler
        self._site = site
        self._crew = crew
        self._sizing = sizing

    def absorb(self, process: Process, outcomes: Outcomes, seconds: float) -> int:
        """Count the items that are done. A dead worker's journal may repeat what it had just reported."""
        call, slot, held = process.call, process.slot, self._scheduler.held(process.slot)
        if call is None or call is not outcomes.call:
            return 0
        if outcomes.successes or outcomes.failures or outcomes.interruptions:
            process.busy_since = monotonic()
        if successes := [success for success in outcomes.successes if success[0] in held]:
            self._scheduler.succeeded(slot, [success[0] for success in successes], seconds)
            call.deliver(slot, successes)
            call.done += len(successes)
            call.note_span(slot, successes[0][0], len(successes), seconds, failed=False)
        for failure in outcomes.failures:
            if failure.position in held:
                self._failed(process, call, failure)
        for failure in outcomes.interruptions:
            if process.has_timed_out:
                error = hints.timeout(call.timeout, failure.error)
                self._failed(process, call, failure._replace(error=error))
                continue
            call.note_span(slot, failure.position, 0, failure.seconds, failed=False)
            if not process.is_interrupted:  # the user has quit the debugger
                call.stopped_as = call.stopped_as or "cancelled"
                self._scheduler.stop(call.number, interrupt=True)
        if call.error is not None:
            self._scheduler.stop(call.number, interrupt=False)
        return len(successes)

    def blame(self, process: Process, call: Call, exit: Exit) -> None:
        """Fail at most one item for the worker's death."""
        running = exit.ticket[1] if exit.ticket and exit.ticket[0] == call.number else None
        error: BaseException = hints.death(process, exit)
        if process.has_timed_out:
            index = next(iter(self._scheduler.held(process.slot)), None)
            error = hints.timeout(call.timeout, None)
        elif process.is_dismissed or process.is_interrupted or (exit.node_lost and not call.policy.pins):
            index = None
        else:
            index = self._scheduler.culprit(process.slot, running)
        seconds = monotonic() - process.busy_since
        if index is not None:
            self._failed(process, call, Failure(index, error, process.slot, seconds))
        elif running is not None:
            call.note_span(process.slot, running, 0, seconds, failed=False)

    def _failed(self, process: Process, call: Call, failure: Failure) -> None:
        call.note_span(process.slot, failure.position, 1, failure.seconds, failed=True)
        was_crowded_out = process.is_crowded and hints.is_out_of_gpu_memory(failure.error)
        if was_crowded_out and self._sizing and self._sizing.make_room():
            return self._scheduler.returned(process.slot, [failure.position])
        if hint := hints.hint(failure.error, self._site, process.slot, self._crew.processes):
            add_note(failure.error, hint)
            if not _shows_notes() and not call.attempts:
                call.say(hint)
        call.attempts[failure.position] = failure
        self._scheduler.failed(process.slot, failure.position)


def _shows_notes() -> bool:
    ipython = sys.modules.get("IPython")
    return sys.version_info >= (3, 11) and (ipython is None or ipython.version_info >= (8, 14))
