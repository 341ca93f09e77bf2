"""Gives the blocks of a payload memory in the receiving process, on the host or on one of its GPUs.

A worker opens the same block again whenever an item has written to it. So a `BufferCache` keeps what makes
the second time quick: the imported IPC handles, and an untouched copy on the GPU of what came by the host.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbgpu import _devices as devices
from nbgpu._devices import host
from nbgpu._transfer.memory import mapping_cache
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Block
from nbgpu._transfer.memory.regions import Region
from nbgpu._transfer.memory.routing import read
from nbgpu._util.torch_internals import storage_address, storage_holders

_MOST_MAPPINGS = 20_000  # Linux allows a process 65,530 in all
_SHARE_FOR_ORIGINALS = 4  # all second copies on the GPU together may take a quarter of what is free


class Memory:
    """The memory of one opened block, as a NumPy array and as a torch storage.

    On the host it is allocated by the library that asks first, and the other gets a view of it.
    """

    def __init__(self, block: Block | None, storage: Any = None, *, repeated: bool = False) -> None:
        self.size: int = storage.nbytes() if block is None else block.size
        self.on_gpu = storage is not None and storage.device.type == devices.GPU_TYPE
        self.mapping: mapping_cache.PrivateMapping | None = (
            None  # set where it is a mapping that can be used again
        )
        self._block, self._storage, self._repeated = block, storage, repeated
        self._array: Any = None
        self._own_references = 0

    @classmethod
    def on_device(cls, make: Callable[[], Any]) -> "Memory":
        """The memory of a new storage. It is made here, so that no reference of the caller's is counted."""
        memory = cls(None, make())
        memory._own_references = memory._references()
        return memory

    @property
    def owners(self) -> list[Any]:
        """The array and the storage, as far as they exist, on which all views of this memory rest."""
        return [each for each in (self._array, self._storage) if each is not None]

    @property
    def address(self) -> int:
        return int(self._array.ctypes.data if self._storage is None else self._storage.data_ptr())

    @property
    def is_held(self) -> bool:
        """Whether any array or tensor still views it."""
        return self._references() > self._own_references

    def array(self) -> Any:
        if self._array is None:
            others = self._references() - self._own_references
            self._array = self._new_array()
            self._own_references = self._references() - others
        return self._array

    def storage(self) -> Any:
        if self._storage is None:
            if self._block is None or self._block.data is None:
                self.array()
            others = self._references() - self._own_references
            self._storage = self._new_storage()
            self._own_references = self._references() - others
        return self._storage

    def on_host(self) -> "Memory":
        return Memory.on_device(self._storage.cpu) if self.on_gpu else self

    def _references(self) -> int:
        count = 0 if self._array is None else sys.getrefcount(self._array)
        if self._storage is not None:
            count += storage_holders(storage_address(self._storage))
            count += sys.getrefcount(self._storage)
        return count

    def _new_array(self) -> Any:
        import numpy

        if self._storage is not None:
            import torch

            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()
        block = self._take_block()
        if block.segment is None:
            return numpy.frombuffer(block.data or b"", numpy.uint8).copy()
        if self._repeated:
            self.mapping = mapping_cache.PrivateMapping(block)
            return numpy.asarray(self.mapping)
        array = numpy.asarray(host.Mapping(block.segment.descriptor.number, block.offset, block.size))
        return array if len(host.Mapping.alive) < _MOST_MAPPINGS else array.copy()

    def _new_storage(self) -> Any:
        import torch

        if self._array is not None:
            return torch.from_numpy(self._array).untyped_storage()
        data = self._take_block().data or b""
        storage = torch.empty(len(data), dtype=torch.uint8, device="cpu").untyped_storage()
        host.copy(storage.data_ptr(), host.address_of(data), len(data))
        return storage

    def _take_block(self) -> Block:
        block, self._block = self._block, None  # Its segment's descriptor need not stay open.
        assert block is not None
        return block


