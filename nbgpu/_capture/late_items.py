"""Packs the items that are read after a call's graph has been sent.

Such an item may hold an object of that graph, or view its memory, and is then one with it in the worker. But
a live input runs between the items, and may have changed that object. So each reference is checked first, and
what has changed goes with the item instead, as it is now.
"""

import bisect
from collections.abc import Callable, Set
from typing import Any, NamedTuple

from nbgpu._capture.graph import Graph
from nbgpu._capture.guard import UNBOUND, Guard
from nbgpu._capture.items import ItemGraph, SharedGenerators
from nbgpu._capture.surroundings import add_item_state
from nbgpu._devices import host
from nbgpu._protocol.messages import ITEM, SHARED
from nbgpu._transfer.memory.payload import Payload, ViewLocation
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.memory.routing import make_payloads
from nbgpu._transfer.pickling.definitions import is_import
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._transfer.pickling.preamble import Preamble

_SMALL_VARIABLES = "small variables"  # a key for all of them together, since one check is quicker than many


class LatePacker:
    """Makes the payloads of a growing call's items.

    `sent` is the payload of the call's `graph`. `needs` are the globals that lasting functions may read.
    Unless the input `is_live`, nothing is checked: no code of the user's makes the items.
    """

    def __init__(self, graph: Graph, sent: Payload, needs: Set[str], *, is_live: bool) -> None:
        self.graph, self._needs, self._is_live = graph, sorted(needs), is_live
        self.shared_state: dict[str, str] = {}  # by description, the first item that has it
        self.resent: set[str] = set()  # the variables that have gone with some item
        self._addresses: set[int] = set()  # of the last item's arrays
        self._generators = SharedGenerators(is_live=True)
        self._guard: Guard[Any] = Guard()
        self._small: dict[str, int] = {}  # the variables that are followed by content, and their entries
        self._classes: set[int] = set()
        self._memory: _SentMemory | None = None
        if is_live:
            self._guard.watch(graph.values_by_entry())
            # An item that is only of a captured class must not cost a look at the model beside that class.
            classes = {id(each): each for each in graph.definitions if isinstance(each, type)}
            self._guard.watch({("class", key): [each] for key, each in classes.items()})
            self._classes = set(classes)
            self._memory = _SentMemory(sent, graph.draft().views, self._is_view_as_sent)

    def follow_variables(self) -> dict[int, list[object]]:
        """From now on an item brings along the variables that have been bound anew, or are small and changed.

        In a plain loop, the body would see what the input does to them. Gives the values that cannot be
        followed, by entry: large ones would cost too much, and a closure has no name to be sent under.
        """
        graph, guard = self.graph, self._guard
        # The name that takes the results has been bound since the capture, and not by the input.
        bound = {name: graph.namespace.get(name, UNBOUND) for name in graph.captured.keys() | graph.unbound}
        guard.watch_names(graph.namespace, bound)
        for name, value in graph.captured.items():
            entry = graph.entry_of(value)
            if entry is not None and value is bound[name] and guard.is_small(entry):
                self._small[name] = entry
        guard.watch({_SMALL_VARIABLES: [graph.captured[name] for name in self._small]})
        others = {}
        for entry, values in graph.values_by_entry().items():
            if not guard.is_small(entry):
                others[entry] = values
            elif graph.labels[entry] not in graph.captured:
                others[entry] = values[:1]
        return others

    def is_captured(self, value: object) -> bool:
        """Whether it is one of the call's objects, to which an item only refers."""
        self.graph.end_entry()
        return self.graph.index.reference_to(value) is not None

    def is_as_sent(self, value: object) -> bool:
        """Whether it is one of the call's objects, and a live input has left it as the workers have it."""
        entry = self.graph.entry_of(value)
        if entry is None or _is_incidental(value):
            return False
        return self._guard.is_unchanged(("class", id(value)) if id(value) in self._classes else entry)

    def look_again(self) -> None:
        """Take note that the input has run."""
        self._guard.look_again()

    def payload(self, position: int, item: object) -> object:
        """What a worker is sent for the item. It is a snapshot, even of GPU memory."""
        shared, changed = self.graph, self._variables_to_resend()
        if is_plain(item) and not (shared.dynamic or changed):
            return item
        graph, label = ItemGraph(shared, self.is_as_sent if self._is_live else None), f"items[{position}]"
        graph.captured = {name: shared.namespace[name] for name in changed}
        for name in changed:
            graph.add(name, shared.namespace[name], name)
        graph.add(ITEM, item, label)
        if shared.dynamic or graph.dynamic:
            graph.add_names_in([item])
        if graph.lasting_read:
            graph.add_globals((), if_possible=self._needs)
        add_item_state(graph, shared, [shared.namespace[name] for name in changed])
        if graph.definitions:
            sources = {file: lines for file, lines in graph.sources.items() if file not in shared.sources}
            graph.add(SHARED, Preamble(sources, graph.submodules()), label)
        self._generators.note(graph, label)
        for name, description in graph.shared_state.items():
            self.shared_state.setdefault(description, name)
        return self._ship(graph)

    def _variables_to_resend(self) -> list[str]:
        guard = self._guard
        names = guard.rebound()
        if self._small and not guard.is_unchanged(_SMALL_VARIABLES):
            names += [name for name, entry in self._small.items() if not guard.is_unchanged(entry)]
        if names:
            names = sorted(self.graph.namespace.keys() & names)
            self.resent.update(names)
        return names

    def _is_view_as_sent(self, number: int) -> bool:
        return self._guard.is_unchanged(self.graph.entry_of_view(number))

    def _ship(self, graph: Graph) -> Payload:
        """Copy the item's own memory. Its views of the graph's unchanged memory only point there."""
        draft = graph.draft()
        in_graph = self._memory.locate(draft.views) if self._memory else {}
        views = [view for position, view in enumerate(draft.views) if position not in in_graph]
        earlier, self._addresses = self._addresses, {view.address for view in views}
        # Memory that only one item has would push the captured arrays out of what is kept between calls.
        again, route = bool(earlier & self._addresses), self.graph.route.by_host()
        own_draft = draft._replace(views=views)
        payload = make_payloads([own_draft], route, again=again, labels=graph.labelled_views).payloads[0]
        own = iter(payload.locations)
        return payload._replace(locations=[in_graph.get(at) or next(own) for at in range(len(draft.views))])


def _is_incidental(obj: object) -> bool:
    """Whether it is an import or a dtype. All sorts of objects share these, so they mean no variable."""
    return is_import(obj) or type(obj).__name__.endswith(("dtype", "DType"))


class _Span(NamedTuple):
    """Where a block lies in the notebook."""

    device: int  # -1 for the host
    start: int
    end: int
    block: int
    view: int  # one of the graph's that lies in it


class _SentMemory:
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
