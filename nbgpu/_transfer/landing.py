"""Where a call's CUDA results go: all to the notebook's GPU, or all to the host."""

import threading
from collections.abc import Callable
from typing import Any

from nbgpu._transfer.arrival import Arrival, Dock, Memory
from nbgpu._transfer.parcel import Parcel

_SHARE_OF_FREE_MEMORY = 4


class Landing:
    """Opens results, from any thread. `gpu` is the notebook's current one, if it has any.

    Where results are handed over one by one (`streaming`), none can be taken back, so the first decides.
    """

    def __init__(self, gpu: int | None, to: str | None, *, streaming: bool = False) -> None:
        self.overflowed = False
        self.moved: dict[int, Any] = {}  # results that had landed on the GPU, opened again on the host
        self.has_claims = False
        self.reopen: Callable[[], dict[int, Any]] = dict  # gives the claimants' results anew, on the host
        self._gpu = gpu
        self._device = None if to == "cpu" else gpu
        self._settled = to is not None or gpu is None
        self._streaming = streaming
        self._room: int | None = None
        self._landed: dict[int, tuple[Parcel, dict[int, Memory]]] = {}
        self._lock = threading.Lock()

    def open(self, index: int, parcel: Parcel) -> Any:
        if not parcel.cuda:
            return Arrival(parcel, Dock(self._device)).load()
        with self._lock:
            if not self._settled:
                self._make_room(sum(block.size for block in parcel.blocks if block.cuda))
            arrival = Arrival(parcel, Dock(self._device, gpu=self._gpu))
            value = arrival.load()
            if not self._settled:
                self._landed[index] = parcel._replace(blocks=[]), arrival.memories
            return value

    def claim(self, size: int) -> bool:
        """Whether there is room on the GPU for a result that comes from a checkpoint."""
        with self._lock:
            if not self._settled:
                self._make_room(size)
            self.has_claims = self._device is not None
            return self.has_claims

    def close(self) -> None:
        self._landed, self.moved, self.reopen = {}, {}, dict

    def _make_room(self, size: int) -> None:
        if self._room is None:
            import torch

            cached = torch.cuda.memory_reserved(self._gpu) - torch.cuda.memory_allocated(self._gpu)
            self._room = (torch.cuda.mem_get_info(self._gpu)[0] + cached) // _SHARE_OF_FREE_MEMORY
        self._room -= size
        self._settled = self._streaming or self._room < 0
        if self._room < 0:
            self._device, self.overflowed = None, True
            self.moved |= self.reopen()
            while self._landed:
                index, (parcel, memories) = self._landed.popitem()
                on_host = {block: memory.on_host() for block, memory in memories.items()}
                self.moved[index] = Arrival(parcel, Dock(None), memories=on_host).load()
