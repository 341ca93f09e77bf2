"""The base of all picklers, and the one table of reducers that they consult.

A *reducer* is what `__reduce__` would be, for a class that is not nbgpu's to change. nbgpu pickles for five
purposes, and a class may need another reducer for each:

    SEND    between the notebook and a worker. The pickle may name nbgpu's functions, and leaves the memory
            of arrays beside it.
    RECORD  the values in a loop's record. What has a reducer only for SEND is left out, and travels whole.
    STORE   a checkpoint's file. Later releases must open it, so it names nothing private of nbgpu.
    SPAWN   to a process that `multiprocessing` starts in an item.
    KEY     the digest by which a checkpoint finds an item. Its reducers must never change.

The reducers of Python's own classes are in this folder, and those of a library in its file:

    @reduces("foolib", "Handle")
    def _reduce_handle(pickler: object, handle: Any) -> Any:
        return type(handle), (handle.path,)

Without purposes it serves all five, which is right for a reducer like this one, that names nothing of nbgpu.
The nearest base class that has a reducer for the purpose decides. `NotImplemented` leaves it to pickle.
"""

import collections
import gc
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, ClassVar, TypeVar

import cloudpickle

from nbgpu._transfer.pickling.rebuilding import lacks
from nbgpu._transfer.pickling.weak import WEAK
from nbgpu._util import ATOMS
from nbgpu._util.libraries import ClassTable
from nbgpu._util.walk import Walk

SEND, RECORD, STORE, SPAWN, KEY = "send", "record", "store", "spawn", "key"
_ALL = (SEND, RECORD, STORE, SPAWN, KEY)

Reducer = Callable[[Any, Any], Any]
"""Takes the pickler and an object, and gives a reduction. For KEY there is no pickler, and it takes None."""

REDUCERS = ClassTable[dict[str, Reducer]]()

R = TypeVar("R", bound=Reducer)
_CONTAINERS = (tuple, list, set, frozenset, dict, collections.OrderedDict, collections.deque)
_LONG = 4096  # a string that is worth sending only once


_MANY = 1000


def is_plain(value: object) -> bool:
    """Whether it is a number, a short text, or a tuple of such: it can go into a message as it is."""
    kind = type(value)
    if kind is tuple:
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return kind in ATOMS and not ((kind is str or kind is bytes) and len(value) > _LONG)  # type: ignore[arg-type]


def is_bulky(value: Any) -> bool:
    """Whether it is a built-in container that is long enough to be worth pickling only once."""
    return type(value) in (list, tuple, dict, set, frozenset, str, bytes) and len(value) > _MANY


def reduces(package: str, names: str, *purposes: str) -> Callable[[R], R]:
    """A decorator that makes a function the reducer of a package's classes, whose names spaces separate."""

    def register(reducer: R) -> R:
        for name in names.split():
            others = REDUCERS.rows.get((package, name), {})
            REDUCERS.add(package, name, others | dict.fromkeys(purposes or _ALL, reducer))
        return reducer

    return register


def reducer_for(cls: type, purpose: str) -> Reducer | None:
    """The reducer of a class for one purpose, if it has any."""
    for row in REDUCERS.all(cls):
        if purpose in row:
            return row[purpose]
    return None


def as_usual(pickler: object, value: object) -> Any:
    """The reducer that leaves an object to pickle."""
    return NotImplemented


def by_cloudpickle(pickler: "Pickler", definition: object) -> Any:
    """cloudpickle's own reduction of a function or class. One that can be imported is left to pickle."""
    return cloudpickle.Pickler.reducer_override(pickler, definition)


def is_pickled_whole(cls: type) -> bool:
    """Whether the pickle of an instance has all its attributes."""
    is_special = issubclass(cls, (type, ModuleType, FunctionType, *WEAK))
    return not is_special and lacks(cls, "__reduce__", "__reduce_ex__", "__getstate__")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles with the reducers of one purpose. A subclass names that, and holds what those need."""

    purpose: ClassVar[str]
    latest: object = None  # the object that was met last: after a failure, the likely culprit

    def dump(self, obj: object) -> None:
        self._root = obj
        self._held: dict[int, object] | None = None
        super().dump(obj)

    def reducer_override(self, obj: object) -> Any:
        if type(obj) is collections.OrderedDict and not gc.get_referents(obj):
            return collections.OrderedDict, ()  # A torch module has a dozen, and their own way is slow.
        self.latest = obj
        reducer = reducer_for(type(obj), self.purpose)
        return NotImplemented if reducer is None else reducer(self, obj)

    def holds(self, referent: object) -> bool:
        """Whether the copy of the value is sure to hold this object, so that a weak reference need not."""
        if self._held is None:
            self._held = Walk([self._root], _pickled_parts).finish()
        return id(referent) in self._held


def _pickled_parts(value: object) -> list[object]:
    return gc.get_referents(value) if type(value) in _CONTAINERS or is_pickled_whole(type(value)) else []
