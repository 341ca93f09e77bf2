"""Decides which worker runs which items. Events go in and instructions come out; there is no I/O or clock.

So a test can play any order of events. In every order, no item ends twice, none is lost, and every call ends.

    scheduler.ready(0)
    scheduler.open(7, [0], Policy())
    scheduler.instructions()                # [Run(worker=0, call=7, indices=[0])]
    scheduler.succeeded(0, [0], seconds=1)
    scheduler.finished(0)
    scheduler.instructions()                # [End(call=7)]

Workers, calls and items are only numbers here. An item is *pending* until it goes into a batch, and is then
*held* by that worker until it has an outcome or is handed back. One whose attempt does not count is *parked*
while its effects are undone. A call is *growing* while more items may come.
"""

import heapq
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_SECONDS_PER_BATCH = 0.02
_SHORTEST_BATCH = 0.005  # below this, a finer split of the last items costs more than it evens out
_GROWTH = 16  # a batch has at most so many times the items of the largest report so far
_LARGEST = 4096  # items in a batch
_MOST_EARLY_DEATHS = 3


class Batching:
    """Chooses how many items to send at once: many while they are quick, one when they are slow."""

    def __init__(self) -> None:
        self._seconds = 0.0  # for one item
        self._most = 1

    def observe(self, count: int, seconds: float) -> None:
        """Learn from a report of `count` items that took `seconds` in all."""
        latest = max(seconds / count, 1e-6)
        # Slow items count at once, but one quick item among them proves little.
        self._seconds = max(latest, self._seconds / _GROWTH) if count == 1 else latest
        self._most = min(max(count * _GROWTH, self._most), _LARGEST)

    def start_over(self) -> None:
        """Go back to single items, as a worker has handed some back."""
        self._seconds = max(self._seconds, _SECONDS_PER_BATCH)

    def size(self, pending: int, workers: int) -> int:
        """The size of the next batch. Near the end it shrinks, so that the workers end together."""
        if not self._seconds:
            return 1
        share = max(pending / (2 * workers), min(_SHORTEST_BATCH / self._seconds, pending / workers))
        return max(1, int(min(_SECONDS_PER_BATCH / self._seconds, share, self._most)))


@dataclass(frozen=True)
class Policy:
    """How a call's items are run. The last three fields are for the engine."""

    retries: int = 0
    keep_going: bool = False
    batched: bool = True
    pins: Mapping[int, int] | None = None  # the one worker that may run each item
    is_barrier: bool = False  # it waits for earlier calls, unless they are growing, and later ones for it
    timeout: float | None = None
    isolate: bool = False
    fail_fast: bool = False  # its workers may be waiting for each other


class Run(NamedTuple):
    """The worker is to run these items of the call, as one batch."""

    worker: int
    call: int
    indices: list[int]


class Stop(NamedTuple):
    """The worker is to start no more of its batch, and with `interrupt` to drop its current item."""

    worker: int
    interrupt: bool


class Fail(NamedTuple):
    """The item's latest failure is final."""

    call: int
    position: int


class Drop(NamedTuple):
    """A cancelled item is with no worker, and will not run."""

    call: int
    position: int


class End(NamedTuple):
    """No worker runs an item of the call, and none will."""

    call: int


Instruction = Run | Stop | Fail | Drop | End


@dataclass
class _Call:
    number: int
    policy: Policy
    pending: deque[int] = field(default_factory=deque)
    is_growing: bool = False
    is_stopping: bool = False
    is_queued: bool = False
    workers: set[int] = field(default_factory=set)
    failures: dict[int, int] = field(default_factory=dict)  # failed attempts, of items that may still succeed
    early_deaths: dict[int, int] = field(
        default_factory=dict
    )  # by item, workers that died before they began it
    cancelled: set[int] = field(default_factory=set)
    parked: set[int] = field(default_factory=set)
    batching: Batching = field(default_factory=Batching)


class _Batch(NamedTuple):
    call: _Call
    held: dict[int, None]  # the items that have no outcome yet, in order


