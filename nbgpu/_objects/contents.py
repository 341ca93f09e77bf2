"""Tells whether the content of memory, or the pickle of an object, is as it was."""

import sys
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from nbgpu import _devices as devices
from nbgpu._devices import host
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.pickling.serializer import Serializer

_WORTH_HASHING = 16 << 20  # Less is compared with a copy, which is quicker.


class MemoryRange(NamedTuple):
    """A range of bytes. `device` is the number of its GPU, or None on the host."""

    address: int
    size: int
    device: int | None


def range_of(array: Any) -> MemoryRange:
    """The memory from the first byte of a NumPy array to its last."""
    numpy = sys.modules["numpy"]
    start, end = getattr(numpy.lib, "array_utils", numpy).byte_bounds(array)  # NumPy 2 has moved it.
    return MemoryRange(start, end - start, None)


class Contents:
    """Remembers what some memory holds, to compare with later. That memory must stay allocated meanwhile."""

    def __init__(self, spans: Sequence[MemoryRange]) -> None:
        on_host = [span[:2] for span in spans if span.device is None]
        self._views = [host.at(*window) for window in on_host if window[1] < _WORTH_HASHING]
        self._copies = list(map(bytes, self._views))
        self._large = [window for window in on_host if window[1] >= _WORTH_HASHING]
        self._on_gpus = [
            devices.Checksums(device, [span[:2] for span in spans if span.device == device])
            for device in {span.device for span in spans if span.device is not None}
        ]
        self.digests = self._digests()

    def are_unchanged(self) -> bool:
        return all(map(bytes.startswith, self._copies, self._views)) and self._digests() == self.digests

    def summary(self) -> object:
        """A value that is equal for equal contents."""
        return self._copies, self.digests

    def _digests(self) -> list[object]:
        return [host.digest(self._large) if self._large else b"", *(each.read() for each in self._on_gpus)]


def digests(spans: Sequence[MemoryRange]) -> list[object]:
    """A hash of each range's present content."""
    found: dict[MemoryRange, object] = {
        span: host.digest([span[:2]]) for span in spans if span.device is None
    }
    for device in {span.device for span in spans if span.device is not None}:
        on_gpu = [span for span in spans if span.device == device]
        sums = devices.Checksums(device, [span[:2] for span in on_gpu]).read()
        found.update(zip(on_gpu, sums, strict=True))
    return [found[span] for span in spans]


def fingerprint(value: object, owners: Container[int]) -> object:
    """A value that stays equal while an object's pickle and its arrays do. None if it cannot be pickled.

    Of an array whose owner has its id in `owners`, only the address counts: the caller checks that memory.
    """
    try:
        serializer = Serializer(Route())
        serializer.dump(value)
        data, views, _ = serializer.draft()[:3]
        bounds = [(*view.bounds(), view.device) for view in views if id(view.owner) not in owners]
        content = Contents(
            [MemoryRange(start, end - start, device) for start, end, device in bounds]
        ).summary()
    except Exception:
        return None
    return data, content, [(id(view.owner) in owners and view.address, view.strides) for view in views]
