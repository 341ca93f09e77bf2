"""Lets a function under `functools.cache` load its model once for a worker, and not once for each item.

    @functools.cache
    def get_model(): return load("big.pt")

A cache is state, so every item must find it empty. Beneath the item's cache lies a second one, with the
values of the function's first few calls. It answers only where no item can tell: the call read and changed
nothing that differs between items, and no item has changed or stored the value.
"""

import functools
import gc
import os
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any

from nbgpu._code.names import facts_reached
from nbgpu._environment.seeds import Draws, Seeder
from nbgpu._objects.kinds import is_inert
from nbgpu._objects.watch import Watch
from nbgpu._worker.copies import Copies
from nbgpu._worker.namespace import Namespace

_MOST_CALLS = 4  # of a function in one item; one that is called with more arguments than this is no loader
_SLOW = 0.001  # seconds

Key = tuple[CodeType, str]
"""A function's code, and its arguments as text."""


@dataclass
class _Loaded:
    """The value of one call, and what is needed to tell whether the call would give it again."""

    box: list[object]  # holds the value, so that passing it around changes no reference count
    watch: Watch
    surroundings: object
    draws: Draws


class _Gate:
    """Stands between an item's cache and its function, and sends a miss through `CachedCalls` or past it.

    It works through a `partial` whose target is swapped, because a wrapper's frames would count against the
    recursion limit.
    """

    def __init__(self, calls: "CachedCalls", function: FunctionType, most: int | None) -> None:
        self.function, self.most = function, most or _MOST_CALLS
        self.calls = 0  # in this item
        self.partial: Any = functools.partial(function)
        self.cache: Callable[[], Any] = lambda: None
        self._owner = weakref.ref(calls)
        self.open()

    def open(self) -> None:
        """Send the next miss through `CachedCalls`."""
        self.partial.__setstate__((self._pass_on, (), None, None))

    def bypass(self) -> None:
        """Send the next misses straight to the function."""
        self.partial.__setstate__((self.function, (), None, None))

    def clear(self) -> None:
        """Stands in for `cache_clear`."""
        if cache := self.cache():
            type(cache).cache_clear(cache)
        if owner := self._owner():
            owner.forget(self)

    def _pass_on(self, /, *args: Any, **keywords: Any) -> Any:
        owner = self._owner()
        return owner.call(self, args, keywords) if owner else self.function(*args, **keywords)


