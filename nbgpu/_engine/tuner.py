"""Chooses how many workers run a kind of work, in a pool that grows. Like the scheduler, it is pure.

It begins with one worker for each GPU, the *base*, and measures the items per second at each number that it
tries. Of those that come close to the best, it takes the smallest:

    0.9 s   one worker does 10 items a second, at a load of 12%     1 -> 13
    4.0 s   13 workers do 30 a second                               13 -> 6, as that many may do as much
    4.5 s   6 workers do 31 a second                                it stays

A new worker takes a second to be of use, and meanwhile holds up the others, since the driver serves one
process at a time. So it adds only as many as the work left is worth, and all at once. It waits for no
measurement where the first item is slow to end, or five long folds would never gain, nor in a pool's first
call (`outlook.py`).

The load only suggests what to try: sixteen small trainings read as 100%, and do not slow each other.
"""

import math
from typing import NamedTuple

FIRST_WAVE = 8  # workers on each GPU, while nothing has been measured

_LEAST_GAIN = 1.05  # times the items per second, for more workers to stay
_NEARLY_LINEAR = 0.7  # of the ideal gain; with less, still more workers are not tried
_FULL_LOAD = 0.9
_SHORTEST_SAMPLE = 0.15  # seconds of work for each worker
_FIRM_SAMPLE = 0.5  # likewise, to go to fewer; new workers still load kernels after their first item
_OUTDATED = 30.0  # seconds of work, after which more workers are tried again
_OVERLAP = 1.5  # times the workers whose loads add up to a full GPU, since they meet by chance
_GROWTH = 4  # times the workers, where the load tells nothing
_WORTH_WAKING, _WORTH_STARTING = 0.25, 0.6  # seconds of a first item, for resting workers and for new ones
_LONG_ITEM = 6.0  # seconds; no start of workers explains that much
_FAR_SLOWER = 8  # times as long as the items that were measured
_STARTING = 1.0  # seconds until a new worker takes an item
_WAKING = 0.4  # likewise for one that rests, and only needs its copy of the variables
_EACH_START = 0.09  # seconds by which each new worker holds up the others
_WORTH_A_TRIAL = 8.0  # seconds of work left, for more workers on a GPU that seems full
_TRIAL_SHARE = 0.2  # of the work left and that of earlier calls, which a trial of fewer workers may take


class Situation(NamedTuple):
    """What there is to do, and to do it with."""

    left: int  # items, or a guess at them
    at_hand: int  # those that are running, or that a free worker could take now
    item_seconds: float  # the least that an item is known to take, with its worker's start
    is_steady: bool  # the same workers have been at work, and past their start, for as long as a load takes
    load: float | None  # the least of any GPU, if it is steady and NVML tells
    alive: int  # workers that exist
    most: int  # that the cores and the memory allow
    warming: float = 0.0  # seconds by which a new worker's first item is slower, as it loads kernels


def in_even_turns(items: int, workers: int) -> int:
    """The fewest workers that need no more turns: of 12 items, 8 workers need two, and so do 6."""
    return math.ceil(items / math.ceil(items / workers))


