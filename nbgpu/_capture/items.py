"""Packs items. Where one holds an object of the call's graph, the two stay one object in the worker."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from types import FunctionType, ModuleType
from typing import Any

from nbgpu._capture.baseline import Baseline
from nbgpu._capture.graph import Graph
from nbgpu._capture.input_changes import InputChanges
from nbgpu._capture.kept import content_key
from nbgpu._capture.sent_memory import SentMemory
from nbgpu._capture.surroundings import add_item_state
from nbgpu._protocol.messages import ITEM, SHARED
from nbgpu._transfer.memory.chunks import chunked
from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.memory.routing import Draft, ship
from nbgpu._transfer.pickling.pickler import is_bulky, is_plain
from nbgpu._transfer.pickling.preamble import Preamble
from nbgpu._transfer.pickling.rebuilding import lacks
from nbgpu._transfer.pickling.standard import COPIED_GENERATOR

_MOST_JOINING = 16  # items whose local classes join the call's graph, all of which every worker opens
_MOST_GENERATORS = 256  # that are remembered of a live input, which may never end
_SHARE_FOR_BULK = 16  # a long list joins it if one item in so many holds that list


class _ItemGraph(Graph):
    """An item, and those of its globals that the call's graph lacks."""

    def __init__(self, shared: Graph, baseline: Baseline | None = None) -> None:
        super().__init__(shared.route, shared.namespace, shared.lasting, shared.modules.objects)
        self._baseline = baseline
        self.assigned = shared.targets
        self.checked_files = shared.checked_files
        self._shared = shared
        self.generators: list[object] = []
        shared.end_entry()

    def persistent_id(self, obj: object) -> object:
        """Refer to an object of the call's graph, unless it has changed. The item's entries share a memo."""
        reference = self._shared.reference_to(obj)
        if reference is not None and (self._baseline is None or self._baseline.is_unchanged(obj)):
            return reference
        return self.flattened(obj) or self.stand_ins.get(id(obj))

    def end_entry(self) -> None:
        pass

    def met_shared_state(self, description: str, *, unless_own: bool = False) -> None:
        if not unless_own:
            super().met_shared_state(description)
        elif description == COPIED_GENERATOR:
            self.generators.append(self.latest)

    def _lacks(self, name: str) -> bool:
        return name not in self._shared.captured and super()._lacks(name)


class _Generators:
    """Finds a random generator that several items hold, as the trials of one study do their sampler's.

    An input that draws from it between two items has given each of them numbers of its own.
    """

    def __init__(self, *, is_live: bool) -> None:
        self._is_live = is_live
        self._latest: dict[int, tuple[object, str, object]] = {}  # with its first item, and its state then

    def note(self, graph: _ItemGraph, label: str) -> None:
        """Add the item's generators. If an earlier item had one, tell the graph which."""
        for generator in graph.generators:
            _, first, was = self._latest.pop(id(generator), (None, label, None))
            state = self._is_live and content_key(generator, lambda _: False)
            if state == was and COPIED_GENERATOR not in graph.shared_state.values():
                graph.shared_state.setdefault(first, COPIED_GENERATOR)
            self._latest[id(generator)] = generator, first if state == was else label, state
        while self._is_live and len(self._latest) > _MOST_GENERATORS:
            del self._latest[next(iter(self._latest))]


class ItemSerializer:
    def __init__(self, shared: Graph) -> None:
        self.graph = shared
        self._joined = 0

    def pack_all(self, items: Sequence[object], positions: Sequence[int]) -> dict[int, Draft]:
        """Drafts of the items that are not plain. What they have in common joins the call's graph."""
        if set(map(type, items)) <= {int, float}:
            return {}
        positions = [position for position in positions if not is_plain(items[position])]
        # The body may run an item's own code at any time, so its later assignments do not count.
        assigned, self.graph.assigned = self.graph.assigned, self.graph.targets
        for value in in_most([items[position] for position in positions]):
            self.graph.add(SHARED, value, _label_of(value, items, positions))
        drafts: dict[int, Draft] = {}
        seen: set[int] = set()
        generators = _Generators(is_live=False)
        for position in positions:
            graph = self.pack(position, items[position])
            definitions = graph.definitions and self._worth_sharing(graph.definitions, seen)
            if definitions or graph.captured:
                self.graph.add(SHARED, definitions, f"items[{position}]")
                self.graph.add_globals(graph.captured)
                graph = self.pack(position, items[position])
            generators.note(graph, f"items[{position}]")
            self.graph.adopt(graph)
            drafts[position] = draft = graph.draft()
            if len(positions) > 1 and (data := chunked(draft.data)) is not draft.data:
                drafts[position] = draft._replace(data=data)
        self.graph.assigned = assigned
        return drafts

    def pack(self, position: int, item: object) -> _ItemGraph:
        graph = _ItemGraph(self.graph)
        graph.add(ITEM, item, f"items[{position}]")
        return graph

    def _worth_sharing(self, definitions: list[FunctionType | type], seen: set[int]) -> list[object]:
        """The definitions to move into the graph: those that the notebook names, or an earlier item had."""
        named = list(filter(_is_named, definitions))
        is_repeated = self._joined < _MOST_JOINING and not seen.isdisjoint(map(id, named))
        self._joined += is_repeated
        names = self.graph.namespace
        shared = [
            each for each in named if names.get(each.__name__) is each or (is_repeated and id(each) in seen)
        ]
        seen.update(map(id, named))
        return list(shared)


