"""Estimates whether a data set is worth sending to the workers.

Each worker opens all of it, and checks all its objects after every pass. So a data set of a million Python
objects, or of gigabytes that are read in no time, is better read in the notebook, which sends only batches.
The estimate decides only about speed. It takes a few milliseconds, since it looks at samples.
"""

import contextlib
import itertools
import pickle
from collections.abc import Collection, Iterable
from time import perf_counter
from types import FunctionType
from typing import Any, NamedTuple

from nbgpu._code.names import closure_of, code_facts
from nbgpu._devices import host_memory
from nbgpu._objects.kinds import Kind, is_inert, kind_of
from nbgpu._objects.parts import is_frame
from nbgpu._util import ATOMS, own_attributes
from nbgpu._util.walk import Walk


class _Cost(NamedTuple):
    """Seconds to send something to a worker, and to check it there after one pass."""

    sending: float
    checking: float


_OBJECT = _Cost(50e-6, 0.3e-6)
_TUPLE = _Cost(20e-6, 0.02e-6)
_ARRAY = _Cost(300e-6, 4e-6)
_ATOM = _Cost(1e-6, 0.01e-6)
_BYTE = _Cost(2e-9, 0)
_PICKLED = _Cost(500e-6, 100e-6)  # an object whose state only its pickle tells
_PICKLED_BYTE = _Cost(4e-9, 2e-9)

_SAMPLE = 16  # elements of a long container that stand for all
_MOST_SEARCHED = 5000
_LONGEST_PICKLING = 0.05  # seconds in all, after which an object is taken to be like the one before
_UNNOTICED = 0.1  # seconds
_SHARE_OF_READING = 0.25  # that sending and checking may cost
_SHARE_OF_MEMORY = 0.125  # of what is free, since arrays are copied
_CONTAINERS = (list, tuple, set, frozenset)

Parts = tuple[Iterable[object], int]
"""Some parts of an object, and how many they are."""


class DataSetSize:
    """The cost of what some readers hold, and of the notebook's variables that their code names.

    `ids` are those of the objects that it has come upon.
    """

    def __init__(self, readers: Iterable[object]) -> None:
        self._sending = self._checking = self._bytes = self._pickling = 0.0
        self._pickled = 0  # the length of the latest pickle
        self._is_on_gpu = False
        self._weights: dict[int, float] = {}  # by id, for how many objects each stands
        self.ids = frozenset(Walk(readers, self._visit, most=_MOST_SEARCHED).finish())

    def is_small(self, passes: int) -> bool:
        """Whether it costs next to nothing, however quickly it is read."""
        return self._seconds(passes) < _UNNOTICED

    def is_worth(self, passes: int, seconds: float) -> bool:
        """Whether it pays to send it, if reading the batches of one pass takes so long."""
        fits = self._bytes < host_memory.available() * _SHARE_OF_MEMORY and not self._is_on_gpu
        return fits and self._seconds(passes) < passes * seconds * _SHARE_OF_READING

    def _seconds(self, passes: int) -> float:
        return self._sending + passes * self._checking

    def _add(self, cost: _Cost, count: float) -> None:
        self._sending += count * cost.sending
        self._checking += count * cost.checking
        self._bytes += count if cost in (_BYTE, _PICKLED_BYTE) else 0

    def _visit(self, value: object) -> list[object]:
        """Add an object's own cost, and give a sample of its parts."""
        weight, found = self._weights.get(id(value), 1.0), []
        for parts, count in self._weigh(value, weight):
            sample = list(itertools.islice(parts, _SAMPLE if count > 4 * _SAMPLE else None))
            for part in sample:
                share = weight * count / len(sample)
                if type(part) in ATOMS:
                    self._add(_ATOM, share)
                    self._add(_BYTE, share * len(part) if isinstance(part, str | bytes) else 0)
                else:  # One that is met twice is shared by many, and so stands only for itself.
                    self._weights[id(part)] = 1.0 if id(part) in self._weights else share
                    found.append(part)
        return found

    def _weigh(self, value: Any, weight: float) -> list[Parts]:
        """Add the cost of so many objects like this one. Gives what it holds."""
        cls, kind = type(value), kind_of(type(value))
        if kind is Kind.TENSOR or kind is Kind.ARRAY:
            self._add(_ARRAY, weight)
            self._add(_BYTE, weight * _bytes_of(value))
            self._is_on_gpu |= kind is Kind.TENSOR and not value.is_cpu
            return [(value.flat, value.size)] if kind is Kind.ARRAY and value.dtype == object else []
        if is_frame(value):
            self._add(_ATOM, weight * len(value) * (value.shape[1:] or (1,))[0])
            return []
        if cls is not tuple and cls is not frozenset and is_inert(value):
            self._add(_BYTE, 0 if isinstance(value, type) else weight * _bytes_of(value))
            return []
        self._add(_TUPLE if cls is tuple else _OBJECT, weight)
        own = list(own_attributes(value).values())
        if kind is Kind.OPAQUE or _has_core_in_c(cls, own):
            self._add(_PICKLED, weight)
            self._add(_PICKLED_BYTE, weight * self._pickled_size(value))
            return []
        return [(each, len(each)) for each in _holdings(value, own)]

    def _pickled_size(self, value: object) -> int:
        start = perf_counter()
        if self._pickling < _LONGEST_PICKLING:
            self._pickled = 0
            with contextlib.suppress(Exception):  # It may travel in another way, or else the capture says so.
                self._pickled = len(pickle.dumps(value))
        self._pickling += perf_counter() - start
        return self._pickled


def _holdings(value: Any, own: list[object]) -> list[Collection[object]]:
    """The collections of what an object holds or its code names, given its `own` attributes."""
    cls = type(value)
    if issubclass(cls, dict):
        return [dict.keys(value), dict.values(value), own]
    if cls is FunctionType:
        named = map(value.__globals__.get, code_facts(value.__code__).reads)
        return [own, [*named, *(part for _, part in closure_of(value))]]
    if issubclass(cls, type):
        return [[*vars(value).values(), *value.__bases__]]
    if cls in _CONTAINERS:
        return [value]
    return [own, [cls], *(list(base.__iter__(value)) for base in _CONTAINERS if issubclass(cls, base))]


def _has_core_in_c(cls: type, own: list[object]) -> bool:
    """Whether an object keeps its data in an opaque part that it pickles in its own way, as an image does."""
    cores = (type(each) for each in own if kind_of(type(each)) is Kind.OPAQUE)
    return hasattr(cls, "__setstate__") and any(each.__module__ == "builtins" for each in cores)


def _bytes_of(value: Any) -> int:
    with contextlib.suppress(Exception):  # It is no table or array, or a sparse one.
        return int(value.nbytes) if hasattr(type(value), "nbytes") else 0
    return 0