class Tuner:
    """Sets `count`. It serves all calls of the same work, so a later one goes on where the last left off."""

    def __init__(self, base: int) -> None:
        self.count = self._base = self._begun_with = base
        self._wave = 0  # the workers to have while nothing is measured
        self._ceiling: float = math.inf
        self._rates: dict[int, float] = {}  # items per second, by the number of workers
        self._base_load: float | None = None
        self._is_base_disturbed = self._has_guessed = False
        self._spent = self._spent_before = 0.0  # seconds, in all calls and in the earlier ones
        self._sampled, self._items, self._seconds = 0, 0, 0.0  # the sample: its workers, and their sums
        self._sampled_at = 0  # the `count` meanwhile

    def begin(self, most: int, wave: int = 0) -> None:
        """Go on with another call, for which so many workers are there. `wave` is a guess to try."""
        self.count, self._ceiling, self._sampled = max(min(self.count, most), self._base), math.inf, 0
        self._wave, self._has_guessed = wave, wave > self._base
        self._begun_with, self._spent_before = self.count, self._spent

    def limit(self, count: float) -> None:
        """Have no more workers than this for the rest of the call."""
        self._ceiling = max(count, self._base)
        self.count = int(min(self.count, self._ceiling))

    def observe(self, workers: int, items: int, seconds: float) -> None:
        """Learn of items that ran while so many workers were busy, none of them with its first."""
        if (workers, self.count) != (self._sampled, self._sampled_at):
            self._sampled, self._sampled_at, self._items, self._seconds = workers, self.count, 0, 0.0
        self._spent += seconds / workers
        self._items += items
        self._seconds += seconds
        is_first_hint = workers == self._base and not self._is_known(workers)
        if self._has_sample and (workers == self.count or is_first_hint):
            self._rates[workers] = workers * self._items / self._seconds
            if workers == self._base:
                self._is_base_disturbed = workers != self.count
        if self._seconds > _OUTDATED * workers:  # Later items may be of another kind.
            self._rates = {count: rate for count, rate in self._rates.items() if count <= workers}
            self._items, self._seconds = self._items // 2, self._seconds * (self._items // 2) / self._items

    def decide(self, now: Situation) -> None:
        most = int(max(min(now.most, self._ceiling), self._base))
        if self._is_other_work(now):
            self._rates, self._base_load, self._sampled = {}, None, 0
        is_telling = self.count == self._base or (now.load or 0) >= _FULL_LOAD  # A start lowers the load.
        if self._sampled == self._base and now.load is not None and is_telling:
            self._base_load = now.load
        if self.count > most:
            self.count = most
        elif not self._rates and (wave := min(self._wave, now.at_hand, most)) > self.count:
            self.count = wave
        elif self._sampled == self.count and self._has_sample and (other := self._better(now, most)):
            self.count = other
        elif (self._base_load or 0) >= _FULL_LOAD and self._rates.keys() == {self._base}:
            self.count = self._on_full_gpus(now, most)
        elif (count := min(self._promising(now), self._useful(now), now.at_hand, most)) > self.count:
            self.count = max(self.count, in_even_turns(now.left, int(count)))
            self._has_guessed |= not self._rates and count >= self._base * FIRST_WAVE

    @property
    def _has_sample(self) -> bool:
        return self._items >= self._sampled and self._seconds >= _SHORTEST_SAMPLE * self._sampled

    def _is_known(self, count: int) -> bool:
        """Whether its rate is measured. Beside workers that are starting, only a lower bound can be."""
        return count in self._rates and not (count == self._base and self._is_base_disturbed)

    def _is_other_work(self, now: Situation) -> bool:
        """Whether an item takes so long that the measurements are void, as after a try with few epochs."""
        usual = max((count / rate for count, rate in self._rates.items()), default=math.inf)
        least = _STARTING if self.count == self._base else _LONG_ITEM
        return now.item_seconds > max(least, _FAR_SLOWER * usual)

    def _on_full_gpus(self, now: Situation, most: int) -> int:
        """The number where the first workers seem to fill the GPUs. Only a long call is worth a trial."""
        is_long = self._seconds_left(now) >= _WORTH_A_TRIAL and now.left >= FIRST_WAVE * self._base
        return min(2 * self._base, most) if is_long else self._base

    def _better(self, now: Situation, most: int) -> int | None:
        """Another number: a smaller that has done as well, a larger that has done better, or one to try."""
        base, count = self._base, self.count
        if count not in (rates := self._rates):
            return None
        good = (each for each, rate in rates.items() if rate * _LEAST_GAIN >= max(rates.values()))
        best = min(*good, most)
        if best <= count and self._seconds < _FIRM_SAMPLE * count:
            return None
        if best != count:
            return best
        trial = 2 * max(count / rates[count], _SHORTEST_SAMPLE)  # The running items must end first.
        left = self._seconds_left(now)
        if count == base or trial > min(_TRIAL_SHARE * (left + self._spent_before), left / 2):
            return None
        if not self._is_known(base):
            return base if (now.load or 0) >= _FULL_LOAD else None
        enough = base * math.ceil(2 * rates[count] / rates[base])
        return enough if 2 * enough <= count and enough not in rates else None

    def _promising(self, now: Situation) -> float:
        """The most workers that what has been seen so far speaks for."""
        base, count, rates = self._base, self.count, self._rates
        if not rates:
            if (now.load or 0) >= _FULL_LOAD or now.item_seconds < _WORTH_WAKING:
                return count
            if now.item_seconds < _WORTH_STARTING:
                return now.alive
            if now.item_seconds < _LONG_ITEM:
                return count if self._has_guessed else base * FIRST_WAVE
            return math.inf
        if count != max(rates) or self._sampled != count or not self._has_sample:
            return count
        if not now.is_steady:
            return now.alive if count == base else count
        fewer = max((each for each in rates if each < count and self._is_known(each)), default=None)
        if fewer is not None and rates[count] / rates[fewer] < _NEARLY_LINEAR * count / fewer:
            return count
        if now.load is None or (now.load >= _FULL_LOAD and fewer is not None):
            return _GROWTH * count
        if now.load >= _FULL_LOAD:
            return count
        return base * math.ceil(count / base * _OVERLAP / now.load) if now.load else math.inf

    def _useful(self, now: Situation) -> int:
        """The number of workers with which the rest ends soonest, counting the time for their start."""
        seconds = self._seconds_left(now)
        if self._spent_before > _WORTH_A_TRIAL:  # Work called so often is apt to be called again.
            seconds = max(seconds, self._spent_before)
        work = max(seconds - _STARTING - now.warming, 0) * self._best_known
        return max(round(math.sqrt(work * self._base / _EACH_START)), now.alive if seconds > _WAKING else 0)

    @property
    def _best_known(self) -> int:
        """The number of workers from whose measurement the time left is reckoned."""
        return max((each for each in self._rates if each <= self.count), default=self._begun_with)

    def _seconds_left(self, now: Situation) -> float:
        workers = self._best_known
        if workers in self._rates:
            return now.left / self._rates[workers]
        return now.left * now.item_seconds / workers
