"""What a call has captured, watched while the user's code that makes its items is running."""

import bisect
import sys
from collections import defaultdict
from typing import Any

from nbgpu._capture.graph import Graph
from nbgpu._objects.watch import Watch
from nbgpu._transfer.memory.regions import Region
from nbgpu._transfer.pickling.definitions import is_import


class Baseline:
    """The state of a graph's objects as the call began. `lent` is what workers read in place."""

    def __init__(self, graph: Graph, lent: list[object]) -> None:
        graph.end_entry()
        self._graph = graph
        roots = {entry: [value] for entry, (_, value) in enumerate(graph.starts)}
        for value in graph.captured.values():  # Some travel inside the function that reads them.
            if (entry := graph.entry_of(value)) is not None:
                roots[entry].append(value)
        self._entries = {entry: Watch(values) for entry, values in roots.items()}
        # An item that is only of a captured class must not cost a look at the model beside that class.
        self._classes = {id(each): Watch([each]) for each in graph.definitions if isinstance(each, type)}
        self._lent = {label: Watch(arrays) for label, arrays in _lent_arrays(graph, lent).items()}
        self._verdicts: dict[Watch, bool] = {}
        self._roots = roots

    def look_again(self) -> None:
        """Forget what has been found, since the user's code has run."""
        self._verdicts.clear()

    def is_unchanged(self, obj: object) -> bool:
        """Whether `obj` is one of the graph's objects, and still as the workers have it."""
        entry = self._graph.entry_of(obj)
        if entry is None or _is_everyones(obj):
            return False
        return self._is_unchanged(self._classes.get(id(obj)) or self._entries[entry])

    def is_view_unchanged(self, number: int) -> bool:
        """Whether the variable that has the graph's view of this number is still as the workers have it."""
        entry = bisect.bisect_right(self._graph.starts, number, key=lambda start: start[0]) - 1
        return self.is_entry_unchanged(entry)

    def _is_unchanged(self, watch: Watch) -> bool:
        if watch not in self._verdicts:
            self._verdicts[watch] = not watch.has_changed()
        return self._verdicts[watch]

    def is_entry_unchanged(self, entry: int) -> bool:
        return self._is_unchanged(self._entries[entry])

    def entries(self, *, small: bool) -> dict[int, list[object]]:
        """The values of the entries that take only microseconds to check, or of the others."""
        return {
            entry: self._roots[entry] for entry, watch in self._entries.items() if watch.is_small == small
        }

    @property
    def has_lent(self) -> bool:
        return bool(self._lent)

    def changed_while_lent(self) -> str | None:
        """The variable, if any, whose GPU memory has changed under the workers."""
        return next((label for label, watch in self._lent.items() if watch.has_changed()), None)


def _is_everyones(obj: object) -> bool:
    """Whether it is in the graph only because any array's pickle has it."""
    return is_import(obj) or type(obj).__name__.endswith(("dtype", "DType"))


def _lent_arrays(graph: Graph, lent: list[object]) -> dict[str, list[object]]:
    addresses = {view.address for each in lent if isinstance(each, Region) for view in each.views}
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    arrays = defaultdict(list)
    obj: Any
    for entry, obj in graph.objects() if addresses else ():
        if issubclass(type(obj), tensor) and str(obj.layout) == "torch.strided" and not obj.is_nested:
            if obj.data_ptr() in addresses:  # Only its memory is lent: a new `grad`, say, does no harm.
                arrays[graph.labels[entry]].append(obj.detach())
        elif issubclass(type(obj), cupy_array) and obj.data.ptr in addresses:
            arrays[graph.labels[entry]].append(obj)
    return arrays
