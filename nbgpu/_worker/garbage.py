"""Runs the garbage collector when dropped objects hold much memory.

Python starts it by the number of objects and not by their size, so old copies in reference cycles would pile
up.
"""

import gc
from collections.abc import Iterable

from nbgpu._transfer.memory.buffers import Memory

_WORTH_COLLECTING = 16 << 20  # bytes that only reference cycles may be holding


class Garbage:
    """The memory that a copy's dropped objects may still hold."""

    def __init__(self) -> None:
        self._memories: list[Memory] = []
        self._pickled = 0  # bytes of the pickles from which the objects came

    def add(self, memories: Iterable[Memory] = (), pickled: int = 0) -> None:
        """Count the blocks that dropped objects viewed, and the bytes of their pickles."""
        self._memories += memories
        self._pickled += pickled

    def collect(self) -> None:
        """Run the collector, if enough is still held."""
        if not self._memories and self._pickled <= _WORTH_COLLECTING:
            return
        self._memories = [memory for memory in self._memories if memory.is_held]
        if self._pickled + sum(memory.size for memory in self._memories) > _WORTH_COLLECTING:
            self._memories, self._pickled = [], 0
            gc.collect()
