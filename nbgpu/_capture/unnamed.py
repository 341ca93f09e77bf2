"""Packs a notebook definition that a worker asks for, since only a file or a string has named it."""

from collections.abc import Set
from types import FunctionType
from typing import Any

from nbgpu._capture.graph import Graph
from nbgpu._protocol.messages import SHARED
from nbgpu._transfer.memory.payload import Payload, Route
from nbgpu._transfer.memory.routing import make_payloads
from nbgpu._transfer.pickling.preamble import Preamble
from nbgpu._util.errors import TransferError, type_and_text


class Unnamed:
    """The notebook's functions and classes that a call's graph lacks, as they were when it was made."""

    def __init__(self, graph: Graph) -> None:
        self._namespace, self._objects = graph.namespace, graph.modules.objects
        self._there: Set[str] = {*graph.captured, *graph.lasting}
        self.definitions: dict[str, Any] = {
            name: value
            for name, value in list(graph.namespace.items())
            if issubclass(type(value), type | FunctionType) and value.__module__ == "__main__"
            if name not in self._there
        }

    def pack(self, name: str) -> Payload | str:
        """The definition with the globals that it needs, or why they cannot be sent."""
        graph = Graph(Route(), self._namespace, self._there, self._objects, one_memo=True)
        graph.stand_ins = {}  # The running item may have changed the worker's own.
        try:
            graph.captured[name] = self.definitions[name]
            graph.add(name, self.definitions[name], name)
            graph.add(SHARED, Preamble(graph.sources, graph.submodules()), name)
            return make_payloads(
                [graph.draft()], graph.route, again=False, labels=graph.labelled_views
            ).payloads[0]
        except Exception as error:  # The worker is waiting for an answer.
            return str(error) if isinstance(error, TransferError) else type_and_text(error)
