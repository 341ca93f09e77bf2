"""Gathers a batch's outcomes, so that quick items share a message and a crash still loses none."""

import contextlib
import pickle
import threading
from collections import deque
from time import perf_counter

from nbgpu._runtime.messages import PARCEL, VALUE, Record, Report
from nbgpu._workers.link import Link

_OVERDUE = 0.06  # three times what a batch is meant to take


class Outbox:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._board = link.board
        self._records: list[Record] = []
        self._todo: deque[tuple[int, object]] = deque()
        self._since = 0.0
        self._lock = threading.Lock()
        self._begun, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, name="nbgpu-outbox", daemon=True).start()

    def begin(self, todo: deque[tuple[int, object]]) -> None:
        self._todo, self._since = todo, perf_counter()
        if len(todo) > 1:
            self._ended.clear()
            self._begun.set()

    def skip_time(self, seconds: float) -> None:
        """Leave what is done once in a call out of the items' pace."""
        self._since += seconds

    def add(self, record: Record) -> None:
        """A small one waits for the next report in the journal, which the notebook reads after a crash."""
        is_small = record[3] == VALUE or (record[3] == PARCEL and record[4].is_small)
        with self._lock:
            self._records.append(record)
            if not (is_small and self._board.record(pickle.dumps(record, 5))):
                self._send([])

    def end(self, *, broken: bool, peak: int) -> None:
        self._ended.set()
        with self._lock:
            self._todo = deque()  # the notebook takes back whatever has no outcome
            self._send([], over=True, broken=broken, peak=peak)

    def _send(self, returned: list[int], *, over: bool = False, broken: bool = False, peak: int = 0) -> None:
        now = perf_counter()
        self._link.send(Report(self._records, now - self._since, returned, over, broken, peak))
        self._records, self._since = [], now
        self._board.clear()

    def _watch(self) -> None:
        """When an item turns out slow, let the others go to other workers."""
        while True:
            self._begun.wait()
            self._begun.clear()
            if not self._ended.wait(_OVERDUE):
                self._give_back()

    def _give_back(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # the notebook is gone
            returned = []
            with contextlib.suppress(IndexError):
                while len(self._todo) > 1 or self._board.ticket:  # at least one runs here
                    returned.append(self._todo.pop()[0])
            if returned or self._records:
                self._send(returned[::-1])
