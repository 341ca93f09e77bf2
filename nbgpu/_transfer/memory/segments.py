"""Writes large regions to shared memory, or reuses what an earlier call wrote for the same content.

Segments are kept for later calls in a quarter of the machine's or container's memory. GPU data that `share`
names has an allowance of its own, since a worker on another GPU keeps its copy only as long as the notebook
keeps the segment: half of the memory, for as long as a quarter stays available.
"""

import itertools
import mmap
import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import xxhash

from nbgpu import _devices as devices
from nbgpu._devices import host, host_memory
from nbgpu._transfer.memory.payload import Segment
from nbgpu._transfer.memory.regions import Region
from nbgpu._util.memory_files import memory_file

_MOST_KEPT = 32  # each costs a descriptor


class _Cached(NamedTuple):
    segment: Segment
    places: set[tuple[int, int]]  # where the content lay
    watchers: list["weakref.ref[object]"]
    spares_upload: bool  # workers keep its content on their GPUs


_kept: OrderedDict[bytes, _Cached] = OrderedDict()  # the least recently used first
_open: "weakref.WeakValueDictionary[bytes, Segment]" = weakref.WeakValueDictionary()  # kept, or in use
_lock = threading.RLock()


def offsets(regions: list[Region]) -> list[int]:
    """Where each region starts in their segment, and where that ends."""
    starts = [0]
    for region in regions:
        starts.append(starts[-1] + -(-region.size // mmap.PAGESIZE) * mmap.PAGESIZE)
    return starts


def write(regions: list[Region], key: bytes | None = None, hashed: Iterable[bytes] = ()) -> Segment:
    """Copy the regions into new shared memory.

    Another thread may be writing to them. So the segment gets its `key` only if what was copied from the
    host has the digests in `hashed`, from which the key was made.
    """
    *starts, size = offsets(regions)
    descriptor = memory_file("nbgpu", size)
    mapping = host.Mapping(descriptor.number, 0, size, private=False)
    with host.threads():
        for region, start in zip(regions, starts, strict=True):
            if region.device is None:
                host.copy(mapping.address + start, region.start, region.size)
            else:
                devices.memory.to_host(region.device, mapping.address + start, region.start, region.size)
    on_host = [
        (mapping.address + at, each.size)
        for each, at in zip(regions, starts, strict=True)
        if each.device is None
    ]
    is_as_hashed = key is not None and list(hashed) == [host.digest([span]) for span in on_host]
    return Segment(descriptor, size, key if is_as_hashed else None)


class Content:
    """What some regions hold now, and the `earlier` segment that has just that, if any.

    Only the content can tell what is unchanged: `Tensor._version` misses writes through `.numpy()`.
    """

    def __init__(self, regions: list[Region]) -> None:
        self._regions = regions
        self._on_host = [_digest(region) for region in regions if region.device is None]
        on_gpu = digests([region for region in regions if region.device is not None])
        order = bytes(region.device is None for region in regions)
        self._key = xxhash.xxh3_128(b"".join([order, *self._on_host, *on_gpu])).digest()
        self._places = {(region.start, region.end) for region in regions}
        self.earlier = _open.get(self._key)
        with _lock:
            for key, kept in list(_kept.items()):
                if key != self._key and kept.places & self._places:  # an older content of the same arrays
                    _kept.pop(key, None)

    def segment(self, *, is_read_only: bool) -> Segment:
        """The earlier segment, or else a new one. It is kept for later calls, if the bounds allow."""
        key, regions = self._key, self._regions
        segment = self.earlier or _open.get(key) or write(regions, key, self._on_host)
        if segment.key is None:
            return segment
        watchers = [weakref.ref(region.views[0].owner, lambda _: _kept.pop(key, None)) for region in regions]
        spares_upload = is_read_only and any(region.device is not None for region in regions)
        with _lock:
            _open[key] = segment
            _kept.pop(key, None)
            _kept[key] = _Cached(segment, self._places, watchers, spares_upload)
            _trim()
        return segment


def release(size: int, *, but: Collection[Segment]) -> bool:
    """Stop keeping the least recently used segments, `size` bytes of them. With too few, keep all.

    Says whether it has dropped any.
    """
    with _lock:
        others = {key: kept.segment.size for key, kept in list(_kept.items()) if kept.segment not in but}
        if sum(others.values()) < size:
            return False
        for key, freed in others.items():
            if size > 0:
                _kept.pop(key, None)
                size -= freed
    return True


def forget_all() -> None:
    """Stop keeping any segment for later calls."""
    _kept.clear()


def digests(regions: list[Region]) -> Iterator[bytes]:
    """Digests that change with the content of the regions. Neighbours on one GPU share one."""
    for device, group in itertools.groupby(regions, lambda region: region.device):
        run = list(group)
        if device is None:
            yield from map(_digest, run)
        else:  # A checksum takes in a few bytes beside its region.
            sums = devices.Checksums(device, [(r.start, r.size) for r in run]).read()
            yield repr([(r.start % 16, r.size, total) for r, total in zip(run, sums, strict=True)]).encode()


def _digest(region: Region) -> bytes:
    return host.digest([(region.start, region.size)])


def _trim() -> None:
    """Keep the most recently used segments that are within the bounds. One that is too large goes alone."""
    newest_first = list(_kept.items())[::-1]
    total = host_memory.total()
    room, room_for_uploads, count = total // 4, 0, 0
    if any(kept.spares_upload for _, kept in newest_first) and host_memory.available() >= total // 4:
        room_for_uploads = total // 2
    for key, kept in newest_first:
        size = kept.segment.size
        if count < _MOST_KEPT and kept.spares_upload and size <= room_for_uploads:
            room_for_uploads -= size
        elif count < _MOST_KEPT and size <= room:
            room -= size
        else:
            _kept.pop(key, None)
            continue
        count += 1
