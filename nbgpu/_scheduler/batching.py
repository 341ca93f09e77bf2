"""How many items to send at once: many while they are quick, one when they are slow."""

_SECONDS_PER_BATCH = 0.02
_SHORTEST_BATCH = 0.005  # below this, a finer split of the last items costs more than it evens out
_GROWTH = 16
_LARGEST = 4096


class Batching:
    def __init__(self) -> None:
        self._seconds = 0.0  # for one item
        self._most = 1

    def observe(self, count: int, seconds: float) -> None:
        latest = max(seconds / count, 1e-6)
        # Slow items count at once, but one quick item among them proves little.
        self._seconds = max(latest, self._seconds / _GROWTH) if count == 1 else latest
        self._most = min(max(count * _GROWTH, self._most), _LARGEST)

    def start_over(self) -> None:
        self._seconds = max(self._seconds, _SECONDS_PER_BATCH)

    def size(self, pending: int, workers: int) -> int:
        if not self._seconds:
            return 1
        share = max(pending / (2 * workers), min(_SHORTEST_BATCH / self._seconds, pending / workers))
        return max(1, int(min(_SECONDS_PER_BATCH / self._seconds, share, self._most)))
