"""Works out which memory must travel for some arrays, so that those that overlap still do on arrival.

`X` and `X[2:5]` travel as one region. One column of a large matrix travels as a dense copy, without the
rest. This file only computes with addresses, and so serves the host and the GPUs alike.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

from nbgpu._transfer.memory.payload import ViewLocation

_MOST_COMPARED = 32  # views in a group; the comparison is quadratic
_WORTH_JOINING = 256 << 10
_LARGE_PART = 8  # an eighth of the whole, or more


class View(NamedTuple):
    """An array or tensor with at least one element, as its sender holds it. Sizes are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    device: int | None
    owner: object  # lives as long as the memory does, and takes a weak reference
    compact: "Callable[[], View]"  # a dense copy; this also keeps the array itself alive

    def bounds(self) -> tuple[int, int]:
        """The address of its first byte, and the one after its last."""
        start, end = self.address, self.address + self.itemsize
        for count, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (count - 1) * stride
            else:
                end += (count - 1) * stride
        return start, end


@dataclass(slots=True)
class Region:
    """The sender's memory that becomes one block."""

    start: int
    end: int
    device: int | None
    views: list[View]

    @property
    def size(self) -> int:
        return self.end - self.start


def arrange(views: list[View]) -> tuple[list[Region], list[ViewLocation]]:
    """The regions to send, and the place of each view in them."""
    if not views:
        return [], []
    regions: list[Region] = []
    places: dict[int, ViewLocation] = {}
    for group in _overlapping(views):
        if _is_mostly_gaps(group):
            for view in group.views:
                dense = view.compact()._replace(owner=view.owner)
                places[id(view)] = ViewLocation(len(regions), 0, dense.strides)
                regions.append(Region(*dense.bounds(), dense.device, [dense]))
            continue
        if len(group.views) > 1:
            widest = max(group.views, key=lambda view: view.itemsize)
            group.start -= (group.start - widest.address) % min(widest.itemsize & -widest.itemsize, 16)
        for view in group.views:
            places[id(view)] = ViewLocation(len(regions), view.address - group.start, view.strides)
        regions.append(group)
    return regions, [places[id(view)] for view in views]


def common_views(captured: list[View], items: Iterable[list[View]]) -> list[View]:
    """The views of items that are to travel with the call's variables, and not with their item.

    These overlap a `captured` view, or cover memory that many items would each send anew.
    """
    spans = [(_side(r.device), r.start, r.end) for r in (_overlapping(captured) if captured else ())]
    common, large = [], []
    for group in (group for views in items if views for group in _overlapping(views)):
        side = _side(group.device)
        before = bisect.bisect_left(spans, (side, group.end)) - 1
        if before >= 0 and spans[before][0] == side and spans[before][2] > group.start:
            common.append(group)
        elif group.device is None and group.size >= _WORTH_JOINING and not _is_mostly_gaps(group):
            large.append(group)
    return [view for group in (*common, *_repeated(large)) for view in group.views]


def windows(regions: list[Region]) -> Iterator[tuple[Region, list[Region]]]:
    """Find sliding windows: each stretch that small regions cover many times over, with those regions."""
    for whole, run in _runs(regions) if len(regions) > 2 else ():
        parts = [part for part in run if part.size * _LARGE_PART < whole.size or part.size < _WORTH_JOINING]
        if sum(part.size for part in parts) > 2 * whole.size:
            yield whole, parts


def _repeated(groups: list[Region]) -> Iterator[Region]:
    """The large regions that cover one stretch several times over.

    Such as `X[:n]` for growing `n`. Each item opens the whole, so a small part of it goes alone.
    """
    for whole, run in _runs(groups):
        parts = [part for part in run if part.size * _LARGE_PART >= whole.size]
        if sum(part.size for part in parts) > 2 * whole.size:
            yield from parts


def _runs(regions: list[Region]) -> Iterator[tuple[Region, list[Region]]]:
    """Each stretch of memory that overlapping regions cover without a gap, with those regions."""
    regions = sorted(regions, key=lambda region: (_side(region.device), region.start))
    first = end = 0
    for last, region in enumerate(regions, 1):
        end = max(end, region.end)
        if last == len(regions) or regions[last].start >= end or regions[last].device != region.device:
            yield Region(regions[first].start, end, region.device, []), regions[first:last]
            first, end = last, 0


def _side(device: int | None) -> int:
    """A number by which to sort devices, with the host first."""
    return -1 if device is None else device


def _overlapping(views: list[View]) -> Iterator[Region]:
    """Join the views that overlap into regions, in the order of their addresses."""
    singles = [Region(*view.bounds(), view.device, [view]) for view in views]
    singles.sort(key=lambda region: (_side(region.device), region.start))
    group = singles[0]
    for single in singles[1:]:
        # cuDNN wants the weights of a recurrent layer to stay side by side in their storage.
        adjoins = single.start == group.end and single.views[0].owner is group.views[-1].owner
        if single.device == group.device and (single.start < group.end or adjoins):
            group.end = max(group.end, single.end)
            group.views += single.views
        else:
            yield group
            group = single
    yield group


def _is_mostly_gaps(group: Region) -> bool:
    """Whether these are small views, such as columns, that can go without their parent."""
    if group.size <= 2 * sum(math.prod(view.shape) * view.itemsize for view in group.views):
        return False
    pairs = itertools.combinations(group.views, 2)
    return len(group.views) <= _MOST_COMPARED and not any(itertools.starmap(_share_elements, pairs))


def _share_elements(*views: View) -> bool:
    import numpy

    # NumPy only computes with these addresses, so they may be a GPU's.
    interfaces = (
        {"data": (v.address, True), "shape": v.shape, "strides": v.strides, "typestr": f"|V{v.itemsize}"}
        for v in views
    )
    one, other = (numpy.asarray(SimpleNamespace(__array_interface__=each)) for each in interfaces)
    return bool(numpy.may_share_memory(one, other, max_work=10_000))  # type: ignore[arg-type]
