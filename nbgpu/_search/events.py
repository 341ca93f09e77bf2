"""Passes a search's questions and outcomes on to the caller's thread, in the order in which they came."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from nbgpu._calls.prepare import ResultSink
from nbgpu._calls.results import INTERRUPTED, ResultList
from nbgpu._engine.call import Call, Failure, Success
from nbgpu._protocol.messages import Question


class Asked(NamedTuple):
    question: Question
    reply: Callable[[object], None]


class Finished(NamedTuple):
    worker: int
    success: Success


class EventSink(ResultSink):
    """The last of its `events` is None."""

    def __init__(self, results: ResultList) -> None:
        super().__init__(results)
        self.events: SimpleQueue[Asked | Finished | Failure | None] = SimpleQueue()
        self._results = results
        self._takes_questions = True
        self._lock = threading.Lock()

    def refuse_questions(self) -> None:
        with self._lock:
            self._takes_questions = False

    def take_question(self, question: Question, reply: Callable[[object], None]) -> bool:
        with self._lock:
            if self._takes_questions:
                self.events.put(Asked(question, reply))
            return self._takes_questions

    def deliver(self, call: Call, worker: int, successes: Sequence[Success]) -> None:
        for success in successes:
            self.events.put(Finished(worker, success))

    def fail(self, call: Call, failure: Failure) -> None:
        self.events.put(failure)

    def interrupted(self, index: int, worker: int, seconds: float) -> None:
        if index < len(self._results):  # An item gets its slot with its trial.
            self._results._put(index, INTERRUPTED, worker, seconds)

    def conclude(self, call: Call) -> None:
        self.events.put(None)
