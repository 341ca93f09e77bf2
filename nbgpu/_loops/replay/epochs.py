"""Puts an `Epoch` in the place of each loader that a loop's input only passes on.

    enumerate(tqdm(loader))     becomes     enumerate(tqdm(Epoch(loader)))

An epoch draws from the random generators as the loader's own iterator does, and gives the same batches. So
it is harmless wherever it ends up. Only while it `defers` does it give placeholders, and read nothing.
"""

import collections
import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator, Sequence
from time import perf_counter
from types import GeneratorType
from typing import Any

from nbgpu._calls.inputs import passed_on, runs_no_user_code
from nbgpu._loops.placeholders import Placeholder
from nbgpu._loops.streams import GENERATORS, set_states, states_of
from nbgpu._objects import traits
from nbgpu._objects.loaders import Loading, loading_of

_COLLECTIONS = (list, tuple, range, str, dict)


class Epoch(Iterator[Any]):
    """One iteration over a loader, which begins at the first `iter`."""

    def __init__(self, loader: Any, loading: Loading) -> None:
        self.reader = loading.reader  # First, so that a bounded search finds the data set.
        self.loading, self._loader = loading, loader
        self.position = 0  # among the loop's epochs
        self.defers = False
        self.tries_first = False  # it reads its first batch even so
        self.seconds: float | None = None  # that this has taken
        self.first_draw: int | None = None  # the first batch that was seen to move a global generator here
        self.count = 0  # of the batches and placeholders that it has given
        self._sampled: Iterator[Any] | None = None
        self._waiting: collections.deque[Any] = collections.deque()  # indices that the sampler has given
        self._label = ""
        self._latest: Placeholder | None = None
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "Epoch":
        if self._sampled is None:
            self._sampled, self._label = self.loading.begin(), self.loading.label()
            self._sample(self.loading.ahead)
        return self

    def __next__(self) -> Any:
        iter(self)
        if self.defers:
            return self._next_placeholder()
        if self._batches is None:
            assert self._sampled is not None
            waiting, self._waiting = self._waiting, collections.deque()
            self._batches = self.loading.batches(itertools.chain(waiting, self._sampled), self.count)
        self.count += 1
        return next(self._batches)

    def try_first(self, placeholder: Placeholder) -> None:
        """Read the first batch into its placeholder, and note how long that takes and whether it draws."""
        before, start = states_of(GENERATORS), perf_counter()
        placeholder.read = (self._read(placeholder),)
        self.seconds = perf_counter() - start
        self.first_draw = None if states_of(GENERATORS) == before else 0

    def take_back(self, given: Sequence[Placeholder], first: int) -> int:
        """Give batches from now on, and begin with those of the placeholders from number `first` on.

        `given` are these, but for one that `zip` has dropped as another input ended. Gives how many it has.
        """
        latest, self._latest, self.defers = self._latest, None, False
        dropped = [latest] if latest and latest.number >= first + len(given) else []
        unread = [each for each in (*given, *dropped) if not each.read]
        self._waiting.extendleft(each.indices for each in reversed(unread))
        self.count -= len(unread)
        return len(dropped)

    def read_again(self, placeholder: Placeholder) -> Any:
        """Read a batch that a worker has read, and leave the generators as they are."""
        before = states_of(GENERATORS)
        try:
            return self._read(placeholder)
        finally:
            set_states(before)

    def close(self) -> None:
        """End the loader's processes, if it has started any. Whoever goes on with it gets batches."""
        self.defers, self._batches = False, None

    __del__ = close  # Its `__dict__` may outlive it, since a loop notes the containers that its input reads.

    def _read(self, placeholder: Placeholder) -> Any:
        return next(self.loading.batches(iter([placeholder.indices]), placeholder.number))

    def _next_placeholder(self) -> Placeholder:
        is_watched = self.count > 0 and not (self.loading.has_known_sampler or self.loading.processes)
        before = states_of(GENERATORS) if is_watched else None
        self._sample(1)
        if not self._waiting:
            raise StopIteration
        if is_watched and self.first_draw is None and states_of(GENERATORS) != before:
            self.first_draw = self.count
        self._latest = Placeholder(self.position, self.count, self._waiting.popleft(), self._label)
        self.count += 1
        if self.count == 1 and self.tries_first:
            self.try_first(self._latest)
        return self._latest

    def _sample(self, count: int) -> None:
        """Take the indices of so many batches. They are copied, as a sampler may fill the same list again."""
        assert self._sampled is not None
        self._waiting.extend(map(copy.copy, itertools.islice(self._sampled, count)))


class _Handover:
    """A bar's items in place of a loader. It lets go of the epoch, whose processes must end with the loop."""

    def __init__(self, loader: Any, epoch: Epoch) -> None:
        self._loader, self._epochs = loader, [epoch]

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._epochs.pop())


def epoch_for(value: Any) -> Any:
    """An epoch if the value is a loader that can be taken apart, and otherwise the value itself."""
    loading = loading_of(value)
    return value if loading is None else Epoch(value, loading)


@contextlib.contextmanager
def epochs_in(iterator: object) -> Iterator[list[Epoch]]:
    """A block in which to read the first item. Gives the epochs from which the items come.

    There are none unless only bars, `zip` and `enumerate` lie between, and all else is plain data. Other
    code might look at a placeholder. A bar asks for its items only now, and is given an epoch for the block.
    """
    epochs: list[Epoch] = []
    is_pure, waiting = True, collections.deque([iterator])
    with contextlib.ExitStack() as undo:
        while waiting and is_pure:
            part: Any = waiting.popleft()
            bar = _bar_of(part)
            if type(part) is Epoch:
                is_pure = not part.count and part not in epochs
                epochs.append(part)
            elif (inner := passed_on(part)) is not None:
                waiting += inner
            elif bar is not None and (kind := traits.BARS.get(type(bar))) is not None:
                own = kind.items_of(bar)
                items = epoch_for(own)
                waiting.append(items)
                given = own if items is own else _Handover(own, items)
                is_pure = undo.enter_context(kind.with_items(bar, given))
            else:
                is_pure = type(part) in _COLLECTIONS or runs_no_user_code(part)
        if not is_pure:
            undo.close()
        yield epochs if is_pure else []


def _bar_of(part: Any) -> Any:
    """The bar that it is, or over which it is about to iterate."""
    if type(part) is GeneratorType and inspect.getgeneratorstate(part) == inspect.GEN_CREATED:
        owner = inspect.getgeneratorlocals(part).get("self")
        is_iteration = getattr(getattr(type(owner), "__iter__", None), "__code__", None) is part.gi_code
        part = owner if is_iteration else None
    return part if type(part) in traits.BARS else None
