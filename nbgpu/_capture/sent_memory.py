"""The memory that a call has sent with its graph. An item that is read later may be a view of it."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

from nbgpu._devices import host
from nbgpu._transfer.memory.payload import Payload, ViewLocation
from nbgpu._transfer.memory.regions import View


class _Span(NamedTuple):
    """Where a block lies in the notebook."""

    device: int  # -1 for the host
    start: int
    end: int
    block: int
    view: int  # one of the graph's that lies in it


class SentMemory:
    """Finds an item's arrays in the memory that the call's graph has sent.

    `views` are those of `graph`. `is_unchanged` says whether the GPU memory of one is still as sent.
    """

    def __init__(self, graph: Payload, views: list[View], is_unchanged: Callable[[int], bool]) -> None:
        self._graph, self._is_unchanged = graph, is_unchanged
        self._mappings: dict[int, Any] = {}
        spans = {}
        for number, (view, (block, offset, strides)) in enumerate(zip(views, graph.locations, strict=True)):
            if strides == view.strides:  # Any other was sent as a dense copy.
                start = view.address - offset
                spans[block] = _Span(_side(view), start, start + graph.blocks[block].size, block, number)
        self._spans = sorted(spans.values())

    def locate(self, views: list[View]) -> dict[int, ViewLocation]:
        """By position, the views that show unchanged memory of the graph, as a row of `X` does."""
        places = {}
        for position, view in enumerate(views if self._spans else ()):
            start, end = view.bounds()
            span = self._spans[bisect.bisect_left(self._spans, (_side(view), end)) - 1]
            if span.device != _side(view) or span.end <= start or end <= span.start:
                continue
            if start < span.start or span.end < end or not self._is_as_sent(view, span):
                return {}  # The item's views may overlap each other, so they stay together.
            places[position] = ViewLocation(~span.block, view.address - span.start, view.strides)
        return places

    def _is_as_sent(self, view: View, span: _Span) -> bool:
        if view.device is not None:
            return self._is_unchanged(span.view)
        import numpy

        block = self._graph.blocks[span.block]
        if block.segment is not None and span.block not in self._mappings:
            mapping = host.Mapping(block.segment.descriptor.number, block.offset, block.size)
            self._mappings[span.block] = numpy.asarray(mapping)
        sent = self._mappings.get(span.block, block.data)
        word = min(view.itemsize & -view.itemsize, 8)
        shape, strides = (*view.shape, view.itemsize // word), (*view.strides, word)
        then, now = (
            numpy.ndarray(shape, f"u{word}", memory, view.address - span.start, strides)
            for memory in (sent, host.at(span.start, span.end - span.start))
        )
        return bool(numpy.array_equal(then, now))


def _side(view: View) -> int:
    return -1 if view.device is None else view.device
