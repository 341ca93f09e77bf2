"""Checksums of GPU memory, by which a worker finds out whether an item has changed a tensor.

Comparing with a second copy would double the memory, and torch's version counter misses some writes. So a
small kernel reads the memory once, and sums a mix of each word and its position. It is written in PTX, which
the driver compiles, so that users need no CUDA toolkit.

Where the driver cannot compile it, torch's own operations do the like, but read the memory many times. The
two ways give different sums, so only sums of one `Checksums` can be compared.
"""

import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import xxhash

from nbgpu._devices.cuda import memory, through_torch
from nbgpu._devices.host import Window

_CHUNK = 1 << 15  # pairs of words, for one block of threads
_THREADS = 256

# Each 64-bit word is combined with its position, goes through a bijective mixer, and is added to the sum of
# its window. So a change of one word always shows, and any other escapes with a chance of about 2**-64.
# A row of `chunks` has an address, a count of pairs, the position of the first pair, and the sum's address.
_MIX = """
    xor.b64 {x}, {x}, key;  add.u64 key, key, 0x9E3779B97F4A7C15;
    shr.u64 t, {x}, 32;  xor.b64 {x}, {x}, t;  mul.lo.u64 {x}, {x}, 0xD6E8FEB86659FD93;
    shr.u64 t, {x}, 32;  xor.b64 {x}, {x}, t;  mul.lo.u64 {x}, {x}, 0xD6E8FEB86659FD93;
    shr.u64 t, {x}, 32;  xor.b64 {x}, {x}, t;  add.u64 sum, sum, {x};
"""
_ADD_ACROSS_WARP = """
    mov.b64 {{low, high}}, sum;
    shfl.sync.bfly.b32 low, low, {lanes}, 31, 0xFFFFFFFF;
    shfl.sync.bfly.b32 high, high, {lanes}, 31, 0xFFFFFFFF;
    mov.b64 t, {{low, high}};  add.u64 sum, sum, t;
"""
_PTX = f"""
.version 6.3
.target sm_50
.address_size 64
.visible .entry checksum(.param .u64 chunks) {{
    .reg .b64 row, start, count, first, out, i, key, sum, a, b, t;
    .reg .b32 thread, low, high;
    .reg .pred p;
    ld.param.u64 row, [chunks];
    mov.u32 low, %ctaid.x;  mad.wide.u32 row, low, 32, row;
    ld.global.v2.u64 {{start, count}}, [row];
    ld.global.v2.u64 {{first, out}}, [row + 16];
    mov.u32 thread, %tid.x;  cvt.u64.u32 i, thread;  mov.u64 sum, 0;
NEXT:
    setp.ge.u64 p, i, count;  @p bra DONE;
    mad.lo.u64 t, i, 16, start;  ld.global.v2.u64 {{a, b}}, [t];
    add.u64 key, first, i;  mad.lo.u64 key, key, 0x3C6EF372FE94F82A, 0x9E3779B97F4A7C15;
    {_MIX.format(x="a")}
    {_MIX.format(x="b")}
    add.u64 i, i, {_THREADS};  bra NEXT;
DONE:
    {"".join(_ADD_ACROSS_WARP.format(lanes=lanes) for lanes in (16, 8, 4, 2, 1))}
    and.b32 thread, thread, 31;  setp.eq.u32 p, thread, 0;
    @p red.global.add.u64 [out], sum;
    ret;
}}
"""

# For torch's own operations.
_WORDS = 1 << 21  # in one piece; the work needs room for a few such
_STEP, _MIXER = 0x9E3779B97F4A7C15 - (1 << 64), 0xD6E8FEB86659FD93 - (1 << 64)  # as signed words


@functools.cache
def _kernel(device: int) -> c_void_p | None:
    """Load the checksum kernel.

    None without a driver that can compile it, as with ROCm or in a container without the JIT library.
    """
    module, function = c_void_p(), c_void_p()
    try:
        memory.call("cuModuleLoadData", byref(module), _PTX.encode())
        memory.call("cuModuleGetFunction", byref(function), module, b"checksum")
    except memory.DriverError:
        return None
    return function


