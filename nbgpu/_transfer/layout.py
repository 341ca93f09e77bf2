"""Which memory must travel for a set of arrays, so that those that overlap still do on arrival."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

from nbgpu._transfer.parcel import Placement

_MOST_COMPARED = 32  # views in a group; the comparison is quadratic
_WORTH_JOINING = 256 << 10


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


def arrange(views: list[View]) -> tuple[list[Region], list[Placement]]:
    """The regions to send, and the place of each view in them."""
    if not views:
        return [], []
    regions: list[Region] = []
    places: dict[int, Placement] = {}
    for group in _overlapping(views):
        if _is_mostly_gaps(group):
            for view in group.views:
                dense = view.compact()._replace(owner=view.owner)
                places[id(view)] = Placement(len(regions), 0, dense.strides)
                regions.append(Region(*dense.bounds(), dense.device, [dense]))
            continue
        if len(group.views) > 1:
            widest = max(group.views, key=lambda view: view.itemsize)
            group.start -= (group.start - widest.address) % min(widest.itemsize & -widest.itemsize, 16)
        for view in group.views:
            places[id(view)] = Placement(len(regions), view.address - group.start, view.strides)
        regions.append(group)
    return regions, [places[id(view)] for view in views]


def common_views(captured: list[View], items: Iterable[list[View]]) -> list[View]:
    """The views of items that must lie with the captured ones, or that would send the same memory often."""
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


def _repeated(groups: list[Region]) -> Iterator[Region]:
    """Such as `X[:n]` for growing `n`. Each item opens the whole, so a small part of it goes alone."""
    groups.sort(key=lambda group: group.start)
    first = end = 0
    for last, group in enumerate(groups, 1):
        end = max(end, group.end)
        if last == len(groups) or groups[last].start >= end:
            span = end - groups[first].start
            parts = [part for part in groups[first:last] if part.size * 8 >= span]
            if sum(part.size for part in parts) > 2 * span:
                yield from parts
            first = last


def _side(device: int | None) -> int:
    return -1 if device is None else device


def _overlapping(views: list[View]) -> Iterator[Region]:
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
