"""Makes payloads: chooses, for each region of memory, the way by which it travels.

GPU memory is exported by CUDA IPC if some receiver is on its GPU. What any receiver must get through the
host goes into shared memory if it is large, and into the message as bytes otherwise. Every step that can be
refused, by a driver or for lack of descriptors, falls back to the next. What would not fit in memory is
refused before any of it is copied.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from nbgpu import _devices as devices
from nbgpu._devices import host
from nbgpu._transfer.memory import room, segments
from nbgpu._transfer.memory.chunks import Slice
from nbgpu._transfer.memory.gpu_map import GpuUse
from nbgpu._transfer.memory.payload import Block, Payload, Route, ViewLocation, open_segments
from nbgpu._transfer.memory.regions import Region, View, arrange, common_views, windows

_WORTH_MAPPING = 256 << 10  # for memory that every item copies
_WORTH_A_SEGMENT = 1 << 20  # all such memory together
_WORTH_OWN_SEGMENT = 16 << 20  # so that a change elsewhere does not send it again
_MOST_OWN_SEGMENTS = 12
_MOST_OPEN_SEGMENTS = 96  # beyond this, plain bytes spare the descriptors
_WORTH_EXPORTING = 1 << 20  # opening an export takes about a millisecond
_WORTH_OWN_EXPORT = 16 << 20  # also for many small regions together
_SHARE_FOR_A_COPY = 4  # of the free GPU memory
_GPU_ALIGNMENT = 512

_Pairs = list[tuple[Region, Block]]


class Draft(NamedTuple):
    """A pickle whose arrays still lie where their owner has them."""

    data: bytes
    views: list[View]
    on_gpu: bool
    read_only: int = 0  # how many of the first views belong to variables that `share` names
    gpus: frozenset[int] = frozenset()  # those that the pickle names


class Routed(NamedTuple):
    """Payloads, and the GPU memory that their receivers will read in place."""

    payloads: list[Payload]
    lent: list[object]  # must live until the receivers have done with the payloads


def make_payloads(
    drafts: Sequence[Draft], route: Route, *, again: bool, labels: room.Labels | None = None
) -> Routed:
    """Give each draft the memory of its arrays. Memory that several of them use travels once.

    The first draft is a call's variables, and the others are its items. An item may view memory of the first,
    so it must be opened with that one as its `source`. `again` says that the same content may be sent later,
    so that its shared memory is worth keeping. `labels` names the views in the `TransferError` for data that
    has no room; without it they count as a result.
    """
    pairs: dict[tuple[int | None, int, int], tuple[Region, Block]] = {}
    payloads = []
    for draft, (regions, locations) in zip(drafts, _arrange_all(drafts), strict=True):
        blocks = [
            pairs.setdefault((r.device, r.start, r.end), (r, Block(r.size, r.device)))[1] for r in regions
        ]
        for location in locations[: draft.read_only]:
            blocks[location.block].is_read_only = True
        payloads.append(Payload(draft.data, blocks, locations, draft.on_gpu))
    if not pairs:
        return Routed(payloads, [])
    lent: list[object] = []
    for device in {device for device, _, _ in pairs if device is not None}:
        with devices.memory.on(device):
            devices.memory.synchronize()  # any stream may still be writing
            if devices.memory.uuid(device) not in route.gpus:
                continue
            here = [pair for pair in pairs.values() if pair[0].device == device]
            lent += _export(device, here)
            if not (route.same_gpus and len(route.gpus) > 1):  # Such a worker may copy to another GPU.
                room.require_on_gpu(device, [region for region, _ in _shared_by_copy(here)], labels)
    all_can_import = route.same_gpus or len(route.gpus) == 1
    by_host = [pair for pair in pairs.values() if not (pair[1].export and all_can_import)]
    _put_on_host(by_host, route, again, labels)
    copied = _shared_by_copy(by_host)
    if copied:
        room.note_gpu_copies(copied)
    return Routed(payloads, lent)


def gpu_use(drafts: Sequence[Draft]) -> GpuUse:
    """The GPUs that these drafts refer to."""
    holding = frozenset(view.device for draft in drafts for view in draft.views if view.device is not None)
    return GpuUse(holding, frozenset(gpu for draft in drafts for gpu in draft.gpus))


def _arrange_all(drafts: Sequence[Draft]) -> Iterator[tuple[list[Region], list[ViewLocation]]]:
    """The regions of each draft, and where its views lie.

    An item that views captured memory, as a row of `X` does, lies in the first draft's regions.
    """
    first, *rest = drafts
    joined = common_views(first.views, (draft.views for draft in rest)) if rest else []
    regions, locations = arrange(first.views + joined)
    yield regions, locations[: len(first.views)]
    in_first = {
        id(view): place._replace(block=~place.block)
        for view, place in zip(joined, locations[len(first.views) :], strict=True)
    }
    for draft in rest:
        regions, locations = arrange([view for view in draft.views if id(view) not in in_first])
        own = iter(locations)
        yield regions, [in_first.get(id(view)) or next(own) for view in draft.views]


def _export(device: int, pairs: _Pairs) -> list[object]:
    """Export the regions by CUDA IPC, and give what must stay alive meanwhile.

    A large one is exported where it lies. The small ones, and any that the driver refuses, are copied into
    one allocation, since each handle takes time to open.
    """
    lent: list[object] = []
    handles: dict[int, bytes] = {}
    small = sum(region.size for region, _ in pairs if region.size < _WORTH_OWN_EXPORT)
    for region, block in pairs:
        if max(region.size, small) >= _WORTH_OWN_EXPORT:
            with contextlib.suppress(devices.DriverError):  # as with torch's expandable segments
                block.export = devices.memory.export(device, region.start, handles)
                lent.append(region)
    rest = [(region, block) for region, block in pairs if block.export is None]
    sizes = [-(-region.size // _GPU_ALIGNMENT) * _GPU_ALIGNMENT for region, _ in rest]
    # What would crowd the GPU goes by the host.
    if sum(sizes) >= _WORTH_EXPORTING and sum(sizes) * _SHARE_FOR_A_COPY <= devices.memory.free():
        with contextlib.suppress(devices.memory.DriverError):
            bundle = devices.memory.Allocation(device, sum(sizes))
            export, offset = devices.memory.export(device, bundle.address, {}), 0
            for (region, block), size in zip(rest, sizes, strict=True):
                devices.memory.copy(bundle.address + offset, region.start, region.size)
                block.export = export._replace(offset=export.offset + offset)
                offset += size
            lent.append(bundle)
        devices.memory.finish_copies()
    return lent


def _shared_by_copy(pairs: _Pairs) -> _Pairs:
    """The GPU data that `share` names, and that no worker can read in place."""
    return [(r, block) for r, block in pairs if block.is_read_only and block.on_gpu and not block.export]


def _put_on_host(pairs: _Pairs, route: Route, again: bool, labels: room.Labels | None) -> None:
    """Fill the blocks with their content: large ones in shared memory, and the others as bytes."""
    stretches: list[tuple[Region, _Pairs]] = []
    bundles: list[_Bundle] = []
    for is_read_only in (True, False):  # Workers keep the former, whatever happens to the latter.
        found, others = _find_windows([pair for pair in pairs if pair[1].is_read_only == is_read_only])
        stretches += found
        if route.shared:
            bundles += _bundles(others, again)
    if sum(region.size for region, _ in pairs) >= room.WORTH_CHECKING:
        _require_room(pairs, stretches, bundles, labels)
    for whole, parts in stretches:
        data = read(whole)
        for part, block in parts:
            block.data = cast(bytes, Slice(data, part.start - whole.start, part.size))
    for bundle in bundles:
        if len(open_segments) < _MOST_OPEN_SEGMENTS or bundle.earlier:
            with contextlib.suppress(OSError):  # no descriptor is left, or a sandbox forbids it
                bundle.share()
    for region, block in pairs:
        if block.segment is None and block.data is None:
            block.data = read(region)


def _find_windows(pairs: _Pairs) -> tuple[list[tuple[Region, _Pairs]], _Pairs]:
    """Find the regions that cover the same memory many times over, and so are to be slices of one copy.

    Gives each such stretch with its regions, and then the other regions.
    """
    others = {id(pair[0]): pair for pair in pairs}
    found = windows([region for region, _ in pairs])
    stretches = [(whole, [others.pop(id(part)) for part in parts]) for whole, parts in found]
    return stretches, list(others.values())


class _Bundle:
    """The regions that go into one segment. With `again`, an `earlier` segment may have their content."""

    def __init__(self, pairs: _Pairs, again: bool) -> None:
        self.pairs, self.regions = pairs, [region for region, _ in pairs]
        self._content = segments.Content(self.regions) if again else None
        self.earlier = self._content.earlier if self._content else None

    def share(self) -> None:
        """Write the segment if need be, and tell the blocks where they lie."""
        if self._content is None:
            segment = segments.write(self.regions)
        else:
            segment = self._content.segment(is_read_only=self.pairs[0][1].is_read_only)
        for (_, block), offset in zip(self.pairs, segments.offsets(self.regions), strict=False):
            block.segment, block.offset = segment, offset


def _bundles(pairs: _Pairs, again: bool) -> list[_Bundle]:
    """Divide the regions that are worth mapping among segments: the largest alone, and the rest together."""
    large = [pair for pair in pairs if pair[0].size >= _WORTH_MAPPING]
    if sum(region.size for region, _ in large) < _WORTH_A_SEGMENT:
        return []
    large.sort(key=lambda pair: -pair[0].size)  # stable, so a later call bundles in the same order
    alone = sum(region.size >= _WORTH_OWN_SEGMENT for region, _ in large[:_MOST_OWN_SEGMENTS])
    return [_Bundle(each, again) for each in [*([pair] for pair in large[:alone]), large[alone:]] if each]


def _require_room(
    pairs: _Pairs, stretches: list[tuple[Region, _Pairs]], bundles: list[_Bundle], labels: room.Labels | None
) -> None:
    """Raise unless the host has room for all that is yet to be copied."""
    placed = {block for bundle in bundles for _, block in bundle.pairs}
    placed |= {block for _, parts in stretches for _, block in parts}
    as_bytes = [region for region, block in pairs if block not in placed]
    as_bytes += [dataclasses.replace(whole, views=parts[0][0].views) for whole, parts in stretches]
    shared = [region for bundle in bundles if bundle.earlier is None for region in bundle.regions]
    # Of bytes the receiver has a copy too.
    size = sum(region.size for region in shared) + 2 * sum(region.size for region in as_bytes)
    if size >= room.WORTH_CHECKING:
        reused = [bundle.earlier for bundle in bundles if bundle.earlier]
        room.require_on_host(size, shared + as_bytes, reused, labels)


def read(region: Region) -> bytes:
    """A copy of the content of a region, from the host or from a GPU."""
    if region.device is None:
        return bytes(host.at(region.start, region.size))
    import numpy

    landing = numpy.empty(region.size, numpy.uint8)
    devices.memory.to_host(region.device, landing.ctypes.data, region.start, region.size)
    return landing.tobytes()