class Checksums:
    """Computes a checksum of each of some windows of one GPU's memory, all in one launch.

    Each window is widened to multiples of 16 bytes.
    """

    def __init__(self, device: int, windows: Sequence[Window]) -> None:
        self._device = device
        self._spans = [(start & -16, (start % 16 + size + 15) // 16) for start, size in windows]
        with memory.on(device):
            self._kernel = _kernel(device)
            if self._kernel is not None:
                self._upload_table()

    def read(self) -> list[int]:
        """The sum of each window once all streams have finished."""
        return self.start()()

    def start(self) -> Callable[[], list[int]]:
        """Launch the kernel, and return a function that waits for the sums. The CPU is free meanwhile."""
        with memory.on(self._device):
            memory.synchronize()
            if self._kernel is None:
                return self._by_torch
            memory.call("cuMemsetD8Async", c_uint64(self._sums), 0, c_size_t(8 * len(self._spans)), None)
            table = c_uint64(self._table.address)
            arguments = (c_void_p * 1)(ctypes.addressof(table))
            shape = self._chunks, 1, 1, _THREADS, 1, 1
            memory.call("cuLaunchKernel", self._kernel, *shape, 0, None, arguments, None)
        return self._download_sums

    def _upload_table(self) -> None:
        """Give the kernel its table: a row for each chunk of each window, and then room for the sums."""
        import numpy

        starts, pairs = numpy.array(self._spans, numpy.int64).T
        counts = -(-pairs // _CHUNK)
        windows = numpy.arange(len(counts)).repeat(counts)
        firsts = (numpy.arange(len(windows)) - (counts.cumsum() - counts)[windows]) * _CHUNK
        self._chunks = len(windows)
        self._table = memory.Allocation(self._device, 32 * self._chunks + 8 * len(counts))
        self._sums = self._table.address + 32 * self._chunks
        sizes = numpy.minimum(_CHUNK, pairs[windows] - firsts)
        rows = numpy.stack([starts[windows] + 16 * firsts, sizes, firsts, self._sums + 8 * windows], axis=1)
        memory.copy(self._table.address, rows.ctypes.data, rows.nbytes)
        memory.finish_copies()

    def _download_sums(self) -> list[int]:
        sums = (c_uint64 * len(self._spans))()
        with memory.on(self._device):
            memory.call("cuMemcpyDtoH_v2", sums, c_uint64(self._sums), c_size_t(ctypes.sizeof(sums)))
        return sums[:]

    def _by_torch(self) -> list[int]:
        import torch

        views = [through_torch.view(self._device, start, 16 * pairs) for start, pairs in self._spans]
        return checksums_by_torch([view.view(torch.int64) for view in views])


def checksums_by_torch(windows: Sequence[Any]) -> list[int]:
    """A checksum of each of these 1-D tensors of 64-bit words, which lie on one device."""
    import torch

    pieces = [window.split(_WORDS) for window in windows]
    keys = torch.arange(1, min(_WORDS, max(map(len, windows))) + 1, device=windows[0].device) * _STEP
    batches = _batches([piece for each in pieces for piece in each])
    sums = iter(torch.cat([_sums(batch, keys) for batch in batches]).tolist())
    return [xxhash.xxh3_64_intdigest(array("q", itertools.islice(sums, len(each)))) for each in pieces]


def _batches(pieces: list[Any]) -> Iterator[list[Any]]:
    """Group small pieces, so that a model of many tensors takes few launches."""
    ends = itertools.accumulate(map(len, pieces))
    for _, batch in itertools.groupby(zip(ends, pieces, strict=True), lambda pair: pair[0] // _WORDS):
        yield [piece for _, piece in batch]


def _sums(pieces: list[Any], keys: Any) -> Any:
    """The sum of each piece, with each word combined with its position and mixed, as in the kernel."""
    import torch

    words = torch.cat([keys[: len(piece)] for piece in pieces]) ^ torch.cat(pieces)
    for _ in range(2):
        words.bitwise_xor_((words >> 32) & 0xFFFFFFFF).mul_(_MIXER)
    words.bitwise_xor_((words >> 32) & 0xFFFFFFFF)
    running = torch.cat([words.new_zeros(1), words.cumsum_(0)])
    return running[[0, *itertools.accumulate(map(len, pieces))]].diff()
