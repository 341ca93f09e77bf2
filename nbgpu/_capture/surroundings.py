"""Adds to a call's graph the state of the user's modules, and what the notebook has put into libraries."""

import re
from collections.abc import Iterable

from nbgpu._capture.graph import ADVICE, Graph
from nbgpu._environment.modules import history, in_place, user_modules
from nbgpu._environment.modules.module_state import LOOKUPS, Found
from nbgpu._environment.modules.places import Binding
from nbgpu._environment.patches import patches
from nbgpu._objects.kinds import is_inert
from nbgpu._protocol.messages import BINDING, SHARED
from nbgpu._transfer.pickling.definitions import import_path
from nbgpu._util import PickledCall
from nbgpu._util.errors import TransferError


def add_module_state(graph: Graph, lasting_code: Iterable[object] = ()) -> None:
    """Add the variables of the user's modules that the code in the graph so far may use.

    Their values may hold more code, so it goes on until nothing new is found. `lasting_code` is what the
    workers' lasting objects may run of those modules.
    """
    if not user_modules.own():
        return
    assigned, graph.assigned = graph.assigned, graph.targets
    # Code that sets a variable before an import means that module to see it.
    imports = () if "environ" in graph.words else graph.imports
    while True:
        values = [*graph.code_met(), *graph.captured.values(), *(lasting_code if graph.lasting_read else ())]
        found = graph.modules.follow(values, graph.words | (graph.unbound & LOOKUPS), imports)
        if not found:
            break
        for each in found:
            (_add_exactly if graph.modules.objects.is_exact else _add)(graph, each)
    graph.end_entry()
    for each in list(graph.modules.aliases):
        if any(graph.entry_of(value) is not None for value in each.binding.values.values()):
            graph.modules.aliases.remove(each)
            _add(graph, each)
    graph.assigned = assigned


def add_item_state(item: Graph, shared: Graph, changed: Iterable[object]) -> None:
    """Add the modules' variables to the graph of an item that is read after its call began.

    `shared` is the call's graph. `changed` are the values that reading has changed: a module's global that
    holds one goes with the item.
    """
    if user_modules.own():
        item.modules = shared.modules.branch()
        for value in changed:
            if not is_inert(value) and (place := item.modules.place_of(value)):
                _add(item, Found(Binding(place[0], {place[1]: value}), place[0].label(place[1])))
        add_module_state(item)


def add_patches(graph: Graph, *, is_lasting: bool) -> None:
    """Add what the notebook has put into libraries. It must come last in the graph.

    A worker opens each entry once it has imported that library. `is_lasting` is for a call whose
    assignments the workers keep, as a setup cell's.
    """
    cells, known = history.notebooks, patches.notebooks
    known.update(cells)
    if known.is_empty(cells):
        return
    paths = [*graph.imports, *filter(None, map(import_path, graph.code_met()))]
    words = {*graph.words, *graph.modules.words, *(word for path in paths for word in re.split("[.:]", path))}
    stores = graph.modules.stores | (graph.stores if is_lasting else set())
    found = [each for each in known.bindings(cells, words, stores) if each.label not in graph.lasting]
    # To open one, a worker opens all before it. So those come first that the call is likely to need.
    found.sort(key=lambda each: each.binding.home.package not in words)
    captured, graph.assigned = dict(graph.captured), graph.targets
    for package, label, value in known.self_registering(cells):
        graph.package = package
        _note(graph, graph.add_if_possible(SHARED, value, label, warns=True), label, is_edited=True)
    for each in found:
        graph.package = each.binding.home.package
        _add(graph, each)
        add_module_state(graph)
    graph.captured, graph.package = captured, None


def _add(graph: Graph, found: Found) -> None:
    reason = graph.add_if_possible(BINDING, found.binding, found.label, warns=found.is_edited)
    _note(graph, reason, found.label, found.is_edited)


def _add_exactly(graph: Graph, found: Found) -> None:
    """Add a variable that a worker must have. Raise if it cannot be sent, unless the worker's own will do.

    That is so if nothing shows that the notebook has changed it, and the worker's is of the same class.
    """
    reason = graph.try_to_add(BINDING, found.binding, found.label)
    if reason is None:
        return
    if found.is_edited or found.address is None:
        raise TransferError(f"`{found.label}` cannot be sent to the workers: {reason}.\n{ADVICE}")
    name = found.address.name
    own = PickledCall(in_place.own_part, found.address, type(found.binding.values[name]).__name__)
    graph.add(BINDING, found.binding._replace(values={name: own}), found.label)


def _note(graph: Graph, reason: str | None, label: str, is_edited: bool) -> None:
    """Warn that something which the notebook may have changed was left out, if there is a `reason`."""
    if reason is not None and is_edited:
        graph.left_behind.append(
            f"The notebook's `{label}` cannot be sent to the workers, which keep their own: {reason}. "
            "If the notebook has changed it, do the same in %%gpu_setup."
        )
