"""Checksums of GPU memory, at the speed at which it can be read, and with no second copy."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

from nbgpu._devices.cuda import memory, through_torch, torch_checksum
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
    """Sums up windows of one GPU's memory, all in one launch. Each is widened to multiples of 16 bytes."""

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
        """Begin to `read`, and give the function that waits for the sums."""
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
        import numpy

        starts, pairs = numpy.array(self._spans, numpy.int64).T
        counts = -(-pairs // _CHUNK)
        slots = numpy.arange(len(counts)).repeat(counts)
        firsts = (numpy.arange(len(slots)) - (counts.cumsum() - counts)[slots]) * _CHUNK
        self._chunks = len(slots)
        self._table = memory.Allocation(self._device, 32 * self._chunks + 8 * len(counts))
        self._sums = self._table.address + 32 * self._chunks
        sizes = numpy.minimum(_CHUNK, pairs[slots] - firsts)
        rows = numpy.stack([starts[slots] + 16 * firsts, sizes, firsts, self._sums + 8 * slots], axis=1)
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
        return torch_checksum.checksums([view.view(torch.int64) for view in views])
