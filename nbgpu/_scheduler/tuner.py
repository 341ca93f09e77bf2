"""Chooses how many workers share each GPU, for `per_gpu="auto"`. Like the scheduler, it is pure."""

CONTEXT_BYTES = 1 << 30  # of GPU memory, for a worker that holds nothing

_HEADROOM = 1.25  # later items may need more than those measured
_WORTH_KEEPING = 1.15  # times the throughput
_NEARLY_LINEAR = 0.7
_WORTH_STARTING = 2.0  # seconds of work left; a new worker needs about as long for its first item
_SHORTEST_SAMPLE = 0.25  # seconds of work for each worker


class Tuner:
    """Grows `level` while that pays, goes back when it has not, and halves it when memory runs out."""

    def __init__(self, gpus: int, most: int) -> None:
        self.level = 1
        self._gpus = gpus
        self._most = self._ceiling = most
        self._peak = 0
        self._before: tuple[int, float] | None = None  # the previous level, and its throughput
        self._items, self._seconds = 0, 0.0

    def observe(self, items: int, seconds: float, peak: int) -> None:
        """Items that ran while all workers of this level were at work."""
        self._items += items
        self._seconds += seconds
        self._peak = max(self._peak, peak)

    @property
    def has_sample(self) -> bool:
        workers = self.level * self._gpus
        return self._items >= workers and self._seconds >= _SHORTEST_SAMPLE * workers

    def decide(self, backlog: int, free: int | None) -> None:
        """`free` is the least memory that any of the GPUs has left."""
        throughput = self.level * self._gpus * self._items / self._seconds
        factor = 4
        if self._before is not None:
            level, earlier = self._before
            if throughput < earlier * _WORTH_KEEPING:
                return self._settle(level)
            factor = 4 if throughput / earlier >= _NEARLY_LINEAR * self.level / level else 2
        # Each worker may be anywhere between nothing and its peak just now.
        room = 0 if free is None else free - self.level * self._peak
        affordable = self.level + max(0, int(room // (self._peak * _HEADROOM + CONTEXT_BYTES)))
        level = min(self.level * factor, affordable, self._ceiling, max(1, backlog // self._gpus))
        self._before = None
        if level > self.level and backlog / throughput >= _WORTH_STARTING:
            self._before, self.level = (self.level, throughput), level
        self._items, self._seconds = 0, 0.0

    def ran_out_of_memory(self) -> None:
        self._settle(max(1, self.level // 2))

    def cannot_start(self, worker: int) -> None:
        self._settle(min(self.level, max(1, worker // self._gpus)))

    def rest(self) -> None:
        """The pool has nothing left to do, and its next work may be of another kind."""
        self._ceiling, self._peak, self._before = self._most, 0, None
        self._items, self._seconds = 0, 0.0

    def _settle(self, level: int) -> None:
        self.level = self._ceiling = level
        self._before = None
        self._items, self._seconds = 0, 0.0
