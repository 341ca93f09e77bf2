"""Makes payloads: chooses, for each region of memory, the way by which it travels.

GPU memory is exported by CUDA IPC if some receiver is on its GPU. What any receiver must get through the
host goes into shared memory if it is large, and into the message as bytes otherwise. Every step that can be
refused, by a driver or for lack of descriptors, falls back to the next.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from nbgpu import _devices as devices
from nbgpu._devices import host
from nbgpu._transfer.memory import segments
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


def make_payloads(drafts: Sequence[Draft], route: Route, *, again: bool) -> Routed:
    """Give each draft the memory of its arrays. Memory that several of them use travels once.

    The first draft is a call's variables, and the others are its items. An item may view memory of the first,
    so it must be opened with that one as its `source`. `again` says that the same content may be sent later,
    so that its shared memory is worth keeping.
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
            if devices.memory.uuid(device) in route.gpus:
                lent += _export(device, [pair for pair in pairs.values() if pair[0].device == device])
    all_can_import = route.same_gpus or len(route.gpus) == 1
    by_host = [pair for pair in pairs.values() if not (pair[1].export and all_can_import)]
    for is_read_only in (True, False):  # Workers keep the former, whatever happens to the latter.
        _put_on_host([pair for pair in by_host if pair[1].is_read_only == is_read_only], route, again)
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


def _put_on_host(pairs: _Pairs, route: Route, again: bool) -> None:
    """Fill the blocks with their content: large ones in shared memory, and the others as bytes."""
    pairs = _without_windows(pairs)
    large = [pair for pair in pairs if pair[0].size >= _WORTH_MAPPING]
    if route.shared and sum(region.size for region, _ in large) >= _WORTH_A_SEGMENT:
        large.sort(key=lambda pair: -pair[0].size)  # stable, so a later call bundles in the same order
        alone = sum(region.size >= _WORTH_OWN_SEGMENT for region, _ in large[:_MOST_OWN_SEGMENTS])
        for bundle in filter(None, [*([pair] for pair in large[:alone]), large[alone:]]):
            if len(open_segments) < _MOST_OPEN_SEGMENTS:
                with contextlib.suppress(OSError):  # no descriptor is left, or a sandbox forbids it
                    _share(bundle, again)
    for region, block in pairs:
        if block.segment is None:
            block.data = read(region)


def _without_windows(pairs: _Pairs) -> _Pairs:
    """Regions that cover the same memory many times over become slices of one copy. Gives the others."""
    blocks = {id(region): block for region, block in pairs}
    for whole, parts in windows([region for region, _ in pairs]):
        data = read(whole)
        for part in parts:
            blocks[id(part)].data = cast(bytes, Slice(data, part.start - whole.start, part.size))
    return [pair for pair in pairs if pair[1].data is None]


def _share(bundle: _Pairs, again: bool) -> None:
    """Write the regions into one segment, and tell their blocks where they lie."""
    regions = [region for region, _ in bundle]
    segment = segments.write_or_reuse(regions) if again else segments.write(regions)
    for (_, block), offset in zip(bundle, segments.offsets(regions), strict=False):
        block.segment, block.offset = segment, offset


def read(region: Region) -> bytes:
    """A copy of the content of a region, from the host or from a GPU."""
    if region.device is None:
        return bytes(host.at(region.start, region.size))
    import numpy

    landing = numpy.empty(region.size, numpy.uint8)
    devices.memory.to_host(region.device, landing.ctypes.data, region.start, region.size)
    return landing.tobytes()