class CachedCalls:
    """Makes the caches of one call's functions, and holds the values that outlast an item.

    `surroundings` gives a value that changes with the worker's settings.
    """

    def __init__(
        self, namespace: Namespace, seeder: Seeder, surroundings: Callable[[], object], is_seeded: bool
    ) -> None:
        self._is_seeded = is_seeded
        self.copies: Copies | None = None
        self.costs: Counter[str] = Counter()  # microseconds of repeated calls, by the function's name
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()
        self._namespace, self._seeder, self._surroundings = namespace, seeder, surroundings
        self._loaded: dict[Key, _Loaded] = {}
        self._used: set[Key] = set()  # by this item
        self._gates: set[_Gate] = set()  # that this item has passed
        self._load_counts: Counter[Key] = Counter()  # of the calls that were worth keeping
        self._thread = threading.get_ident()

    def make(self, function: Any, parameters: dict[str, Any]) -> object:
        """Stands in for `functools.lru_cache(**parameters)(function)`."""
        if type(function) is FunctionType and not function.__closure__ and parameters["maxsize"] != 0:
            gate = _Gate(self, function, parameters["maxsize"])
            cache: Any = functools.lru_cache(**parameters)(gate.partial)
            cache.cache_clear, gate.cache = gate.clear, weakref.ref(cache)
        else:
            cache = functools.lru_cache(**parameters)(function)
        self.caches.add(cache)
        return cache

    def after_item(self) -> None:
        """Empty the items' caches, and drop the values that the item has changed or stored."""
        for cache in self.caches:
            type(cache).cache_clear(cache)
        for gate in self._gates:
            gate.calls = 0
            gate.open()
        for key in self._used & self._loaded.keys():
            if self._loaded[key].watch.has_changed() or self._loaded[key].watch.is_held(thorough=True):
                del self._loaded[key]
        self._used, self._gates = set(), set()

    def clear(self) -> None:
        self.copies, self._loaded, self._used, self._gates = None, {}, set(), set()

    def forget(self, gate: _Gate) -> None:
        """Drop the values of a function whose cache an item has cleared."""
        self._loaded = {key: each for key, each in self._loaded.items() if key[0] != gate.function.__code__}

    def call(self, gate: _Gate, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Answer a miss in the item's cache. Calls that the function makes of itself go past the gate."""
        if threading.get_ident() != self._thread or self.copies is None:
            return gate.function(*args, **keywords)
        self._gates.add(gate)
        gate.calls += 1
        gate.bypass()
        value = self._answer(gate, args, keywords)
        if gate.calls < _MOST_CALLS and not is_inert(value):  # A helper that gives numbers is no loader.
            gate.open()
        return value

    def _answer(self, gate: _Gate, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Give an earlier item's value where that is safe, or else call the function."""
        function = gate.function
        text = repr((args, keywords)) if is_inert((*args, *keywords.values())) else None
        if text is None or " at 0x" in text or (function.__code__, text) in self._used:
            return function(*args, **keywords)
        key = function.__code__, text
        self._used.add(key)
        # Without streams of its own, a call that draws numbers would depend on the item that made it.
        stream = zlib.crc32(f"{function.__qualname__}{text}".encode(errors="replace"))
        with self._seeder.apart(stream if self._is_seeded else None) as apart:
            if self._can_reuse(key, function, apart):
                return self._loaded[key].box[0]
            self._make_room(key, gate.most)
            return self._load(key, function, args, keywords)

    def _can_reuse(self, key: Key, function: FunctionType, apart: set[str]) -> bool:
        """Whether the call would give the loaded value. If so, the generators advance as in the call."""
        loaded = self._loaded.get(key)
        if loaded is None or loaded.surroundings != self._surroundings():
            return False
        return self._reads_only_the_copy(function) and loaded.draws.repeat(apart)

    def _make_room(self, key: Key, most: int) -> None:
        """Drop the function's other values, but for the latest of those that items have come back to."""
        self._loaded.pop(key, None)
        others = [each for each in self._loaded if each[0] == key[0]]
        wanted = [each for each in others if each in self._used or self._load_counts[each] > 1]
        for each in set(others) - set(wanted[::-1][: min(most, _MOST_CALLS) - 1]):
            del self._loaded[each]

    def _load(self, key: Key, function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make the call, and keep its value if that is worth it and has left no other trace."""
        names, surroundings, uses = dict(self._namespace.globals), self._surroundings(), self._uses()
        draws, start = Draws(self._seeder), perf_counter()
        box = [function(*args, **keywords)]
        seconds = perf_counter() - start
        # A file, such as a scratch folder, may be the item's to change.
        is_file = isinstance(box[0], str | os.PathLike) and os.path.exists(box[0])
        if is_file or (seconds < _SLOW and (args or keywords)):
            return box[0]
        draws.end()
        self.costs[function.__name__] += int(seconds * 1e6) * (key in self._load_counts)
        self._load_counts[key] += 1
        is_pure = uses == self._uses() and surroundings == self._surroundings()
        if is_pure and _same_names(names, self._namespace.globals) and self._reads_only_the_copy(function):
            self._retain(key, box, surroundings, draws)
        return box[0]

    def _uses(self) -> int:
        """How often the caches have been asked. A value that came from one may be a part of another."""
        return sum(sum(cache.cache_info()[:2]) for cache in self.caches)

    def _reads_only_the_copy(self, function: FunctionType) -> bool:
        """Whether every global that the function may read, also through others, is as each item finds it."""
        assert self.copies is not None
        names, now, lasting = self.copies.names, self._namespace.globals, self._namespace.lasting
        reads: set[str] = set()
        for facts in facts_reached([function, *self.copies.functions_without_a_name()], now):
            if facts.dynamic:
                return False
            reads |= facts.reads
        is_bound_alike = all(now.get(name, now) is names.get(name, now) for name in reads)
        is_watched = all(is_inert(lasting[name]) for name in reads & lasting.keys())
        return is_bound_alike and is_watched and not self.copies.has_changed()

    def _retain(self, key: Key, box: list[object], surroundings: object, draws: Draws) -> None:
        """Watch a value and hold it for later items, unless it has a part of the worker's copy."""
        assert self.copies is not None
        watch, in_copy = Watch(box, self.copies.classes()), self.copies.watched()
        # Once the copy is opened again, such a value would hold a part of the old one.
        if not any(id(each) in in_copy for each in watch.objects):
            gc.collect(1)
            watch.count_holders()
            self._loaded[key] = _Loaded(box, watch, surroundings, draws)


def _same_names(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() == other.keys() and all(value is other[name] for name, value in one.items())
