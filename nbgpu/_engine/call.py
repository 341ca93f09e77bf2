"""One call on a pool, from its submission to its end."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from nbgpu._display.reporter import Reporter
from nbgpu._display.views import Span
from nbgpu._runtime.messages import Bound, Plan
from nbgpu._scheduler.scheduler import Policy
from nbgpu._transfer.landing import Landing

_MOST_SPANS = 2000

Success = tuple[int, float, Any]
"""An item's index, seconds and value."""


class Failure(NamedTuple):
    position: int
    error: BaseException
    worker: int
    seconds: float


class Call:
    """The engine's thread calls the methods that a subclass fills in, except where they say otherwise."""

    def __init__(
        self,
        plan: Plan,
        payloads: Any,
        policy: Policy,
        landing: Landing,
        reporter: Reporter,
        lent: list[object],
    ) -> None:
        self.number = plan.call
        self.plan: Plan | None = plan  # None after the end, so that its data is not kept
        self.payloads = payloads  # by index: what a worker is sent for each item
        self.policy = policy
        self.landing = landing
        self.reporter = reporter
        self.timeout: float | None = None
        self.isolate = False
        self.fail_fast = False  # its workers may be waiting for each other

        self.has_started = self.has_ended = False
        self.stopped_as: str | None = None  # "interrupted" or "cancelled"
        self.error: BaseException | None = None  # one that is no item's
        self.failures: list[Failure] = []  # the final ones, as they came
        self.attempts: dict[int, Failure] = {}  # each item's latest failure, final or not
        self.bound: dict[int, Bound] = {}  # by worker
        self.replaced: set[int] = set()  # workers that ended during the call
        self.interrupted: set[int] = set()
        self.warnings: dict[str, None] = {}
        self.remarks: set[str] = set()  # the lines and warnings that have been shown
        self.prompts: deque[tuple[str, Callable[[str], None]]] = deque()
        self.done = 0
        self.spans: list[Span] = []
        self.began = monotonic()
        self.at_end: Callable[[], None] | None = None
        self._lent = lent  # held only to keep it alive while workers may read it
        self._latch = threading.Lock()  # unlike an Event, it is safe to interrupt
        self._latch.acquire()

    @property
    def outcome(self) -> str:
        return self.stopped_as or ("failed" if self.error or self.failures else "done")

    def wait(self, seconds: float) -> bool:
        if not self.has_ended and self._latch.acquire(timeout=seconds):
            self._latch.release()
        return self.has_ended

    def opened(self, index: int, value: object) -> None:
        """Called in the thread that reads the worker, before the value is delivered. It may take its time."""

    def deliver(self, worker: int, successes: Sequence[Success]) -> None:
        raise NotImplementedError

    def fail(self, failure: Failure) -> None:
        raise NotImplementedError

    def conclude(self) -> None:
        """Nothing more will be delivered."""

    def say(self, text: str) -> None:
        """Show a line under the cell, once."""
        if text not in self.remarks:
            self.remarks.add(text)
            self.reporter.notice(text)

    def note_span(self, worker: int, first: int, items: int, seconds: float, failed: bool) -> None:
        end = monotonic() - self.began
        self.spans.append(Span(worker, max(end - seconds, 0), end, first, items, failed))
        if len(self.spans) > _MOST_SPANS * 2:
            self.spans = _merged(self.spans)

    def end(self) -> None:
        try:
            with contextlib.closing(self.landing):
                self.conclude()
        finally:
            self.plan = self.payloads = None
            self._lent = []
            self.has_ended = True
            self._latch.release()
            at_end, self.at_end = self.at_end, None
            if at_end is not None:
                at_end()


def _merged(spans: list[Span]) -> list[Span]:
    """Join each worker's spans in pairs."""
    merged: list[Span] = []
    waiting: dict[int, Span] = {}
    for span in spans:
        if (first := waiting.pop(span.worker, None)) is None:
            waiting[span.worker] = span
        else:
            items, failed = first.items + span.items, first.failed or span.failed
            merged.append(first._replace(end=span.end, items=items, failed=failed))
    return [*merged, *waiting.values()]
