"""Finds bookkeeping that changes an object which the work of the same pass went on to use.

In the plain loop, work that follows `keep(batch)` would see what `keep` did to the batch. The worker has
skipped that line, so its result is right only if the replay leaves the batch alone.
"""

import contextlib
from collections.abc import Container, Iterable, Iterator

from nbgpu._objects.ledger import Ledger, Node
from nbgpu._objects.parts import is_drawing

_FEW = 64  # objects, which are all checked after every step; with more, that would take quadratic time


class Exposure:
    """The objects that one pass has brought to the notebook so far. Those in `skip` are watched elsewhere."""

    def __init__(self, skip: Container[int]) -> None:
        self._ledger = Ledger(skip=skip)
        self._latest: list[Node] = []

    def add(self, values: Iterable[object]) -> None:
        """Watch values that the worker has too."""
        self._latest += self._ledger.add(enumerate(values))

    @contextlib.contextmanager
    def patching(self) -> Iterator[None]:
        """A block that applies patches, which are the worker's own changes."""
        yield
        self._ledger.note(list(self._ledger.nodes.values()))

    def has_changed(self, *, thorough: bool) -> bool:
        """Unless it is to be `thorough`, it may look only at what has been added since the last check."""
        latest, self._latest = self._latest, []
        changes = self._ledger.changes(None if thorough or len(self._ledger.nodes) <= _FEW else latest)
        return not all(is_drawing(node.value) for node, _ in changes)  # Saving a figure changes it too.
