"""Deadlines for the engine's thread."""

from collections.abc import Callable
from time import monotonic


class Timers:
    """Actions to run at a later time. Each `owner` has at most one, so setting another replaces it."""

    def __init__(self) -> None:
        self._deadlines: dict[object, tuple[float, Callable[[], None]]] = {}
        self._next = float("inf")

    def set(self, owner: object, seconds: float, action: Callable[[], None]) -> None:
        due = monotonic() + seconds
        self._deadlines[owner] = due, action
        self._next = min(self._next, due)

    def clear(self, owner: object) -> None:
        self._deadlines.pop(owner, None)

    def seconds_to_next(self) -> float | None:
        """How long the thread may sleep, or None if no deadline is set."""
        return min(max(self._next - monotonic(), 0), 3600) if self._deadlines else None

    def run_due(self) -> None:
        if self._deadlines and (now := monotonic()) >= self._next:
            for owner, (due, action) in list(self._deadlines.items()):
                if due <= now and owner in self._deadlines:
                    del self._deadlines[owner]
                    action()
            self._next = min((due for due, _ in self._deadlines.values()), default=float("inf"))
