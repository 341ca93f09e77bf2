"""Chooses how many workers run a kind of work, in a pool that grows. Like the scheduler, it is pure.

It begins with one worker for each GPU, the *base*, and measures the items per second at each number that it
tries. Of those that come close to the best, it takes the smallest. A worker needs a second or two to start,
so it does not wait for a measurement where the first item shows that there is much work:

    0.3 s   the first of 1,000 items is still running          1 -> 6
    1.2 s   one worker does 10 a second, at a load of 15%      6 -> 14
    4.0 s   14 workers do 30 a second                          14 -> 6, as that many may do as much
    4.5 s   6 workers do 31 a second                           it stays

The load only suggests what to try: sixteen small trainings read as 100%, and do not slow each other.
"""

import math
from typing import NamedTuple

_LEAST_GAIN = 1.05  # times the items per second, for more workers to stay
_CLEAR_GAIN = 1.5  # which a measurement that the start of other workers has disturbed cannot explain
_NEARLY_LINEAR = 0.7  # of the ideal gain; with less, still more workers are not tried
_FULL_LOAD = 0.9
_SHORTEST_SAMPLE = 0.15  # seconds of work for each worker
_OUTDATED = 30.0  # seconds of work, after which more workers are tried again
_FIRST_WAVE = 6  # workers on each GPU, while nothing has been measured
_WORTH_A_LOOK = 0.25  # seconds that an item has run, from which on it tells of the others
_LONG_ITEM = 2.0  # seconds; no start of a worker explains that much
_STARTING = 1.0  # seconds until a new worker is of use
_WAKING = 0.4  # likewise for one that exists, and only needs its copy of the variables
_EACH_START = 0.08  # seconds by which each new worker holds up all others, as they share the driver
_WORTH_A_TRIAL = 8.0  # seconds of work left, for more workers on a GPU that seems full
_TRIAL_SHARE = 0.15  # of the work left, that a trial of fewer workers may take


class Situation(NamedTuple):
    """What there is to do, and to do it with."""

    left: int  # items, or a guess at them
    at_hand: int  # those that are running, or that a free worker could take now
    item_seconds: float  # the least that an item is known to take, with its worker's start
    load: float | None  # the least of any GPU, once all running items are past their workers' start
    alive: int  # workers that exist
    most: int  # that the cores and the memory allow


class Tuner:
    """Sets `count`. It serves all calls of the same work, so a later one goes on where the last left off."""

    def __init__(self, base: int) -> None:
        self.count = self._base = base
        self._ceiling: float = math.inf
        self._rates: dict[int, float] = {}  # items per second, by the number of workers
        self._base_load: float | None = None
        self._is_base_disturbed = False
        self._sampled, self._items, self._seconds = 0, 0, 0.0  # the sample: its workers, and their sums

    def begin(self, most: int) -> None:
        """Go on with another call, for which so many workers are there."""
        self.count, self._ceiling, self._sampled = max(min(self.count, most), self._base), math.inf, 0

    def limit(self, count: float) -> None:
        """Have no more workers than this for the rest of the call."""
        self._ceiling = max(count, self._base)
        self.count = int(min(self.count, self._ceiling))

    def observe(self, workers: int, items: int, seconds: float) -> None:
        """Learn of items that ran while so many workers were busy, none of them with its first."""
        if workers != self._sampled:
            self._sampled, self._items, self._seconds = workers, 0, 0.0
        self._items += items
        self._seconds += seconds
        if self._has_sample and workers in (self.count, self._base):
            self._rates[workers] = workers * self._items / self._seconds
            if workers == self._base:
                self._is_base_disturbed = workers != self.count
        if self._seconds > _OUTDATED * workers:  # Later items may be of another kind.
            self._rates = {count: rate for count, rate in self._rates.items() if count <= workers}
            self._items, self._seconds = self._items // 2, self._seconds * (self._items // 2) / self._items

    def decide(self, now: Situation) -> None:
        most = int(max(min(now.most, self._ceiling), self._base))
        if self._sampled == self._base and now.load is not None:
            self._base_load = now.load
        if self.count > most:
            self.count = most
        elif self._sampled == self.count and self._has_sample and (other := self._better(now, most)):
            self.count = other
        elif (self._base_load or 0) >= _FULL_LOAD and self._rates.keys() == {self._base}:
            self.count = self._on_full_gpus(now, most)
        else:
            self.count = max(self.count, int(min(self._promising(now), self._useful(now), now.at_hand, most)))

    @property
    def _has_sample(self) -> bool:
        return self._items >= self._sampled and self._seconds >= _SHORTEST_SAMPLE * self._sampled

    def _on_full_gpus(self, now: Situation, most: int) -> int:
        """The number where the first workers seem to fill the GPUs. Only a long call is worth a trial."""
        is_long = self._seconds_left(now) >= _WORTH_A_TRIAL and now.left >= _FIRST_WAVE * self._base
        return min(2 * self._base, most) if is_long else self._base

    def _better(self, now: Situation, most: int) -> int | None:
        """Another number: a smaller that has done as well, a larger that has done better, or one to try."""
        base, count = self._base, self.count
        rates = {each: rate for each, rate in self._rates.items() if each <= most}
        if count not in rates:
            return None
        best = min(each for each, rate in rates.items() if rate * _LEAST_GAIN >= max(rates.values()))
        if best != count:
            return best
        trial = 2 * max(count / rates[count], _SHORTEST_SAMPLE)  # The running items must end first.
        if count == base or trial > _TRIAL_SHARE * self._seconds_left(now):
            return None
        gain = rates[count] / rates[base] if base in rates else 1
        if base not in rates or (self._is_base_disturbed and gain < _CLEAR_GAIN):
            return base if (now.load or 0) >= _FULL_LOAD else None
        enough = base * math.ceil(2 * gain)
        return enough if 2 * enough <= count and enough not in rates else None

    def _promising(self, now: Situation) -> float:
        """The most workers that what has been seen so far speaks for."""
        base, count, rates = self._base, self.count, self._rates
        if rates.keys() <= {base}:
            if rates and self._base_load is not None:
                return base * math.ceil(2 / self._base_load) if self._base_load else math.inf
            if (now.load or 0) >= _FULL_LOAD or not (rates or now.item_seconds >= _WORTH_A_LOOK):
                return count
            return math.inf if now.item_seconds >= _LONG_ITEM else base * _FIRST_WAVE
        if count != max(rates) or self._sampled != count or not self._has_sample:
            return count
        fewer = max((each for each in rates if each < count), default=None)
        if fewer is None:
            return 4 * count if (now.load or 0) < _FULL_LOAD else count
        return 4 * count if rates[count] / rates[fewer] >= _NEARLY_LINEAR * count / fewer else count

    def _useful(self, now: Situation) -> int:
        """The number of workers with which the rest ends soonest, counting the time for their start."""
        workers, seconds = self._best_known, self._seconds_left(now)
        new = int(math.sqrt(max(seconds - _STARTING, 0) * workers / _EACH_START) * math.sqrt(self._base))
        return max(new, now.alive if seconds > _WAKING else 0)

    @property
    def _best_known(self) -> int:
        """The number of workers from whose measurement the time left is reckoned."""
        return max((each for each in self._rates if each <= self.count), default=self._base)

    def _seconds_left(self, now: Situation) -> float:
        if self._best_known in self._rates:
            return now.left / self._rates[self._best_known]
        return now.left * now.item_seconds / self._base
