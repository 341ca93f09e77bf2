"""Host memory in bulk: hashing and copying on several threads, and mappings of anonymous files.

The functions take bare addresses, so the caller must keep the memory's owner alive.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import xxhash

T = TypeVar("T")

Window = tuple[int, int]
"""The address and size of some host memory."""

_CHUNK = 4 << 20
_ANY_SIZE = ctypes.c_char * (1 << 46)
_THREADS = min(8, os.cpu_count() or 1)
_local = threading.local()


def _in_chunks(work: Callable[[int, int], T], size: int) -> list[T]:
    """Call `work(offset, size)` for each chunk. No thread is still at work when this returns or raises."""
    offsets = range(0, size, _CHUNK)

    def run(chunks: range) -> list[T]:
        return [work(offset, min(_CHUNK, size - offset)) for offset in chunks]

    if len(offsets) < 3:
        return run(offsets)
    each = -(-len(offsets) // _THREADS)
    with threads() as pool:
        futures = [pool.submit(run, offsets[first : first + each]) for first in range(0, len(offsets), each)]
        return [result for future in futures for result in future.result()]


@contextlib.contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    """A thread pool for copies. Nested uses get the same one, so that a run of copies starts it once."""
    if (pool := getattr(_local, "pool", None)) is not None:
        try:
            yield pool
        except BaseException:  # The memory may be freed next.
            _local.pool = None
            pool.shutdown(cancel_futures=True)
            raise
        return
    try:
        with ThreadPoolExecutor(_THREADS, "nbgpu-copy") as _local.pool:
            yield _local.pool
    finally:
        _local.pool = None


def at(address: int, size: int) -> memoryview:
    """A view of host memory, without a copy."""
    # One array type for every size, because ctypes keeps each type that it has made.
    return memoryview(_ANY_SIZE.from_address(address)).cast("B")[:size]


def digest(windows: Iterable[Window]) -> bytes:
    """One hash of the contents of all these windows."""
    whole = xxhash.xxh3_128()
    for address, size in windows:
        for part in _in_chunks(functools.partial(_digest_chunk, address), size):
            whole.update(part)
    return whole.digest()


def _digest_chunk(address: int, offset: int, size: int) -> bytes:
    chunk = xxhash.xxh3_128()
    chunk.update(at(address + offset, size))  # unlike the one-shot function, this lets go of the GIL
    return chunk.digest()


def copy(target: int, source: int, size: int) -> None:
    _in_chunks(lambda offset, count: ctypes.memmove(target + offset, source + offset, count), size)


def read(target: int, descriptor: int, start: int, size: int) -> None:
    """Copy from a file in memory. For a single pass, this is quicker than mapping it."""
    assert sys.platform != "win32"  # which has no such files

    def read_chunk(offset: int, count: int) -> None:
        if os.preadv(descriptor, [at(target + offset, count)], start + offset) != count:
            raise OSError(f"shared memory ends before byte {start + offset + count:,}")

    _in_chunks(read_chunk, size)


def address_of(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


class Mapping:
    """Part of a file as memory that NumPy can view. Unlike `mmap.mmap`, it holds no descriptor."""

    alive: "weakref.WeakSet[Mapping]" = weakref.WeakSet()

    def __init__(self, descriptor: int, offset: int, size: int, *, private: bool = True) -> None:
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
        self.address: int = address
        self._size = size
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        Mapping.alive.add(self)

    def drop_pages(self) -> bool:
        """Give a private mapping the file's content again, for all who view it. False if that is refused."""
        return not _libc().madvise(self.address, self._size, mmap.MADV_DONTNEED)
