"""Bytes that wait in the notebook, held so that equal stretches of them take memory only once.

Both classes pickle as the plain bytes that they stand for, so no receiver knows of them.
"""

import pickle
import weakref
from typing import Any, cast

import xxhash

from nbgpu._transfer.memory.payload import Payload

_SMALLEST, _LARGEST = 4 << 10, 1 << 20
_WORTH_CHUNKING = 16 << 10


class _Chunk:
    """A stretch of bytes in an object that can be weakly referenced, as `bytes` cannot."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data


_chunks: "weakref.WeakValueDictionary[bytes, _Chunk]" = weakref.WeakValueDictionary()


class Chunked:
    """A copy of `data`, in chunks that are shared by content.

    `address` is where the data lies in memory. The cuts follow it, so that overlapping views share chunks.
    """

    def __init__(self, data: bytes | memoryview, address: int = 0) -> None:
        self._size, self._chunks = len(data), []
        for piece in _pieces(data, address):
            key = xxhash.xxh3_128_digest(piece)
            self._chunks.append(_chunks.get(key) or _chunks.setdefault(key, _Chunk(bytes(piece))))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(chunk.data for chunk in self._chunks)

    def __reduce__(self) -> Any:
        return bytes.join, (b"", [chunk.data for chunk in self._chunks])


class Slice:
    """A part of some bytes, of which other slices hold overlapping parts."""

    def __init__(self, whole: bytes, start: int, size: int) -> None:
        self._part = memoryview(whole)[start : start + size]

    def __len__(self) -> int:
        return len(self._part)

    def __reduce__(self) -> Any:
        return bytes, (pickle.PickleBuffer(self._part),)  # so that sending makes no copy


def chunked(data: bytes) -> bytes:
    """What to hold in place of `data` until it is sent: its chunks, unless it is short."""
    return cast(bytes, Chunked(data)) if type(data) is bytes and len(data) >= _WORTH_CHUNKING else data


def for_queue(payload: Payload) -> Payload:
    """The payload in chunks, for one that may wait among many with much the same content."""
    for block in payload.blocks:
        block.data = block.data and chunked(block.data)
    return payload._replace(data=chunked(payload.data))


def _pieces(data: bytes | memoryview, address: int) -> list[memoryview]:
    step, whole = min(max(1 << (len(data) >> 6).bit_length(), _SMALLEST), _LARGEST), memoryview(data)
    return [whole[max(start, 0) : start + step] for start in range(-(address % step), len(data), step)]
