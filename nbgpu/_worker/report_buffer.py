"""Gathers a batch's outcomes and metrics, so that many share a message and a crash still loses none."""

import contextlib
import pickle
import threading
from collections import deque
from time import perf_counter

from nbgpu._backends.local.link import Link
from nbgpu._protocol.messages import PAYLOAD, VALUE, Metrics, Outcome, Report
from nbgpu._tracking.history import LogEntry
from nbgpu._worker.warming import hidden_imports

_OVERDUE = 0.06  # three times what a batch is meant to take


class ReportBuffer:
    """Holds outcomes and metrics back until a batch ends, or until there is a reason to send them.

    Each is also written to the journal: memory that the notebook shares, and reads if this process dies.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._shared_status = link.shared_status
        self._outcomes: list[tuple[object, ...]] = []
        self._metrics = Metrics(0, [])
        self._todo: deque[tuple[int, object]] = deque()
        self._since = 0.0
        self._lock = threading.RLock()  # An item may log from a signal handler.
        self._begun, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, name="nbgpu-reports", daemon=True).start()

    def begin(self, todo: deque[tuple[int, object]]) -> None:
        """A batch begins. If it turns out slow, items are taken from the end of `todo` and given back."""
        self._todo, self._since = todo, perf_counter()
        if len(todo) > 1:
            self._ended.clear()
            self._begun.set()

    def skip_time(self, seconds: float) -> None:
        """Leave what is done once in a call out of the items' pace."""
        self._since += seconds

    def add(self, outcome: Outcome) -> None:
        """Add an outcome. A small one waits for the next report in the journal, which outlasts a crash."""
        is_small = outcome.kind == VALUE or (outcome.kind == PAYLOAD and outcome.content.is_small)
        with self._lock:
            self._outcomes.append(fields := tuple(outcome))
            if not (is_small and self._shared_status.record(pickle.dumps(fields, 5))):
                self._send([])

    def add_metrics(self, call: int, index: int, attempt: int, entry: LogEntry | None) -> None:
        """Add an entry of `nbgpu.log`. It too waits in the journal."""
        with self._lock:
            first, entries = self._metrics
            entries.append(fields := (call, index, attempt, entry))
            if not self._shared_status.record(pickle.dumps(Metrics(first + len(entries) - 1, [fields]), 5)):
                self.send_metrics()
                if self._outcomes:
                    self._send([])

    def send_metrics(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # the notebook is gone
            first, entries = self._metrics
            if entries:
                self._link.send(self._metrics)
                self._metrics = Metrics(first + len(entries), [])
                if not self._outcomes:
                    self._shared_status.clear()

    def end(self, *, broken: bool, peak: int) -> None:
        """Send the batch's last report. `peak` is the most GPU memory that was in use."""
        self._ended.set()
        with self._lock:
            self._todo = deque()  # the notebook takes back whatever has no outcome
            self._send([], over=True, broken=broken, peak=peak)

    def _send(
        self, handed_back: list[int], *, over: bool = False, broken: bool = False, peak: int = 0
    ) -> None:
        if self._metrics.entries:
            self.send_metrics()
        now = perf_counter()
        seconds = now - self._since
        self._link.send(Report(self._outcomes, seconds, handed_back, over, broken, peak, hidden_imports()))
        self._outcomes, self._since = [], now
        self._shared_status.clear()

    def _watch(self) -> None:
        """When an item turns out slow, let the others go to other workers."""
        while True:
            self._begun.wait()
            self._begun.clear()
            if not self._ended.wait(_OVERDUE):
                self._give_back()

    def _give_back(self) -> None:
        """Report what has finished, and return the items that have not begun to the notebook."""
        with self._lock, contextlib.suppress(OSError):  # the notebook is gone
            handed_back = []
            with contextlib.suppress(IndexError):
                while len(self._todo) > 1 or self._shared_status.item_id:  # at least one runs here
                    handed_back.append(self._todo.pop()[0])
            if handed_back or self._outcomes:
                self._send(handed_back[::-1])
