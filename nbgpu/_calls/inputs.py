"""The input of a map: how long it is, and whether reading it runs any of the user's code."""

import collections
import contextlib
import gc
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from nbgpu._devices import host_memory
from nbgpu._objects import traits
from nbgpu._util import ATOMS
from nbgpu._util.errors import OptionError
from nbgpu._util.walk import Walk

_BYTES_PER_ITEM = 100  # the least that an item's slots take in a map's results
_SURE_TO_FIT = 1 << 20
_MOST_NESTED = 8  # iterators, within each other or side by side
_MOST_SEARCHED = 256
_DICTS: tuple[dict[int, int], ...] = ({}, collections.OrderedDict())
_VIEWS = [view for each in _DICTS for view in (each, each.values(), each.items())]
_CONTAINERS: list[Any] = [[], (), range(0), "", "é", b"", bytearray(), set(), collections.deque(), *_VIEWS]
_OVER_CONTAINERS = {
    *(type(iter(each)) for each in (*_CONTAINERS, range(1 << 64))),
    *(type(reversed(each)) for each in ([0], *_VIEWS)),
}
# These have read their own inputs when they were made.
_COMBINING = {
    *(itertools.product, itertools.permutations),
    *(itertools.combinations, itertools.combinations_with_replacement),
}
_BY_INDEX = {type(iter(type("Indexed", (), {"__getitem__": None})())), reversed}
_GROUP = type(next(itertools.groupby([0]))[1])


class Input(Iterator[Any]):
    """The items of `iterables`, which are zipped if there are several. With `star`, each becomes a tuple."""

    def __init__(self, *iterables: Iterable[Any], star: bool = False) -> None:
        iterators = [iter(each) for each in iterables]
        self.iterator = iterators[0] if len(iterators) == 1 else zip(*iterators, strict=False)
        self.is_live = not all(map(runs_no_user_code, iterators))  # whether the user's code makes the items
        self.asked = 0  # how often an item has been asked for
        self._sources, self._star = list(zip(iterables, iterators, strict=True)), star
        self._read_by_last: dict[int, object] = {}

    def __next__(self) -> Any:
        self.asked += 1
        item = next(self.iterator)
        if self.is_live and type(item) not in ATOMS:
            item = _with_groups_read(item)
            self._check_for_shared_source(item)
        return tuple(item) if self._star else item

    def _check_for_shared_source(self, item: object) -> None:
        """Refuse lazy chunks of one iterator: each would get a copy of it, and repeat the others' data."""
        earlier, self._read_by_last = self._read_by_last, _sources_of(item)
        if not earlier.keys().isdisjoint(self._read_by_last):
            raise OptionError(
                "The items are iterators that read from one and the same iterator, which workers cannot "
                "share. Yield each one's values, as in `yield list(chunk)`."
            )

    def read_all(self) -> list[Any]:
        """All items of an input that is not live."""
        return list(map(tuple, self.iterator) if self._star else self.iterator)

    def release(self) -> None:
        """Let go of the iterators, as the end of a `for` loop does. A generator of its own then ends."""
        self.iterator, self._sources, self._read_by_last = iter(()), [], {}

    def length(self) -> int | None:
        """The number of items, if it is known. Raises if no list could hold them."""
        lengths = [_length(iterable, iterator) for iterable, iterator in self._sources]
        if (length := _shortest(lengths)) is None:
            return None
        if length > _SURE_TO_FIT and length * _BYTES_PER_ITEM > host_memory.total():
            what = "has no end" if length == math.inf else f"has {length:,} items"
            raise OptionError(
                f"The input {what}, and a map keeps a result for each, which cannot fit in memory. "
                "Use nbgpu.imap, which reads its input as it goes and keeps nothing."
            )
        return int(length)


def passed_on(iterator: Any) -> list[Any] | None:
    """The iterators that this one only passes on."""
    kind = type(iterator)
    if kind is zip or kind is enumerate:
        return list(iterator.__reduce__()[1][: 1 if kind is enumerate else None])
    return None


def runs_no_user_code(iterator: Any) -> bool:
    """Whether it is one of Python's own iterators over data, which can all be read at once unnoticed."""
    kind = type(iterator)
    if kind in _OVER_CONTAINERS or kind in _COMBINING or kind in (itertools.count, itertools.repeat):
        return True
    if kind in _BY_INDEX:
        source = type(iterator.__reduce__()[1][0])
        return source in (tuple, str) or bool(traits.ARRAYS.own(source))  # A subclass may run any code.
    if kind is itertools.islice:
        return all(runs_no_user_code(each) for each in gc.get_referents(iterator) if each is not kind)
    inner = passed_on(iterator)
    return inner is not None and all(map(runs_no_user_code, inner))


def _length(iterable: Any, iterator: Any) -> float | None:
    kind = type(iterator)
    if (inner := passed_on(iterator)) is not None:
        return _shortest([_length(each, each) for each in inner])
    if kind is itertools.count or (kind is itertools.repeat and operator.length_hint(iterator, -1) < 0):
        return math.inf
    if kind is itertools.product:
        pools = [each for each in gc.get_referents(iterator) if type(each) is tuple]
        return math.prod(map(len, pools[0])) if len(pools) == 1 else None  # With two, it has been started.
    if (kind in _OVER_CONTAINERS or kind is itertools.repeat) and hasattr(kind, "__length_hint__"):
        return int(iterator.__length_hint__())
    owner = iterator.gi_frame.f_locals.get("self") if kind is GeneratorType and iterator.gi_frame else None
    if (bar := traits.BARS.get(type(owner))) is not None:
        return bar.total_of(owner)
    with contextlib.suppress(Exception):  # A DataLoader over a stream has `__len__`, and no length.
        return len(iterable)
    return None


def _shortest(lengths: list[float | None]) -> float | None:
    known = [length for length in lengths if length is not None]
    return min(known, default=0) if len(known) == len(lengths) else None


def _sources_of(item: Any) -> dict[int, object]:
    """By id, the iterators that an item, or a part of a tuple, reads from."""
    iterators = [part for part in (item if type(item) is tuple else [item]) if isinstance(part, Iterator)]
    if not iterators:
        return {}
    first = [source for each in iterators[:_MOST_NESTED] for source in direct_sources(each)]
    found = Walk(first, direct_sources, most=_MOST_SEARCHED, deepest=_MOST_NESTED - 1).finish()
    return {key: each for key, each in found.items() if type(each) not in (tuple, itertools.repeat)}


def direct_sources(value: object) -> list[object]:
    """The iterators that it holds, and the short tuples, since that is how `zip` and `map` hold theirs."""
    return [
        part
        for part in gc.get_referents(value)
        if isinstance(part, Iterator) or (type(part) is tuple and len(part) <= _MOST_NESTED)
    ]


def _with_groups_read(item: Any) -> Any:
    """The item with each group of `itertools.groupby` read out, since the next item would empty it."""
    if type(item) is _GROUP:
        return iter(list(item))
    if type(item) is tuple and not {tuple, _GROUP}.isdisjoint(map(type, item)):
        parts = tuple(map(_with_groups_read, item))
        return item if all(map(operator.is_, parts, item)) else parts
    return item
