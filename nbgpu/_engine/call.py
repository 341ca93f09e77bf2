"""One call on a pool, from its submission to its end."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from time import monotonic
from typing import Any, NamedTuple, Protocol

from nbgpu._display.brief import brief
from nbgpu._display.reporter import Reporter
from nbgpu._display.views import Span
from nbgpu._engine.scheduler import Policy
from nbgpu._protocol.logged import Logged
from nbgpu._protocol.messages import Bound, Mark, Plan, Question, Rich
from nbgpu._tracking.tracker import Tracker
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.result_placement import ResultPlacement
from nbgpu._util.errors import Error, add_note

PATIENCE = 30.0  # seconds for an item to handle an interrupt, or to pack its value
_MOST_SPANS = 2000

Success = tuple[int, float, Any]
"""An item's index, seconds and value."""


class Failure(NamedTuple):
    """An exception that an item has raised, or that stands for its worker's death or its timeout."""

    position: int
    error: BaseException
    worker: int
    seconds: float


class Sink:
    """Where a call's values and failures go. The engine's thread calls it, except where a method says so."""

    tracker: Tracker

    def begin(self, call: "Call") -> None:
        """Take note, in the caller's thread, that the call is about to be submitted."""

    def opened(self, index: int, value: object) -> None:
        """See a value before it is delivered, in the thread that reads the worker. This may take its time."""

    def deliver(self, call: "Call", worker: int, successes: Sequence[Success]) -> None:
        """Take the values that one worker has reported together."""

    def fail(self, call: "Call", failure: Failure) -> None:
        """Take an item's failure, once it has no retry left."""

    def interrupted(self, index: int, worker: int, seconds: float) -> None:
        """Take note of an item that had begun, and was stopped."""

    def dropped(self, index: int) -> None:
        """Take note that a cancelled item will not run. It may have an outcome already."""

    def undoes(self, index: int) -> bool:
        """Say whether it will undo an attempt that does not count, and then call `Engine.run_again`."""
        return False

    def take_question(self, question: Question, reply: Callable[[object], None]) -> bool:
        """Say whether it will reply to a worker's question. It may do so later, from any thread."""
        return False

    def conclude(self, call: "Call") -> None:
        """Take note that nothing more will be delivered."""


class OutputHolder(Protocol):
    """Takes the items' output in place of the call's reporter, to show it in its own way.

    Any thread calls it.
    """

    def take_text(self, index: int, stream: str, text: str) -> None: ...

    def take_message(self, index: int, message: Rich | Mark | Logged) -> None: ...

    def latest_lines(self, running: Iterable[int]) -> list[str]:
        """What the panel is to show of these items' output."""


