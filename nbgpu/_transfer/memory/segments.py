"""Writes large regions to shared memory, or reuses what an earlier call wrote for the same content."""

import itertools
import mmap
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from nbgpu import _devices as devices
from nbgpu._devices import host, host_memory
from nbgpu._transfer.memory.payload import Segment
from nbgpu._transfer.memory.regions import Region
from nbgpu._util.memory_files import memory_file

_MOST_KEPT = 32  # each costs a descriptor
_SHARE_OF_MEMORY = 4  # what is kept stays below a quarter of the machine's or container's memory


class _Cached(NamedTuple):
    segment: Segment
    places: set[tuple[int, int]]  # where the content lay
    watchers: list["weakref.ref[object]"]


_kept: OrderedDict[bytes, _Cached] = OrderedDict()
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


def write_or_reuse(regions: list[Region]) -> Segment:
    """A segment that holds these regions: an earlier one with the same content, or else a new one.

    Only the content can tell what is unchanged: `Tensor._version` misses writes through `.numpy()`.
    """
    on_host = [_digest(region) for region in regions if region.device is None]
    on_gpu = digests([region for region in regions if region.device is not None])
    order = bytes(region.device is None for region in regions)
    key = xxhash.xxh3_128(b"".join([order, *on_host, *on_gpu])).digest()
    places = {(region.start, region.end) for region in regions}
    with _lock:
        earlier = _kept.pop(key, None)
        for other, kept in list(_kept.items()):
            if kept.places & places:  # an older content of the same arrays
                _kept.pop(other, None)
    segment = earlier.segment if earlier else write(regions, key, on_host)
    if segment.key is None:
        return segment
    watchers = [weakref.ref(region.views[0].owner, lambda _: _kept.pop(key, None)) for region in regions]
    with _lock:
        _kept[key] = _Cached(segment, places, watchers)
        _trim()
    return segment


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
    """Drop the least recently used segments, until the rest are within the bounds."""
    room = host_memory.total() // _SHARE_OF_MEMORY
    for count, (key, kept) in enumerate(reversed(list(_kept.items()))):
        room -= kept.segment.size
        if room < 0 or count >= _MOST_KEPT:
            _kept.pop(key, None)
