"""Opens a parcel. Each opening gives new objects over memory of their own."""

import contextvars
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbgpu._transfer import cuda, host, spares
from nbgpu._transfer.parcel import Block, Parcel

_MOST_MAPPINGS = 20_000  # Linux allows a process 65,530 in all
_SHARE_FOR_MASTERS = 4  # a second copy on the GPU may take a quarter of what is free

_current: contextvars.ContextVar["Arrival"] = contextvars.ContextVar("arrival")
current = _current.get


class Memory:
    """One opened block, as NumPy and as torch see it. Whoever asks first allocates it."""

    def __init__(self, block: Block, storage: Any = None, *, repeated: bool = False) -> None:
        self._repeated = repeated
        self._block: Block | None = block
        self._storage = storage
        self._array: Any = None
        self.on_gpu = storage is not None and storage.device.type == "cuda"

    def array(self) -> Any:
        if self._array is None and self._storage is None:
            self._array = _host_array(self._take_block(), self._repeated)
        elif self._array is None:
            import torch

            self._array = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()
        return self._array

    def storage(self) -> Any:
        if self._storage is None:
            import torch

            if self._block is not None and (data := self._block.data) is not None:
                size = self._take_block().size
                self._storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
                host.copy(self._storage.data_ptr(), host.address_of(data), len(data))
            else:
                self._storage = torch.from_numpy(self.array()).untyped_storage()
        return self._storage

    def on_host(self) -> "Memory":
        return Memory(Block(0, False), self._storage.cpu()) if self.on_gpu else self

    def _take_block(self) -> Block:
        block, self._block = self._block, None  # its segment's descriptor need not stay open
        assert block is not None
        return block


def _host_array(block: Block, repeated: bool) -> Any:
    import numpy

    if block.segment is None:
        return numpy.frombuffer(block.data or b"", numpy.uint8).copy()
    if repeated:
        return numpy.asarray(spares.borrow(block))
    array = numpy.asarray(host.Mapping(block.segment.descriptor.number, block.offset, block.size))
    return array if len(host.Mapping.alive) < _MOST_MAPPINGS else array.copy()


class Dock:
    """Where parcels land, and what is worth keeping between two openings.

    CUDA data goes to `device`, or for None to the host. `gpu` is a device that may be used to reach
    exported memory even so.
    """

    def __init__(self, device: int | None, *, gpu: int | None = None, repeated: bool = False) -> None:
        self.device = device
        self.repeated = repeated
        self.kept: dict[object, Any] = {}
        self._gpu = device if gpu is None else gpu

    def open(self, block: Block) -> Memory:
        if not block.cuda or (self.device is None and (block.segment or block.data is not None)):
            return Memory(block, repeated=self.repeated)
        import torch

        assert self._gpu is not None
        torch.cuda.init()  # type: ignore[no-untyped-call]
        where = "cpu" if self.device is None else f"cuda:{self.device}"
        storage = torch.empty(block.size, dtype=torch.uint8, device=where).untyped_storage()
        with cuda.on(self._gpu):
            source = self._on_gpu(block, self._gpu)
            if source is None:
                _upload(storage.data_ptr(), block)
            elif self.device is None:
                cuda.to_host(self._gpu, storage.data_ptr(), source, block.size)
            else:
                cuda.copy(storage.data_ptr(), source, block.size)
                cuda.finish_copies()
        return Memory(Block(0, False), storage)

    def _on_gpu(self, block: Block, device: int) -> int | None:
        """The address of an untouched copy on this GPU, if there is one or it is worth making."""
        import torch

        if block.export and block.export.gpu == cuda.uuid(device):
            handle = block.export.handle
            if handle not in self.kept:
                self.kept[handle] = cuda.Import(device, handle)
            return int(self.kept[handle].address + block.export.offset)
        if not self.repeated or block.segment is None:
            return None
        if block not in self.kept:
            if block.size > torch.cuda.mem_get_info(device)[0] // _SHARE_FOR_MASTERS:
                return None
            self.kept[block] = torch.empty(block.size, dtype=torch.uint8, device=f"cuda:{device}")
            _upload(self.kept[block].data_ptr(), block)
        return int(self.kept[block].data_ptr())


def _upload(target: int, block: Block) -> None:
    if block.segment is None:
        cuda.from_host(target, host.address_of(block.data or b""), block.size)
    else:
        mapping = host.Mapping(block.segment.descriptor.number, block.offset, block.size)
        cuda.from_host(target, mapping.address, block.size)


class _Unpickler(pickle.Unpickler):
    shared: Callable[[int], object]

    def persistent_load(self, position: int) -> object:
        return self.shared(position)

    def find_class(self, module: str, name: str) -> Any:
        # An import would wait for a module that another thread is importing, which may wait for this call.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return super().find_class(module, name) if found is None else found


class Arrival:
    """One opening of a parcel. `shared` holds the objects which this parcel only names."""

    def __init__(
        self,
        parcel: Parcel,
        dock: Dock,
        *,
        shared: "Arrival | None" = None,
        memories: dict[int, Memory] | None = None,
    ) -> None:
        self.dock = dock
        self.memories = {} if memories is None else memories
        self._parcel = parcel
        self._shared = shared
        self._file = io.BytesIO(parcel.data)
        self._unpickler = _Unpickler(self._file)
        self._memo: dict[int, Any] | None = None
        if shared is not None:
            self._unpickler.shared = shared._recall

    @property
    def has_more(self) -> bool:
        return self._file.tell() < len(self._parcel.data)

    def load(self) -> Any:
        """The next of the parcel's pickles."""
        token = _current.set(self)
        try:
            return self._unpickler.load()
        finally:
            _current.reset(token)

    def locate(self, view: int) -> tuple[Memory, int, tuple[int, ...]]:
        """The memory of an array, and its offset and strides in bytes."""
        block, offset, strides = self._parcel.placements[view]
        if block < 0 and self._shared is not None:
            return self._shared._memory(~block), offset, strides
        return self._memory(block), offset, strides

    def _memory(self, block: int) -> Memory:
        if block not in self.memories:
            self.memories[block] = self.dock.open(self._parcel.blocks[block])
        return self.memories[block]

    def _recall(self, position: int) -> object:
        if self._memo is None:
            self._memo = self._unpickler.memo.copy()
        return self._memo[position]


def unpack(parcel: Parcel, device: int | None = None) -> Any:
    return Arrival(parcel, Dock(device)).load()