class Call:
    """The state of one call, which the engine's thread changes and the caller reads."""

    def __init__(
        self,
        plan: Plan,
        payloads: Any,
        policy: Policy,
        placement: ResultPlacement,
        sink: Sink,
        reporter: Reporter,
    ) -> None:
        self.number = plan.call
        self.plan: Plan | None = plan  # None after the end, so that its data is not kept
        self.payloads = payloads  # by index: what a worker is sent for each item
        self.policy = policy
        self.placement = placement
        self.sink = sink
        self.reporter = reporter

        self.last: int | None = None  # the index of a growing call's last item, if its runner must know
        self.has_started = self.has_ended = self.is_output_closed = False
        self.is_patient = False  # the user has stopped it, and its items get time to save their work
        self.awaits_value = False  # one of those had returned, and is being packed
        self.is_drained = False  # the user has let its running items finish, and no more start
        self.cancelled: set[int] = set()  # items that are given up, so that their failure is none
        self.has_spoilt_workers = False  # a setup step that has left them unlike each other
        self.stopped_as: str | None = None  # "interrupted" or "cancelled"
        self.error: BaseException | None = None  # one that is no item's
        self.failures: list[Failure] = []  # the final ones, as they came
        self.attempts: dict[int, Failure] = {}  # each item's latest failure, final or not
        self.excused: dict[int, str] = {}  # by item, a failure that was put down to its neighbours
        self.bound: dict[int, Bound] = {}  # by worker
        self.replaced: set[int] = set()  # workers that ended during the call
        self.interrupted: set[int] = set()
        self.warnings: dict[str, None] = {}
        self.remarks: set[str] = set()  # the lines and warnings that have been shown
        self.prompts: deque[tuple[str, Callable[[str], None]]] = deque()
        self.holder: OutputHolder | None = None
        self.done = self.reused = 0
        self.total: int | None = None  # of its items, where that is known
        self.uses_unseen_files = False  # so that its items cannot be made to take turns at them
        self.likeness: Hashable = None  # equal for calls that are apt to gain alike from more workers
        self.spans: list[Span] = []
        self.began = monotonic()
        self.at_end: Callable[[], None] | None = None
        self.supply: Callable[[str], Payload | str] | None = None  # packs what a worker finds that it needs
        self.lent: list[object] = []  # kept alive while workers may read it
        self.definitions: list[object] = []  # the functions and classes that results come back as
        self._latch = threading.Lock()  # unlike an Event, it is safe to interrupt
        self._latch.acquire()

    @property
    def outcome(self) -> str:
        if self.stopped_as or self.error or self.failures:
            return self.stopped_as or "failed"
        return "drained" if self.is_drained else "done"

    def items_left(self, at_hand: int) -> int:
        """How many items are yet to end. An input of unknown length is taken to be half read."""
        if self.total is None:
            return at_hand + self.done
        return self.total - self.done - self.reused - len(self.failures)

    def wait(self, seconds: float) -> bool:
        """Wait that long for its end, and say whether it has ended."""
        if not self.has_ended and self._latch.acquire(timeout=seconds):
            self._latch.release()
        return self.has_ended

    def wait_for_end(self) -> None:
        while not self.wait(0.1):  # On Windows, an endless wait cannot be interrupted.
            continue

    def opened(self, index: int, value: object) -> None:
        """Show the sink a value. If it cannot store it, the call ends with that error."""
        try:
            self.sink.opened(index, value)
        except Exception as error:
            add_note(error, "The results so far are kept in memory: see nbgpu.last().")
            self.error = self.error or (error if isinstance(error, Error) else Error(repr(error)))

    def note_text(self, worker: int, index: int | None, stream: str, text: str) -> None:
        """Keep and show what a worker has written."""
        if index is not None:
            self.sink.tracker.add_text(index, text)
        if index is not None and self.holder is not None:
            self.holder.take_text(index, stream, text)
        else:
            self.reporter.text(worker, index, stream, text)

    def announce(self, failure: Failure, item: object, *, with_line: bool = True) -> None:
        """Show an item's final failure, at least in the panel, and note on its error where it came from."""
        noun, (position, error, worker, _) = self.reporter.noun, failure
        if noun == "call":  # It has no index to go by: of many futures, each would be item 0.
            origin = f" by a call with {brief(item)}" if item else " by a call"
        else:
            origin = f" by item {position} ({brief(item)})" if noun == "item" else ""
        add_note(error, f"Raised{origin} in worker {worker}.")
        self.reporter.failure(worker if noun == "worker" else position, item, error, with_line=with_line)

    def say(self, text: str, *, is_routine: bool = True) -> None:
        """Show a line under the cell, once."""
        if text not in self.remarks:
            self.remarks.add(text)
            (self.reporter.notice if is_routine else self.reporter.warning)(text)

    def note_span(self, worker: int, first: int, items: int, seconds: float, failed: bool) -> None:
        """Add a stretch of a worker's time, which ends now, to the panel's timeline."""
        end = monotonic() - self.began
        self.spans.append(Span(worker, max(end - seconds, 0), end, first, items, failed))
        if len(self.spans) > _MOST_SPANS * 2:
            self.spans = _merged(self.spans)

    def end(self) -> None:
        """Tell the sink, let go of the call's data, and wake whoever waits."""
        try:
            with contextlib.closing(self.placement):
                self.sink.conclude(self)
        finally:
            if error := self.sink.tracker.detach_store():
                self.warnings.setdefault(f"The checkpoint lacks some of what the items have logged: {error}")
            self.plan = self.payloads = self.supply = None
            self.lent, self.definitions = [], []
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
