"""Packs items. Where one holds an object of the call's graph, the two stay one object in the worker."""

from collections import Counter
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from nbgpu._capture.graph import ITEM, SHARED, Graph
from nbgpu._transfer.packing import ATOMS
from nbgpu._transfer.shipping import Draft

_LONG = 4096  # a string that is worth sending only once


def is_plain(value: object) -> bool:
    """Whether it can go as it is: nobody can change it, and it is small."""
    kind = type(value)
    if kind is tuple:
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return kind in ATOMS and not ((kind is str or kind is bytes) and len(value) > _LONG)  # type: ignore[arg-type]


class _ItemGraph(Graph):
    """An item, and those of its globals that the call's graph lacks."""

    def __init__(self, shared: Graph, memo: dict[int, tuple[int, object]]) -> None:
        super().__init__(shared.route, shared.namespace, shared.lasting)
        self.assigned = shared.targets
        self.checked_files = shared.checked_files
        self._shared = shared
        self._shared_memo = memo

    def persistent_id(self, obj: object) -> int | None:
        entry = self._shared_memo.get(id(obj))
        return None if entry is None or is_plain(obj) else entry[0]

    def met_shared_state(self, description: str, *, unless_own: bool = False) -> None:
        if not unless_own:
            super().met_shared_state(description)

    def _lacks(self, name: str) -> bool:
        return name not in self._shared.captured and super()._lacks(name)


class ItemPacker:
    def __init__(self, shared: Graph) -> None:
        self._shared = shared
        self._memo: dict[int, tuple[int, object]] | None = None

    def pack_all(self, items: Sequence[object], positions: Sequence[int]) -> dict[int, Draft]:
        """Drafts of the items that are not plain. What they have in common joins the call's graph."""
        if set(map(type, items)) <= {int, float}:
            return {}
        positions = [position for position in positions if not is_plain(items[position])]
        # The body may run an item's own code at any time, so its later assignments do not count.
        assigned, self._shared.assigned = self._shared.assigned, self._shared.targets
        for value in _in_most([items[position] for position in positions]):
            self._shared.add(SHARED, value, _label_of(value, items, positions))
        drafts = {}
        for position in positions:
            graph = self.pack(position, items[position])
            definitions = list(filter(_is_named, graph.definitions))
            if definitions or graph.captured:
                self._shared.add(SHARED, definitions, f"items[{position}]")
                self._shared.add_globals(graph.captured)
                self._memo = None
                graph = self.pack(position, items[position])
            self._shared.adopt(graph)
            drafts[position] = graph.draft()
        self._shared.assigned = assigned
        return drafts

    def pack(self, position: int, item: object) -> Graph:
        if self._memo is None:
            self._memo = self._shared.memo.copy()
        graph = _ItemGraph(self._shared, self._memo)
        graph.add(ITEM, item, f"items[{position}]")
        return graph


def _is_named(definition: FunctionType | type) -> bool:
    return isinstance(definition, type) or definition.__qualname__.isidentifier()


def _parts(item: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, object]]:
    if depth and type(item) in (tuple, dict) and len(item) <= 64:
        for key, part in item.items() if type(item) is dict else enumerate(item):
            yield from _parts(part, f"{path}[{key!r}]", depth - 1)
    elif not is_plain(item):
        yield path, item


def _in_most(items: list[object]) -> list[object]:
    """The arguments that most items have, as in `[(X, j) for j in range(4)]`."""
    sample = items[:: max(1, len(items) // 32)]
    parts = [{id(part): part for _, part in _parts(item)} for item in sample]
    counts = Counter(key for each in parts for key in each)
    values = {key: part for each in parts for key, part in each.items()}
    return [values[key] for key, count in counts.items() if count > max(1, len(sample) / 2)]


def _label_of(value: object, items: Sequence[object], positions: Sequence[int]) -> str:
    return next(f"items[{at}]{path}" for at in positions for path, part in _parts(items[at]) if part is value)
