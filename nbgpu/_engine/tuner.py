"""Chooses how many workers share each GPU, for `per_gpu="auto"`. Like the scheduler, it is pure."""

import math

CONTEXT_BYTES = 1 << 30  # of GPU memory, for a worker that holds nothing
LOW_LOAD = 0.25  # of a GPU that is mostly idle

_HEADROOM = 1.25  # later items may need more than those measured
_WORTH_KEEPING = 1.15  # times the throughput
_NEARLY_LINEAR = 0.7
_STEP = 4  # times the workers
_STARTING = 2.0  # seconds until a new worker is of use, at the least
_WORTH_A_WORKER = 1.0  # seconds of work; workers that start side by side hold each other up
_SHORTEST_SAMPLE = 0.25  # seconds of work for each worker


def workers_that_fit(free: int, peak: int) -> int:
    """How many more workers a GPU's free memory holds, where an item needs `peak` bytes."""
    return max(0, int(free // (peak * _HEADROOM + CONTEXT_BYTES)))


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
    def uses_gpu(self) -> bool:
        return self._peak > 0

    @property
    def has_sample(self) -> bool:
        workers = self.level * self._gpus
        return self._items >= workers and self._seconds >= _SHORTEST_SAMPLE * workers

    def decide(self, backlog: int, free: int | None, load: float | None) -> None:
        """Choose the next level. `free` is the least free memory of any GPU, and `load` the highest load.

        Each step costs a start of workers, so a low load allows all of them in one. A high load proves
        nothing: sixteen small trainings read as 100%, and do not slow each other. Only throughput does.
        """
        throughput = self.level * self._gpus * self._items / self._seconds
        wanted = self._ceiling if load is not None and load < LOW_LOAD else self.level * _STEP
        if self._before is not None:
            level, earlier = self._before
            gain = throughput / earlier
            if gain < _WORTH_KEEPING:
                return self._settle(level)
            if self.level > level * gain * _STEP:  # The load has misled: a few workers would do as much.
                return self._settle(math.ceil(level * gain * 2))
            if gain < _NEARLY_LINEAR * self.level / level:
                wanted = self.level * 2
        level = min(wanted, self._ceiling, self._affordable(free), self._useful(backlog, throughput))
        self._before = None
        if level > self.level:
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

    def _affordable(self, free: int | None) -> int:
        """The highest level that fits in memory. Each worker may be anywhere below its peak just now."""
        return self.level + workers_that_fit((free or 0) - self.level * self._peak, self._peak)

    def _useful(self, backlog: int, throughput: float) -> int:
        """The highest level at which each new worker still finds work, once it has started."""
        work = (backlog / throughput - _STARTING) * self.level  # seconds, for each GPU
        return min(self.level + math.ceil(work / _WORTH_A_WORKER), backlog // self._gpus)

    def _settle(self, level: int) -> None:
        self.level = self._ceiling = level
        self._before = None
        self._items, self._seconds = 0, 0.0