class Scheduler:
    """Calls start in the order of their numbers, and each item goes to the worker that is free first."""

    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}
        self._queue: list[int] = []  # a heap of the calls that may have pending items
        self._free: dict[int, None] = {}
        self._batches: dict[int, _Batch] = {}
        self._instructions: list[Instruction] = []

    def open(self, number: int, indices: Iterable[int], policy: Policy, *, growing: bool = False) -> None:
        """Add a call with these items."""
        self._calls[number] = _Call(number, policy, is_growing=True)
        self.extend(number, indices, growing=growing)

    def extend(self, number: int, indices: Iterable[int], *, growing: bool) -> None:
        """Add items to a growing call, and say whether yet more may come."""
        call = self._calls.get(number)
        if call is not None and not call.is_stopping:
            call.pending.extend(indices)
            call.is_growing = growing
            self._queue_or_end(call)

    def stop(self, number: int, *, interrupt: bool) -> None:
        """Drop a call's pending items, and halt its workers. It ends when their batches have."""
        if call := self._calls.get(number):
            self._stop(call, call.workers, interrupt)
            self._queue_or_end(call)

    def cancel(self, number: int, index: int) -> None:
        """Give up one item. Its worker is interrupted only when it holds no other."""
        if (call := self._calls.get(number)) is None:
            return
        call.cancelled.add(index)
        call.failures.pop(index, None)
        for worker in call.workers:
            if index in self.held(worker):
                self._instructions.append(Stop(worker, interrupt=False))
                return self._interrupt_if_cancelled(worker)
        call.parked.discard(index)
        if index in call.pending:
            call.pending.remove(index)
        self._instructions.append(Drop(number, index))
        self._queue_or_end(call)

    def ready(self, worker: int) -> None:
        """Note that a worker can take a batch."""
        if worker not in self._batches:
            self._free[worker] = None

    def withdraw(self, worker: int) -> None:
        """Give a free worker nothing more."""
        self._free.pop(worker, None)

    def held(self, worker: int) -> Collection[int]:
        """The items of a worker's batch that have no outcome yet, in order."""
        return self._batches[worker].held if worker in self._batches else ()

    def growing(self) -> list[int]:
        """The calls that are to get more items."""
        return [number for number, call in self._calls.items() if call.is_growing]

    def backlog(self) -> int:
        """How many items any free worker could take."""
        calls = (self._calls[number] for number in self._queue if number in self._calls)
        return sum(len(call.pending) for call in calls if call.policy.pins is None)

    def succeeded(self, worker: int, indices: Sequence[int], seconds: float) -> None:
        """Note that items are done. `indices` are among those that the worker holds, here and below."""
        call, held = self._batches[worker]
        for index in indices:
            del held[index]
        if call.failures:
            for index in indices:
                call.failures.pop(index, None)
        call.batching.observe(len(indices), seconds)
        self._interrupt_if_cancelled(worker)

    def failed(self, worker: int, index: int) -> bool:
        """Note that an item has failed, and say whether that is final."""
        call, held = self._batches[worker]
        del held[index]
        self._interrupt_if_cancelled(worker)
        call.early_deaths.pop(index, None)
        call.failures[index] = call.failures.get(index, 0) + 1
        if call.failures[index] <= call.policy.retries and not call.is_stopping:
            self._put_back(call, [index])
            return False
        del call.failures[index]
        self._instructions.append(Fail(call.number, index))
        if not call.policy.keep_going and not call.is_stopping:
            # Earlier items count as running once a worker has them: one may raise the plain loop's error.
            later = [each for each in call.workers if max(self.held(each), default=index) >= index]
            self._stop(call, later, interrupt=False)
        return True

    def handed_back(self, worker: int, indices: Sequence[int]) -> None:
        """Take back items that the worker has not started, and will not."""
        call, held = self._batches[worker]
        for index in indices:
            del held[index]
        call.batching.start_over()
        self._interrupt_if_cancelled(worker)
        self._put_back(call, indices)

    def park(self, worker: int, index: int) -> None:
        """Take back an item that has begun, and is to run again once `unpark` says so."""
        call, held = self._batches[worker]
        if call.is_stopping or index in call.cancelled:
            return self.handed_back(worker, [index])
        del held[index]
        call.parked.add(index)
        self._interrupt_if_cancelled(worker)

    def unpark(self, number: int, index: int) -> None:
        if (call := self._calls.get(number)) and index in call.parked:
            call.parked.remove(index)
            self._put_back(call, [index])

    def finished(self, worker: int) -> None:
        """Note that a worker's batch has ended, and take back what it still held. It is not `ready` yet."""
        if batch := self._batches.pop(worker, None):
            batch.call.workers.remove(worker)
            self._put_back(batch.call, list(batch.held))

    def culprit(self, worker: int, running: int | None) -> int | None:
        """The item, if any, that must fail for a worker's death. `running` is the one that it was running.

        A worker that dies between items costs none, unless that keeps happening before the same item.
        """
        held = self.held(worker)
        if not held or running in held:
            return running if held else None
        early_deaths, first = self._batches[worker].call.early_deaths, next(iter(held))
        early_deaths[first] = early_deaths.get(first, 0) + 1
        # Receiving the call may be what kills them, and then it would never end.
        return first if early_deaths[first] >= _MOST_EARLY_DEATHS else None

    def instructions(self) -> list[Instruction]:
        """What to do about the events so far."""
        self._hand_out()
        instructions, self._instructions = self._instructions, []
        return instructions

    def _interrupt_if_cancelled(self, worker: int) -> None:
        call, held = self._batches[worker]
        if call.cancelled and held and call.cancelled.issuperset(held):
            self._instructions.append(Stop(worker, interrupt=True))

    def _put_back(self, call: _Call, indices: Sequence[int]) -> None:
        """Return items to the pending ones, but for those that are cancelled."""
        if call.cancelled:
            self._instructions += [Drop(call.number, index) for index in indices if index in call.cancelled]
            indices = [index for index in indices if index not in call.cancelled]
        if not call.is_stopping:
            earlier = []  # An item may wait for those before it, so the order is kept.
            while indices and call.pending and call.pending[0] < max(indices):
                earlier.append(call.pending.popleft())
            call.pending.extendleft(sorted([*earlier, *indices], reverse=True))
        self._queue_or_end(call)

    def _stop(self, call: _Call, workers: Iterable[int], interrupt: bool) -> None:
        call.is_stopping, call.is_growing = True, False
        call.pending.clear()
        call.parked.clear()
        self._instructions += [Stop(worker, interrupt) for worker in sorted(workers)]

    def _queue_or_end(self, call: _Call) -> None:
        """Queue a call that has pending items, or end one that has nothing left."""
        if call.pending and not call.is_queued:
            call.is_queued = True
            heapq.heappush(self._queue, call.number)
        elif not (call.pending or call.workers or call.is_growing or call.parked):
            del self._calls[call.number]
            self._instructions += [Fail(call.number, index) for index in call.failures]
            self._instructions.append(End(call.number))

    def _hand_out(self) -> None:
        """Give batches to the free workers, from the oldest call on.

        A call whose pinned workers are busy lets later calls pass. A barrier that must wait does not.
        """
        waiting_for_pins = []
        while self._free and self._queue:
            call = self._calls.get(self._queue[0])
            if call is None or not call.pending:
                heapq.heappop(self._queue)
                if call:
                    call.is_queued = False
            elif call.policy.is_barrier and self._has_earlier(call):
                break
            elif call.policy.pins is None:
                workers = len(self._free) + len(self._batches)
                count = call.batching.size(len(call.pending), workers) if call.policy.batched else 1
                self._run(next(iter(self._free)), call, [call.pending.popleft() for _ in range(count)])
            else:
                for index in list(call.pending):
                    if call.policy.pins[index] in self._free:
                        call.pending.remove(index)
                        self._run(call.policy.pins[index], call, [index])
                waiting_for_pins.append(heapq.heappop(self._queue))
        for number in waiting_for_pins:
            heapq.heappush(self._queue, number)

    def _has_earlier(self, call: _Call) -> bool:
        return any(each.number < call.number and not each.is_growing for each in self._calls.values())

    def _run(self, worker: int, call: _Call, indices: list[int]) -> None:
        del self._free[worker]
        self._batches[worker] = _Batch(call, dict.fromkeys(indices))
        call.workers.add(worker)
        self._instructions.append(Run(worker, call.number, indices))
