"""Holds back the end of a call with `share` until its workers have checked the shared variables.

`share` is the user's promise that items only read some variables, so those are not checked after each item.
Instead each worker checks them when it turns to another call, or when the call has no more items. The call
waits for the answers, so that a warning about a broken promise appears under its own cell. It waits likewise
for the workers of a grown pool that hold much GPU memory, which the next cell may need.
"""

from collections.abc import Callable, Iterable

from nbgpu._engine.call import Call
from nbgpu._engine.worker_handle import WorkerHandle
from nbgpu._protocol import messages as m


class Verification:
    """Sends `Verify`, counts the answers, and then calls `end`. A call without `share` ends at once.

    A worker is asked between two batches, so that no other item delays its answer.
    """

    def __init__(self, end: Callable[[Call], None]) -> None:
        self._end = end
        self._working: dict[WorkerHandle, Call] = {}  # by worker, the call that it is yet to check
        self._asked: list[tuple[WorkerHandle, Call]] = []  # the answers that are due
        self._ending: set[Call] = set()  # calls that wait only for answers

    def before_batch(self, worker: WorkerHandle, call: Call) -> None:
        """Note that a worker gets a batch of `call`. If it leaves a call with `share`, ask it first."""
        if self._working.get(worker, call) is not call:
            self._ask(worker)
        # A process for one isolated item checks unasked, before it ends.
        if call.plan and not call.plan.isolate and call.plan.entries and call.plan.entries[0].is_read_only:
            self._working[worker] = call

    def finish(self, call: Call, holding: Iterable[WorkerHandle]) -> None:
        """End a call that has no more items, now or with the last answer.

        The workers in `holding` are first to give back their GPU memory.
        """
        for worker in [worker for worker, its in self._working.items() if its is call]:
            self._ask(worker)
        for worker in holding:
            self._asked.append((worker, call))
            worker.send(m.Release(call.number))
        self._ending.add(call)
        self._end_those_answered()

    def answered(self, worker: WorkerHandle, number: int) -> None:
        first = next((pair for pair in self._asked if pair[0] is worker and pair[1].number == number), None)
        if first is not None:
            self._asked.remove(first)
            self._end_those_answered()

    def lose(self, worker: WorkerHandle) -> None:
        """Stop waiting for a worker that has died."""
        self._working.pop(worker, None)
        self._asked = [pair for pair in self._asked if pair[0] is not worker]
        self._end_those_answered()

    def give_up(self, call: Call) -> None:
        """The user has stopped the call, and is not to wait for a worker that is stuck."""
        self._asked = [pair for pair in self._asked if pair[1] is not call]
        self._end_those_answered()

    def _ask(self, worker: WorkerHandle) -> None:
        call = self._working.pop(worker)
        self._asked.append((worker, call))
        worker.send(m.Verify(call.number))

    def _end_those_answered(self) -> None:
        for call in self._ending - {call for _, call in self._asked}:
            self._ending.remove(call)
            self._end(call)
