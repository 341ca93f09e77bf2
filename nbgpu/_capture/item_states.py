"""Tells which items have been edited in place since they were sent."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from nbgpu._capture.items import in_most
from nbgpu._capture.kept import ContentKeys
from nbgpu._transfer.pickling.pickler import is_plain


class ItemStates:
    """The content of each item when it ran. What many items hold, or the notebook has, is read only once."""

    def __init__(self, items: Sequence[object], namespace: Mapping[str, object]) -> None:
        self._items, self._namespace = items, namespace
        self._common: dict[int, object] | None = None
        self._keys: dict[int, object] = {}

    def note(self, positions: Iterable[int]) -> None:
        changeable = [position for position in positions if not is_plain(self._items[position])]
        if changeable and self._common is None:
            shared = [*in_most(list(self._items)), *self._namespace.values()]
            self._common = {id(value): value for value in shared if not is_plain(value)}
            self._common = self._read(changeable, self._keys).met
        elif changeable:
            self._read(changeable, self._keys)

    def edited(self) -> set[int]:
        """The positions of the items that differ now, or of which that cannot be told."""
        changeable = [position for position, item in enumerate(self._items) if not is_plain(item)]
        now: dict[int, object] = {}
        self._read(changeable, now)
        return {at for at in changeable if at not in now or now[at] != self._keys.get(at)}

    def _read(self, positions: Iterable[int], keys: dict[int, object]) -> ContentKeys:
        reader = ContentKeys(self._common or {})
        for position in positions:
            keys.pop(position, None)
            with contextlib.suppress(Exception):  # Sending it fails too, and says why.
                keys[position] = reader.key(self._items[position])
        return reader
