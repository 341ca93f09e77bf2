"""Turns pickles and the arrays that they refer to into parcels, choosing a way for each stretch of memory."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbgpu._transfer import cuda, host, segments
from nbgpu._transfer.layout import Region, View, arrange, common_views
from nbgpu._transfer.parcel import Block, Parcel, Placement, Route, open_segments

_WORTH_MAPPING = 256 << 10  # for memory that every item copies
_WORTH_A_SEGMENT = 1 << 20  # all such memory together
_WORTH_OWN_SEGMENT = 16 << 20  # so that a change elsewhere does not send it again
_MOST_OWN_SEGMENTS = 12
_MOST_OPEN_SEGMENTS = 96  # beyond this, plain bytes spare the descriptors
_WORTH_EXPORTING = 1 << 20  # opening an export takes about a millisecond
_WORTH_OWN_EXPORT = 16 << 20
_CUDA_ALIGNMENT = 512

Cargo = list[tuple[Region, Block]]


class Draft(NamedTuple):
    """A pickle whose arrays still lie where their owner has them."""

    data: bytes
    views: list[View]
    cuda: bool


class Shipment(NamedTuple):
    parcels: list[Parcel]
    lent: list[object]  # must live until the receivers have done with the parcels


def ship(drafts: Sequence[Draft], route: Route, *, again: bool) -> Shipment:
    """Memory that several drafts use goes once. `again` says that the same content may be sent later.

    A later draft must be opened with the first as its `shared`.
    """
    cargo: dict[tuple[int | None, int, int], tuple[Region, Block]] = {}
    parcels = []
    for draft, (regions, placements) in zip(drafts, _arrange_all(drafts), strict=True):
        blocks = [
            cargo.setdefault((r.device, r.start, r.end), (r, Block(r.size, r.device is not None)))[1]
            for r in regions
        ]
        parcels.append(Parcel(draft.data, blocks, placements, draft.cuda))
    if not cargo:
        return Shipment(parcels, [])
    lent: list[object] = []
    for device in {device for device, _, _ in cargo if device is not None}:
        with cuda.on(device):
            cuda.synchronize()  # any stream may still be writing
            if cuda.uuid(device) in route.gpus:
                lent += _export(device, [load for load in cargo.values() if load[0].device == device])
    all_can_import = len(route.gpus) == 1
    _put_on_host([load for load in cargo.values() if not (load[1].export and all_can_import)], route, again)
    return Shipment(parcels, lent)


def _arrange_all(drafts: Sequence[Draft]) -> Iterator[tuple[list[Region], list[Placement]]]:
    """An item that views captured memory, as a row of `X` does, lies in the first draft's blocks."""
    first, *rest = drafts
    guests = common_views(first.views, (draft.views for draft in rest)) if rest else []
    regions, placements = arrange(first.views + guests)
    yield regions, placements[: len(first.views)]
    hosted = {
        id(view): place._replace(block=~place.block)
        for view, place in zip(guests, placements[len(first.views) :], strict=True)
    }
    for draft in rest:
        regions, placements = arrange([view for view in draft.views if id(view) not in hosted])
        own = iter(placements)
        yield regions, [hosted.get(id(view)) or next(own) for view in draft.views]


def _export(device: int, cargo: Cargo) -> list[object]:
    """Export large regions where they lie, and the rest in one copy. What fails goes by the host."""
    lent: list[object] = []
    for region, block in cargo:
        if region.size >= _WORTH_OWN_EXPORT:
            with contextlib.suppress(cuda.DriverError):  # as with torch's expandable segments
                block.export = cuda.export(device, region.start)
                lent.append(region)
    rest = [(region, block) for region, block in cargo if block.export is None]
    sizes = [-(-region.size // _CUDA_ALIGNMENT) * _CUDA_ALIGNMENT for region, _ in rest]
    if sum(sizes) >= _WORTH_EXPORTING:
        with contextlib.suppress(cuda.DriverError):
            bundle = cuda.Allocation(device, sum(sizes))
            export, offset = cuda.export(device, bundle.address), 0
            for (region, block), size in zip(rest, sizes, strict=True):
                cuda.copy(bundle.address + offset, region.start, region.size)
                block.export = export._replace(offset=export.offset + offset)
                offset += size
            lent.append(bundle)
        cuda.finish_copies()
    return lent


def _put_on_host(cargo: Cargo, route: Route, again: bool) -> None:
    large = [load for load in cargo if load[0].size >= _WORTH_MAPPING]
    if route.shared and sum(region.size for region, _ in large) >= _WORTH_A_SEGMENT:
        large.sort(key=lambda load: -load[0].size)  # stable, so a later call bundles in the same order
        alone = sum(region.size >= _WORTH_OWN_SEGMENT for region, _ in large[:_MOST_OWN_SEGMENTS])
        for bundle in filter(None, [*([load] for load in large[:alone]), large[alone:]]):
            if len(open_segments) < _MOST_OPEN_SEGMENTS:
                with contextlib.suppress(OSError):  # no descriptor is left, or a sandbox forbids it
                    _share(bundle, again)
    for region, block in cargo:
        if block.segment is None:
            block.data = _read(region)


def _share(bundle: Cargo, again: bool) -> None:
    regions = [region for region, _ in bundle]
    segment = segments.write_or_reuse(regions) if again else segments.write(regions)
    for (_, block), offset in zip(bundle, segments.offsets(regions), strict=False):
        block.segment, block.offset = segment, offset


def _read(region: Region) -> bytes:
    if region.device is None:
        return bytes(host.at(region.start, region.size))
    import numpy

    landing = numpy.empty(region.size, numpy.uint8)
    cuda.to_host(region.device, landing.ctypes.data, region.start, region.size)
    return landing.tobytes()