class LateItems:
    """Packs the items that are read after the call's graph has been sent.

    With a `baseline`, a captured object that the input has changed since then goes with the item, as it is
    now. `sent` is the payload of `shared`. `needs` are the globals that lasting functions may read.
    """

    def __init__(self, shared: Graph, sent: Payload, baseline: Baseline | None, needs: Set[str]) -> None:
        self._memory = baseline and SentMemory(sent, shared.draft().views, baseline.is_view_unchanged)
        self.baseline = baseline
        self._changes: InputChanges | None = None
        self.shared_state: dict[str, str] = {}  # by description, the first item that has it
        self._shared, self._needs = shared, sorted(needs)
        self._addresses: set[int] = set()  # of the last item's arrays
        self._generators = _Generators(is_live=True)

    def follow_input(self) -> InputChanges:
        """Start to track what the map's input changes.

        From now on only the input runs, and an item brings along the variables that this has changed.
        """
        assert self.baseline is not None
        self._changes = InputChanges(self._shared, self.baseline)
        return self._changes

    def is_captured(self, value: object) -> bool:
        """Whether it is one of the call's objects, to which an item only refers."""
        self._shared.end_entry()
        return self._shared.reference_to(value) is not None

    def look_again(self) -> None:
        """Take note that the input has run."""
        if self.baseline is not None:
            self.baseline.look_again()

    def payload(self, position: int, item: object) -> object:
        """What a worker is sent for the item. It is a snapshot, even of GPU memory."""
        shared, changed = self._shared, self._changes.to_send() if self._changes else []
        if is_plain(item) and not (shared.dynamic or changed):
            return item
        graph, label = _ItemGraph(shared, self.baseline), f"items[{position}]"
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
        return self._ship(graph.draft())

    def _ship(self, draft: Draft) -> Payload:
        hosted = self._memory.locate(draft.views) if self._memory else {}
        views = [view for position, view in enumerate(draft.views) if position not in hosted]
        earlier, self._addresses = self._addresses, {view.address for view in views}
        # Memory that only one item has would push the captured arrays out of what is kept between calls.
        again, route = bool(earlier & self._addresses), self._shared.route.by_host()
        payload = ship([draft._replace(views=views)], route, again=again).payloads[0]
        own = iter(payload.locations)
        return payload._replace(locations=[hosted.get(at) or next(own) for at in range(len(draft.views))])


def _is_named(definition: FunctionType | type) -> bool:
    return isinstance(definition, type) or definition.__qualname__.isidentifier()


def _parts(
    item: Any, path: str = "", depth: int = 3, only_bulky: bool = False
) -> Iterator[tuple[str, object]]:
    """The arguments in an item, and the long lists and the like that these hold."""
    kind = type(item)
    if depth and kind in (tuple, dict, list) and len(item) <= 64:
        if kind is list and not only_bulky:
            yield path, item
        for key, part in item.items() if kind is dict else enumerate(item):
            yield from _parts(part, f"{path}[{key!r}]", depth - 1, only_bulky or kind is list)
    elif not is_plain(item):
        if is_bulky(item) or not only_bulky:
            yield path, item
        # A class with its own way of pickling may leave out any attribute.
        if depth and kind.__dictoffset__ and not callable(item) and _is_pickled_whole(kind):
            for name, part in object.__getattribute__(item, "__dict__").items():
                yield from _parts(part, f"{path}.{name}", depth - 1, only_bulky=True)


def _is_pickled_whole(kind: type) -> bool:
    return lacks(kind, "__reduce__", "__reduce_ex__", "__getstate__") and not issubclass(kind, ModuleType)


def in_most(items: list[object]) -> list[object]:
    """The arguments that most items have, as in `[(X, j) for j in range(4)]`, and the bulk that many have."""
    sample = items[:: max(1, len(items) // 32) | 1]  # An even step would see one side of most grids.
    parts = [{id(part): part for _, part in _parts(item)} for item in sample]
    counts = Counter(key for each in parts for key in each)
    values = {key: part for each in parts for key, part in each.items()}
    least = {key: len(sample) / (_SHARE_FOR_BULK if is_bulky(part) else 2) for key, part in values.items()}
    return [values[key] for key, count in counts.items() if count > max(1, least[key])]


def _label_of(value: object, items: Sequence[object], positions: Sequence[int]) -> str:
    return next(f"items[{at}]{path}" for at in positions for path, part in _parts(items[at]) if part is value)
