"""Chooses how many workers share each GPU, for `per_gpu="auto"`. Like the scheduler, it is pure.

That number is the *level*. The tuner measures the throughput at one level, tries a higher one, and compares.
With items that fill the GPU it goes from 1 to 4, and back to 1; with items that leave it mostly idle it goes
on up to its limit. It tries no level that the GPU's free memory would not hold, or whose new workers would
start too late to find work.
"""

import math

CONTEXT_BYTES = 1 << 30  # of GPU memory, for a worker that holds nothing
LOW_LOAD = 0.25  # of a GPU that is mostly idle

_HEADROOM = 1.25  # later items may need more than those measured
_LEAST_GAIN = 1.15  # times the earlier throughput, for a higher level to stay
_NEARLY_LINEAR = 0.7  # of the ideal gain; below this, the next try only doubles the workers
_GROWTH = 4  # times the workers, from one level to the next
_STARTING = 2.0  # seconds until a new worker is of use, at the least
_WORTH_A_WORKER = 1.0  # seconds of work; workers that start side by side hold each other up
_SHORTEST_SAMPLE = 0.25  # seconds of work for each worker


def workers_that_fit(free: int, peak: int) -> int:
    """How many more workers a GPU's free memory holds, where an item needs `peak` bytes."""
    return max(0, int(free // (peak * _HEADROOM + CONTEXT_BYTES)))


class Tuner:
    """Raises `level` while that pays, goes back when it has not, and halves it when memory runs out.

    `gpus` is the number of GPUs, and `most` the highest level.
    """

    def __init__(self, gpus: int, most: int) -> None:
        self.level = 1
        self._gpus = gpus
        self._most = self._ceiling = most
        self._peak = 0
        self._before: tuple[int, float] | None = None  # the previous level, and its throughput
        self._items, self._seconds = 0, 0.0

    def observe(self, items: int, seconds: float, peak: int) -> None:
        """Add to this level's sample: items that ran beside all its workers, and their peak of GPU memory."""
        self._items += items
        self._seconds += seconds
        self._peak = max(self._peak, peak)

    @property
    def uses_gpu(self) -> bool:
        return self._peak > 0

    @property
    def has_sample(self) -> bool:
        """Whether it has seen enough work at this level to `decide`."""
        workers = self.level * self._gpus
        return self._items >= workers and self._seconds >= _SHORTEST_SAMPLE * workers

    def decide(self, backlog: int, free: int | None, load: float | None) -> None:
        """Choose the next level. `free` is the least free memory of any GPU, and `load` the highest load.

        Each step costs a start of workers, so a low load allows all of them in one. A high load proves
        nothing: sixteen small trainings read as 100%, and do not slow each other. Only throughput does.
        """
        throughput = self.level * self._gpus * self._items / self._seconds
        wanted = self._ceiling if load is not None and load < LOW_LOAD else self.level * _GROWTH
        if self._before is not None:
            level, earlier = self._before
            gain = throughput / earlier
            if gain < _LEAST_GAIN:
                return self._cap_at(level)
            if self.level > level * gain * _GROWTH:  # The load has misled: a few workers would do as much.
                return self._cap_at(math.ceil(level * gain * 2))
            if gain < _NEARLY_LINEAR * self.level / level:
                wanted = self.level * 2
        level = min(wanted, self._ceiling, self._affordable(free), self._useful(backlog, throughput))
        self._before = None
        if level > self.level:
            self._before, self.level = (self.level, throughput), level
        self._items, self._seconds = 0, 0.0

    def ran_out_of_memory(self) -> None:
        self._cap_at(max(1, self.level // 2))

    def cannot_start(self, worker: int) -> None:
        """Stay at the levels that do without the worker of that index."""
        self._cap_at(min(self.level, max(1, worker // self._gpus)))

    def reset(self) -> None:
        """Forget the measurements and the ceiling, as the next work may differ. The level stays."""
        self._ceiling, self._peak, self._before = self._most, 0, None
        self._items, self._seconds = 0, 0.0

    def _affordable(self, free: int | None) -> int:
        """The highest level that fits in memory. Each worker may be anywhere below its peak just now."""
        return self.level + workers_that_fit((free or 0) - self.level * self._peak, self._peak)

    def _useful(self, backlog: int, throughput: float) -> int:
        """The highest level at which each new worker still finds work, once it has started."""
        work = (backlog / throughput - _STARTING) * self.level  # seconds, for each GPU
        return min(self.level + math.ceil(work / _WORTH_A_WORKER), backlog // self._gpus)

    def _cap_at(self, level: int) -> None:
        """Go to this level, and try no higher one until `reset`."""
        self.level = self._ceiling = level
        self._before = None
        self._items, self._seconds = 0, 0.0
