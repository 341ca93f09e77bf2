"""What a map's input does to the variables that its items read. In a plain loop, the body would see that."""

from nbgpu._capture.baseline import Baseline
from nbgpu._capture.graph import Graph
from nbgpu._objects.leniency import Leniency
from nbgpu._objects.watch import Watch

_UNBOUND = object()


class InputChanges:
    """Bindings and small variables are looked at for every item. Large ones would cost too much for that."""

    def __init__(self, graph: Graph, baseline: Baseline) -> None:
        self.sent: set[str] = set()  # the names that have gone with some item
        self._graph, self._baseline = graph, baseline
        # The name that takes the results has been bound since the capture, and not by the input.
        self._bound = {
            name: graph.namespace.get(name, _UNBOUND) for name in graph.captured.keys() | graph.unbound
        }
        small = baseline.entries(small=True)
        entries = {
            name: graph.entry_of(value)
            for name, value in graph.captured.items()
            if value is self._bound[name]
        }
        self._small = {name: entry for name, entry in entries.items() if entry in small}
        self._any_small = Watch(graph.captured[name] for name in self._small)
        # A function's closure, and the arguments of a `partial`, have no name to be sent under.
        unnamed = {
            entry: values[:1] for entry, values in small.items() if graph.labels[entry] not in graph.captured
        }
        self._others = {
            entry: Watch(values, leniency=Leniency())
            for entry, values in (baseline.entries(small=False) | unnamed).items()
        }

    def to_send(self) -> list[str]:
        """The names that the next item must bring along."""
        now = self._graph.namespace
        names = [name for name, value in self._bound.items() if now.get(name, value) is not value]
        if self._any_small.has_changed():
            is_unchanged = self._baseline.is_entry_unchanged
            names += [name for name, entry in self._small.items() if name in now and not is_unchanged(entry)]
        self.sent.update(names)
        return sorted(set(names))

    def warnings(self) -> list[str]:
        """About the changes that no item has seen."""
        return [
            f"The input changed `{self._graph.labels[entry]}` while it made the items, but they saw it as it "
            "was when the call began. Yield what changes as part of the item."
            for entry, watch in self._others.items()
            if watch.has_changed()
        ]
