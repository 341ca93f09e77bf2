"""Deadlines for the engine's thread. Each owner has at most one."""

from collections.abc import Callable
from time import monotonic


class Alarms:
    def __init__(self) -> None:
        self._set: dict[object, tuple[float, Callable[[], None]]] = {}
        self._next = float("inf")

    def set(self, owner: object, seconds: float, action: Callable[[], None]) -> None:
        due = monotonic() + seconds
        self._set[owner] = due, action
        self._next = min(self._next, due)

    def clear(self, owner: object) -> None:
        self._set.pop(owner, None)

    def patience(self) -> float | None:
        """How long the thread may sleep."""
        return min(max(self._next - monotonic(), 0), 3600) if self._set else None

    def ring(self) -> None:
        if self._set and (now := monotonic()) >= self._next:
            for owner, (due, action) in list(self._set.items()):
                if due <= now and owner in self._set:
                    del self._set[owner]
                    action()
            self._next = min((due for due, _ in self._set.values()), default=float("inf"))
