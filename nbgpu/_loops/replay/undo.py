"""A snapshot of some of the notebook's objects, by which a pass's bookkeeping can be taken back."""

import contextlib
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

from nbgpu._environment import generator_objects
from nbgpu._loops.notebook_code import is_outlet_class
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.ledger import CONTENT, Ledger, Node
from nbgpu._objects.parts import READ_ONLY, is_frame, read_shallow
from nbgpu._objects.patches import Patch, apply_patch, patch_of, snapshot

_MOST_COPIED = 256 << 20  # bytes
_FREE = 0.05  # seconds that a loop may spend on snapshots in any case,
_SHARE_OF_TIME = 0.03  # and beyond that


class Snapshot:
    """The state of all that `values` hold, and of the `containers` themselves, without what those hold."""

    def __init__(self, values: Iterable[object], containers: Iterable[object] = ()) -> None:
        self._ledger = Ledger()
        self._ledger.add(enumerate(each for each in values if not is_outlet_class(type(each))))
        self._containers = [(each, read_shallow(each)) for each in containers]
        self._contents: dict[Node, Patch | None] = {}
        room = _MOST_COPIED
        for node in self._ledger.nodes.values():
            if kind_of(type(node.value)) in (Kind.TENSOR, Kind.ARRAY) or is_frame(node.value):
                room -= _size(node.value)
                if room >= 0:
                    with contextlib.suppress(Exception):  # Not every kind of tensor can be copied.
                        self._contents[node] = patch_of(snapshot(node.value))
            elif generator_objects.is_generator_class(type(node.value)):
                self._contents[node] = "generator", generator_objects.state_of(node.value)

    def restore(self) -> bool:
        """Put all back as it was. False, with nothing done, if a change cannot be undone."""
        changes = self._ledger.changes()
        if not all(self._contents.get(node) or _is_shallow(node, aspects) for node, aspects in changes):
            return False
        for container, shallow in self._containers:
            apply_patch(container, ("parts", shallow))
        for node, aspects in changes:
            assert node.shallow is not None
            match self._contents.get(node):
                case "generator", state:
                    generator_objects.put_state(node.value, state)
                case "tensor", (data, _):
                    apply_patch(node.value, ("tensor", (data, node.shallow.attributes)))
                case tuple() as patch:
                    apply_patch(node.value, patch)
                case None if isinstance(node.value, type):
                    _restore_class(node.value, node.shallow.attributes, aspects)
                case None:
                    apply_patch(node.value, ("parts", node.shallow))
        return True


class Snapshots:
    """Takes the snapshots of one loop, as long as they cost only a small part of its time.

    A step that changes what the work uses nearly always does so from the first pass on.
    """

    def __init__(self) -> None:
        self._began, self._seconds = perf_counter(), 0.0

    def take(self, values: Sequence[object], containers: Sequence[object]) -> Snapshot | None:
        start = perf_counter()
        if self._seconds > _FREE + _SHARE_OF_TIME * (start - self._began):
            return None
        taken = Snapshot(values, containers)
        self._seconds += perf_counter() - start
        return taken


def _size(data: Any) -> int:
    return int(data.size * 8 if is_frame(data) else getattr(data, "nbytes", 0))


def _is_shallow(node: Node, aspects: set[str]) -> bool:
    cls = type(node.value)
    is_writable = kind_of(cls) in (Kind.VISIBLE, Kind.CLASS) and cls not in READ_ONLY
    return is_writable and CONTENT not in aspects and cls is node.cls


def _restore_class(cls: type, attributes: dict[str, Any], names: set[str]) -> None:
    for name in names:
        if name in attributes:
            type.__setattr__(cls, name, attributes[name])
        else:
            type.__delattr__(cls, name)
