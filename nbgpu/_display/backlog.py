"""A queue that keeps the beginning and the end of a flood, and all of a trickle."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Budget(NamedTuple):
    """How much may be shown, in any unit of cost."""

    burst: float
    per_second: float
    tail: float  # how much of the newest is kept while the budget is spent


class Backlog(Generic[T]):
    """Entries that wait to be shown. Credit comes back only in `take`, which bounds the memory."""

    def __init__(self, budget: Budget, now: float) -> None:
        self._budget = budget
        self._credit = budget.burst
        self._credited_at = now
        self._head: list[T] = []
        self._tail: deque[tuple[T, float]] = deque()
        self._tail_cost = 0.0
        self._left_out = 0

    def add(self, entry: T, cost: float) -> None:
        if self._credit > 0 and not self._tail:
            self._credit -= cost
            self._head.append(entry)
            return
        self._tail.append((entry, cost))
        self._tail_cost += cost
        while self._tail_cost > self._budget.tail and len(self._tail) > 1:
            self._tail_cost -= self._tail.popleft()[1]
            self._left_out += 1

    def take(self, now: float, *, everything: bool = False) -> tuple[list[T], int, list[T]]:
        """What may be shown now: some entries, the number left out after them, and those that follow."""
        earned = (now - self._credited_at) * self._budget.per_second
        self._credit = min(self._credit + earned, self._budget.burst)
        self._credited_at = now
        head, self._head = self._head, []
        if not everything and self._credit < min(self._tail_cost, self._budget.tail):
            return head, 0, []
        left_out, tail = self._left_out, [entry for entry, _ in self._tail]
        self._credit -= self._tail_cost
        self._tail.clear()
        self._tail_cost, self._left_out = 0.0, 0
        return head, left_out, tail
