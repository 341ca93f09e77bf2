"""The GPU memory of a worker's copy. One launch per GPU checks it, and only what was written is restored."""

import functools
from collections.abc import Callable, Collection, Mapping

from nbgpu import _devices as devices
from nbgpu._devices.host import Window, threads
from nbgpu._transfer.memory.buffers import BufferCache, Memory
from nbgpu._transfer.memory.payload import Block

# Read-only blocks that came through the host, with their checksums.
# They are listed by their segment's key, and then by their offset and the GPU that they are on.
_kept: dict[bytes, dict[tuple[int, int | None], tuple[Memory, int]]] = {}


def forget(key: bytes) -> None:
    """Drop the blocks of a segment that the notebook has dropped."""
    _kept.pop(key, None)


def forget_all() -> None:
    _kept.clear()


class GpuBlocks:
    """Some blocks of a graph on the worker's GPUs, with a checksum of each as it was opened.

    It opens `blocks` into `memories`, which both go by the block's number. Without `is_checked` it takes no
    checksums, and every block counts as written.
    """

    def __init__(
        self,
        blocks: Mapping[int, Block],
        memories: dict[int, Memory],
        buffers: BufferCache,
        *,
        is_checked: bool,
    ) -> None:
        self.blocks = blocks
        self._memories, self._buffers, self._is_checked = memories, buffers, is_checked
        with threads(), buffers.together():
            earlier = {number: self._open(number, block) for number, block in blocks.items()}
        self._prepare_checksums()
        self._sums = self._read()
        if changed := [n for n, total in earlier.items() if total not in (None, self._sums.get(n))]:
            memories.update({number: buffers.open(blocks[number]) for number in changed})
            self._prepare_checksums()
            self._sums = self._read()
        for number, total in self._sums.items():
            block = blocks[number]
            is_own = block.export is None or block.export.handle not in buffers.reusable
            if block.is_read_only and is_own and block.segment and block.segment.key:
                _kept.setdefault(block.segment.key, {})[self._position(block)] = memories[number], total

    def written(self) -> set[int]:
        """The numbers of the blocks that may no longer have their content."""
        return self.start_check()()

    def start_check(self) -> Callable[[], set[int]]:
        """Begin to find what is `written`, and give the function that waits for the answer."""
        is_resized = self._addresses != [self._memories[number].address for number in self.blocks]
        if is_resized or not self._is_checked:
            return lambda: set(self.blocks)
        return functools.partial(self._differing, self._start_reading())

    def renew(self, numbers: Collection[int], written: Collection[int]) -> None:
        """Give these blocks their first content again. One that something still views is replaced."""
        replaced = []
        with self._buffers.together():
            for (number, block), address in zip(self.blocks.items(), self._addresses, strict=True):
                if number not in numbers:
                    continue
                memory = self._memories[number]
                if memory.is_held or memory.address != address or memory.storage().nbytes() != block.size:
                    del self._memories[number], memory
                    self._memories[number] = self._buffers.open(block)
                    replaced.append(number)
                elif number in written:
                    self._buffers.refill(memory, block)
        if replaced:
            self._prepare_checksums()
            self._sums.update({number: total for number, total in self._read().items() if number in replaced})

    def _open(self, number: int, block: Block) -> int | None:
        """Open a block. If an earlier call has left it here, give the checksum that it had."""
        memory = self._buffers.open_in_place(block) if block.is_read_only else None
        total = None
        if memory is None and block.is_read_only and block.segment:
            memory, total = _kept.get(block.segment.key or b"", {}).get(self._position(block), (None, None))
        self._memories[number] = memory or self._buffers.open(block)
        return total

    def _position(self, block: Block) -> tuple[int, int | None]:
        return block.offset, self._buffers.device_of(block)

    def _prepare_checksums(self) -> None:
        """Note where the blocks lie, and set up one launch for each GPU that sums them all."""
        self._addresses = [self._memories[number].address for number in self.blocks]
        by_gpu: dict[int, dict[int, Window]] = {}
        if self._is_checked:
            for (number, block), address in zip(self.blocks.items(), self._addresses, strict=True):
                by_gpu.setdefault(self._buffers.device_of(block) or 0, {})[number] = address, block.size
        self._checksums = [
            (list(windows), devices.Checksums(gpu, list(windows.values()))) for gpu, windows in by_gpu.items()
        ]

    def _differing(self, read: Callable[[], dict[int, int]]) -> set[int]:
        sums = read()
        return set() if sums == self._sums else {number for number, _ in sums.items() - self._sums.items()}

    def _read(self) -> dict[int, int]:
        """The checksum of each block that is checked."""
        return self._start_reading()()

    def _start_reading(self) -> Callable[[], dict[int, int]]:
        begun = [(numbers, checksums.start()) for numbers, checksums in self._checksums]

        def wait() -> dict[int, int]:
            sums: dict[int, int] = {}
            for numbers, read in begun:
                sums.update(zip(numbers, read(), strict=True))
            return sums

        return wait
