"""Puts a pool's large data into Ray's object store, once for each content.

An object stays there for as long as the notebook has the segment that it came from. So a later call that
sends the same unchanged model finds it in the store, and in the actors, and only its name travels.
"""

import dataclasses
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ray
import xxhash

from nbgpu._backends.ray import wire
from nbgpu._protocol.messages import Plan, RunSetup
from nbgpu._transfer.memory.payload import Segment

_WORTH_STORING = 100 << 10  # Ray sends a smaller object along with each call anyway
_PICKLES_KEPT = 4


class _Entry:
    """Holds a `Stored`, which as a tuple takes no weak reference."""

    def __init__(self, stored: wire.Stored) -> None:
        self.stored = stored


class _Graph:
    """A plan's graph, pickled once for all workers. It unpickles as the payload that it was made from."""

    def __init__(self, plan: Plan) -> None:
        data, self._segments = wire.dumps(plan.graph)
        is_large = len(data) >= _WORTH_STORING
        self._data = wire.Bulk(data, xxhash.xxh3_128(data).digest()) if is_large else data

    def __reduce__(self) -> Any:
        return wire.loads, (self._data, self._segments)


class Store:
    """A pool's objects in Ray. `forget` is called, from any thread, with the name of each that is dropped."""

    def __init__(self, forget: Callable[[int], None]) -> None:
        self._forget = forget
        self._names = itertools.count()
        self._by_part: weakref.WeakKeyDictionary[Segment | wire.Bulk, _Entry] = weakref.WeakKeyDictionary()
        self._by_key: weakref.WeakValueDictionary[bytes, _Entry] = weakref.WeakValueDictionary()
        self._pickles: deque[_Entry] = deque(maxlen=_PICKLES_KEPT)  # nothing else keeps them between calls
        self._graphs: dict[int, _Graph] = {}  # by the id of a plan
        self._putting = threading.Lock()
        self._pickling = threading.Lock()

    def pack(self, messages: Sequence[object]) -> tuple[bytes, list[wire.Stored]]:
        """Pickle messages for an actor, and put their large parts into the store."""
        data, out_of_band = wire.dumps([self._with_stored_graph(message) for message in messages])
        return data, [self._put(part) for part in out_of_band]

    def clear(self) -> None:
        self._by_part.clear()
        self._pickles.clear()
        self._graphs.clear()

    def _with_stored_graph(self, message: object) -> object:
        if isinstance(message, RunSetup):
            return message._replace(plan=self._with_stored_graph(message.plan))  # type: ignore[arg-type]
        if not isinstance(message, Plan):
            return message
        with self._pickling:
            if id(message) not in self._graphs:
                self._graphs[id(message)] = _Graph(message)
                weakref.finalize(message, self._graphs.pop, id(message), None).atexit = False
            return dataclasses.replace(message, graph=self._graphs[id(message)])  # type: ignore[arg-type]

    def _put(self, part: Segment | wire.Bulk) -> wire.Stored:
        with self._putting:
            entry = self._by_part.get(part) or self._by_key.get(part.key or b"")
            if entry is None:
                name, is_segment = next(self._names), isinstance(part, Segment)
                entry = _Entry(wire.Stored(name, ray.put(wire.to_array(part)), is_segment, part.key))
                weakref.finalize(entry, self._forget, name).atexit = False
                if part.key:
                    self._by_key[part.key] = entry
            self._by_part[part] = entry
            if isinstance(part, wire.Bulk):
                if entry in self._pickles:
                    self._pickles.remove(entry)
                self._pickles.append(entry)
            return entry.stored
