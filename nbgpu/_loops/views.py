"""Lets a view of one of the notebook's arrays come home as a view, and not as a copy.

After `row = table[i]`, bookkeeping that writes to `row` must reach `table`. So a worker describes such a
view by its base and its layout, and the notebook makes it anew on its own array.
"""

import bisect
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nbgpu._objects.ledger import span_of
from nbgpu._objects.parts import is_tensor

Layout = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""A view's offset in bytes, its shape and its strides, and the shape of its base."""


class Memory:
    """Where some arrays and tensors lie, to tell which of them share memory with another.

    It holds only the `holders`, and asks `array_in` for each one's array. So it adds no reference to those,
    which a worker would take for a pass's.
    """

    def __init__(self, holders: Iterable[Any], array_in: Callable[[Any], Any] = lambda array: array) -> None:
        self._array_in = array_in
        spans = ((span_of(array_in(each)), each) for each in holders)
        found = [((_side(span.device), span.address), span.size, each) for span, each in spans if span]
        found.sort(key=lambda entry: entry[0])
        self._starts, self._holders = [start for start, _, _ in found], [each for _, _, each in found]
        self._ends = [(side, address + size) for (side, address), size, _ in found]
        self._furthest = list(itertools.accumulate(self._ends, max))

    def overlapping(self, array: Any) -> list[Any]:
        """The arrays whose range of memory meets that of this one."""
        span = span_of(array) if self._starts else None
        if span is None:
            return []
        start, end = (_side(span.device), span.address), (_side(span.device), span.address + span.size)
        positions = range(bisect.bisect_right(self._furthest, start), bisect.bisect_left(self._starts, end))
        return [self._array_in(self._holders[at]) for at in positions if self._ends[at] > start]

    def base_of(self, view: Any) -> tuple[Any, Layout] | None:
        """One of the arrays from which `view_of` can make this view, and the layout for that."""
        for base in self.overlapping(view):
            inner, outer = span_of(view), span_of(base)
            assert inner is not None and outer is not None
            is_inside = 0 <= inner.address - outer.address <= outer.size - inner.size
            if is_inside and _is_bare(view) and _is_contiguous(base) and base.dtype == view.dtype:
                if is_tensor(view):
                    offset, strides = view.data_ptr() - outer.address, view.stride()
                else:
                    offset, strides = view.ctypes.data - outer.address, view.strides
                return base, (offset, tuple(view.shape), tuple(strides), tuple(base.shape))
        return None


def view_of(base: Any, layout: Layout) -> Any:
    """Make a view. Raises `ValueError` if the base is not laid out as the worker's copy was."""
    offset, shape, strides, base_shape = layout
    if tuple(base.shape) != base_shape or not _is_contiguous(base):
        raise ValueError("the array that it views has another layout")
    if is_tensor(base):
        return base.detach().as_strided(shape, strides, base.storage_offset() + offset // base.element_size())
    return sys.modules["numpy"].ndarray(shape, base.dtype, base, offset, strides)


def _side(device: int | None) -> int:
    return -1 if device is None else device


def _is_contiguous(array: Any) -> bool:
    return bool(array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous)


def _is_bare(view: Any) -> bool:
    """Whether its layout is all that tells it from its base."""
    if is_tensor(view):
        is_plain = type(view) is sys.modules["torch"].Tensor and not vars(view)
        return is_plain and not (view.requires_grad or view.is_conj() or view.is_neg())
    return type(view) is sys.modules["numpy"].ndarray and bool(view.flags.writeable)
