"""The calls that users make: what they show, how they are waited for, and what they raise."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from time import monotonic
from typing import Any

from nbgpu._api.preparing import Snapshot
from nbgpu._api.results import Results, failed
from nbgpu._display.brief import brief
from nbgpu._display.reporter import Reporter
from nbgpu._display.views import Progress
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._errors import Error, add_note, warn
from nbgpu._runtime.messages import Plan

REFRESH = 0.1  # seconds
_AFTER_INTERRUPT = 2.5  # seconds; by then a worker has obeyed, or has been killed

OVERFLOW = (
    "The CUDA results would take more than a quarter of the GPU's free memory, so all of them are on the "
    "host. Choose with --to cpu or --to cuda."
)


class ShownCall(Call):
    """A call with its output and progress under the cell that made it."""

    noun = "item"

    def __init__(
        self, snapshot: Snapshot, plan: Plan, payloads: Any, *, total: int | None, panel: bool = True
    ) -> None:
        options = snapshot.options
        reporter = Reporter(self._progress if panel else None, quiet=options.quiet, noun=self.noun)
        landing = snapshot.landing(streaming=total is None)
        super().__init__(plan, payloads, snapshot.policy(), landing, reporter, snapshot.lent)
        self.engine = snapshot.engine
        self.options = options
        self.timeout, self.isolate = options.timeout, options.isolate
        self.total = total
        self.reused = 0
        self.is_shown_out = False
        if hidden := snapshot.hidden():
            reporter.notice(hidden)

    def announce(self, failure: Failure, item: object) -> None:
        add_note(
            failure.error, f"Raised by item {failure.position} ({brief(item)}) in worker {failure.worker}."
        )
        self.reporter.failure(failure.position, item, failure.error)

    def attend(self, until: Callable[[float], bool], first: Callable[[], None] = lambda: None) -> None:
        """Do `first`, then show output while waiting. An interrupt stops the call."""
        try:
            first()
            while not until(REFRESH):
                self.reporter.refresh()
                self._answer_prompts()
        except BaseException as error:
            self.abort("interrupted" if isinstance(error, KeyboardInterrupt) else "cancelled")
            raise

    def abort(self, outcome: str) -> None:
        deadline = monotonic() + _AFTER_INTERRUPT
        while not self.has_ended and (left := deadline - monotonic()) > 0:
            with contextlib.suppress(KeyboardInterrupt):  # It is already as quick as it can be.
                self.engine.stop(self, outcome)
                self.wait(left)
        self.show_out()

    def show_out(self) -> None:
        """Show the last of the output."""
        if not self.is_shown_out:
            self.is_shown_out = True
            if self.options.keep_going:
                errors = {failure.position: failure.error for failure in self.failures}
                self.reporter.summarize_failures(errors, self.total or self.done + len(errors))
            self.reporter.close(self.outcome)

    def take_warnings(self) -> list[str]:
        if self.landing.overflowed:
            self.landing.overflowed = False
            self.warnings.setdefault(OVERFLOW)
        fresh = [text for text in list(self.warnings) if text not in self.remarks]
        self.remarks.update(fresh)
        return fresh

    def warn(self) -> None:
        for text in self.take_warnings():
            warn(text)

    def exception(self) -> BaseException | None:
        """What the call is to raise, once it has ended."""
        if self.error is not None:
            return self.error
        if self.failures and not self.options.keep_going:
            if self.fail_fast:  # Where workers wait for each other, later failures follow from the first.
                return self.failures[0].error
            return min(self.failures, key=lambda failure: failure.position).error
        return CancelledError("The call was cancelled.") if self.stopped_as else None

    def _answer_prompts(self) -> None:
        while self.prompts:
            prompt, answer = self.prompts.popleft()
            self.reporter.refresh()
            answer(input(prompt))

    def _progress(self) -> Progress:
        seconds, workers = monotonic() - self.began, self.engine.crew.status()
        return Progress(
            self.total, self.done, len(self.failures), self.reused, seconds, workers, list(self.spans)
        )


class MapCall(ShownCall):
    """Fills the slots of `results` at `positions`."""

    def __init__(
        self,
        snapshot: Snapshot,
        plan: Plan,
        payloads: Any,
        results: Results,
        positions: Sequence[int],
        *,
        panel: bool = True,
    ) -> None:
        super().__init__(snapshot, plan, payloads, total=len(results), panel=panel)
        self.results = results
        self.positions = positions
        self.reused = len(results) - len(positions)
        self.save: Callable[[int, object], None] | None = None

    def submit(self) -> None:
        self.results._is_running = True
        self.engine.submit(self, self.positions)

    def run(self) -> Results:
        """Submit it, and wait."""
        self.attend(self.wait, first=self.submit)
        self.show_out()
        self.warn()
        if (error := self.exception()) is not None:
            raise error
        return self.results

    def opened(self, index: int, value: object) -> None:
        if self.save is not None:
            try:
                self.save(index, value)
            except Exception as error:
                add_note(error, "The results so far are kept in memory: see nbgpu.last().")
                self.error = self.error or (error if isinstance(error, Error) else Error(repr(error)))

    def deliver(self, worker: int, successes: Sequence[Success]) -> None:
        put = self.results._put
        for index, seconds, value in successes:
            put(index, value, worker, seconds)
        if errors := self.results._errors:
            for index, _, _ in successes:
                errors.pop(index, None)

    def fail(self, failure: Failure) -> None:
        results = self.results
        self.announce(failure, results._items[failure.position] if results._items else None)
        results._errors[failure.position] = failure.error
        results._put(failure.position, failed(failure.error), failure.worker, failure.seconds)

    def conclude(self) -> None:
        results = self.results
        for index, value in self.landing.moved.items():
            results._put(index, value, results._workers[index], results._seconds[index])
        results._is_on_host = self.landing.has_diverted
        results._is_running, self.save = False, None


class SingleCall(MapCall):
    """One call of a function. It has no index to go by: of many futures, each would be item 0."""

    noun = "call"

    def announce(self, failure: Failure, item: object) -> None:
        given = f" with {brief(item)}" if item else ""
        add_note(failure.error, f"Raised by a call{given} in worker {failure.worker}.")
        self.reporter.failure(failure.position, item, failure.error)
