"""Gives back the GPU memory that items no longer use."""

import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

from nbgpu._devices.cuda.libraries import has_context, started

_WORTH_COLLECTING = 128 << 20  # A collection takes tenths of a second, and cuBLAS alone may hold 64 MiB.
_SHARE_CACHED = 16  # a worker may cache a sixteenth of the GPU; other workers may need the rest

OTHER_CACHES: list[Callable[[int, int], None]] = []
"""For each library with its own allocator: empties its cache on a GPU, if that has over so many bytes."""


class MemoryCache:
    """What torch and other libraries have cached on a worker's `gpus`."""

    def __init__(self, gpus: Sequence[int]) -> None:
        self.peak = 0  # on any one of them
        self._gpus = gpus
        self._lasting = 0  # what stayed allocated after the last collection, besides a copy
        self._total = 0

    def after_item(self, *, failed: bool, copied: int = 0) -> None:
        """Free what an item has left on the GPU, if that is worth the time.

        `copied` is the size of the call's copy on the GPUs, which is no garbage.
        """
        cuda = started()
        if cuda is not None:
            allocated, reserved = self._measure(cuda)
            if failed or allocated > self._lasting + copied + _WORTH_COLLECTING:
                allocated = self._collect(cuda)
                self._lasting = max(allocated - copied, 0)
            self._total = self._total or cuda.get_device_properties(cuda.current_device()).total_memory
            if failed or reserved - allocated > self._total // _SHARE_CACHED:
                cuda.empty_cache()
        self._empty_other_caches(above=0 if failed else self._total // _SHARE_CACHED or 1 << 30)

    def after_call(self, *, has_lasting: bool) -> None:
        self.peak = 0
        cuda = started()
        if cuda is not None:
            if not has_lasting:  # a lasting CUDA graph may use them
                getattr(sys.modules["torch"]._C, "_cuda_clearCublasWorkspaces", lambda: None)()
            allocated, reserved = self._measure(cuda)
            if allocated > self._lasting:
                allocated = self._collect(cuda)
            self._lasting = allocated
            if reserved:
                cuda.empty_cache()
            self.peak = 0
        self._empty_other_caches(above=0)

    def _measure(self, cuda: Any) -> tuple[int, int]:
        """The bytes that are allocated, and those that are reserved, on all GPUs together."""
        allocated = reserved = 0
        for gpu in self._gpus:
            stats = cuda.memory_stats_as_nested_dict(gpu)
            allocated += stats["allocated_bytes"]["all"]["current"]
            reserved += (here := stats["reserved_bytes"]["all"]["current"])
            self.peak = max(self.peak, here)
        return allocated, reserved

    def _collect(self, cuda: Any) -> int:
        gc.collect()
        return self._measure(cuda)[0]

    def _empty_other_caches(self, above: int) -> None:
        for empty in OTHER_CACHES:
            for gpu in filter(has_context, self._gpus):
                empty(gpu, above)
