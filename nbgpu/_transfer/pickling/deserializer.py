"""Unpickles a payload. Each opening gives new objects over memory of their own.

The functions that a pickle calls take no context. So those that rebuild an array find the deserializer that
is at work through `current()`, and ask it for their memory.
"""

import contextvars
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, Protocol

from nbgpu._transfer.memory.buffers import BufferCache, Memory
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Payload

_current: contextvars.ContextVar["Deserializer"] = contextvars.ContextVar("opening")
current = _current.get


class _Unpickler(pickle.Unpickler):
    shared: Callable[[int], object]

    def persistent_load(self, stand_in: object) -> object:
        """A number names an object of the source. Anything else was pickled in an object's place."""
        return self.shared(stand_in) if type(stand_in) is int else stand_in

    def find_class(self, module: str, name: str) -> Any:
        # An import would wait for a module that another thread is importing, which may wait for this call.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return super().find_class(module, name) if found is None else found


class OpenedGraph(Protocol):
    """The opened graph of a call, whose objects and memory a pickle may refer to."""

    def recall(self, reference: int) -> object: ...

    def memory(self, block: int) -> Memory: ...


class Deserializer:
    """Reads a payload's pickles one after another, with one memo.

    Args:
        payload: What to read.
        buffers: Gives its blocks their memory.
        source: The call's variables, whose objects and memory an item's pickle may name.
        memories: The blocks that are open already, by number. It adds those that it opens.
        start: The byte at which to begin.
    """

    def __init__(
        self,
        payload: Payload,
        buffers: BufferCache,
        *,
        source: OpenedGraph | None = None,
        memories: dict[int, Memory] | None = None,
        start: int = 0,
    ) -> None:
        self.buffers = buffers
        self.memories = {} if memories is None else memories
        self.blocks_used: set[int] = set()
        self.classes: list[type] = []  # those that it has defined
        self._payload = payload
        self._source = source
        self._file = io.BytesIO(payload.data)
        self._file.seek(start)
        self._unpickler = _Unpickler(self._file)
        if source is not None:
            self._unpickler.shared = source.recall

    @property
    def position(self) -> int:
        return self._file.tell()

    @property
    def has_more(self) -> bool:
        return self.position < len(self._payload.data)

    def load(self) -> Any:
        """The next of the payload's pickles."""
        token = _current.set(self)
        try:
            return self._unpickler.load()
        finally:
            _current.reset(token)

    def memo(self) -> dict[int, Any]:
        return self._unpickler.memo.copy()

    def locate(self, view: int) -> tuple[Memory, int, tuple[int, ...]]:
        """The memory of an array, and its offset and strides in bytes."""
        block, offset, strides = self._payload.locations[view]
        if block < 0 and self._source is not None:
            return self._source.memory(~block), offset, strides
        return self.memory(block), offset, strides

    def memory(self, block: int) -> Memory:
        if block not in self.memories:
            self.memories[block] = self.buffers.open(self._payload.blocks[block])
        self.blocks_used.add(block)
        return self.memories[block]


def unpack(payload: Payload, device: int | None = None) -> Any:
    """The value in a payload, with its CUDA data on that GPU, or for None on the host."""
    return Deserializer(payload, BufferCache(GpuMap(device))).load()
