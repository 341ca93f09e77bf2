"""`nbgpu.log` and `nbgpu.item` inside a worker."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from nbgpu._devices import Readback
from nbgpu._environment import to_notebook
from nbgpu._protocol.messages import Batch, Plan
from nbgpu._tracking.current import ItemInfo
from nbgpu._tracking.history import Number
from nbgpu._tracking.numbers import as_number, as_step
from nbgpu._worker.report_buffer import ReportBuffer

_LOOK_EVERY = 0.02  # seconds, for numbers from a GPU
_SEND_EVERY = 0.25
_IN_A_GRAPH = (
    "nbgpu.log records no CUDA tensor while a graph is captured. Call it after the graph's replay()."
)


class MetricsRecorder:
    """Takes the running item's calls of `nbgpu.log`, and passes the entries on in order.

    A number on a GPU is read back without making the item wait, so an entry goes on only once its numbers
    have arrived.
    """

    def __init__(self, reports: ReportBuffer) -> None:
        self._reports = reports
        self._pid = os.getpid()
        self._running: tuple[Plan, Batch, int] | None = None
        self._calls = 0  # of `log`, by this item
        self._has_shown_up = False  # the notebook has heard of this attempt
        self._waiting: deque[tuple[Number, dict[str, Any]]] = deque()
        self._lock = threading.RLock()
        self._has_news = threading.Event()
        threading.Thread(target=self._watch, name="nbgpu-metrics", daemon=True).start()

    def begin(self, plan: Plan, batch: Batch, index: int) -> None:
        self._calls, self._has_shown_up, self._running = 0, False, (plan, batch, index)

    def end(self) -> None:
        """Wait for the item's last numbers. Those that a broken GPU owes are lost."""
        if not self._calls:
            self._running = None
            return
        with self._lock:
            with contextlib.suppress(RuntimeError):
                self._pass_on(wait=True)
            self._waiting.clear()
            self._running = None

    def info(self) -> ItemInfo | None:
        """What `nbgpu.item()` gives. None outside an item."""
        if (running := self._running) is None or running[0].is_broadcast:
            return None
        plan, batch, index = running
        attempt, folder = batch.known_attempts.get(index) or (0, os.path.join(plan.folder, str(index)))
        if not self._has_shown_up and os.getpid() == self._pid:  # A checkpoint is to count this attempt.
            self._has_shown_up = True
            self._reports.add_metrics(plan.call, index, attempt, None)
            self._has_news.set()
        return ItemInfo(index, attempt, folder)

    def log(self, step: object, numbers: Mapping[str, object]) -> None:
        if self._running is None or os.getpid() != self._pid:  # A fork has no channel to the notebook.
            return
        given_step = None if step is None else as_step(step)
        with self._lock:
            values: dict[str, Number | Readback] = {}
            for name, value in numbers.items():
                if type(value) is float or not Readback.suits(value):
                    if value is not None:
                        values[name] = as_number(name, value)
                elif Readback.is_capturing():
                    return to_notebook.warn(_IN_A_GRAPH)
                else:
                    values[name] = Readback(value)
            self._calls += 1
            if self._running is not None:
                self._waiting.append((self._calls - 1 if given_step is None else given_step, values))
                self._pass_on(wait=False)
        if not self._has_news.is_set():
            self._has_news.set()

    def _pass_on(self, *, wait: bool) -> None:
        """Hand the complete entries to the reports. With `wait`, wait for the GPU until all are complete."""
        while self._waiting and (running := self._running):
            step, values = self._waiting[0]
            due = {name: value for name, value in values.items() if type(value) is Readback}
            for readback in due.values():
                if wait:
                    readback.wait()
                elif not readback.has_arrived:
                    return
            self._waiting.popleft()
            for name, readback in due.items():
                values[name] = readback.take()
            plan, batch, index = running
            attempt = batch.known_attempts[index][0] if index in batch.known_attempts else 0
            self._reports.add_metrics(plan.call, index, attempt, (step, values))

    def _watch(self) -> None:
        """Pass entries on as their numbers arrive, and send them, in a thread of its own."""
        while self._has_news.wait():
            self._has_news.clear()
            send_at = time.monotonic() + _SEND_EVERY
            while (left := send_at - time.monotonic()) > 0:
                time.sleep(min(left, _LOOK_EVERY))
                with self._lock:
                    self._pass_on(wait=False)
            self._reports.send_metrics()
            if self._waiting:
                self._has_news.set()
