"""Packs items. Where one holds an object of the call's graph, the two stay one object in the worker."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from nbgpu._capture.graph import Graph
from nbgpu._capture.mementos import content_key
from nbgpu._protocol.messages import ITEM, SHARED
from nbgpu._transfer.memory.chunks import chunked
from nbgpu._transfer.memory.routing import Draft
from nbgpu._transfer.pickling.pickler import is_bulky, is_pickled_whole, is_plain
from nbgpu._transfer.pickling.standard import COPIED_GENERATOR

_MOST_JOINING = 16  # items whose local classes join the call's graph, all of which every worker opens
_MOST_GENERATORS = 256  # that are remembered of a live input, which may never end
_SHARE_FOR_BULK = 16  # a long list joins it if one item in so many holds that list


class ItemGraph(Graph):
    """The pickle of one item, and of those of its globals that the call's graph lacks.

    `is_as_sent` says whether an object of that graph may be referred to. Without it, all may.
    """

    def __init__(self, shared: Graph, is_as_sent: Callable[[object], bool] | None = None) -> None:
        super().__init__(
            shared.route, shared.namespace, shared.lasting, shared.modules.objects, one_memo=True
        )
        self._is_as_sent = is_as_sent
        self.assigned = shared.targets
        self.checked_files = shared.checked_files
        self._shared = shared
        self.generators: list[object] = []
        shared.end_entry()

    def persistent_id(self, obj: object) -> object:
        """Refer to an object of the call's graph, unless it has changed."""
        reference = self._shared.index.reference_to(obj)
        if reference is not None and (self._is_as_sent is None or self._is_as_sent(obj)):
            return reference
        return self.index.flattened(obj) or self.stand_ins.get(id(obj))

    def met_shared_state(self, description: str, *, unless_own: bool = False) -> None:
        if not unless_own:
            super().met_shared_state(description)
        elif description == COPIED_GENERATOR:
            self.generators.append(self.latest)

    def _lacks(self, name: str) -> bool:
        return name not in self._shared.captured and super()._lacks(name)


class SharedGenerators:
    """Finds a random generator that several items hold, as the trials of one study do their sampler's.

    An input that draws from it between two items has given each of them numbers of its own.
    """

    def __init__(self, *, is_live: bool) -> None:
        self._is_live = is_live
        self._latest: dict[int, tuple[object, str, object]] = {}  # with its first item, and its state then

    def note(self, graph: ItemGraph, label: str) -> None:
        """Add the item's generators. If an earlier item had one, tell the graph which."""
        for generator in graph.generators:
            _, first, was = self._latest.pop(id(generator), (None, label, None))
            state = self._is_live and content_key(generator)
            if state == was and COPIED_GENERATOR not in graph.shared_state.values():
                graph.shared_state.setdefault(first, COPIED_GENERATOR)
            self._latest[id(generator)] = generator, first if state == was else label, state
        while self._is_live and len(self._latest) > _MOST_GENERATORS:
            del self._latest[next(iter(self._latest))]


class ListPacker:
    """Packs the items of a call that has them all before it begins."""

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
        for value in common_parts([items[position] for position in positions]):
            self.graph.add(SHARED, value, _label_of(value, items, positions))
        drafts: dict[int, Draft] = {}
        seen: set[int] = set()
        generators = SharedGenerators(is_live=False)
        for position in positions:
            graph = self._pack(position, items[position])
            definitions = graph.definitions and self._worth_sharing(graph.definitions, seen)
            if definitions or graph.captured:
                self.graph.add(SHARED, definitions, f"items[{position}]")
                self.graph.add_globals(graph.captured)
                graph = self._pack(position, items[position])
            generators.note(graph, f"items[{position}]")
            self.graph.adopt(graph)
            drafts[position] = draft = graph.draft()
            data = chunked(draft.data) if len(positions) > 1 else draft.data
            if data is not draft.data:
                drafts[position] = draft._replace(data=data)
        self.graph.assigned = assigned
        return drafts

    def _pack(self, position: int, item: object) -> ItemGraph:
        graph = ItemGraph(self.graph)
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


def _is_named(definition: FunctionType | type) -> bool:
    return isinstance(definition, type) or definition.__qualname__.isidentifier()


def _parts(
    item: Any, path: str = "", depth: int = 3, only_bulky: bool = False
) -> Iterator[tuple[str, object]]:
    """The arguments in an item, and the long lists and the like that these hold, each after its path."""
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
        if depth and kind.__dictoffset__ and not callable(item) and is_pickled_whole(kind):
            for name, part in object.__getattribute__(item, "__dict__").items():
                yield from _parts(part, f"{path}.{name}", depth - 1, only_bulky=True)


def common_parts(items: list[object]) -> list[object]:
    """The parts that are worth sending once for all items, as a sample shows them.

    These are the arguments that most items have, as in `[(X, j) for j in range(4)]`, and the long containers
    that many have.
    """
    sample = items[:: max(1, len(items) // 32) | 1]  # An even step would see one side of most grids.
    parts = [{id(part): part for _, part in _parts(item)} for item in sample]
    counts = Counter(key for each in parts for key in each)
    values = {key: part for each in parts for key, part in each.items()}
    least = {key: len(sample) / (_SHARE_FOR_BULK if is_bulky(part) else 2) for key, part in values.items()}
    return [values[key] for key, count in counts.items() if count > max(1, least[key])]


def _label_of(value: object, items: Sequence[object], positions: Sequence[int]) -> str:
    return next(f"items[{at}]{path}" for at in positions for path, part in _parts(items[at]) if part is value)
