"""Which entry of a graph has which object, so that later entries and items can refer to it.

A graph is a run of pickles, its entries. Each has its own memo, so a worker can open one again without the
others. Where an entry holds an object of an earlier one, it has a `reference` to a place in that one's memo.
"""

import contextlib
import marshal
from collections.abc import Iterator, Mapping
from typing import Any

from nbgpu._objects.kinds import is_inert
from nbgpu._transfer.memory.payload import reference
from nbgpu._transfer.pickling.pickler import is_bulky, is_plain
from nbgpu._util import ATOMS

CONTAINERS = frozenset([list, tuple, dict, set, frozenset])


class _Flat:
    """Stands for a long container of strings and numbers, which `marshal` writes ten times as fast."""

    def __init__(self, container: object) -> None:
        self.container, self._data = container, marshal.dumps(container)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        return marshal.loads, (self._data,)


def _needs_no_identity(value: object) -> bool:
    kind = type(value)
    return kind not in (dict, list) and (str(kind.__module__).startswith("nbgpu._") or is_inert(value))


class EntryIndex:
    """The memos of a graph's finished entries, and the long containers of the one that is being pickled."""

    def __init__(self) -> None:
        self.entry_of: dict[int, int] = {}  # by the id of an object
        self._memos: list[dict[int, tuple[int, object]]] = []  # by id: the position, and the object
        self._flats: dict[int, _Flat] = {}

    def add(self, memo: dict[int, Any], stand_ins: Mapping[int, Any], *, is_optional: bool) -> None:
        """Add the next entry's memo. An object counts as being where its stand-in was pickled.

        A worker may fail to open an optional entry, so later ones refer to it only where identity matters.
        """
        while self._flats:
            key, flat = self._flats.popitem()
            memo[key] = memo.pop(id(flat))[0], flat.container
            memo.pop(id(flat._data), None)
        for key, stand_in in stand_ins.items():
            if id(stand_in) in memo:
                memo[key] = memo.pop(id(stand_in))[0], stand_in.container
        if is_optional:
            memo = {key: each for key, each in memo.items() if not _needs_no_identity(each[1])}
        self.entry_of.update(dict.fromkeys(memo, len(self._memos)))
        self._memos.append(memo)

    def forget_unfinished(self) -> None:
        self._flats.clear()

    def reference_to(self, obj: object) -> int | None:
        """The reference to an object that a finished entry has."""
        entry = self.entry_of.get(id(obj))
        return None if entry is None or is_plain(obj) else reference(entry, self._memos[entry][id(obj)][0])

    def flattened(self, obj: Any) -> _Flat | None:
        """What stands for a long container that holds only strings and numbers."""
        if type(obj) in CONTAINERS and is_bulky(obj) and id(obj) not in self._flats:
            parts = (obj, obj.values()) if type(obj) is dict else (obj,)
            if all(ATOMS.issuperset(map(type, each)) for each in parts):
                with contextlib.suppress(ValueError):  # a string of more than 2 GiB
                    self._flats[id(obj)] = _Flat(obj)
        return self._flats.get(id(obj))

    def objects(self) -> Iterator[tuple[int, object]]:
        """The objects of the finished entries, each after its entry's number."""
        return ((entry, obj) for entry, memo in enumerate(self._memos) for _, obj in memo.values())
