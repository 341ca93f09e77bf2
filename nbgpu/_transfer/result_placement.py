"""Where a call's CUDA results go: all to one of the notebook's GPUs, or all to the host."""

import contextlib
import threading
from typing import Any

from nbgpu import _devices as devices
from nbgpu._transfer.memory.buffers import BufferCache, Memory
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.deserializer import Deserializer, unpack
from nbgpu._transfer.pickling.serializer import pack

_SHARE_OF_FREE_MEMORY = 4


class ResultPlacement:
    """Unpickles a call's results, from any thread, onto the device where they belong.

    Unless `to` has chosen, they land on the notebook's `gpu` until they have taken a quarter of its free
    memory. Then all go to the host, the earlier ones too, so that a list never mixes devices. Where results
    are handed over one by one (`streaming`), none can be taken back, and the first decides.
    """

    def __init__(self, gpu: int | None, to: str | None, *, streaming: bool = False) -> None:
        self.overflowed = False
        self.moved: dict[int, Any] = {}  # results that had landed on the GPU, opened again on the host
        self.has_diverted = False  # some CUDA result is on the host
        self.earlier: dict[int, Any] = {}  # results that the call has taken over, and that move with its own
        self._gpu = gpu
        self.chosen_device = self._device = None if to == "cpu" else gpu
        self._settled = to is not None or gpu is None
        self._streaming = streaming
        self._room: int | None = None
        self._landed: dict[int, tuple[Payload, dict[int, Memory]]] = {}
        self._lock = threading.Lock()

    def open(self, index: int, payload: Payload) -> Any:
        if not payload.on_gpu:
            return Deserializer(payload, BufferCache(GpuMap(self._device))).load()
        with self._lock:
            if not self._settled:
                self._make_room(sum(block.size for block in payload.blocks if block.on_gpu))
            opening = Deserializer(payload, BufferCache(GpuMap(self._device), gpu=self._gpu))
            value = opening.load()
            self.has_diverted = self._device is None
            if not self._settled:
                self._landed[index] = payload._replace(blocks=[]), opening.memories
            return value

    def claim(self, size: int) -> bool:
        """Whether there is room on the GPU for a result that comes from a checkpoint."""
        with self._lock:
            if not self._settled:
                self._make_room(size)
            return self._device is not None

    def stay_on_host(self) -> None:
        """Put all results on the host: earlier ones are there, and nothing tells which were CUDA's."""
        self._device, self._settled, self.has_diverted = None, True, True

    def close(self) -> None:
        self._landed, self.moved, self.earlier = {}, {}, {}

    def _make_room(self, size: int) -> None:
        """Count a result against the room on the GPU. If that is used up, move all to the host."""
        if self._room is None:
            self._room = devices.free_memory(self._gpu or 0) // _SHARE_OF_FREE_MEMORY
        self._room -= size
        self._settled = self._streaming or self._room < 0
        if self._room < 0:
            self._device, self.overflowed, self.has_diverted = None, True, True
            for index, earlier in self.earlier.items():
                with contextlib.suppress(Exception):  # The user may have put anything in its slot.
                    if (payload := pack(earlier)).on_gpu:
                        self.moved[index] = unpack(payload)
            while self._landed:
                index, (payload, memories) = self._landed.popitem()
                on_host = {block: memory.on_host() for block, memory in memories.items()}
                self.moved[index] = Deserializer(payload, BufferCache(GpuMap(None)), memories=on_host).load()