class BufferCache:
    """Opens blocks, and keeps what speeds up a second opening.

    Args:
        gpus: Where GPU data lands.
        gpu: A GPU through which exported memory can be read, where it is to land on the host.
        repeated: Whether the same blocks will be opened for many items.
    """

    def __init__(self, gpus: GpuMap, *, gpu: int | None = None, repeated: bool = False) -> None:
        self.gpus = gpus
        self.repeated = repeated
        self.reusable: dict[object, Any] = {}  # what later openings use again; reducers add their own
        self.keep_calls: Callable[[Any, dict[str, Any]], object] | None = None  # makes a `functools.cache`
        self._gpu = gpu
        self._opened: set[Block] = set()
        self._room: dict[int, int] = {}  # for second copies, on each GPU
        self._copying: set[int] | None = None  # inside `together`, the GPUs that have copies queued

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for the copies on a GPU only once. On a shared GPU, each wait lasts until the next turn."""
        self._copying = copying = set[int]()
        try:
            yield
        finally:
            self._copying = None
            for gpu in copying:
                with devices.memory.on(gpu):
                    devices.memory.finish_copies()

    def device_of(self, block: Block) -> int | None:
        """The GPU on which it opens a block, or None for the host."""
        return None if block.gpu is None else self.gpus.target(block.gpu)

    def open(self, block: Block) -> Memory:
        """Give the block memory of its own."""
        if not block.on_gpu or (self.device_of(block) is None and (block.segment or block.data is not None)):
            return Memory(block, repeated=self.repeated)
        if block in self._opened:
            self._keep_original(block)
        elif self.repeated:
            self._opened.add(block)
        return self._filled(block)

    def open_in_place(self, block: Block) -> Memory | None:
        """Give the sender's own memory, if that is on the GPU where the block belongs."""
        if (device := self.device_of(block)) is None:
            return None
        with devices.memory.on(device):
            address = self._exported(block, device)
        if address is None or block.export is None:
            return None
        owner = self.reusable[block.export.handle]
        return Memory.on_device(functools.partial(devices.borrow, device, address, block.size, owner))

    def refill(self, memory: Memory, block: Block) -> None:
        """Undo the writes to a block on the GPU."""
        self._keep_original(block)
        self._fill(memory.address, block)

    def _keep_original(self, block: Block) -> None:
        """Keep an untouched copy of a block on the GPU, if it fits, so that it need not be uploaded again."""
        is_exported = block.export is not None and block.export.handle in self.reusable
        if (device := self.device_of(block)) is None or is_exported or block in self.reusable:
            return
        if device not in self._room:
            self._room[device] = devices.free_memory(device) // _SHARE_FOR_ORIGINALS
        if block.size <= self._room[device]:
            self._room[device] -= block.size
            self.reusable[block] = self._filled(block)

    def _filled(self, block: Block) -> Memory:
        memory = Memory.on_device(lambda: devices.allocate(self.device_of(block), block.size))
        self._fill(memory.address, block)
        return memory

    def _fill(self, target: int, block: Block) -> None:
        device = self.device_of(block)
        gpu = self._gpu if device is None else device
        assert gpu is not None
        with devices.memory.on(gpu):
            source = self.reusable[block].address if block in self.reusable else self._exported(block, gpu)
            if source is None:
                _upload(target, block if block.segment or block.data is not None else self._download(block))
            elif device is None:
                devices.memory.to_host(gpu, target, source, block.size)
            else:
                devices.memory.copy(target, source, block.size)
                if self._copying is None:
                    devices.memory.finish_copies()
                else:
                    self._copying.add(gpu)

    def _download(self, block: Block) -> Block:
        """Copy a block to the host from the GPU on which it was exported, which is another of our own."""
        assert block.export is not None
        gpu = next(gpu for gpu in itertools.count() if devices.memory.uuid(gpu) == block.export.gpu)
        with devices.memory.on(gpu):
            address = self._exported(block, gpu)
        assert address is not None
        return Block(block.size, block.gpu, read(Region(address, address + block.size, gpu, [])))

    def _exported(self, block: Block, device: int) -> int | None:
        """The address of the sender's memory, if that is on this GPU."""
        if block.export is None or block.export.gpu != devices.memory.uuid(device):
            return None
        if (handle := block.export.handle) not in self.reusable:
            self.reusable[handle] = devices.memory.Import(device, handle)
        return int(self.reusable[handle].address + block.export.offset)


def _upload(target: int, block: Block) -> None:
    if block.segment is None:
        devices.memory.from_host(target, host.address_of(block.data or b""), block.size)
    else:
        devices.memory.from_file(target, block.segment.descriptor.number, block.offset, block.size)
