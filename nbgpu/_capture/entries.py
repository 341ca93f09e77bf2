"""A pickler for a run of entries, of which a worker can open each again without the others."""

import contextlib
import marshal
from collections.abc import Iterator, Mapping
from typing import Any

from nbgpu._objects.kinds import is_inert
from nbgpu._transfer.memory.payload import Route, reference
from nbgpu._transfer.pickling.pickler import is_bulky, is_plain
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util import ATOMS
from nbgpu._util.process import collector_paused

_CONTAINERS = frozenset([list, tuple, dict, set, frozenset])


class _Flat:
    """Stands for a long container of strings and numbers, which `marshal` writes ten times as fast."""

    def __init__(self, container: object) -> None:
        self.container, self._data = container, marshal.dumps(container)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        return marshal.loads, (self._data,)


def _needs_no_identity(value: object) -> bool:
    kind = type(value)
    return kind not in (dict, list) and (str(kind.__module__).startswith("nbgpu._") or is_inert(value))


class EntrySerializer(Serializer):
    """Pickles a run of entries.

    Each entry has its own memo. For an object of an earlier entry, it has a `reference`.
    """

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self._memos: list[dict[int, tuple[int, object]]] = []  # of the ended entries: position and object
        self._entry_of: dict[int, int] = {}
        self._flats: dict[int, _Flat] = {}
        self._is_open = self._is_optional = False
        self.stand_ins: Mapping[int, Any] = {}  # by id, what is pickled in the place of its `container`

    def dump_entry(self, value: object, *, is_optional: bool = False) -> None:
        """Pickle a value as a new entry.

        A worker may fail to open an optional one, so later ones refer to it only where they must.
        """
        self.end_entry()
        self._is_open, self._is_optional = True, is_optional
        self.dump(value)

    def end_entry(self) -> None:
        """Let what is pickled from now on refer to the objects of the entries so far."""
        if not self._is_open:
            return
        with collector_paused():
            memo, self._is_open = self.memo.copy(), False
        self.clear_memo()
        while self._flats:
            key, flat = self._flats.popitem()
            memo[key] = memo.pop(id(flat))[0], flat.container
            memo.pop(id(flat._data), None)
        for key, stand_in in self.stand_ins.items():
            if id(stand_in) in memo:
                memo[key] = memo.pop(id(stand_in))[0], stand_in.container
        if self._is_optional:
            memo = {key: each for key, each in memo.items() if not _needs_no_identity(each[1])}
        self._entry_of.update(dict.fromkeys(memo, len(self._memos)))
        self._memos.append(memo)

    def drop_entry(self, start: int, views: int) -> None:
        """Forget an entry whose pickling has failed. It began at that byte, after so many views."""
        self._is_open, self._flats = False, {}
        self.clear_memo()
        self._file.truncate(self._file.seek(start))
        del self._views[views:]

    def persistent_id(self, obj: object) -> object:
        """What to pickle in place of an object, if anything. The pickler asks about every one."""
        if id(obj) in self._entry_of:
            return self.reference_to(obj)
        if type(obj) in _CONTAINERS and is_bulky(obj):
            return self.flattened(obj)
        return self.stand_ins.get(id(obj)) if self.stand_ins else None

    def reference_to(self, obj: object) -> int | None:
        """The reference to an object that an ended entry has."""
        entry = self._entry_of.get(id(obj))
        return None if entry is None or is_plain(obj) else reference(entry, self._memos[entry][id(obj)][0])

    def flattened(self, obj: Any) -> _Flat | None:
        """What stands for a long container that holds only strings and numbers."""
        if type(obj) in _CONTAINERS and is_bulky(obj) and id(obj) not in self._flats:
            parts = (obj, obj.values()) if type(obj) is dict else (obj,)
            if all(ATOMS.issuperset(map(type, each)) for each in parts):
                with contextlib.suppress(ValueError):  # a string of more than 2 GiB
                    self._flats[id(obj)] = _Flat(obj)
        return self._flats.get(id(obj))

    def entry_of(self, obj: object) -> int | None:
        """The number of the ended entry that has this object."""
        return self._entry_of.get(id(obj))

    def objects(self) -> Iterator[tuple[int, object]]:
        """The objects of the ended entries, each after its entry's number."""
        return ((entry, obj) for entry, memo in enumerate(self._memos) for _, obj in memo.values())
